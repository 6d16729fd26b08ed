"""`pp` ops that treat "image" and its "mask" of class indices alike."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxmem.config import limits
from jaxmem.data import (
    BadRecord,
    Example,
    Transform,
    check_mask_size,
    decode_labels,
    register_op,
    resize,
    sides_of,
)
from jaxmem.errors import UserError

IGNORED = 255
"""The label of pixels that count in no loss and no metric."""

_GREY = 128
_JPEG = b"\xff\xd8"


@register_op("decode_mask")
def decode_mask(
    num_classes: int,
    key: str = "mask",
    remap: Mapping[int, int] | None = None,
    palette: Sequence[Sequence[int]] | None = None,
    drawn_on: str | None = None,
) -> Transform:
    """Makes "mask", of uint8 class indices. A mask that is wrong makes its record a bad one.

    Args:
        num_classes: Labels must be below this, or 255 for pixels to ignore.
        key: The entry that holds the mask.
        remap: Labels to replace first, such as {255: 1} for black-and-white masks.
        palette: The colour of each label, for masks whose colours count and not their indices.
        drawn_on: Whether masks fit their images "upright", or as "stored" before EXIF turns them.
    """
    if not isinstance(num_classes, int) or not 0 < num_classes <= IGNORED:
        raise ValueError(f"num_classes is from 1 to {IGNORED}, not {num_classes!r}.")
    changes = dict(remap or {})
    if not all(isinstance(label, int) for pair in changes.items() for label in pair):
        raise ValueError(f"remap is like {{255: 1}}, not {remap!r}.")
    if palette is not None and not (
        np.shape(palette)[1:] == (3,) and np.isin(palette, range(256)).all()
    ):
        raise ValueError(f"palette is like [(0, 0, 0), (128, 0, 0)], not {palette!r}.")
    if drawn_on not in (None, "upright", "stored"):
        raise ValueError(f'drawn_on is "upright" or "stored", not {drawn_on!r}.')

    def transform(example: Example, rng: np.random.Generator) -> Example:
        if key not in example:
            raise UserError(
                f"decode_mask reads {key!r}, but the example has only {sorted(example)}. Set "
                "data.mask_path to the folder of masks, or name the entry with key=."
            )
        raw = example[key]
        image = _pixels(example.get("image"))
        if isinstance(raw, bytes):
            found = decode_labels(raw, image, drawn_on, palette)
            if raw.startswith(_JPEG) and 255 not in changes and (found == 255).any():
                raise BadRecord("JPEG mask whose white is no class", "give remap={255: 1}")
        else:
            found = np.atleast_3d(raw)[..., 0]
        mask = found.astype(np.int32)
        for old, new in changes.items():
            mask[found == old] = new
        check_mask_size(mask, image.shape[:2])
        wrong = (mask != IGNORED) & ((mask < 0) | (mask >= num_classes))
        if wrong.any():
            detail = f"{mask[wrong].max()}, with {num_classes} classes and {IGNORED} ignored"
            raise BadRecord("label outside the classes", detail)
        return example | {"mask": mask.astype(np.uint8)}

    return transform


@register_op("paired_rescale")
def paired_rescale(low: float = 0.5, high: float = 2.0, smaller_size: int = 0) -> Transform:
    """Scales by a random factor: the image as it is, or with a shorter side of `smaller_size`."""
    if not (0 < low <= high < 100 and 0 <= smaller_size * high < limits.SIDE):
        raise ValueError(
            f"it needs 0 < low <= high < 100, and 0 <= high * smaller_size < {limits.SIDE:,}."
        )

    def transform(example: Example, rng: np.random.Generator) -> Example:
        _, mask = _pair(example)
        shorter = min(mask.shape)
        return _scaled(example, rng.uniform(low, high) * (smaller_size or shorter) / shorter)

    return transform


@register_op("paired_crop")
def paired_crop(size: int | Sequence[int]) -> Transform:
    """Cuts out a random box. Where the image is smaller, the rest is grey and ignored."""
    sides = sides_of(size)

    def transform(example: Example, rng: np.random.Generator) -> Example:
        _, mask = _pair(example)
        spare = np.maximum(np.subtract(mask.shape, sides), 0)
        top, left = rng.integers(spare + 1)
        return _boxed(example, top, left, sides)

    return transform


@register_op("paired_fit")
def paired_fit(size: int | Sequence[int]) -> Transform:
    """For evaluation: shrinks an image that is larger than `size`, and pads it likewise."""
    sides = sides_of(size)

    def transform(example: Example, rng: np.random.Generator) -> Example:
        _, mask = _pair(example)
        factor = min(1, *np.divide(sides, mask.shape))
        return _boxed(_scaled(example, factor), 0, 0, sides)

    return transform


@register_op("paired_flip")
def paired_flip() -> Transform:
    """Mirrors half of the examples."""

    def transform(example: Example, rng: np.random.Generator) -> Example:
        image, mask = _pair(example)
        step = -1 if rng.random() < 0.5 else 1
        return example | {"image": image[:, ::step], "mask": mask[:, ::step]}

    return transform


def _pair(example: Example) -> tuple[np.ndarray, np.ndarray]:
    return _pixels(example.get("image")), _pixels(example.get("mask"))


def _pixels(entry: object) -> np.ndarray:
    if not isinstance(entry, np.ndarray):
        raise UserError("Ops on masks need pixels. Start the pp string with decode|decode_mask(N).")
    return entry


def _scaled(example: Example, factor: float) -> Example:
    image, mask = _pair(example)
    height, width = (max(1, round(factor * side)) for side in mask.shape)
    return example | {
        "image": resize(image, (height, width), "bilinear", antialias=True),
        "mask": resize(mask, (height, width), "nearest", antialias=False),
    }


def _boxed(example: Example, top: int, left: int, sides: tuple[int, int]) -> Example:
    height, width = sides

    def box(x: np.ndarray, fill: int) -> np.ndarray:
        part = x[top : top + height, left : left + width]
        whole = np.full((*sides, *x.shape[2:]), fill, x.dtype)
        whole[: part.shape[0], : part.shape[1]] = part
        return whole

    image, mask = _pair(example)
    if image.dtype != np.uint8:
        raise UserError("Crop or fit images and masks before value_range or normalize.")
    return example | {"image": box(image, _GREY), "mask": box(mask, IGNORED)}
