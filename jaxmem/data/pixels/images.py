"""Between image files and pixels. Nothing else in jaxmem decodes an image."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image

from jaxmem.data.pixels import image_formats, masks
from jaxmem.data.pixels.image_formats import BadImageError, load_upright, opened, tiff_tag
from jaxmem.data.pixels.image_formats import check_size as check_size
from jaxmem.data.pixels.pixel_ranges import Range, to_8_bits
from jaxmem.data.source import BadRecord

SUFFIXES = (
    *("jpg", "png", "jpeg", "webp", "jpe", "jfif", "avif", "bmp", "gif", "tif", "tiff", "ppm"),
    *("pgm", "heic", "heif", "hif", "jp2", "j2k", "j2c", "jpc", "jpf", "jpx", "mpo", "apng"),
    *("pnm", "pbm", "pfm", "qoi", "tga", "psd", "dib", "pcx", "dcx", "dds", "blp", "sgi", "rgb"),
    *("rgba", "ras", "fits", "ico", "icns", "cur", "xbm", "xpm", "im", "msp", "pxr", "ftc", "ftu"),
    *("avifs", "icb", "vda"),
)
"""The endings of image files, the preferred first. None that mostly means another file."""

UNREAD_SUFFIXES = {
    **dict.fromkeys(("svg", "svgz", "eps", "wmf", "emf"), "render the drawings as PNG"),
    **dict.fromkeys(("jxl", "jxr", "wdp", "bpg", "xcf"), "convert them to PNG or JPEG"),
    **dict.fromkeys(("dcm", "dicom", "nii"), "export the slices as 16-bit PNG"),
    **dict.fromkeys(("exr", "hdr"), "convert them to 8-bit PNG"),
    **dict.fromkeys(("svs", "ndpi", "czi", "nd2"), "export tiles of them as PNG or TIFF"),
    **dict.fromkeys(
        ("dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "raf", "orf", "rw2", "pef", "srw"),
        "develop the raw photos into JPEG",
    ),
}
"""The endings of pictures that cannot be decoded, each with its remedy."""

_ORIENTATION = "jaxmem_orientation"


class _Reoriented(np.ndarray):
    """Upright pixels that remember their file's EXIF orientation, for the sake of their mask."""

    orientation = 1


def decode(data: bytes, in_range: Range | None = None) -> np.ndarray:
    """Returns read-only uint8 RGB as a viewer shows it: upright, with transparency over white.

    Args:
        data: The file, whose content decides its format.
        in_range: Black and white in an image of more than 8 bits. By default they are guessed.
    """
    image = decode_to_pillow(data, in_range)
    if image.info[_ORIENTATION] == 1:
        return np.asarray(image)
    pixels = np.asarray(image).view(_Reoriented)
    pixels.orientation = image.info[_ORIENTATION]
    return pixels


def decode_to_pillow(
    data: bytes, in_range: Range | None = None, quiet: bool = False
) -> Image.Image:
    """Like `decode`, without the copy into an array. If `quiet`, it guesses without a warning."""
    with opened(data) as file:
        deep_colours = image_formats.has_deep_colours(file)
        orientation = load_upright(file)
        image: Image.Image = file
        if deep_colours:
            image = _scaled_colours(file, data, in_range, quiet)
        elif image_formats.is_deep_grey(file):
            image = _scaled_greys(file, in_range, quiet)
        image = _to_rgb(image)
    image.info[_ORIENTATION] = orientation
    return image


