"""A digest of a source, by which a run that resumes notices that its data has been replaced."""

import hashlib
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from jaxmem.data import source as records
from jaxmem.data.source import BadRecord, Source

_RECORDS_SAMPLED, _READ_AT_ONCE = 64, 16
_FIELDS = ("image", "mask", "caption", "label")


@runtime_checkable
class Excerpted(Protocol):
    """A source that has a quicker or fuller sample of its content than a few records."""

    def excerpts(self) -> Iterator[bytes]:
        """Yields pieces of the content, which say nothing of where or when it was stored."""


def fingerprint(source: Source) -> str:
    """Returns a digest of the length and of a sample of the content, in its order.

    It is the same on every host, and after the data is copied, moved or touched. As it reads only
    a sample, an edit to a few examples among many may leave it as it was.
    """
    digest = hashlib.blake2b(str(len(source)).encode(), digest_size=16)
    for piece in excerpts(source):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()


def excerpts(source: Source) -> Iterator[bytes]:
    """Yields the source's own excerpts, or else some of its records."""
    return source.excerpts() if isinstance(source, Excerpted) else sampled_records(source)


def sampled_records(source: Source) -> Iterator[bytes]:
    """Yields the fields of evenly spaced records."""
    indices = evenly(len(source), _RECORDS_SAMPLED)
    for start in range(0, len(indices), _READ_AT_ONCE):
        for example in records.read(source, indices[start : start + _READ_AT_ONCE]):
            if isinstance(example, BadRecord):
                yield b""
                continue
            names = _FIELDS if "image" in example else sorted(example)
            yield from (_as_bytes(example.get(name)) for name in names)


def evenly(count: int, most: int) -> list[int]:
    """Returns up to `most` evenly spaced indices below `count`, with the first and the last."""
    if count <= most:
        return list(range(count))
    return [number * (count - 1) // (most - 1) for number in range(most)]


def _as_bytes(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, list | tuple):
        return b"\0".join(map(_as_bytes, value))
    array = np.asarray(value)
    return b"" if array.dtype.hasobject else array.tobytes()
