"""What stands between a mask's pixels and its classes: compression, orientation and palettes."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from jaxmem.data.notices import warn_once
from jaxmem.data.source import BadRecord

Colour = tuple[int, ...]

BY_COLOUR = "list the classes' colours in decode_mask(N, palette=[(0, 0, 0), ...])"
_JPEG_BLOCK = 8

_first_indices: dict[Colour, int] = {}
_first_colours: dict[int, Colour] = {}


class MaskFile(bytes):
    """An encoded mask, with what its source knows of it.

    Attributes:
        usual_indices: The index that each colour has in most of the source's masks.
    """

    usual_indices: Mapping[Colour, int] = {}


def black_and_white(greys: np.ndarray, mask: Image.Image) -> np.ndarray:
    """Returns the 0 and 255 that a lossy mask was made from. No other values can be told apart."""
    drift = _drift(mask)
    if not drift and not np.ptp(greys):
        return greys
    white = greys > 127
    clean = np.where(white, 255, 0).astype(np.uint8)
    blocks = _blocks(greys, _JPEG_BLOCK)
    even = blocks[np.ptp(blocks, axis=1) == 0, 0]
    counts = np.bincount(even, minlength=256)
    other_areas = len(even) - counts[: 1 + drift].max() - counts[255 - drift :].max()
    edges = np.ptp(_blocks(clean, _JPEG_BLOCK), axis=1).astype(bool).sum()
    grey_spots = _blocks((greys > 48) & (greys < 208), _JPEG_BLOCK // 2).all(axis=1).any()
    faint = white.all() == white.any() and np.ptp(greys)
    if other_areas > edges / 10 or grey_spots or faint:
        raise BadRecord(
            "JPEG or other lossy mask that is not black and white",
            "compression has changed its classes; export it again as PNG",
        )
    return clean


def _drift(mask: Image.Image) -> int:
    """Returns how far the compression may have moved the value of an even block."""
    step = 32  # A guess, for a format that does not state its quantization.
    if isinstance(mask, JpegImageFile) and mask.quantization:
        first_table = next(iter(mask.quantization.values()))
        step = first_table[0]
    return 0 if step <= 8 else math.ceil(step / 16)


def _blocks(pixels: np.ndarray, side: int) -> np.ndarray:
    """Returns a row for each square of the grid."""
    padded = np.pad(pixels, [(0, -length % side) for length in pixels.shape], "edge")
    grid = padded.reshape(len(padded) // side, side, -1, side)
    return grid.swapaxes(1, 2).reshape(-1, side * side)


def following(
    labels: np.ndarray, orientation: int, sides: tuple[int, ...], drawn_before: bool
) -> np.ndarray:
    """Returns a mask that fits its image, which was set upright by an EXIF orientation.

    Args:
        labels: The mask as it is stored.
        orientation: The image's EXIF orientation, from 1 to 8.
        sides: The height and width of the upright image.
        drawn_before: Whether the mask is known to fit the stored image. Otherwise its shape tells.
    """
    if orientation == 1:
        return labels
    rotated = labels.T if orientation > 4 else labels
    if orientation in (3, 4, 7, 8):
        rotated = rotated[::-1]
    if orientation in (2, 3, 6, 7):
        rotated = rotated[:, ::-1]
    if drawn_before or (rotated.shape == sides and labels.shape != sides):
        return rotated
    if rotated.shape == sides and (rotated != labels).any():
        raise BadRecord(
            "mask that may or may not follow its image's EXIF orientation",
            'say which pixels it was drawn on: decode_mask(N, drawn_on="upright") or "stored"',
        )
    return labels


def by_colour(mask: Image.Image, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the place of each pixel's colour in `palette`."""
    pixels = np.asarray(mask.convert("RGB"))
    weights = np.array([2**16, 2**8, 1], np.int32)  # One number for each colour.
    codes = pixels @ weights
    known = np.array(palette) @ weights
    order = np.argsort(known, kind="stable")
    labels = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
    strange = known[labels] != codes
    if strange.any():
        colour = tuple(pixels[strange][0].tolist())
        raise BadRecord("mask with a colour that decode_mask's palette lacks", str(colour))
    return labels


def usual_indices(masks: Iterable[Image.Image]) -> dict[Colour, int]:
    """Returns the index that most of these masks give to each colour that they use."""
    counts = collections.Counter(pair for mask in masks for pair in _used(mask).items())
    return {colour: index for (index, colour), _ in reversed(counts.most_common())}


def check_palette(mask: Image.Image, usual: Mapping[Colour, int]) -> None:
    """Refuses a mask that numbers its colours unusually, and warns if it differs from any other."""
    colours = _colours(mask)
    for index, colour in _used(mask).items():
        if colours.get(usual.get(colour, index)) != colour:
            raise BadRecord(
                "mask whose palette differs from the others'",
                f"{colour} is index {index} here and {usual[colour]} elsewhere; {BY_COLOUR}",
            )
        first_index = _first_indices.setdefault(colour, index)
        first_colour = _first_colours.setdefault(index, colour)
        if first_colour != colour or colours.get(first_index) != colour:
            warn_once(
                "PALETTE",
                f"The masks' palettes differ: not all of them have {colour} at index {index}. The "
                f"indices are taken as the classes. If the colours are meant, {BY_COLOUR}.",
            )


def _colours(mask: Image.Image) -> dict[int, Colour]:
    """Returns the colour at each index of a mask's palette, if it has one."""
    if mask.mode != "P":
        return {}
    values = mask.getpalette() or []
    return dict(enumerate(zip(values[::3], values[1::3], values[2::3], strict=True)))


def _used(mask: Image.Image) -> dict[int, Colour]:
    colours = _colours(mask)
    counts = mask.histogram() if colours else []
    return {index: colour for index, colour in colours.items() if counts[index]}
