"""Bytes from a local disk or an object store, with the checks that every source needs."""

import collections
import contextlib
import errno
import glob
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from jaxmem.data import source as records
from jaxmem.data.source import BadRecord
from jaxmem.data.storage import buckets, outages
from jaxmem.errors import UserError

_T = TypeVar("_T")

IMAGE_SUFFIXES = (
    *("jpg", "png", "jpeg", "webp", "jpe", "jfif", "avif"),
    *("bmp", "gif", "tif", "tiff", "ppm", "pgm", "heic"),
)

_STORES = ("gs://", "s3://", "az://", "hf://")
_SMALLEST_RANGE = 2**16
_LARGEST_RANGE = 2**23
_RANGES_AT_ONCE = 4
_REQUESTS_AT_ONCE = 16
_FILES_SAMPLED = 16
_EXCERPT_BYTES = 2**14
_LARGEST_DESCRIPTION = 2**30
_ABOUT_THE_FILE = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ),
}
"""Any other error is a fault of the disk, the mount or the process, and may pass."""


class File(NamedTuple):
    """One version of a file: offsets into it hold only while `version` does."""

    path: str
    size: int
    version: str

    @classmethod
    def at(cls, path: str) -> "File":
        """Returns the version that is at a path now."""
        with _reported(path):
            if is_remote(path):
                size, version, irregular = buckets.entry(path)
            else:
                status = _on_disk(os.stat, path)
                size = status.st_size
                version = str(status.st_mtime_ns)
                irregular = not stat.S_ISREG(status.st_mode)
        if irregular:
            raise UserError(f"{path} is not a regular file. Save the data to one.")
        return cls(path, size, version)

    @classmethod
    def all_at(cls, paths: Sequence[str]) -> list["File"]:
        """Like `at` for each path. A bucket's folder that holds many of them is listed instead."""
        wanted = set(filter(is_remote, paths))
        folders = collections.Counter(path.rpartition("/")[0] for path in wanted)
        crowded = [folder for folder, count in folders.items() if count > _REQUESTS_AT_ONCE]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            found = {
                path: cls(path, entry.size, entry.version)
                for listing in pool.map(buckets.children, crowded)
                for path, entry in listing.items()
                if path in wanted and not entry.is_folder
            }
            unlisted = [x for x in paths if x in wanted and x not in found]
            for start in range(0, len(unlisted), 4 * _REQUESTS_AT_ONCE):  # All may be missing.
                some = unlisted[start : start + 4 * _REQUESTS_AT_ONCE]
                found.update(zip(some, pool.map(cls.at, some), strict=True))
        return [found.get(path) or cls.at(path) for path in paths]

    def open(self) -> IO[bytes]:
        if is_remote(self.path):
            return io.BufferedReader(_RemoteStream(self))
        with _reported(self.path):
            return io.BufferedReader(_on_disk(_LocalStream, self.path))

    def read(self, start: int, size: int) -> bytes:
        """Returns a range of this version, in one request. It is shorter where the file ends."""
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        with _reported(self.path):
            if is_remote(self.path):
                return buckets.read_range(self.path, start, start + size, self.size, self.version)
            return _on_disk(self._read_local, self.path, start, size)

    def copy_to(self, out: IO[bytes]) -> None:
        """Writes all of this version to `out`, with a few large ranges under way at once."""
        coming: collections.deque[Future[bytes]] = collections.deque()
        with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
            for start in range(0, self.size, _LARGEST_RANGE):
                if len(coming) == _RANGES_AT_ONCE:
                    out.write(coming.popleft().result())
                coming.append(pool.submit(self.read, start, _LARGEST_RANGE))
            while coming:
                out.write(coming.popleft().result())

    def check_unchanged(self) -> None:
        if File.at(self.path) != self:
            raise _changed(self.path)

    def _read_local(self, path: str, start: int, size: int) -> bytes:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, start)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version):
            raise _changed(path)
        return _complete(data, size)


def is_remote(path: str) -> bool:
    return path.startswith(_STORES)


def absolute(path: str) -> str:
    """Returns a path that means the same in any working directory."""
    if is_remote(path):
        return path.rstrip("/")
    path = path.removeprefix("file://")
    if re.match(r"\w+://|pipe:", path):
        raise UserError(f"Cannot read {path}: use a local path, or one of {', '.join(_STORES)}.")
    return os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    return _mode(path) is not None


def is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path) or 0)


def matching(pattern: str) -> list[str]:
    """Returns the paths that match a pattern with `*`, sorted."""
    if is_remote(pattern):
        return sorted(buckets.matching(pattern))
    return sorted(glob.glob(pattern, recursive=True))


def is_hidden(name: str) -> bool:
    """Whether a relative path is a by-product of a desktop, such as `._a.jpg`."""
    parts = (part for part in name.split("/") if part not in (".", ".."))
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in parts)


def suffix(name: str) -> str:
    """Returns what follows the last dot, in lower case."""
    return os.path.splitext(name)[1][1:].lower()


