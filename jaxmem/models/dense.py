"""Dense layers that give LoRA's adapters their gradients without forming the kernel's.

Any layer may multiply by an adapted kernel, and autodiff then forms that kernel's whole gradient,
which is a third of a step's FLOPs. The layers here get the adapters' from four thin products.
"""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmem import trees
from jaxmem.runtime.marks import Adapted

_ADAPTERS = "adapters"
"""The Flax collection that holds `a` and `b` under the name of their kernel."""


def layer_variables(params: Any, gather: Any) -> dict[str, Any]:
    """Returns the variables of one layer: its whole parameters, and any adapters."""
    flat = trees.flatten(params)
    adapted = {name: x for name, x in flat.items() if isinstance(x, Adapted)}
    if not adapted:
        return {"params": gather(params) if gather else params}
    whole = gather(flat | {name: (x.kernel, x.a, x.b) for name, x in adapted.items()})
    adapters = {}
    for name, x in adapted.items():
        kernel, a, b = whole[name]
        whole[name] = Adapted(kernel, a, b, x.scale).total()
        adapters[name] = x.scale * a, b
    return {"params": trees.unflatten(whole), _ADAPTERS: trees.unflatten(adapters)}


class Linear(NamedTuple):
    """A dense layer's weights as matrices, in the dtype that it computes in."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]
    adapters: tuple[jax.Array, jax.Array] | None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.adapting(x, x.astype(self.kernel.dtype) @ self.kernel + self.bias)

    def adapting(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Returns this layer's result `y`, whose gradient then also reaches the adapters."""
        return _to_adapters(y, x.astype(y.dtype), *self.adapters) if self.adapters else y


def jointly(layers: list[Linear], x: jax.Array) -> list[jax.Array]:
    """Applies layers of one size to `x` as one product, which reads it once."""
    kernel = jnp.concatenate([layer.kernel for layer in layers], -1)
    bias = jnp.concatenate([layer.bias for layer in layers], -1)
    # Without the barrier, XLA may take the product apart again.
    joined = lax.optimization_barrier(Linear(kernel, bias, None)(x))
    parts = jnp.split(joined, len(layers), axis=-1)
    return [layer.adapting(x, y) for layer, y in zip(layers, parts, strict=True)]


class Weights(nn.Module):
    """The kernel and bias of `nn.DenseGeneral`, stored in its shapes."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernel_init: nn.initializers.Initializer
    dtype: str
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self) -> Linear:
        flat = math.prod(self.inputs), math.prod(self.outputs)
        kernel = self.param(
            "kernel",
            lambda key, shape: self.kernel_init(key, flat, jnp.float32).reshape(shape),
            self.inputs + self.outputs,
        )
        bias = self.param("bias", self.bias_init, self.outputs)
        adapters: Any = self.get_variable(_ADAPTERS, "kernel")
        if adapters:
            kernel = lax.stop_gradient(kernel)
        matrix = jnp.asarray(kernel, self.dtype).reshape(flat)
        return Linear(matrix, jnp.asarray(bias, self.dtype).ravel(), adapters)


@jax.custom_vjp
def _to_adapters(y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `y`, and gives `a` and `b` the gradients of the term x·a·b that is part of it."""
    return y


def _to_adapters_backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[Any, ...]:
    x, a, b = saved
    inner = x @ a.astype(x.dtype)
    d_inner = dy @ b.T.astype(dy.dtype)
    da = jnp.einsum("...i,...r->ir", x, d_inner, preferred_element_type=a.dtype)
    db = jnp.einsum("...r,...o->ro", inner, dy, preferred_element_type=b.dtype)
    return dy, None, da, db  # `x` gets its gradient through the adapted kernel.


_to_adapters.defvjp(lambda y, x, a, b: (y, (x, a, b)), _to_adapters_backward)
