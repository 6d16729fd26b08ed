"""RandAugment (Cubuk et al., 2020), with the sixteen distortions and ranges of big_vision."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_GREY = (128, 128, 128)
_Distortion = Callable[[Image.Image, float, np.random.Generator], Image.Image]


def distort(
    pixels: np.ndarray, layers: int, magnitude: float, rng: np.random.Generator
) -> np.ndarray:
    """Applies `layers` random distortions to uint8 RGB. A magnitude of 10 is full strength."""
    image = Image.fromarray(pixels)
    for index in rng.integers(len(DISTORTIONS), size=layers):
        image = DISTORTIONS[index](image, magnitude / 10, rng)
    return np.asarray(image)


def _either_way(amount: float, rng: np.random.Generator) -> float:
    return amount if rng.random() < 0.5 else -amount


def _rotate(image: Image.Image, level: float, rng: np.random.Generator) -> Image.Image:
    return image.rotate(_either_way(30 * level, rng), fillcolor=_GREY)


def _affine(coefficient: int, full: float) -> _Distortion:
    """Returns the distortion that sets one of Pillow's six affine coefficients, up to ±`full`."""

    def distortion(image: Image.Image, level: float, rng: np.random.Generator) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[coefficient] = _either_way(full * level, rng)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_GREY)

    return distortion


def _enhance(kind: Any) -> _Distortion:
    return lambda image, level, rng: kind(image).enhance(0.1 + 1.8 * level)


def _posterize(image: Image.Image, level: float, rng: np.random.Generator) -> Image.Image:
    dropped = 8 - min(int(4 * level), 8)  # Pillow's `posterize` refuses to drop all eight bits.
    return image.point(lambda x: x >> dropped << dropped)


def _solarize_add(image: Image.Image, level: float, rng: np.random.Generator) -> Image.Image:
    return image.point(lambda x: min(x + int(110 * level), 255) if x < 128 else x)


def _cutout(image: Image.Image, level: float, rng: np.random.Generator) -> Image.Image:
    x = int(rng.integers(image.width))
    y = int(rng.integers(image.height))
    half = int(40 * level)
    image = image.copy()
    image.paste(_GREY, (x - half, y - half, x + half, y + half))
    return image


DISTORTIONS: tuple[_Distortion, ...] = (
    lambda image, level, rng: ImageOps.autocontrast(image),
    lambda image, level, rng: ImageOps.equalize(image),
    lambda image, level, rng: ImageOps.invert(image),
    lambda image, level, rng: ImageOps.solarize(image, int(256 * level)),
    _solarize_add,
    _posterize,
    _enhance(ImageEnhance.Color),
    _enhance(ImageEnhance.Contrast),
    _enhance(ImageEnhance.Brightness),
    _enhance(ImageEnhance.Sharpness),
    _rotate,
    _affine(1, 0.3),  # Shears.
    _affine(3, 0.3),
    _affine(2, 100),  # Shifts, in pixels.
    _affine(5, 100),
    _cutout,
)
