"""Some of the records of a source."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxmem.data import fingerprint
from jaxmem.data import source as records
from jaxmem.data.order import Blocks
from jaxmem.data.source import BadRecord, Example, Source


def subset(source: Source, keep: np.ndarray) -> "Subset":
    """Returns the records where `keep` is true."""
    sharded = hasattr(source, "blocks") and getattr(source, "locality", None)
    return ShardedSubset(source, keep) if sharded else Subset(source, keep)


class Subset:
    """The records of a source where `keep` is true. It pickles as one bit for each."""

    split: str
    """Set only if the records were chosen by `data.split`."""

    def __init__(self, source: Source, keep: np.ndarray) -> None:
        self.whole, self._bits, self._count = source, np.packbits(keep), int(keep.sum())
        self.class_names = getattr(source, "class_names", [])
        self.label_numbers = getattr(source, "label_numbers", [])

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """The place of each record in the `whole` source."""
        return np.flatnonzero(np.unpackbits(self._bits))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "indices"}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        return self.whole[int(self.indices[index])]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        return records.read(self.whole, [int(self.indices[index]) for index in indices])

    def record_name(self, index: int) -> str:
        return records.record_name(self.whole, int(self.indices[index]))

    def excerpts(self) -> Iterator[bytes]:
        yield self._bits.tobytes()
        yield from fingerprint.excerpts(self.whole)


class ShardedSubset(Subset):
    """A subset that is still trained on shard by shard."""

    def __init__(self, source: Any, keep: np.ndarray) -> None:
        super().__init__(source, keep)
        sizes = [int(keep[a:b].sum()) for a, b in itertools.pairwise(source.blocks.starts)]
        self.blocks = Blocks(sizes, source.blocks.resample, source.blocks.edition)
        self.locality = self.blocks.locality

    def expect(self, index: int) -> None:
        self.whole.expect(int(self.indices[index]))  # type: ignore[attr-defined]

    def record_at(self, seed: int, position: int) -> int:
        return self.blocks.record_at(seed, position)
