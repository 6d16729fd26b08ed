"""From samples of more than 8 bits to 8. Few files say which part of their range they use."""

import numpy as np

from jaxmem.data.notices import warn_once

Range = tuple[float, float]
"""The values of black and of white."""

_WHOLE_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_FLOAT_WHITES = (1, 255)
_OVERSHOOT = 0.05
"""Resampling leaves floats this far outside their range."""
_DARKEST = 1 / 32
"""A picture that stays below this share of a range is not in that range."""


def to_8_bits(deep: np.ndarray, in_range: Range | None, quiet: bool = False) -> np.ndarray:
    """Maps `in_range` to 0 to 255. Without it, guesses the range and, unless `quiet`, says so."""
    whole = deep.dtype.kind != "f"
    if not in_range:
        finite = deep if whole else deep[np.isfinite(deep)]
        in_range = _usual(finite, whole) or _occupied(finite)
        unsurprising = [(0, 65535)] if whole else [(0, 1), (0, 255)]
        if not quiet and in_range not in unsurprising:
            warn_once(
                "RANGE",
                "Images of more than 8 bits do not state their value range, so it is guessed for "
                f"each: {in_range[0]:g} to {in_range[1]:g} for the first. To scale all alike, set "
                "it in the pp string, as in decode(in_range=(0, 4095)).",
            )
    low, high = in_range
    if whole and low == 0 and high in _WHOLE_WHITES:
        return (deep.astype(np.int64).clip(0, high) * 256 // (high + 1)).astype(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (deep - float(low)) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _usual(values: np.ndarray, whole: bool) -> Range | None:
    """Returns the smallest of the usual ranges that holds the values, if they show in it."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    slack = 0 if whole else _OVERSHOOT
    whites = _WHOLE_WHITES if whole else _FLOAT_WHITES
    for white in whites:
        if -slack * white <= low and high <= (1 + slack) * white:
            return (0, white) if high >= _DARKEST * white or low == high else None
    return None


def _occupied(values: np.ndarray) -> Range:
    """Returns the least and greatest value, but for hot pixels and marks such as -9999."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return low - abs(low), high + abs(high)
    inner = values[(low < values) & (values < high)]
    if inner.size:
        start, end = np.quantile(inner, [0.001, 0.999], method="nearest").tolist()
        if 0 < end - start < (high - low) / 8:
            return start, end
    return low, high
