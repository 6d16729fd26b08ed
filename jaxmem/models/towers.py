"""The image and text towers, in SigLIP's form and in CLIP's."""

import dataclasses
import math
from collections.abc import Sequence

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmem.errors import UserError
from jaxmem.models import patches
from jaxmem.models.layers import Keys, dropout, fold
from jaxmem.models.stacks import Gather
from jaxmem.models.transformer import Encoder, Inits, MAPHead, Tokens, Transformer

_normal = nn.initializers.normal
_TORCH_LINEAR = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size. Pixels beyond the last whole patch are dropped.

    A TPU convolves straight from the uint8 batch, and saves no copy of it. Elsewhere it is one
    matmul, which needs no workspace that a plan could not foresee.
    """

    spec: Transformer
    patch_size: tuple[int, int]
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, image: Float[Array, "batch height across channels"]) -> Tokens:
        n, height, across, channels = image.shape
        p, q = self.patch_size
        rows, columns = height // p, across // q
        width = self.spec.width
        dtype = self.spec.compute.dtype
        kernel = self.param("kernel", self.kernel_init, (p, q, channels, width))

        def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
            axes = "NHWC", "HWIO", "NHWC"
            y = lax.conv_general_dilated(x, kernel, (p, q), "VALID", dimension_numbers=axes)
            return y.reshape(n, rows * columns, width)

        def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
            x = x[:, : rows * p, : columns * q].reshape(n, rows, p, columns, -1).swapaxes(2, 3)
            return x.reshape(n, rows * columns, -1) @ kernel.reshape(-1, width)

        inputs = image.astype(dtype), kernel.astype(dtype)
        x = lax.platform_dependent(*inputs, tpu=convolve, default=multiply)
        if self.use_bias:
            x += self.param("bias", nn.initializers.zeros, (width,)).astype(dtype)
        return x


class ImageTower(nn.Module):
    """A vision transformer.

    Attributes:
        spec: Its blocks.
        patch_size: Height and width of a patch.
        pool_type: `map` (attention), `gap` (mean), `tok` (a class token), `0` (the first patch),
            or `tok_gap` (a class token beside the mean of the patches, which is twice as wide).
        out_dim: The width of a final projection, if there is one.
        clip: CLIP's form: a norm before the blocks, a position for the class token, no bias in
            the patch embedding or the projection, and open_clip's initial weights.
        patch_dropout: The share of each image's patches to drop in training.
        posemb_std: The initial spread of the position embeddings, if not the form's own.
        posemb: `learn`, or `sincos2d` for fixed waves.
        registers: The number of learned tokens that take part in attention, but not in pooling.
        final_norm: Where the last norm is: `before_pool`, `after_pool` or `none`.
        flexible_grid: For NaFlex, the rows and columns of learned positions, which are resized to
            each image's. The tower then takes lists of `patches`, of any length, and drops none.
    """

    spec: Transformer
    patch_size: tuple[int, int]
    pool_type: str = "map"
    out_dim: int | None = None
    clip: bool = False
    patch_dropout: float = 0.0
    posemb_std: float = 0.0
    posemb: str = "learn"
    registers: int = 0
    final_norm: str = "before_pool"
    flexible_grid: tuple[int, int] | None = None

    @nn.compact
    def __call__(
        self,
        image: Float[Array, "batch height across channels"],
        *,
        keys: Keys = None,
        gather: Gather = None,
    ) -> Float[Array, "batch out"]:
        chex.assert_rank(image, 4)
        spec = self.spec
        width = spec.width
        kernel_init = nn.linear.default_kernel_init
        if self.clip:
            kernel_init = _TORCH_LINEAR
            qkv = nn.initializers.variance_scaling(1 / 2, "fan_in", "uniform")
            inits = Inits(qkv, _TORCH_LINEAR, _TORCH_LINEAR, _TORCH_LINEAR, mlp_bias_std=0.0)
            spec = dataclasses.replace(spec, inits=inits)
        embedding = PatchEmbedding(
            spec, self.patch_size, use_bias=not self.clip, kernel_init=kernel_init, name="embedding"
        )
        lengths = None
        if self.flexible_grid:
            x, lengths = self._embed_patches(embedding, image, self.flexible_grid)
        else:
            x = self._embed_picture(embedding, image, keys)
        patch_count = x.shape[1]
        if self.registers:
            registers = self.param("registers", _normal(0.02), (1, self.registers, width))
            x = _prepend(registers, x)
        if self.pool_type in ("tok", "tok_gap"):
            token_init = _normal(width**-0.5) if self.clip else nn.initializers.zeros
            token = self.param("cls", token_init, (1, 1, width))
            if self.clip:
                token += self.param("cls_pos_embedding", token_init, (1, 1, width))
            x = _prepend(token, x)
        if self.clip:
            x = spec.norm("pre_norm")(x)
        x = dropout(x, spec.dropout, fold(keys, 1))
        encoder = Encoder(spec, final_norm=self.final_norm == "before_pool", name="Transformer")
        valid = None if lengths is None else lengths + (x.shape[1] - patch_count)
        x = encoder(x, valid, keys=fold(keys, 2), gather=gather)
        if self.registers and self.pool_type not in ("tok", "tok_gap"):
            x = x[:, self.registers :]
        if self.pool_type == "map":
            x = MAPHead(spec)(x, lengths)
        elif self.pool_type == "tok_gap":
            x = jnp.concatenate([x[:, 0], _mean(x[:, 1 + self.registers :], lengths)], axis=1)
        elif self.pool_type == "gap":
            x = _mean(x, lengths)
        else:
            x = x[:, 0]
        if self.final_norm == "after_pool":
            x = spec.norm("pooled_norm")(x)
        return _project(x, self.out_dim, spec, self.clip)

    @nn.nowrap
    def _embed_picture(self, embedding: PatchEmbedding, image: jax.Array, keys: Keys) -> Tokens:
        x = embedding(image)
        if self.posemb == "sincos2d":
            grid = np.floor_divide(image.shape[1:3], self.patch_size).tolist()
            x += sincos2d(grid, self.spec.width).astype(x.dtype)
        else:
            x += self._positions(x.shape[1], x.dtype)
        if self.patch_dropout and keys is not None:
            x = _drop_patches(x, self.patch_dropout, fold(keys, 0))
        return x

    @nn.nowrap
    def _embed_patches(
        self, embedding: PatchEmbedding, listed: patches.Patches, grid: tuple[int, int]
    ) -> tuple[Tokens, Int[Array, " batch"]]:
        """Returns the tokens, and how many of each image's come before its padding."""
        n, count, marked_pixels, channels = listed.shape
        p, q = self.patch_size
        if marked_pixels != p * q + patches.MARKS:
            raise UserError(
                f"A NaFlex model takes patches, but got images of the shape {listed.shape[1:]}. "
                f"Resize with resize_to_patches(max_patches,{p}) in every pp string."
            )
        column = listed[:, :, : p * q].reshape(n, count * p, q, channels)  # One patch wide.
        x = embedding(column)
        table = self._positions(math.prod(grid), x.dtype).reshape(*grid, -1)
        grids = patches.read_grids(listed)
        # Its weights are made again for the backward pass, so that none wait for it.
        resize = jax.checkpoint(patches.resized_positions, static_argnums=(2,))
        return x + resize(table, grids, count), grids.lengths

    @nn.nowrap
    def _positions(self, count: int, dtype: DTypeLike) -> Float[Array, "1 count width"]:
        width = self.spec.width
        init = _normal(self.posemb_std or width**-0.5)
        return jnp.asarray(self.param("pos_embedding", init, (1, count, width)), dtype)


