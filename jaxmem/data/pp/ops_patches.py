"""The `pp` op of NaFlex, which keeps an image's aspect ratio within a budget of patches."""

import math

import numpy as np
from jaxtyping import Shaped

from jaxmem.config import limits
from jaxmem.data.pixels import resampling
from jaxmem.data.pp.ops_image import pixels_of
from jaxmem.data.pp.registry import Transform, register, require_size
from jaxmem.errors import unknown

NAME = "resize_to_patches"


@register(NAME, inkey="image")
def resize_to_patches(
    max_patches: int, patch_size: int = 16, method: str = "bilinear", antialias: bool = True
) -> Transform:
    """Scales an image to the largest grid of whole patches within a budget, and lists them.

    The result has the shape (max_patches, patch_size² + 2, 3), whatever the image's.
    `models.patches` describes it.
    """
    require_size("max_patches", max_patches, limits.WIDTH)
    require_size("patch_size", patch_size, limits.SIDE)
    if method not in resampling.METHODS:
        raise unknown("method", method, resampling.METHODS)

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = pixels_of(image).shape[:2]
        rows, columns = _grid(height, width, patch_size, max_patches)
        sides = rows * patch_size, columns * patch_size
        resized = resampling.resize(image, sides, method, antialias)
        return _listed(resized.reshape(rows, patch_size, columns, patch_size, -1), max_patches)

    return transform


def sizes(max_patches: int, patch_size: int = 16, *_: object, **__: object) -> tuple[int, int]:
    """Returns the budget and the patch size among the op's arguments."""
    return max_patches, patch_size


def _grid(height: int, width: int, patch_size: int, max_patches: int) -> tuple[int, int]:
    """Returns the rows and columns that `transformers` chooses. It enlarges at most 100 times.

    It bisects the scale, and which grid wins a near tie depends on these very bounds.
    """

    def grid_at(scale: float) -> tuple[int, int]:
        return math.ceil(height * scale / patch_size), math.ceil(width * scale / patch_size)

    fitting, too_large = 1e-6, 100.0
    while too_large - fitting >= 1e-5:
        scale = (fitting + too_large) / 2
        if math.prod(grid_at(scale)) <= max_patches:
            fitting = scale
        else:
            too_large = scale
    rows, columns = grid_at(fitting)
    return min(rows, max_patches), min(columns, max_patches)  # A sliver may fit at no scale.


def _listed(
    image: Shaped[np.ndarray, "rows side columns side channels"], max_patches: int
) -> Shaped[np.ndarray, "max_patches marked_pixels channels"]:
    rows, side, columns, _, channels = image.shape
    count = rows * columns
    patches = np.zeros((max_patches, side * side + 2, channels), image.dtype)
    patches[:count, :-2] = image.swapaxes(1, 2).reshape(count, -1, channels)
    patches[:count, -2] = 255
    patches[columns:, -1] = 255
    return patches
