"""I-JEPA's encoder and predictor. Patch indices of -1 are padding, which nothing attends to."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmem.models import Encoder, Gather, Inits, PatchEmbedding, Transformer

_NORMAL = nn.initializers.normal(0.02)
INITS = Inits(_NORMAL, _NORMAL, _NORMAL, _NORMAL, mlp_bias_std=0.0)
_roll = jax.vmap(lambda tokens, by: jnp.roll(tokens, by, axis=0))


def sincos_positions(grid: tuple[int, int], width: int) -> Float[np.ndarray, "patches width"]:
    """Returns [sin column, cos column, sin row, cos row] for each patch, row by row."""
    frequencies = 10_000.0 ** -(np.arange(width // 4) / (width // 4))
    rows, columns = (x.reshape(-1, 1) * frequencies for x in np.indices(grid))
    return np.hstack(
        [np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)], dtype="float32"
    )


class PatchEncoder(nn.Module):
    """A vision transformer without a class token, on all patches or only those in `visible`."""

    spec: Transformer
    patch_size: tuple[int, int]

    @nn.compact
    def __call__(
        self,
        image: Float[Array, "batch height across channels"],
        positions: Float[Array, "patches width"],
        visible: Int[Array, "batch tokens"] | None = None,
        *,
        gather: Gather = None,
    ) -> Float[Array, "batch tokens width"]:
        x = PatchEmbedding(self.spec, self.patch_size, kernel_init=_NORMAL, name="embedding")(image)
        x += positions.astype(x.dtype)
        valid = None
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], axis=1)
            valid = (visible >= 0).sum(1)
        return Encoder(self.spec, name="Transformer")(x, valid, gather=gather)


class Predictor(nn.Module):
    """Predicts each target block from the context, in a sequence of its own.

    The block follows the context directly. So a long context and a large block, which never occur
    together, share one `length`, and all padding is at the end, where a fused kernel needs it.
    """

    spec: Transformer
    length: int

    @nn.compact
    def __call__(
        self,
        encoded: Float[Array, "batch context out"],
        positions: Float[Array, "patches width"],
        context: Int[Array, "batch context"],
        targets: Int[Array, "batch blocks target"],
        *,
        gather: Gather = None,
    ) -> Float[Array, "batch blocks target out"]:
        batch, blocks, size = targets.shape
        spec = self.spec
        dtype = spec.compute.dtype
        x = nn.Dense(spec.width, dtype=dtype, kernel_init=_NORMAL, name="embedding")(encoded)
        x = jnp.where(context[..., None] >= 0, x + positions[context].astype(dtype), 0)
        asked = self.param("mask_token", _NORMAL, (1, 1, spec.width)) + positions[targets]
        asked = jnp.where(targets[..., None] >= 0, asked.astype(dtype), 0)

        # A block starts at the sequence's end. Rolling it by the count of all real tokens brings it
        # directly behind the context, and rolling back finds it at the end again.
        valid = ((context >= 0).sum(1)[:, None] + (targets >= 0).sum(2)).reshape(-1)
        asked = asked.reshape(batch * blocks, size, -1)
        asked = jnp.pad(asked, [(0, 0), (self.length - size, 0), (0, 0)])
        x = jnp.pad(x, [(0, 0), (0, self.length - context.shape[1]), (0, 0)])
        x = x.repeat(blocks, axis=0) + _roll(asked, valid)
        x = Encoder(spec, name="Transformer")(x, valid, gather=gather)
        x = _roll(x, -valid)[:, -size:]
        x = nn.Dense(encoded.shape[-1], dtype=dtype, kernel_init=_NORMAL, name="head")(x)
        return x.reshape(batch, blocks, size, -1)
