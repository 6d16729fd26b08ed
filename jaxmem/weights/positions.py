"""Position embeddings for another resolution."""

import logging
import math

import numpy as np
from jaxtyping import Float


def fit_positions(
    positions: np.ndarray,
    old: tuple[int, int] | None,
    new: tuple[int, int],
    *,
    bicubic: bool = False,
    antialias: bool = False,
) -> np.ndarray:
    """Returns saved position embeddings for the grid `new`, interpolated if theirs is another.

    An unknown grid `old` is taken to be `new` if the count agrees, and else square. An array that
    does not fit its grid is returned as it is, for `names.fill` to report.
    """
    if positions.ndim != 3:
        return positions
    count = positions.shape[1]
    if old is None:
        side = math.isqrt(count)
        old = new if math.prod(new) == count else (side, side)
    if old == new or math.prod(old) != count:
        return positions
    logging.getLogger(__name__).info("Resizing the position embeddings from %s to %s.", old, new)
    return resize_grid(positions, old, new, bicubic=bicubic, antialias=antialias)


def resize_grid(
    positions: Float[np.ndarray, "1 patches width"],
    old: tuple[int, int],
    new: tuple[int, int],
    *,
    bicubic: bool = False,
    antialias: bool = False,
) -> Float[np.ndarray, "1 new_patches width"]:
    """Interpolates between grids of (rows, columns), like big_vision, or if `bicubic` PyTorch.

    `antialias` is PyTorch's option for `bicubic`, which timm and open_clip set.
    """
    grid = positions.astype(np.float32).reshape(*old, -1)
    cubic = _antialiased_cubic if antialias else _cubic
    interpolation = cubic if bicubic else _linear
    for axis in (0, 1):
        weights = interpolation(old[axis], new[axis])
        grid = np.moveaxis(np.tensordot(weights.astype(np.float32), grid, (1, axis)), 0, axis)
    return grid.reshape(1, new[0] * new[1], -1)


def _linear(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Returns the weights of a linear interpolation that leaves both ends where they are."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)))


def _cubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Returns the weights of Keys' cubic kernel at -0.75, with the edges repeated.

    Pillow and JAX have that kernel only at -0.5.
    """
    places = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.arange(-2, old + 2)
    d = np.minimum(np.abs(places[:, None] - taps), 2)
    weights = np.where(d < 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return weights @ np.eye(old)[taps.clip(0, old - 1)]


def _antialiased_cubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Returns the weights of Keys' cubic kernel at -0.5, which widens when the grid shrinks."""
    places = (np.arange(new) + 0.5) * old / new - 0.5
    d = np.minimum(np.abs(places[:, None] - np.arange(old)) / max(old / new, 1), 2)
    weights = np.where(d < 1, (1.5 * d - 2.5) * d**2 + 1, -0.5 * (d - 1) * (d - 2) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)
