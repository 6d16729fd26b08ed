"""A checksum of each record's image, the same in every kind of source, to find copies by."""

import contextlib
import hashlib
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Protocol, runtime_checkable

import numpy as np
import tqdm

from jaxmem.data import source as records
from jaxmem.data.fingerprint import fingerprint
from jaxmem.data.source import BadRecord, InFiles, Source
from jaxmem.data.storage import files, index_cache
from jaxmem.data.subset import Subset

_MIDDLE_BYTES = 4096
_READ_AT_ONCE = 64


@runtime_checkable
class Checksummed(Protocol):
    """A source that has the `checksum` of each image at hand."""

    def image_checksums(self) -> np.ndarray: ...


def checksum(stream: IO[bytes], offset: int, size: int) -> int:
    """Returns a number that copies of an image share, from its size and its middle."""
    stream.seek(offset + max(size - _MIDDLE_BYTES, 0) // 2)
    return zlib.crc32(stream.read(min(size, _MIDDLE_BYTES)), size % 2**32)


def of_source(source: Source) -> np.ndarray:
    """Returns the checksum of each record's image. They are worked out once, and then cached."""
    if isinstance(source, Subset):
        return of_source(source.whole)[source.indices]
    if isinstance(source, Checksummed):
        return source.image_checksums()
    paths = list(source.image_paths()) if isinstance(source, InFiles) else []
    key = hashlib.sha256(fingerprint(source).encode())
    for path in paths:
        key.update(ascii((path, _version(path))).encode())
    return index_cache.remembered(key.hexdigest(), lambda: _read(source, paths))


def images(source: Source, indices: Sequence[int]) -> Iterator[bytes | None]:
    """Yields the encoded image of each of these records, or None where there is none."""
    for start in range(0, len(indices), _READ_AT_ONCE):
        for example in records.read(source, indices[start : start + _READ_AT_ONCE]):
            image = None if isinstance(example, BadRecord) else example.get("image")
            yield image if isinstance(image, bytes) else None


def _read(source: Source, paths: Sequence[str]) -> np.ndarray:
    """Of a local file only the middle is read. Any other image is read whole."""
    found, unread = np.zeros(len(source), np.uint32), []
    with tqdm.tqdm(desc="Looking for copies", total=len(source), leave=False, delay=2) as progress:
        for index in range(len(source)):
            if paths and os.path.isfile(paths[index]):
                with contextlib.suppress(OSError), open(paths[index], "rb", buffering=0) as stream:
                    found[index] = checksum(stream, 0, os.fstat(stream.fileno()).st_size)
                    progress.update()
                    continue
            unread.append(index)
        for index, image in zip(unread, images(source, unread), strict=True):
            found[index] = checksum(io.BytesIO(image), 0, len(image)) if image else 0
            progress.update()
    return found


def _version(path: str) -> tuple[int, int] | None:
    """An image in a bucket has none, as to ask for it would take as long as to read the image."""
    if not files.is_remote(path):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None
