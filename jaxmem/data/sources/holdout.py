"""Splits one source in two by a hash of each record's image, whatever the seed."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmem.data import fingerprint, records
from jaxmem.data.records import BadRecord, Example, Source
from jaxmem.data.sources.order import Blocks

_READ_AT_ONCE = 256


def split(source: Source, share: float, *, heldout: bool) -> Source:
    """Returns about `share` of the images if `heldout`, else the rest.

    An image's side depends on nothing else, so it stays there when data is added or reordered.
    """
    known = source.image_hashes() if hasattr(source, "image_hashes") else hashes(_images(source))
    keep = (known / 2.0**64 < share) == heldout
    sharded = hasattr(source, "blocks") and getattr(source, "locality", None)
    return ShardedSubset(source, keep) if sharded else Subset(source, keep)


def hashes(images: Iterable[str | bytes]) -> np.ndarray:
    """Returns 64 bits for each name or content, the same in every process and release."""
    return np.fromiter(map(_hash, images), np.uint64)


class Subset:
    """The records of a source where `keep` is true. It pickles as one bit for each."""

    def __init__(self, source: Source, keep: np.ndarray) -> None:
        self._source, self._bits, self._count = source, np.packbits(keep), int(keep.sum())
        self.class_names = getattr(source, "class_names", [])
        self.label_numbers = getattr(source, "label_numbers", [])

    @functools.cached_property
    def _indices(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self._bits))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_indices"}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        return self._source[int(self._indices[index])]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        return records.read(self._source, [int(self._indices[index]) for index in indices])

    def record_name(self, index: int) -> str:
        return records.record_name(self._source, int(self._indices[index]))

    def excerpts(self) -> Iterator[bytes]:
        yield self._bits.tobytes()
        yield from fingerprint.excerpts(self._source)


class ShardedSubset(Subset):
    """A subset that is still trained on shard by shard."""

    def __init__(self, source: Any, keep: np.ndarray) -> None:
        super().__init__(source, keep)
        sizes = [int(keep[a:b].sum()) for a, b in itertools.pairwise(source.blocks.starts)]
        self.blocks = Blocks(sizes, source.blocks.resample, source.blocks.edition)
        self.locality = self.blocks.locality

    def expect(self, index: int) -> None:
        self._source.expect(int(self._indices[index]))  # type: ignore[attr-defined]

    def record_at(self, seed: int, position: int) -> int:
        return self.blocks.record_at(seed, position)


def _images(source: Source) -> Iterator[str | bytes]:
    for start in range(0, len(source), _READ_AT_ONCE):
        indices = range(start, min(start + _READ_AT_ONCE, len(source)))
        for index, example in zip(indices, records.read(source, indices), strict=True):
            image = None if isinstance(example, BadRecord) else example.get("image")
            yield image if isinstance(image, bytes) else str(index)


def _hash(name: str | bytes) -> int:
    data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