class TextTower(nn.Module):
    """A text transformer. It attends to padding, as the released models do.

    Attributes:
        spec: Its blocks.
        vocab_size: The number of token ids.
        pool_type: `last`, `first`, `mean`, or `eot`: at the highest id, which is the end token.
            `none` returns every token's state.
        out_dim: The width of a final projection, if there is one.
        clip: CLIP's form: causal attention, no bias in the projection, open_clip's initial weights.
        posemb_std: The initial spread of the position embeddings, if not the form's own.
    """

    spec: Transformer
    vocab_size: int
    pool_type: str = "last"
    out_dim: int | None = None
    clip: bool = False
    posemb_std: float = 0.0

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch tokens"], *, keys: Keys = None, gather: Gather = None
    ) -> Float[Array, "batch *kept out"]:
        chex.assert_rank(tokens, 2)
        spec = self.spec
        width = spec.width
        table_init = nn.linear.default_embed_init
        position_std = width**-0.5
        if self.clip:
            table_init = _normal(0.02)
            position_std = 0.01
            residual = _normal((2 * spec.depth * width) ** -0.5)
            inits = Inits(
                qkv=_normal(width**-0.5),
                attention_out=residual,
                mlp_in=_normal((2 * width) ** -0.5),
                mlp_out=residual,
                mlp_bias_std=0.0,
            )
            spec = dataclasses.replace(spec, causal=True, inits=inits)
        position_init = _normal(self.posemb_std or position_std)
        x = nn.Embed(self.vocab_size, width, embedding_init=table_init)(tokens)
        x += self.param("pos_embedding", position_init, (1, *x.shape[1:]))
        x = Encoder(spec, name="Encoder_0")(x, keys=keys, gather=gather)
        if self.pool_type == "eot":
            x = jnp.take_along_axis(x, tokens.argmax(axis=1)[:, None, None], axis=1)[:, 0]
        elif self.pool_type == "mean":
            x = x.mean(axis=1)
        elif self.pool_type == "last":
            x = x[:, -1]
        elif self.pool_type != "none":
            x = x[:, 0]
        return _project(x, self.out_dim, spec, self.clip)


def sincos2d(grid: Sequence[int], width: int) -> Float[np.ndarray, "patches width"]:
    """Returns [sin column, cos column, sin row, cos row], at rates from 1 down to 1/10,000."""
    rates = np.geomspace(1, 1e-4, width // 4)
    rows, columns = (x.reshape(-1, 1) * rates for x in np.indices(grid))
    return np.hstack([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)])


def _prepend(
    learned: Float[ArrayLike, "1 count width"], x: Tokens
) -> Float[Array, "batch all width"]:
    return jnp.concatenate([jnp.tile(jnp.asarray(learned, x.dtype), (len(x), 1, 1)), x], axis=1)


def _mean(x: Tokens, lengths: Int[Array, " batch"] | None) -> Float[Array, "batch width"]:
    if lengths is None:
        return x.mean(axis=1)
    return x.mean(axis=1, where=jnp.arange(x.shape[1])[:, None] < lengths[:, None, None])


def _drop_patches(x: Tokens, share: float, keys: Keys) -> Float[Array, "batch kept width"]:
    count = x.shape[1]
    kept = max(1, int(count * (1 - share)))
    order = jax.vmap(lambda key: jax.random.permutation(key, count))(keys)
    return jnp.take_along_axis(x, order[:, :kept, None], axis=1)


def _project(x: jax.Array, out_dim: int | None, spec: Transformer, clip: bool) -> jax.Array:
    if out_dim is None:
        return x
    init = _normal(spec.width**-0.5) if clip else nn.linear.default_kernel_init
    dtype = spec.compute.dtype
    return nn.Dense(out_dim, use_bias=not clip, dtype=dtype, kernel_init=init, name="head")(x)
