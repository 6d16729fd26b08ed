"""`pp` ops on images, with big_vision's names and arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmem.data import images
from jaxmem.data.registry import Transform, register
from jaxmem.errors import UserError, unknown

# Decoding a thumbnail is nearly all overhead, so thumbnails are kept: at most about 80 MiB.
_THUMBNAIL_BYTES = 1024
_THUMBNAILS_KEPT = 32_768


@register("decode", inkey="image")
def decode() -> Transform:
    """Turns an encoded image into uint8 RGB."""
    thumbnails: dict[bytes, np.ndarray] = {}

    def transform(data: Any, rng: np.random.Generator) -> np.ndarray:
        if not isinstance(data, bytes):
            raise UserError(f"The pp op decode needs an encoded image, not {type(data).__name__}.")
        if len(data) > _THUMBNAIL_BYTES:
            return images.decode(data)
        if data in thumbnails:
            return thumbnails[data]
        image = images.decode(data)
        if image.nbytes <= _THUMBNAIL_BYTES and len(thumbnails) < _THUMBNAILS_KEPT:
            thumbnails[data] = image
        return image

    return transform


@register("resize", inkey="image")
def resize(
    size: int | Sequence[int], method: str = "bilinear", antialias: bool = False
) -> Transform:
    """Squashes to a square of side `size`, or to (height, width)."""
    sides = _resize_arguments(size, method, antialias)
    return lambda image, rng: images.resize(_pixels(image), sides, method, antialias)


@register("inception_crop", inkey="image")
def inception_crop(
    size: int | Sequence[int],
    area_min: float = 5,
    area_max: float = 100,
    method: str = "bilinear",
    antialias: bool = False,
) -> Transform:
    """Resizes a random crop of this percentage of the area, with an aspect from 3:4 to 4:3."""
    sides = _resize_arguments(size, method, antialias)
    if not 0 < area_min <= area_max <= 100:
        raise ValueError("area_min and area_max are percentages, with 0 < area_min <= area_max.")

    def transform(image: Any, rng: np.random.Generator) -> np.ndarray:
        height, width = _pixels(image).shape[:2]
        box = _random_box(height, width, area_min / 100, area_max / 100, rng)
        return images.resize(image[box], sides, method, antialias)

    return transform


def _random_box(
    height: int, width: int, least: float, most: float, rng: np.random.Generator
) -> tuple[slice, slice]:
    for _ in range(10):
        area, aspect = height * width * rng.uniform(least, most), (4 / 3) ** rng.uniform(-1, 1)
        h, w = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if 0 < h <= height and 0 < w <= width:
            top, left = rng.integers(height - h + 1), rng.integers(width - w + 1)
            break
    else:  # The largest central box with such an aspect.
        h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        top, left = (height - h) // 2, (width - w) // 2
    return slice(top, top + h), slice(left, left + w)


def _resize_arguments(size: int | Sequence[int], method: str, antialias: bool) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    match sides:
        case (int(height), int(width)) if min(height, width) > 0:
            pass
        case _:
            raise ValueError(f"size is a positive integer or (height, width), not {size!r}.")
    if isinstance(method, int):
        raise ValueError(f"write two sides as one argument: resize(({size}, {method})).")
    if method not in images.RESIZE_METHODS:
        raise unknown("method", method, images.RESIZE_METHODS)
    if method == "bicubic" and not antialias:
        raise ValueError('method="bicubic" needs antialias=True.')
    return height, width


@register("flip_lr", inkey="image")
def flip_lr() -> Transform:
    """Mirrors half of the images."""
    return lambda image, rng: _pixels(image)[:, :: -1 if rng.random() < 0.5 else 1]


@register("value_range", inkey="image", scales=True)
def value_range(
    vmin: float = -1,
    vmax: float = 1,
    in_min: float = 0,
    in_max: float = 255,
    clip_values: bool = False,
) -> Callable[[Any], Any]:
    """Maps [in_min, in_max] to [vmin, vmax]."""
    vmin, vmax, in_min, in_max = (float(x) for x in (vmin, vmax, in_min, in_max))
    if in_min == in_max:
        raise ValueError("in_min and in_max must differ.")

    def transform(image: Any) -> Any:
        share = (_pixels(image).astype(np.float32) - in_min) / (in_max - in_min)
        return vmin + (share.clip(0, 1) if clip_values else share) * (vmax - vmin)

    return transform


@register("normalize", inkey="image", scales=True)
def normalize(mean: float | Sequence[float], std: float | Sequence[float]) -> Callable[[Any], Any]:
    """Gives (image - mean) / std, by channel. Constants for [0, 1] need `value_range(0, 1)`."""
    centre, spread = np.asarray(mean, np.float32), np.asarray(std, np.float32)
    if not (np.isfinite(centre).all() and (spread > 0).all()):
        raise ValueError(f"mean must be finite and std positive, not {mean!r} and {std!r}.")
    if any(x.shape not in ((), (1,), (3,)) for x in (centre, spread)):
        raise ValueError("mean and std are each one number, or three for red, green and blue.")
    return lambda image: (_pixels(image).astype(np.float32) - centre) / spread


def _pixels(image: Any) -> Any:
    if not hasattr(image, "ndim"):
        raise UserError(
            f"A pp op needs pixels, but got {type(image).__name__}. Put decode before it."
        )
    return image
