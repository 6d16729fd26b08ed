"""Resizing of pixel arrays, in TensorFlow's way and in Pillow's."""

import numpy as np
from PIL import Image

from jaxmem.data.pixels import images

METHODS = ("bilinear", "nearest", "bicubic", "area")

# Pillow has TensorFlow's pixels for none of these. Of 100 images of noise, with sides from 100 to
# 500, resized to 224 × 224, the closer of its `resize` and `transform` gave another result for:
#   nearest      3, in whole rows or columns, where a centre lies on the edge between two pixels
#   bilinear    90, by 1 of 255
#   bicubic    100, by up to 47
#   area       100, by up to 171


def resize(image: np.ndarray, size: tuple[int, int], method: str, antialias: bool) -> np.ndarray:
    """Resamples (height, width, ...) to `size`, keeping the dtype.

    Without antialiasing this follows `tf.image.resize` and big_vision's truncating cast; with
    it, Pillow. Released weights expect one or the other.
    """
    if image.shape[:2] == size:
        return image
    height, width = size
    images.check_size(width, height)
    if antialias and method in ("bilinear", "bicubic"):
        return _with_pillow(image, size, Image.Resampling[method.upper()])
    resized = image
    for axis, length in enumerate(size):
        centres = (np.arange(length) + 0.5) * image.shape[axis] / length
        if method == "nearest":
            resized = resized.take(centres.astype(int), axis)
        elif method == "bilinear":
            resized = _interpolate(resized, np.maximum(centres - 0.5, 0), axis)
        else:
            taps = _cubic_taps if method == "bicubic" else _area_taps
            resized = _weighted_mean(resized, *taps(centres, image.shape[axis]), axis)
    if method in ("bicubic", "area") and image.dtype.kind in "iu":
        # The margin keeps the cast from turning a flat 255, summed to 254.9999, into 254.
        resized = (resized + 1e-3).clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return resized.astype(image.dtype)


def _along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """Returns a vector in the shape that broadcasts along one axis of an image."""
    return values.astype(np.float32).reshape(-1, *[1] * (ndim - axis - 1))


def _interpolate(image: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    below = places.astype(int)
    low = image.take(below, axis, mode="clip").astype(np.float32)
    high = image.take(below + 1, axis, mode="clip").astype(np.float32)
    return low + (high - low) * _along(places - below, axis, image.ndim)


def _cubic_taps(centres: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the four nearest pixels, and the weights of Keys' kernel with a = -0.5."""
    pixels = np.floor(centres - 0.5).astype(int) + np.arange(-1, 3)[:, None]
    x = abs(pixels + 0.5 - centres)
    near = (1.5 * x - 2.5) * x * x + 1
    far = ((2.5 - 0.5 * x) * x - 4) * x + 2
    return pixels, np.where(x < 1, near, far)


def _area_taps(centres: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels under each new one, and how much of each it covers."""
    span = extent / len(centres)
    start, end = centres - span / 2, centres + span / 2
    pixels = start.astype(int) + np.arange(int(span) + 2)[:, None]
    return pixels, (np.minimum(pixels + 1, end) - np.maximum(pixels, start)).clip(0)


def _weighted_mean(
    image: np.ndarray, pixels: np.ndarray, weights: np.ndarray, axis: int
) -> np.ndarray:
    is_inside = (pixels >= 0) & (pixels < image.shape[axis])
    weights = np.where(is_inside, weights, 0)
    terms = (
        image.take(tap, axis, mode="clip") * _along(weight, axis, image.ndim)
        for tap, weight in zip(pixels, weights / weights.sum(0), strict=True)
    )
    return sum(terms, next(terms))


def _with_pillow(image: np.ndarray, size: tuple[int, int], method: Image.Resampling) -> np.ndarray:
    if image.ndim == 3 and (image.dtype != np.uint8 or image.shape[2] != 3):
        planes = [_with_pillow(plane, size, method) for plane in np.moveaxis(image, 2, 0)]
        return np.stack(planes, axis=2)
    pixels = image if image.dtype == np.uint8 else image.astype(np.float32)
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], method), image.dtype)
