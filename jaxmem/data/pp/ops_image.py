"""`pp` ops on images, with big_vision's names and arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmem.config import limits
from jaxmem.data.pixels import images, resampling
from jaxmem.data.pp import randaug
from jaxmem.data.pp.registry import Transform, register, require_size
from jaxmem.errors import UserError, unknown

Size = int | Sequence[int]

# Decoding a thumbnail is nearly all overhead, so thumbnails are kept: at most about 80 MiB.
_THUMBNAIL_BYTES = 1024
_THUMBNAILS_KEPT = 32_768
_HALVES: dict[str, Callable[[int], int]] = {
    "down": lambda spare: spare // 2,
    "even": lambda spare: round(spare / 2),
}


@register("decode", inkey="image")
def decode(
    channels: int = 3, precise: bool = False, in_range: Sequence[float] | None = None
) -> Transform:
    """Turns an encoded image into uint8 RGB. Decoding is always precise.

    `in_range` gives the values of black and of white in images of more than 8 bits.
    """
    if channels != 3:
        raise ValueError("channels must be 3. For one channel, add grayscale(False).")
    black_and_white = _checked_range(in_range)
    thumbnails: dict[bytes, np.ndarray] = {}

    def transform(data: bytes, rng: np.random.Generator) -> np.ndarray:
        if len(_encoded(data)) > _THUMBNAIL_BYTES:
            return images.decode(data, black_and_white)
        if data in thumbnails:
            return thumbnails[data]
        image = images.decode(data, black_and_white)
        if image.nbytes <= _THUMBNAIL_BYTES and len(thumbnails) < _THUMBNAILS_KEPT:
            thumbnails[data] = image
        return image

    return transform


def _checked_range(in_range: Sequence[float] | None) -> tuple[float, float] | None:
    match in_range:
        case None:
            return None
        case (int() | float() as low, int() | float() as high) if 0 < high - low < np.inf:
            return low, high
    raise ValueError(f"in_range is (black, white), such as (0, 4095), not {in_range!r}.")


@register("resize", inkey="image")
def resize(size: Size, method: str = "bilinear", antialias: bool = False) -> Transform:
    """Squashes to a square of side `size`, or to (height, width)."""
    sides = sides_of(size)
    _check_method(size, method)
    return lambda image, rng: resampling.resize(pixels_of(image), sides, method, antialias)


@register("resize_small", inkey="image")
def resize_small(smaller_size: int, method: str = "area", antialias: bool = False) -> Transform:
    """Scales so that the shorter side has this length.

    The other side is rounded, as in big_vision, or with `antialias` rounded down, as Hugging
    Face's processors do.
    """
    rounding: Callable[[float], int] = int if antialias else round
    return _resize_side(min, smaller_size, method, antialias, rounding)


@register("resize_long", inkey="image")
def resize_long(longer_size: int, method: str = "area", antialias: bool = True) -> Transform:
    """Scales so that the longer side has this length."""
    return _resize_side(max, longer_size, method, antialias, round)


def _resize_side(
    pick: Callable[[int, int], int],
    length: int,
    method: str,
    antialias: bool,
    rounding: Callable[[float], int],
) -> Transform:
    """Returns the transform that scales an image until the side that `pick` takes has `length`."""
    require_size("the size", length, limits.SIDE)
    _check_method(length, method)

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        old = pixels_of(image).shape[:2]
        height, width = (max(1, rounding(length * side / pick(*old))) for side in old)
        images.check_size(width, height)  # A sliver would grow without bound.
        return resampling.resize(image, (height, width), method, antialias)

    return transform


@register("resize_to_fit", inkey="image")
def resize_to_fit(
    size: Size, side: str = "longest", method: str = "bicubic", fill: int | Sequence[int] = 0
) -> Transform:
    """Scales an image without distorting it, and pads or crops it to `size`, as open_clip does.

    If the "longest" side is to fit, all of the image is kept, between bars of the colour `fill`.
    If the "shortest" is, the middle of it is kept.
    """
    sides = sides_of(size)
    _check_method(size, method)
    if side not in ("longest", "shortest"):
        raise unknown("side", side, ("longest", "shortest"))
    if np.shape(fill) not in ((), (3,)) or not np.isin(fill, range(256)).all():
        raise ValueError(f"fill is one whole number from 0 to 255, or three, not {fill!r}.")

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        old = pixels_of(image).shape[:2]
        ratios = np.divide(old, sides)
        ratio = ratios.max() if side == "longest" else ratios.min()
        height, width = (max(1, round(length / ratio)) for length in old)
        resized = resampling.resize(image, (height, width), method, antialias=True)
        if side == "shortest":
            return _crop(resized, sides, _HALVES["even"])
        padded = np.full((*sides, *image.shape[2:]), fill, image.dtype)
        top = (sides[0] - height) // 2
        left = (sides[1] - width) // 2
        padded[top : top + height, left : left + width] = resized
        return padded

    return transform


@register("central_crop", inkey="image")
def central_crop(crop_size: Size | None = None, rounding: str = "down") -> Transform:
    """Cuts out the middle: by default, the largest square.

    A margin that ends in half a pixel is rounded "down", or to an "even" number as in torchvision.
    """
    sides = None if crop_size is None else sides_of(crop_size)
    if rounding not in _HALVES:
        raise unknown("rounding", rounding, _HALVES)
    return lambda image, rng: _crop(image, sides, _HALVES[rounding])


@register("random_crop", inkey="image")
def random_crop(crop_size: Size) -> Transform:
    """Cuts out a box of this size at a random place."""
    sides = sides_of(crop_size)
    return lambda image, rng: _crop(image, sides, lambda spare: rng.integers(spare + 1))


def _crop(
    image: np.ndarray, sides: tuple[int, int] | None, offset: Callable[[int], int | np.integer]
) -> np.ndarray:
    """Cuts out a box. Along each axis, `offset` places it from the number of spare pixels."""
    height, width = pixels_of(image).shape[:2]
    shorter = min(height, width)
    h, w = sides or (shorter, shorter)
    if h > height or w > width:
        raise UserError(
            f"Cannot crop {h} × {w} from an image of {height} × {width}. In the pp string, put "
            f"resize_small({max(h, w)}) before the crop."
        )
    top = offset(height - h)
    left = offset(width - w)
    return image[top : top + h, left : left + w]


@register("inception_crop", inkey="image")
def inception_crop(
    size: Size | None = None,
    area_min: float = 5,
    area_max: float = 100,
    method: str = "bilinear",
    antialias: bool = False,
) -> Transform:
    """Resizes a random crop of this percentage of the area, with an aspect from 3:4 to 4:3."""
    box = _random_boxes(area_min, area_max, 3 / 4, 4 / 3)
    finish = _resize_if_sized(size, method, antialias)

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = pixels_of(image).shape[:2]
        left, top, right, bottom = box(height, width, rng)
        return finish(image[top:bottom, left:right], rng)

    return transform


@register("decode_jpeg_and_inception_crop", inkey="image")
def decode_jpeg_and_inception_crop(
    size: Size | None = None,
    area_min: float = 5,
    area_max: float = 100,
    ratio_min: float = 3 / 4,
    ratio_max: float = 4 / 3,
    method: str = "bilinear",
    antialias: bool = False,
    in_range: Sequence[float] | None = None,
) -> Transform:
    """Equals `decode|inception_crop` for any format, but copies only the crop's pixels."""
    black_and_white = _checked_range(in_range)
    box = _random_boxes(area_min, area_max, ratio_min, ratio_max)
    finish = _resize_if_sized(size, method, antialias)

    def transform(data: bytes, rng: np.random.Generator) -> np.ndarray:
        image = images.decode_to_pillow(_encoded(data), black_and_white)
        crop = image.crop(box(image.height, image.width, rng))
        return finish(np.asarray(crop), rng)

    return transform


