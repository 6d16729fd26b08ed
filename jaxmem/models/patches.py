"""NaFlex's input: images of any shape, each as a list of patches that is padded to one length.

The pp op `resize_to_patches` lists them row by row, and ends each patch with two pixels that are
marks. The first is white unless the patch is padding. The second is white beyond the first row.
So an image and its grid are one array, which is batched, scaled and offloaded like any other.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MARKS = 2
Patches = Float[Array, "batch patches marked_pixels channels"]


class Grids(NamedTuple):
    """For each image, the number of patches before its padding, and of those in one row."""

    lengths: Int[Array, " batch"]
    columns: Int[Array, " batch"]


def read_grids(patches: Patches) -> Grids:
    """Reads the marks, however they were scaled. Even arbitrary pixels give a usable grid."""
    marks = patches[:, :, -MARKS:, 0].astype(jnp.float32)
    white, black = marks[:, :1, :1], marks[:, :1, 1:]  # The first patch always has these.
    is_white = abs(marks - white) < abs(marks - black)
    counts = jnp.arange(1, patches.shape[1] + 1)
    lengths = jnp.where(is_white[:, :, 0], counts, 1).max(axis=1)
    columns = jnp.count_nonzero(~is_white[:, :, 1], axis=1)
    return Grids(lengths, columns)


def resized_positions(
    table: Float[Array, "rows columns width"], grids: Grids, count: int
) -> Float[Array, "batch count width"]:
    """Resizes the table to each image's grid, as PyTorch does bilinearly with antialiasing.

    It is one matmul, with a weight for each pair of a patch and an entry of the table.
    """
    table_rows, table_columns, width = table.shape
    lengths, columns = (x[:, None] for x in grids)
    rows = (lengths + columns - 1) // columns
    places = jnp.minimum(jnp.arange(count), lengths - 1)  # Padding repeats the last position.
    down = _weights(places // columns, rows, table_rows)
    across = _weights(places % columns, columns, table_columns)
    weights = (down[..., :, None] * across[..., None, :]).astype(table.dtype)
    return weights.reshape(len(lengths), count, -1) @ table.reshape(-1, width)


def _weights(
    places: Int[Array, "batch count"], new: Int[Array, "batch 1"], old: int
) -> Float[Array, "batch count old"]:
    """Returns the weights of a triangle around each place, which widens if the axis shrinks."""
    scale = old / new
    centres = (places + 0.5) * scale - 0.5
    distances = abs(centres[..., None] - jnp.arange(old)) / jnp.maximum(scale, 1)[..., None]
    weights = jnp.maximum(1 - distances, 0)
    return weights / weights.sum(axis=-1, keepdims=True)
