"""Some of the records of a source."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxmem.data.order import Blocks
from jaxmem.data.source import BadRecord, Example, Source


class Subset(Source):
    """The records of a source where `keep` is true. It pickles as one bit for each.

    If the `whole` source is trained on shard by shard, so is the subset.
    """

    reads_in_bulk = True

    def __init__(self, whole: Source, keep: np.ndarray) -> None:
        self.whole = whole
        self._bits = np.packbits(keep)
        self._count = int(keep.sum())
        self.class_names = whole.class_names
        self.templates = whole.templates
        self.label_numbers = whole.label_numbers
        self.remote = whole.remote
        if whole.blocks is not None and whole.locality is not None:
            spans = itertools.pairwise(whole.blocks.starts)
            sizes = [int(keep[start:stop].sum()) for start, stop in spans]
            self.blocks = Blocks(sizes, whole.blocks.resample)
            self.locality = self.blocks.locality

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

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        return self.whole.read([int(self.indices[index]) for index in indices])

    def expect(self, index: int) -> None:
        if self.blocks is not None:
            self.whole.expect(int(self.indices[index]))

    def record_name(self, index: int) -> str:
        return self.whole.record_name(int(self.indices[index]))

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        if self.blocks is not None:
            return self.blocks.record_at(seed, position)
        return super().record_at(seed, position, mixed=mixed)

    def excerpts(self) -> Iterator[bytes]:
        yield self._bits.tobytes()
        yield from self.whole.excerpts()

    def image_hashes(self) -> np.ndarray:
        return self.whole.image_hashes()[self.indices]
