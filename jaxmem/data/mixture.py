"""Several sources as one, written `a::b`."""

import collections
from collections.abc import Iterator, Sequence

from jaxmem.data import fingerprint
from jaxmem.data import source as records
from jaxmem.data.order import Blocks, Locality, record_at
from jaxmem.data.source import BadRecord, Example, Source
from jaxmem.errors import UserError

_WEIGHT_STEPS = 10**9
_PARTS_SAMPLED = 8


class Mixture:
    """The records of each part in turn. In training a part's share is its weight times its size.

    Without `weights`, all records are shuffled as one, which is quick with any number of parts.
    """

    def __init__(self, parts: Sequence[Source], weights: Sequence[float] | None = None) -> None:
        self._as_one, weights = weights is None, weights or [1] * len(parts)
        self._parts, self._blocks = list(parts), Blocks([len(part) for part in parts])
        self._shares = [
            round(weight / max(weights) * _WEIGHT_STEPS) * len(part)
            for weight, part in zip(weights, parts, strict=True)
        ]
        if len(self) and not any(self._shares):
            raise UserError("data.weights is zero for every source that has examples.")
        names = {tuple(getattr(part, "class_names", ())) for part in parts} - {()}
        if len(names) > 1:
            raise UserError("The sources joined by :: have different classes, so labels clash.")
        self.class_names = list(names.pop()) if names else []
        self.label_numbers = sorted({n for x in parts for n in getattr(x, "label_numbers", ())})
        self.locality = max(getattr(x, "locality", None) or Locality() for x in parts)
        self.remote = any(getattr(part, "remote", False) for part in parts)
        self._in_bulk = any(hasattr(part, "__getitems__") for part in parts)

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Example:
        part, place = self._locate(index)
        return self._parts[part][place]

    def __getitems__(self, indices: Sequence[int]) -> list[Example | BadRecord]:
        if not self._in_bulk:
            return records.read_singly(self, indices)
        located = [self._locate(index) for index in indices]
        wanted = collections.defaultdict(list)
        for part, place in located:
            wanted[part].append(place)
        got = {part: iter(records.read(self._parts[part], wanted[part])) for part in wanted}
        return [next(got[part]) for part, _ in located]

    def record_name(self, index: int) -> str:
        part, place = self._locate(index)
        return records.record_name(self._parts[part], place)

    def excerpts(self) -> Iterator[bytes]:
        yield repr(self._blocks.sizes).encode()
        for number in fingerprint.evenly(len(self._parts), _PARTS_SAMPLED):
            yield from fingerprint.excerpts(self._parts[number])

    def expect(self, index: int) -> None:
        part, place = self._locate(index)
        records.expect(self._parts[part], place)

    def record_at(self, seed: int, position: int) -> int:
        """Interleaves the streams of the parts evenly, so that every batch has the same blend."""
        if self._as_one:
            return record_at(range(len(self)), seed, position)  # type: ignore[arg-type]
        number, remaining = 0, sum(self._shares)
        while True:
            share = self._shares[number]
            taken = position * share // remaining
            if (position + 1) * share // remaining > taken:
                break
            number, position, remaining = number + 1, position - taken, remaining - share
        part, seed = self._parts[number], seed + (number << 32)
        lap, place = divmod(record_at(part, seed, taken, mixed=True), len(part))
        return lap * len(self) + self._blocks.starts[number] + place

    def _locate(self, index: int) -> tuple[int, int]:
        """An index past the end is of a later epoch, as in `Sharded`."""
        lap = max(index, 0) // max(len(self), 1)
        part, place = self._blocks.locate(index - lap * len(self))
        return part, lap * self._blocks.sizes[part] + place