def decode_labels(
    data: bytes,
    image: np.ndarray | Image.Image | None = None,
    drawn_on: str | None = None,
    palette: Sequence[Sequence[int]] | None = None,
) -> np.ndarray:
    """Returns a mask's numbers: its palette indices, or its grey values.

    Args:
        data: The mask's file.
        image: Its image, as it was decoded. If EXIF rotated that, the mask may have to follow.
        drawn_on: "upright" or "stored": the image's pixels after that rotation, or before it.
            By default the mask's shape must tell.
        palette: The colour of each class, to go by colours instead.
    """
    with _opened_mask(data) as mask:
        has_own_orientation = load_upright(mask) != 1
    labels = masks.by_colour(mask, palette) if palette else _numbers(mask)
    if not palette:
        usual_indices = data.usual_indices if isinstance(data, masks.MaskFile) else {}
        masks.check_palette(mask, usual_indices)
        is_lossy_webp = mask.format == "WEBP" and data[12:16] == b"VP8 "
        if mask.format in ("JPEG", "MPO") or is_lossy_webp:
            labels = masks.black_and_white(labels, mask)
    if image is None or has_own_orientation or drawn_on == "upright":
        return labels
    if isinstance(image, Image.Image):
        orientation = image.info.get(_ORIENTATION, 1)
        sides = (image.height, image.width)
    else:
        orientation = image.orientation if isinstance(image, _Reoriented) else 1
        sides = image.shape[:2]
    return masks.following(labels, orientation, sides, drawn_on == "stored")


def usual_mask_indices(files: Iterable[bytes]) -> dict[masks.Colour, int]:
    """Returns the index that most of these masks give to each colour. Bad ones have no say."""

    def with_palettes() -> Iterator[Image.Image]:
        for data in files:
            with contextlib.suppress(BadRecord), opened(data) as mask:
                if mask.mode == "P":
                    mask.load()
                    yield mask

    return masks.usual_indices(with_palettes())


def encode_png(pixels: np.ndarray) -> bytes:
    """Returns the file of a grey or RGB picture whose values run from 0 to 255."""
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def check_mask_size(mask: np.ndarray, sides: tuple[int, ...]) -> None:
    """Raises BadImageError unless the mask has its image's height and width."""
    if mask.shape != sides:
        sizes = (f"{width} × {height}" for height, width in (mask.shape, sides))
        raise BadImageError("mask of another size than its image", " against ".join(sizes))


def silence_pillow() -> None:
    """Drops Pillow's warnings about sizes and metadata, which name no file, in this process."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


@contextlib.contextmanager
def _opened_mask(data: bytes) -> Iterator[Image.Image]:
    try:
        with opened(data) as mask:
            yield mask
    except BadImageError as fault:
        raise BadImageError(f"the mask: {fault.reason}", fault.detail) from None


def _numbers(mask: Image.Image) -> np.ndarray:
    labels = np.asarray(mask)
    if labels.ndim == 2:
        return labels
    channels = labels.shape[2]
    if channels > 2 and (labels[..., 1:3] != labels[..., :1]).any():
        remedy = f"save its class indices as a grey or palette PNG, or {masks.BY_COLOUR}"
        raise BadImageError("mask of colours", remedy)
    if channels in (2, 4) and np.ptp(labels[..., -1]) and not np.ptp(labels[..., 0]):
        raise BadImageError("mask in the alpha channel", "save it as a grey or palette PNG")
    return labels[..., 0]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _as_printed(image, image.info["icc_profile"])
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scaled_greys(image: Image.Image, in_range: Range | None, quiet: bool) -> Image.Image:
    """Scales integer and floating-point grey, which Pillow's conversion would only clip."""
    if tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,):
        in_range = in_range or (0, 4095)
    deep = image_formats.deep_greys(image)
    grey = to_8_bits(deep, in_range, quiet)
    if tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _scaled_colours(
    image: Image.Image, data: bytes, in_range: Range | None, quiet: bool
) -> Image.Image:
    """Scales 16-bit colours. Pillow keeps their high bytes, which suits only the full range."""
    pixels = np.array(image)
    if not in_range and pixels[..., :3].max() >= 64:  # Some value needs more than 14 bits.
        return image
    deep = image_formats.deep_colours(data, pixels[..., :3])
    pixels[..., :3] = to_8_bits(deep, in_range, quiet)
    if "transparency" in image.info:
        pixels[(deep == image.info["transparency"]).all(axis=-1)] = 255
    return Image.fromarray(pixels)


def _as_printed(image: Image.Image, profile: bytes) -> Image.Image:
    """Applies the profile of the inks, unless it is damaged."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError):
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")  # type: ignore[return-value]
    return image
