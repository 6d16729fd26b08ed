"""A checksum of each record's image, the same in every kind of source, to find copies by."""

import contextlib
import hashlib
import io
import os
import zlib
from collections.abc import Sequence
from typing import IO

import numpy as np
import tqdm

from jaxmem.data.source import Source
from jaxmem.data.storage import files, index_cache
from jaxmem.data.views.subset import Subset

_MIDDLE_BYTES = 4096


def checksum(stream: IO[bytes], offset: int, size: int) -> int:
    """Returns a number that copies of an image share, from its size and its middle."""
    stream.seek(offset + max(size - _MIDDLE_BYTES, 0) // 2)
    return zlib.crc32(stream.read(min(size, _MIDDLE_BYTES)), size % 2**32)


def of_source(source: Source) -> np.ndarray:
    """Returns the checksum of each record's image. They are worked out once, and then cached."""
    if isinstance(source, Subset):
        return of_source(source.whole)[source.indices]
    known = source.image_checksums()
    if known is not None:
        return known
    paths = list(source.image_paths())
    key = hashlib.sha256(source.fingerprint().encode())
    for path in paths:
        key.update(ascii((path, _version(path))).encode())
    return index_cache.remembered(key.hexdigest(), lambda: _read(source, paths))


def _read(source: Source, paths: Sequence[str]) -> np.ndarray:
    """Works out the checksums, from the middle of a local file and from all of any other image."""
    found = np.zeros(len(source), np.uint32)
    unread = []
    with tqdm.tqdm(desc="Looking for copies", total=len(source), leave=False, delay=2) as progress:
        for index in range(len(source)):
            if paths and os.path.isfile(paths[index]):
                with contextlib.suppress(OSError), open(paths[index], "rb", buffering=0) as stream:
                    found[index] = checksum(stream, 0, os.fstat(stream.fileno()).st_size)
                    progress.update()
                    continue
            unread.append(index)
        for index, image in zip(unread, source.images(unread), strict=True):
            found[index] = checksum(io.BytesIO(image), 0, len(image)) if image else 0
            progress.update()
    return found


def _version(path: str) -> tuple[int, int] | None:
    """Returns a local file's size and time. To ask a bucket would take as long as to read it."""
    if not files.is_remote(path):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None