def names_under(folder: str) -> list[str]:
    """Returns the sorted relative paths of all visible files, following links."""
    if not is_remote(folder):
        return sorted(_walk(folder, "", frozenset()))
    names = (path[len(folder) + 1 :] for path in buckets.descendants(folder))
    return sorted(name for name in names if name and not is_hidden(name))


def read_whole(path: str) -> bytes:
    """Returns the file of one record, or raises `BadRecord` if that file itself is at fault."""
    try:
        data, size = _read_up_to(path, records.MAX_RECORD_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        raise BadRecord("missing file", path) from None
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise BadRecord("unreadable file", f"{path}: {outages.cause(error)}") from None
    if size is None:
        raise BadRecord("not a file", path)
    if size == 0:
        raise BadRecord("empty file", path)
    check_size(size)
    return data


def read_if_present(path: str) -> bytes | None:
    """Returns a file that describes the data, in one request, or None if there is none."""
    with _reported(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        data, size = _read_up_to(path, _LARGEST_DESCRIPTION)
        if size and not data:
            raise UserError(f"{path} is too large to describe the data. Move it elsewhere.")
        return None if size is None else data
    return None


def excerpts(stored: Sequence[File]) -> Iterator[bytes]:
    """Yields the sizes of all the files, and the start, middle and end of some of them."""

    def excerpt(number: int) -> bytes:
        file = stored[number]
        last = max(file.size - _EXCERPT_BYTES, 0)
        starts = sorted({0, last // 2, last})
        return b"".join(file.read(start, _EXCERPT_BYTES) for start in starts)

    yield repr([file.size for file in stored]).encode()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        yield from pool.map(excerpt, records.evenly(len(stored), _FILES_SAMPLED))


def check_size(size: int) -> None:
    """Raises `BadRecord` if a record of this many bytes may not be read."""
    if size > records.MAX_RECORD_BYTES:
        raise BadRecord("record too large", f"{size:,} bytes, limit {records.MAX_RECORD_BYTES:,}")


class _RemoteStream(io.RawIOBase):
    """Reads ahead, and twice as far each time that the reader goes on where it was."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._held = memoryview(b"")
        self._held_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._held_start < len(self._held):
            self._fetch(len(buffer))
        offset = self._position - self._held_start
        part = self._held[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fetch(self, wanted: int) -> None:
        size = max(wanted, _SMALLEST_RANGE)
        doubled = 2 * len(self._held)
        if 0 <= self._position - self._held_start < doubled:
            size = max(size, doubled)
        self._held = memoryview(self._file.read(self._position, min(size, _LARGEST_RANGE)))
        self._held_start = self._position


class _LocalStream(io.FileIO):
    """Treats a fault of the disk as an outage, which a parser would take for damaged data."""

    def readinto(self, buffer: Any) -> int | None:
        return _on_disk(lambda _: io.FileIO.readinto(self, buffer), str(self.name))

    def readall(self) -> bytes:
        def read_from(path: str, start: int) -> bytes:
            self.seek(start)
            return io.FileIO.readall(self)

        return _on_disk(read_from, str(self.name), self.tell())


def _on_disk(function: Callable[..., _T], path: str, *arguments: object) -> _T:
    """Returns `function(path, *arguments)`, after waiting out any fault of the disk."""
    return outages.retried(path, lambda: function(path, *arguments), _may_pass)


def _may_pass(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno not in _ABOUT_THE_FILE


@contextlib.contextmanager
def _reported(path: str) -> Iterator[None]:
    """Turns the errors of reading a file into a UserError that names it."""
    try:
        yield
    except buckets.Changed:
        raise _changed(path) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {outages.cause(error)}.") from None


def _changed(path: str) -> UserError:
    return UserError(f"{path} changed while it was in use. Start the command again.")


def _complete(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise OSError(errno.EIO, f"{len(data):,} bytes came instead of {size:,}")
    return data


def _mode(path: str) -> int | None:
    """Returns the kind of a file as `stat` codes it, or None if there is none."""
    if is_remote(path):
        with contextlib.suppress(FileNotFoundError):
            return stat.S_IFDIR if buckets.entry(path).is_folder else stat.S_IFREG
    else:
        with contextlib.suppress(OSError, ValueError):
            return _on_disk(os.stat, path).st_mode
    return None


def _read_up_to(path: str, limit: int) -> tuple[bytes, int | None]:
    """Returns the bytes of a file and its size.

    A file above `limit` gives no bytes. One that is not regular has the size None.
    """

    def read_local(path: str) -> tuple[bytes, int | None]:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return b"", None
        if not 0 < status.st_size <= limit:
            return b"", status.st_size
        with open(path, "rb") as stream:
            return _complete(stream.read(), status.st_size), status.st_size

    if is_remote(path):
        return buckets.read_object(path, limit)
    return _on_disk(read_local, path)


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link leads back to a folder above.
        return
    try:
        entries = _on_disk(lambda path: list(os.scandir(path)), folder)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {outages.cause(error)}.") from None
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if is_folder(entry.path):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})
        else:
            yield prefix + entry.name
