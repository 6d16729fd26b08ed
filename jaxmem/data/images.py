"""Decoding and resampling of images. Nothing else in jaxmem decodes one."""

import io

import numpy as np
from PIL import Image, ImageOps

from jaxmem.errors import UserError

RESIZE_METHODS = ("bilinear", "nearest", "bicubic")


class BadImageError(UserError):
    """Bytes that are not a whole image."""


def decode(data: bytes) -> np.ndarray:
    """Returns read-only uint8 RGB as a viewer shows it: upright, with transparency over white."""
    try:
        image = Image.open(io.BytesIO(data))
        image.load()
        if "exif" in image.info or "xmp" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Image.UnidentifiedImageError:
        raise BadImageError(f"{len(data)} bytes are not an image in any known format.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadImageError(f"Cannot decode an image: {error}") from None


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip at 255.
        deep = np.asarray(image)
        grey = (deep.clip(0, 65535) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def resize(image: np.ndarray, size: tuple[int, int], method: str, antialias: bool) -> np.ndarray:
    """Resamples (height, width, ...) to `size`, keeping the dtype.

    Without antialiasing this follows `tf.image.resize` and big_vision's truncating cast; with
    it, Pillow. Released weights expect one or the other.
    """
    if image.shape[:2] == size:
        return image
    if antialias and method != "nearest":
        return _resize_with_pillow(image, size, Image.Resampling[method.upper()])
    resized = image
    for axis, length in enumerate(size):
        centres = (np.arange(length) + 0.5) * image.shape[axis] / length
        if method == "nearest":
            resized = resized.take(centres.astype(int), axis)
        else:
            resized = _interpolate(resized, np.maximum(centres - 0.5, 0), axis)
    return resized.astype(image.dtype)


def _interpolate(image: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    below = places.astype(int)
    low, high = (image.take(i, axis, mode="clip").astype(np.float32) for i in (below, below + 1))
    weight = (places - below).astype(np.float32).reshape(-1, *[1] * (image.ndim - axis - 1))
    return low + (high - low) * weight


def _resize_with_pillow(
    image: np.ndarray, size: tuple[int, int], method: Image.Resampling
) -> np.ndarray:
    if image.ndim == 3 and (image.dtype != np.uint8 or image.shape[2] != 3):
        planes = [_resize_with_pillow(plane, size, method) for plane in np.moveaxis(image, 2, 0)]
        return np.stack(planes, axis=2)
    pixels = image if image.dtype == np.uint8 else image.astype(np.float32)
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], method), image.dtype)
