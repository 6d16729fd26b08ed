"""What all models share: normalisation, randomness for each example, and a quick start."""

import functools
import math
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

Keys = jax.Array | None
"""One random key for each example in training, and None otherwise."""
_Arrays = tuple[jax.Array, ...]


class LayerNorm(nn.Module):
    """`nn.LayerNorm` with float32 statistics, which saves only its input."""

    epsilon: float
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        rows = x.reshape(-1, x.shape[-1])
        # Under `shard_map(check_vma=True)`, their gradients vary over the same axes as `x`.
        scale = scale + lax.full_like(x, 0, scale.dtype, scale.shape)
        bias = bias + lax.full_like(x, 0, bias.dtype, bias.shape)
        return _normalise(self.epsilon, self.dtype, rows, scale, bias).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalise(
    epsilon: float, dtype: str, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> jax.Array:
    out, _ = _normalise_forward(epsilon, dtype, x, scale, bias)
    return out


def _normalise_forward(
    epsilon: float, dtype: str, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, _Arrays]:
    mean = x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
    factor = lax.rsqrt(jnp.mean(jnp.square(x - mean), axis=-1, keepdims=True) + epsilon)
    out = (x - mean) * factor * scale + bias
    return out.astype(dtype), (x, mean, factor, scale)


def _normalise_backward(epsilon: float, dtype: str, saved: _Arrays, d_out: jax.Array) -> _Arrays:
    saved, d_out = lax.optimization_barrier((saved, d_out))
    x, mean, factor, scale = saved
    unit = (x - mean) * factor
    d_out = d_out.astype(jnp.float32)
    d_unit = d_out * scale
    dx = d_unit - d_unit.mean(-1, keepdims=True) - unit * (d_unit * unit).mean(-1, keepdims=True)
    d_scale = (d_out * unit).sum(axis=0).astype(scale.dtype)
    d_bias = d_out.sum(axis=0).astype(scale.dtype)
    return (dx * factor).astype(x.dtype), d_scale, d_bias


_normalise.defvjp(_normalise_forward, _normalise_backward)


def fold(keys: Keys, index: ArrayLike) -> Keys:
    """Derives each example's key for one layer or one draw."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def dropout(x: Float[Array, "batch ..."], rate: float, keys: Keys) -> Float[Array, "batch ..."]:
    """Draws each example's mask from its own key, so that splitting the batch changes nothing."""
    if keys is None or not rate:
        return x
    chex.assert_equal_shape_prefix([x, keys], 1)
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)


def l2_normalize(x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
    """Returns float32 unit vectors. Zero stays zero, with a finite gradient."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)


def init_at_once(
    module: nn.Module, key: jax.Array, *inputs: Any, variance: float, out_first: bool = False
) -> Any:
    """Returns a module's first variables: uniform kernels, scales and variances of 1, else zeros.

    A kernel's variance is `variance` divided by its fan-in. All kernels come from one draw: with
    one for each, a deep network's `init` takes as long to compile as its step. `out_first` says
    that convolutions have their output channels first.
    """
    paths_and_shapes, tree = jax.tree.flatten_with_path(jax.eval_shape(module.init, key, *inputs))
    shapes = [(path[-1].key, x) for path, x in paths_and_shapes]
    total = sum(x.size for name, x in shapes if name == "kernel")
    draws = jax.random.uniform(key, (total,), minval=-1)
    used = 0
    leaves = []
    for name, x in shapes:
        if name == "kernel":
            out_axis = 0 if out_first and x.ndim == 4 else x.ndim - 1
            matrix = draws[used : used + x.size].reshape(-1, x.shape[out_axis])
            matrix *= math.sqrt(3 * variance / len(matrix))
            if out_axis == 0:
                matrix = matrix.T
            leaves.append(matrix.reshape(x.shape))
            used += x.size
        elif name in ("scale", "var"):
            leaves.append(jnp.ones(x.shape, x.dtype))
        else:
            leaves.append(jnp.zeros(x.shape, x.dtype))
    return jax.tree.unflatten(tree, leaves)
