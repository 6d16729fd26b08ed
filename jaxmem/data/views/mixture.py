"""Several sources as one, written `a::b`."""

import collections
from collections.abc import Iterator, Sequence

from jaxmem.data.order import Blocks, Locality
from jaxmem.data.source import BadRecord, Example, Source, evenly
from jaxmem.errors import UserError

_WEIGHT_STEPS = 10**9
_PARTS_SAMPLED = 8


class Mixture(Source):
    """The records of each part in turn. In training a part's share is its weight times its size.

    Without `weights`, all records are shuffled as one, which is quick with any number of parts.
    """

    reads_in_bulk = True

    def __init__(self, parts: Sequence[Source], weights: Sequence[float] | None = None) -> None:
        self._parts = list(parts)
        self._numbering = Blocks([len(part) for part in parts])
        self._shares = None if weights is None else _shares(parts, weights)
        self._has_bulk_parts = any(part.reads_in_bulk for part in parts)
        names = {tuple(part.class_names) for part in parts if part.class_names}
        if len(names) > 1:
            raise UserError("The sources joined by :: have different classes, so labels clash.")
        self.class_names = list(names.pop()) if names else []
        self.templates = list(dict.fromkeys(x for part in parts for x in part.templates))
        self.label_numbers = sorted({number for part in parts for number in part.label_numbers})
        self.locality = max(part.locality or Locality() for part in parts)
        self.remote = any(part.remote for part in parts)

    def __len__(self) -> int:
        return len(self._numbering)

    def __getitem__(self, index: int) -> Example:
        number, place = self._locate(index)
        return self._parts[number][place]

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        if not self._has_bulk_parts:
            return super().read(indices)
        located = [self._locate(index) for index in indices]
        wanted = collections.defaultdict(list)
        for number, place in located:
            wanted[number].append(place)
        found = {number: iter(self._parts[number].read(wanted[number])) for number in wanted}
        return [next(found[number]) for number, _ in located]

    def expect(self, index: int) -> None:
        number, place = self._locate(index)
        self._parts[number].expect(place)

    def record_name(self, index: int) -> str:
        number, place = self._locate(index)
        return self._parts[number].record_name(place)

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        """Interleaves the streams of the parts evenly, so that every batch has the same blend."""
        if self._shares is None:
            return super().record_at(seed, position)
        number, own_position = _interleaved(self._shares, position)
        part = self._parts[number]
        index = part.record_at(seed + (number << 32), own_position, mixed=True)
        lap, place = divmod(index, len(part))
        return lap * len(self) + self._numbering.starts[number] + place

    def excerpts(self) -> Iterator[bytes]:
        yield repr(self._numbering.sizes).encode()
        for number in evenly(len(self._parts), _PARTS_SAMPLED):
            yield from self._parts[number].excerpts()

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns a part's number and its own index. One past the end is of a later epoch."""
        lap = max(index, 0) // max(len(self), 1)
        number, place = self._numbering.locate(index - lap * len(self))
        return number, lap * self._numbering.sizes[number] + place


def _shares(parts: Sequence[Source], weights: Sequence[float]) -> list[int]:
    """Returns a whole number for each part, in proportion to its weight times its size."""
    shares = [
        round(weight / max(weights) * _WEIGHT_STEPS) * len(part)
        for weight, part in zip(weights, parts, strict=True)
    ]
    if any(map(len, parts)) and not any(shares):
        raise UserError("data.weights is zero for every source that has examples.")
    return shares


def _interleaved(shares: Sequence[int], position: int) -> tuple[int, int]:
    """Returns the part that gets a position, and how many positions it got before.

    The first part takes its share of all positions, the second its share of the rest, and so on.
    """
    number = 0
    remaining = sum(shares)
    while True:
        share = shares[number]
        taken = position * share // remaining
        if (position + 1) * share // remaining > taken:
            return number, taken
        number += 1
        position -= taken
        remaining -= share
