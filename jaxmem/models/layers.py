"""What all models share: cost settings, layer stacks and per-example randomness."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_F = TypeVar("_F", bound=Callable[..., Any])
Gather = Callable[[Any], Any] | None
Keys = jax.Array | None


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a model is run. Apart from rounding, none of it changes the result."""

    dtype: str = "float32"
    remat: str = "none"
    attention: str = "xla"

    def checkpoint(self, layer: _F, *, gathers: bool = False, in_loop: bool = False) -> _F:
        """Applies `remat` to one layer.

        Args:
            layer: A pure function.
            gathers: Whether it gathers its weights, which must then never be saved whole.
            in_loop: Whether it is the body of a scan, where the compiler cannot undo a remat.
        """
        if self.remat == "none" and not gathers:
            return layer
        least = _dots_and_scores if self.attention == "xla" else _dots
        policy = {"none": least, "dots": _dots, "full": None}[self.remat]
        return cast(_F, jax.checkpoint(layer, policy=policy, prevent_cse=not in_loop))


def _dots(primitive: Any, *_: Any, **params: Any) -> bool:
    """Keeps products with weights, and batch statistics. Attention's scores are too large."""
    if primitive.name == "dot_general":
        return not params["dimension_numbers"][1][0]
    return primitive.name in ("conv_general_dilated", "psum")


def _dots_and_scores(primitive: Any, *args: Any, **params: Any) -> bool:
    """Keeps every product, so that only gathers and elementwise work are repeated."""
    return primitive.name == "dot_general" or _dots(primitive, *args, **params)


def recomputed(cheap: _F) -> _F:
    """Saves only the inputs of an elementwise function for the backward pass, at any `remat`.

    Autodiff would save several intermediates of their size, and XLA cannot fuse those away
    between the two loops of a scanned model.
    """
    return cast(_F, jax.checkpoint(cheap, prevent_cse=False))


class LayerNorm(nn.Module):
    """`nn.LayerNorm` with float32 statistics, which saves only its input."""

    epsilon: float
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        def normalise(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            x = x.astype(jnp.float32)
            x -= x.mean(axis=-1, keepdims=True)
            x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
            return (x * scale + bias).astype(self.dtype)

        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return recomputed(normalise)(
            x, scale, self.param("bias", nn.initializers.zeros, scale.shape)
        )


def fold(keys: Keys, index: Any) -> Keys:
    """Derives each example's key for one layer or one draw."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def dropout(x: Float[Array, "batch ..."], rate: float, keys: Keys) -> Float[Array, "batch ..."]:
    """Draws each example's mask from its own key, so that splitting the batch changes nothing."""
    if keys is None or not rate:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)


def l2_normalize(x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
    """Returns float32 unit vectors. Zero stays zero, with a finite gradient."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)


def run_stack(
    owner: nn.Module,
    name: str,
    block: nn.Module,
    depth: int,
    x: jax.Array,
    *shared: Any,
    keys: Keys,
    gather: Gather,
    compute: Compute,
) -> jax.Array:
    """Applies `depth` layers as `block(x, *shared, keys=...)`, in a loop that compiles once.

    Their parameters are kept under `name` in `owner`, stacked along a leading axis. `block` must
    be made with `parent=None`.
    """
    if owner.is_initializing():
        rngs = jax.random.split(owner.make_rng("params"), depth)
        stacked = lax.map(lambda rng: block.init(rng, x, *shared, keys=None)["params"], rngs)
        owner.put_variable("params", name, stacked)
        return x

    def layer(x: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
        params, index = inputs
        params = gather(params) if gather else params
        y: Any = block.apply({"params": params}, x, *shared, keys=fold(keys, index))
        return y, None

    body = compute.checkpoint(layer, gathers=gather is not None, in_loop=True)
    return lax.scan(body, x, (owner.get_variable("params", name), jnp.arange(depth)))[0]
