"""The blocks of Stable Diffusion's networks. Their parameters have diffusers' names."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmem.models import Compute, LayerNorm, attend, recomputed

Map = Float[Array, "batch height across _channels"]


def dense(width: int, compute: Compute, name: str, bias: bool = True) -> nn.Dense:
    """Returns a dense layer, which also serves as a 1×1 convolution."""
    return nn.Dense(width, use_bias=bias, dtype=compute.dtype, name=name)


class Conv(nn.Module):
    """A 3×3 convolution whose kernel is [out, height, width, in].

    That is cuDNN's order. With Flax's, a step holds transposed copies of weights and gradients.
    """

    width: int
    compute: Compute
    stride: int = 1
    pad: tuple[int, int] = (1, 1)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        start = nn.initializers.lecun_uniform(in_axis=-1, out_axis=0)
        kernel = self.param("kernel", start, (self.width, 3, 3, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        x, kernel, bias = (y.astype(self.compute.dtype) for y in (x, kernel, bias))
        strides = self.stride, self.stride
        padding = self.pad, self.pad
        axes = "NHWC", "OHWI", "NHWC"
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=axes) + bias


def doubled(x: jax.Array) -> jax.Array:
    """Upsamples by nearest neighbours."""
    return x.repeat(2, axis=1).repeat(2, axis=2)


class GroupNorm(nn.Module):
    """Float32 statistics, then an optional SiLU. It saves only its input."""

    groups: int
    epsilon: float
    silu: bool = True

    @nn.compact
    def __call__(self, x: Map) -> Map:
        def group_mean(x: jax.Array) -> jax.Array:
            means = x.mean(axis=(1, 2)).reshape(len(x), self.groups, -1).mean(axis=2)
            return means.repeat(x.shape[-1] // self.groups, axis=1)[:, None, None]

        def normalise(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            y = x.astype(jnp.float32)
            y -= group_mean(y)
            y = y * (lax.rsqrt(group_mean(y * y) + self.epsilon) * scale) + bias
            return (jax.nn.silu(y) if self.silu else y).astype(x.dtype)

        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return recomputed(normalise)(x, scale, bias)


class Residual(nn.Module):
    """Two convolutions with the time added between them, on `x` joined with `skip`."""

    width: int
    groups: int
    epsilon: float
    compute: Compute

    @nn.compact
    def __call__(self, x: Map, time: jax.Array | None = None, skip: jax.Array | None = None) -> Map:
        norm = functools.partial(GroupNorm, self.groups, self.epsilon)
        if skip is not None:  # Joined inside the block, so that remat saves no copy of either.
            x = jnp.concatenate([x, skip], axis=-1)
        y = Conv(self.width, self.compute, name="conv1")(norm(name="norm1")(x))
        if time is not None:
            y += dense(self.width, self.compute, "time_emb_proj")(time)[:, None, None]
        y = Conv(self.width, self.compute, name="conv2")(norm(name="norm2")(y))
        if x.shape[-1] != self.width:
            x = dense(self.width, self.compute, "conv_shortcut")(x)
        return x + y


def attention(
    x: jax.Array, context: jax.Array, heads: int, compute: Compute, prefix: str, bias: bool = False
) -> jax.Array:
    """Attends from every place of the map `x` to `context`. Call it inside a compact method."""
    width = x.shape[-1]

    def project(name: str, y: jax.Array) -> jax.Array:
        y = dense(width, compute, f"{prefix}to_{name}", bias)(y)
        return y.reshape(len(x), -1, heads, width // heads)

    q, k, v = project("q", x), project("k", context), project("v", context)
    y = attend(q, k, v, implementation=compute.attention).reshape(x.shape)
    return dense(width, compute, f"{prefix}to_out.0")(y)


class CrossAttention(nn.Module):
    """Self-attention, attention to the text, and a gated MLP. Returns what is added to `x`."""

    heads: int
    groups: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Map, text: Float[Array, "batch tokens text_width"]) -> Map:
        width = x.shape[-1]
        compute = self.compute
        block = "transformer_blocks.0"

        def norm(x: jax.Array, number: int) -> jax.Array:
            return LayerNorm(1e-5, compute.dtype, name=f"{block}.norm{number}")(x)

        x = GroupNorm(self.groups, 1e-6, silu=False, name="norm")(x)
        x = dense(width, compute, "proj_in")(x)
        y = norm(x, 1)
        x += attention(y, y, self.heads, compute, f"{block}.attn1.")
        x += attention(norm(x, 2), text, self.heads, compute, f"{block}.attn2.")
        y = dense(8 * width, compute, f"{block}.ff.net.0.proj")(norm(x, 3))
        y = recomputed(_geglu)(y)
        x += dense(width, compute, f"{block}.ff.net.2")(y)
        return dense(width, compute, "proj_out")(x)


def _geglu(x: jax.Array) -> jax.Array:
    value, gate = jnp.split(x, 2, axis=-1)
    return value * jax.nn.gelu(gate, approximate=False)
