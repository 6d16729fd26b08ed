"""How a model is run, and what its layers keep for the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive

from jaxmem.models import attention
from jaxmem.runtime import compiling

_F = TypeVar("_F", bound=Callable[..., Any])
_LAYER_INPUT = "layer_input"


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a model is run. Apart from rounding, none of it changes the result.

    With `offload`, the inputs of a rematerialised layer wait for the backward pass on the host.
    """

    dtype: str = "float32"
    remat: str = "none"
    attention: str = "xla"
    offload: bool = False

    def checkpoint(self, layer: _F, *, gathers: bool = False, in_loop: bool = False) -> _F:
        """Applies `remat` to one layer.

        Args:
            layer: A pure function of its parameters, and then of its inputs.
            gathers: Whether it gathers its weights, which must then never be saved whole.
            in_loop: Whether it is the body of a scan, where the compiler cannot undo a remat.
        """
        if self.remat == "none" and not gathers:
            return layer
        marking = self._marking(layer)
        return cast(_F, jax.checkpoint(marking, policy=self._policy, prevent_cse=not in_loop))

    def lifted(self, method: _F) -> _F:
        """Applies `remat` to a function of a Flax module, which may change its variables."""
        if self.remat == "none":
            return method
        marking = self._marking(method)
        # Flax's transforms need a plain function.
        return cast(_F, nn.remat(lambda module, *args: marking(module, *args), policy=self._policy))

    @property
    def _policy(self) -> Callable[..., Any]:
        return _offload_inputs if self.offload else _POLICIES[self.remat]

    def _marking(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        """Names the arguments after the first, so that a policy can say where they are kept."""

        def mark(x: Any) -> Any:
            is_activation = jnp.ndim(x) > 1 and jnp.issubdtype(x.dtype, jnp.floating)
            return checkpoint_name(x, _LAYER_INPUT) if is_activation else x

        if not self.offload:
            return layer
        return lambda first, *inputs: layer(first, *jax.tree.map(mark, inputs))


_keep_statistics = jax.checkpoint_policies.save_only_these_names("batch_statistics")
_offload_inputs = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=["batch_statistics"],
    names_which_can_be_offloaded=[_LAYER_INPUT],
    offload_src="device",
    offload_dst="pinned_host",
)
_keep_named = jax.checkpoint_policies.save_only_these_names("batch_statistics", attention.KEPT)


def _keep_attention(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """Keeps attention's operands and result, but not its scores, and batch statistics."""
    if compiling.is_fused_attention(primitive, params):
        return True
    return _keep_named(primitive, *args, **params)


def _keep_dots(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """Keeps products with weights too. Those with batch axes are attention's."""
    if primitive.name == "dot_general":
        _, (batch_axes, _) = params["dimension_numbers"]
        return not batch_axes
    if primitive.name in ("conv_general_dilated", "psum") or params.get("name") == "product":
        return True
    return _keep_attention(primitive, *args, **params)


def _keep_products(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """Keeps every product, so that only gathers and elementwise work are repeated."""
    return primitive.name == "dot_general" or _keep_dots(primitive, *args, **params)


_POLICIES = {
    "none": _keep_products,  # Only a layer that gathers its weights needs a policy then.
    "dots": _keep_dots,
    "attention": _keep_attention,
    "full": _keep_statistics,
}


def recomputed(cheap: _F) -> _F:
    """Saves only the inputs of an elementwise function for the backward pass, at any `remat`.

    Autodiff would save several intermediates of their size, and XLA cannot fuse those away
    between the two loops of a scanned model.
    """
    return cast(_F, jax.checkpoint(cheap, prevent_cse=False))


def activation(cheap: _F) -> _F:
    """Like `recomputed`, for a function of floats alone, but it also works in unrolled layers.

    There XLA would merge the repeated work with the first, and so store its intermediates.
    """
    saving_inputs = jax.custom_vjp(cheap)

    def forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        return cheap(*inputs), inputs

    def backward(inputs: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array, ...]:
        inputs, d_out = lax.optimization_barrier((inputs, d_out))
        _, pull_back = jax.vjp(cheap, *inputs)
        return pull_back(d_out)

    saving_inputs.defvjp(forward, backward)
    return cast(_F, saving_inputs)
