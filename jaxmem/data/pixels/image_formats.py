"""Opening an image file of any format that needs no outside program, within the size limits."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from jaxmem.data.source import BadRecord
from jaxmem.errors import UserError

MAX_PIXELS = 80_000_000
"""A larger image is refused from its header."""

_TOO_LARGE = f"image above {MAX_PIXELS:,} pixels"
_MAX_PNG_TEXT_MIB = 64

# Pillow would hand PostScript to an interpreter, also from inside IPTC. It only names the others.
_UNREAD_FORMATS = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_HOLDERS = {"exif", "xmp", "Raw profile type exif"}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class BadImageError(BadRecord, UserError):
    """An image that is not whole, or is too large. The loader skips it, as any BadRecord."""

    def __str__(self) -> str:
        return f"Cannot decode: {super().__str__()}."


def check_size(width: int, height: int) -> None:
    """Raises BadImageError if an image of this size may not be made."""
    if width * height > MAX_PIXELS:
        raise BadImageError(_TOO_LARGE, f"{width:,} × {height:,}")


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Gives the image with its header read. Any fault in the block becomes a BadImageError."""
    if not data:
        raise BadImageError("empty image")
    try:
        formats = _heif() if _is_heif(data) else _formats()
        image = Image.open(io.BytesIO(data), formats=formats)
        check_size(*image.size)
        yield image
    except (BadRecord, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        detail = ""
        if data.startswith(_TIFF_STARTS):
            detail = "a TIFF that is damaged, or has 64-bit samples, float colours or many bands"
        raise BadImageError("not an image in any known format", detail) from None
    except Image.DecompressionBombError:
        raise BadImageError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files.
        if "MAX_TEXT" in str(error):
            reason = f"PNG with more than {_MAX_PNG_TEXT_MIB} MiB of text or colour profile"
            raise BadImageError(reason, "save it without them") from None
        raise BadImageError("damaged image", str(error)) from None


def load_upright(image: Image.Image) -> int:
    """Decodes the pixels and sets them upright. Returns the EXIF orientation that they had."""
    orientation = 1
    if image.format == "TIFF":  # Pillow rotates it while loading.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        _mend_tiff(image)
    image.load()
    if not _ORIENTATION_HOLDERS.isdisjoint(image.info):
        with contextlib.suppress(Exception):  # Viewers ignore damaged metadata.
            orientation = image.getexif().get(ExifTags.Base.Orientation, orientation)
            ImageOps.exif_transpose(image, in_place=True)
    return orientation if orientation in range(2, 9) else 1


def _mend_tiff(image: Any) -> None:
    """Keeps Pillow from misreading deep samples."""
    tile = image.tile[0]
    bits = tiff_tag(image, ExifTags.Base.BitsPerSample) or ()
    if tile.codec_name == "libtiff":  # That library has put the bytes in this machine's order.
        raw_mode, *others = tile.args
        if raw_mode in ("F;32BF", "I;16BS", "I;32BS"):
            image.tile = [tile._replace(args=(raw_mode.replace("B", "N"), *others))]
    elif tiff_tag(image, ExifTags.Base.PlanarConfiguration) == 2 and bits[1:2] == (16,):
        raise BadImageError("TIFF of uncompressed 16-bit planes", "save it interleaved")


def is_deep_grey(image: Image.Image) -> bool:
    """Whether it has one channel, of other samples than unsigned bytes."""
    signed = tiff_tag(image, ExifTags.Base.SampleFormat) == (2,)
    return image.mode == "F" or image.mode.startswith("I") or (image.mode == "L" and signed)


def deep_greys(image: Image.Image) -> np.ndarray:
    """Returns the samples of a deep grey image with the sign that Pillow overlooks."""
    deep = np.asarray(image)
    if image.mode == "L":
        return deep.view(np.int8)
    if image.format == "FITS" and image.mode == "I;16":
        return deep.view(np.int16)
    if image.format == "TIFF" and image.mode == "I":
        unsigned = tiff_tag(image, ExifTags.Base.SampleFormat) in (None, (1,))
        return deep.view(np.uint32) if unsigned else deep
    return deep


def tiff_tag(image: Image.Image, tag: int) -> Any:
    """Returns a tag's value, or None if the image lacks it or is no TIFF."""
    return getattr(image, "tag_v2", {}).get(tag)


def has_deep_colours(image: ImageFile.ImageFile) -> bool:
    """Whether loading will drop the low bytes of 16-bit channels."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF", "PPM"):
        return False
    first = image.tile[0]
    return ";16" in str(first.args) or (first.codec_name, first.args) == ("ppm", ("RGB", 65535))


def deep_colours(data: bytes, high_bytes: np.ndarray) -> np.ndarray:
    """Returns 16-bit RGB. Pillow gives the low bytes if it reads in the other byte order."""

    def swapped(raw_mode: str) -> str:
        if raw_mode == "LA;16B":
            return "ARGB"
        return raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]

    with opened(data) as image:
        tiles: list[Any] = image.tile
        if image.format == "PPM":
            samples = np.frombuffer(data, ">u2", high_bytes.size, tiles[0].offset)
            return samples.reshape(high_bytes.shape)
        grey = tiles[0].args == "LA;16B"  # As ARGB, the low byte of its grey becomes red.
        for i, tile in enumerate(tiles):
            if isinstance(tile.args, str):
                tiles[i] = tile._replace(args=swapped(tile.args))
            else:
                raw_mode, *others = tile.args
                tiles[i] = tile._replace(args=(swapped(raw_mode), *others))
        load_upright(image)
        channels = 1 if grey else 3
        low_bytes = np.asarray(image)[..., :channels]
        return (high_bytes.astype(np.uint16) << 8) | low_bytes


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.preinit()  # The usual formats are then tried first.
    Image.init()
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_TEXT_MIB * 2**20)
    names = (name for name in Image.ID if name not in _UNREAD_FORMATS)
    # A format without a signature may take another's file for its own, so those come last.
    return tuple(sorted(names, key=lambda name: Image.OPEN[name][1] is None))


def _is_heif(data: bytes) -> bool:
    return data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[:64]


@functools.cache
def _heif() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        reason = "HEIC or HEIF image, which needs: pip install pillow-heif"
        raise BadImageError(reason) from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)
