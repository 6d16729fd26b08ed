"""Arrays that stay in their file until they are copied, so that a model is in memory only once."""

import math
import mmap
import tempfile
from collections.abc import Iterable
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

_PIECE_BYTES = 4 << 20
"""A copy keeps about this much of a file in memory at a time."""
_ALIGNMENT = 64
"""JAX's CPU devices use an array that starts at a multiple of this where it lies."""


class File(mmap.mmap):
    """A whole file as read-only memory. The system reads each page when it is first used."""

    @classmethod
    def of(cls, file: IO[bytes]) -> "File":
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an array with pages of its own, which the system gets back once it is freed."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE))


def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Fills `target`. If `source` lies in a `File`, that file's pages are let go piece by piece."""
    file = _file_of(source)
    if file is None or source.size <= 1:
        target[...] = source
        return
    outermost = np.argmax(np.where(np.array(source.shape) > 1, source.strides, -1))
    source, target = np.moveaxis(source, outermost, 0), np.moveaxis(target, outermost, 0)
    rows = max(1, _PIECE_BYTES // source[:1].nbytes)
    for start in range(0, len(source), rows):
        target[start : start + rows] = source[start : start + rows]
        file.madvise(mmap.MADV_DONTNEED)


def loaded(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Returns `x` in `dtype`, in memory and in order. It is copied only if it is not so yet."""
    x = np.asarray(x)
    is_ready = x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0
    if is_ready and x.dtype == dtype and _file_of(x) is None:
        return x
    result = empty(x.shape, dtype)
    copy(x, result)
    return result


def set_aside(arrays: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Moves named arrays into a temporary file as they come. It lasts as long as they do."""
    places = {}
    with tempfile.TemporaryFile() as file:
        for name, x in arrays:
            places[name] = x.shape, x.dtype, file.tell()
            file.write(np.ravel(x).view(np.uint8).data)
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        memory = File.of(file)
    return {
        name: np.ndarray(shape, dtype, memory, at) for name, (shape, dtype, at) in places.items()
    }


def _file_of(x: np.ndarray) -> File | None:
    owner: object = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, File) else None
