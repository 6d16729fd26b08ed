"""Whether two splits of a TFDS data set, such as `train[:90%]` and `train[80%:]`, overlap."""

import itertools
import math
import re
from typing import NamedTuple

from jaxmem.data.splits.names import ALL, kind

_SLICE = re.compile(r"(.+)\[(-?[\d_.]+%?)?:(-?[\d_.]+%?)?\]")
_NOMINAL_SIZE = 10**12
"""Slices in one unit can be compared without knowing the true size of their split."""


def overlap(first: str, second: str) -> bool:
    """Whether the splits are known to have an example in common."""
    return any(a.overlaps(b) for a in _slices(first) for b in _slices(second))


def leak(trained: str, scored: str) -> str | None:
    """Says why the split `scored` would by mistake score examples of `trained`, if it would.

    A sample of the training data, as in big_vision's `train[:2%]`, is no mistake.
    """
    if trained == scored:
        return None
    own = _slices(trained)
    for seen, asked in itertools.product(own, _slices(scored)):
        if not seen.overlaps(asked):
            continue
        is_test = kind(asked.split) in ("validation", "test")
        has_other_splits = {part.split for part in own} != {asked.split}
        if (is_test and has_other_splits) or not asked.is_sample_of(seen):
            return (
                f"The run trained on the split {trained!r}, which overlaps {scored!r}. Evaluate "
                "on a part that it left out, or train in a new workdir without that part."
            )
    return None


class _Slice(NamedTuple):
    """A part of a TFDS split, such as `train[:90%]`. The `units` of its ends are "%" or ""."""

    split: str
    start: float = 0
    stop: float = math.inf
    units: frozenset[str] = frozenset()

    def overlaps(self, other: "_Slice") -> bool:
        """Whether they share an example. It is false where only the split's size could tell."""
        if self.split != other.split and ALL not in (self.split, other.split):
            return False
        is_comparable = len(self.units | other.units) < 2
        return is_comparable and max(self.start, other.start) < min(self.stop, other.stop)

    def is_sample_of(self, other: "_Slice") -> bool:
        """Whether it is a whole split, starts where the other does, or lies well inside that."""
        is_whole = self.start == 0 and self.stop == math.inf
        is_inside = other.start <= self.start and self.stop <= other.stop
        return is_whole or self.start == other.start or (is_inside and self.stop < _NOMINAL_SIZE)


def _slices(split: str) -> list[_Slice]:
    def place(end: str) -> float:
        number = float(end.rstrip("%").replace("_", ""))
        if end.endswith("%"):
            number *= _NOMINAL_SIZE / 100
        return number + _NOMINAL_SIZE if number < 0 else number

    slices = []
    for part in split.replace(" ", "").split("+"):
        match = _SLICE.fullmatch(part)
        if not match:
            slices.append(_Slice(part))
            continue
        name, start, stop = match.groups()
        units = frozenset("%" if end.endswith("%") else "" for end in (start, stop) if end)
        slices.append(_Slice(name, place(start or "0"), place(stop) if stop else math.inf, units))
    return slices