def _resize_if_sized(size: Size | None, method: str, antialias: bool) -> Transform:
    if size is None:
        return lambda image, rng: image
    return resize(size, method, antialias)


def _random_boxes(
    area_min: float, area_max: float, ratio_min: float, ratio_max: float
) -> Callable[[int, int, np.random.Generator], tuple[int, int, int, int]]:
    """Returns the function that draws (left, top, right, bottom) for a height and a width."""
    if not 0 < area_min <= area_max <= 100:
        raise ValueError("area_min and area_max are percentages, with 0 < area_min <= area_max.")
    if not 0 < ratio_min <= ratio_max:
        raise ValueError("the ratios of width to height need 0 < ratio_min <= ratio_max.")

    def box(height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = height * width * rng.uniform(area_min / 100, area_max / 100)
            aspect = ratio_min * (ratio_max / ratio_min) ** rng.random()
            h = round((area / aspect) ** 0.5)
            w = round((area * aspect) ** 0.5)
            if 0 < h <= height and 0 < w <= width:
                top = int(rng.integers(height - h + 1))
                left = int(rng.integers(width - w + 1))
                break
        else:  # The largest central box with such an aspect.
            h = max(1, min(height, round(width / ratio_min)))
            w = max(1, min(width, round(height * ratio_max)))
            top, left = (height - h) // 2, (width - w) // 2
        return left, top, left + w, top + h

    return box


def sides_of(size: Size) -> tuple[int, int]:
    """Returns the height and width that a size stands for."""
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    match sides:
        case (int(height), int(width)) if 0 < height < limits.SIDE and 0 < width < limits.SIDE:
            return height, width
    raise ValueError(
        f"size is a positive integer or (height, width), below {limits.SIDE:,}, not {size!r}."
    )


def _check_method(size: Size, method: object) -> None:
    if isinstance(method, int):
        raise ValueError(f"write two sides as one argument: resize(({size}, {method})).")
    if method not in resampling.METHODS:
        raise unknown("method", method, resampling.METHODS)


@register("flip_lr", inkey="image")
def flip_lr() -> Transform:
    """Mirrors half of the images."""

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels = pixels_of(image)
        return pixels[:, ::-1] if rng.random() < 0.5 else pixels

    return transform


@register("randaug", inkey="image")
def rand_augment(num_layers: int = 2, magnitude: float = 10) -> Transform:
    """Applies `num_layers` of RandAugment's distortions."""
    if not (isinstance(num_layers, int) and 0 <= num_layers < 100 and 0 <= magnitude <= 30):
        raise ValueError("num_layers is a count below 100, and magnitude is from 0 to 30.")

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if pixels_of(image).dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError("The pp op randaug needs uint8 RGB. Put it before value_range.")
        return randaug.distort(image, num_layers, magnitude, rng)

    return transform


@register("grayscale", inkey="image")
def grayscale(keep_channels: bool = True) -> Transform:
    """Replaces RGB by its luma, in three channels or one."""

    def transform(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        luma = pixels_of(image) @ np.array([[0.299], [0.587], [0.114]], np.float32)
        if image.dtype.kind in "iu":
            luma = luma.round()
        return luma.astype(image.dtype).repeat(3 if keep_channels else 1, axis=-1)

    return transform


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
        share = (pixels_of(image).astype(np.float32) - in_min) / (in_max - in_min)
        if clip_values:
            share = share.clip(0, 1)
        return vmin + share * (vmax - vmin)

    return transform


@register("normalize", inkey="image", scales=True)
def normalize(mean: float | Sequence[float], std: float | Sequence[float]) -> Callable[[Any], Any]:
    """Gives (image - mean) / std, by channel. Constants for [0, 1] need `value_range(0, 1)`."""
    centre, spread = np.asarray(mean, np.float32), np.asarray(std, np.float32)
    if not (np.isfinite(centre).all() and (spread > 0).all()):
        raise ValueError(f"mean must be finite and std positive, not {mean!r} and {std!r}.")
    if any(x.shape not in ((), (1,), (3,)) for x in (centre, spread)):
        raise ValueError("mean and std are each one number, or three for red, green and blue.")
    return lambda image: (pixels_of(image).astype(np.float32) - centre) / spread


@register("vgg_value_range", inkey="image", scales=True)
def vgg_value_range(
    mean: Sequence[float] = (0.485 * 255, 0.456 * 255, 0.406 * 255),
    std: Sequence[float] = (0.229 * 255, 0.224 * 255, 0.225 * 255),
) -> Callable[[Any], Any]:
    """Normalises values from 0 to 255 with ImageNet's statistics."""
    return normalize(mean, std)


@register("clip_value_range", inkey="image", scales=True)
def clip_value_range() -> Callable[[Any], Any]:
    """Normalises values from 0 to 255 with CLIP's statistics."""
    mean = (0.48145466, 0.4578275, 0.40821073)
    std = (0.26862954, 0.26130258, 0.27577711)
    return normalize([255 * x for x in mean], [255 * x for x in std])


def _encoded(data: object) -> bytes:
    if not isinstance(data, bytes):
        raise UserError(f"The pp op decode needs an encoded image, not {type(data).__name__}.")
    return data


def pixels_of(image: Any) -> Any:
    """Returns an image unchanged, if it is an array of NumPy or of JAX."""
    if not hasattr(image, "ndim"):
        raise UserError(
            f"A pp op needs pixels, but got {type(image).__name__}. Put decode before it."
        )
    return image
