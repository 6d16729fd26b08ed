"""Local copies of the shards in use, for those that are remote or allow no random access.

All processes of a host share one folder, so each shard is fetched once. The copies that were read
longest ago make room for new ones.
"""

import atexit
import contextlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from jaxmem.data.order import shards_in_use
from jaxmem.data.storage import files, index_cache
from jaxmem.data.storage.files import File
from jaxmem.errors import UserError

Convert = Callable[[File, IO[bytes]], object]

ROOM = 16 * 2**30
"""The folder's size on a large disk, unless the shards that are in use at once need more."""
_CHECK_SECONDS = 5
"""A remote shard that is read from its copy is looked up again after this long."""
_COPIES_AHEAD = threading.Semaphore(8)
"""The copies that a process makes ahead of need at one time."""
_IN_USE: dict[str, int] = {}
"""How many copies each source of this process needs at one time."""
_EXITING = threading.Event()
_EXIT_SECONDS = 10


class Spool:
    """Gives plain local files in place of the shards of one source.

    Args:
        shards: Its files.
        convert: Writes what is to be read in place of a local file, if that is not itself.
    """

    def __init__(self, shards: Sequence[File], convert: Convert | None = None) -> None:
        first = shards[0].path if shards else ""
        self._name = first
        self._convert = convert
        copies_per_shard = 0
        if files.is_remote(first):
            copies_per_shard += 1
        if convert or first.endswith(("z", "bz2")):
            copies_per_shard += 1
        self._in_use = shards_in_use(len(shards)) * copies_per_shard
        self._next_check: dict[File, float] = {}
        self._coming: set[File] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_next_check": {}, "_coming": set()}

    def local(self, file: File) -> File:
        """Returns the file to read. Raises if the shard has been replaced."""
        if files.is_remote(file.path):
            if time.monotonic() > self._next_check.get(file, 0):
                file.check_unchanged()
                self._next_check[file] = time.monotonic() + _CHECK_SECONDS
            copy = self._copy(file, File.copy_to)
        else:
            file.check_unchanged()
            copy = file
        if self._convert:
            return self._copy(copy, self._convert, file.path)
        if index_cache.is_compressed(copy):
            return self._copy(copy, index_cache.decompress, file.path)
        return copy

    def expect(self, file: File) -> None:
        """Begins to make the copy. A fault is left for `local` to raise, when it matters."""

        def make() -> None:
            with _COPIES_AHEAD, contextlib.suppress(Exception):
                if not _EXITING.is_set():
                    self.local(file)
            self._coming.discard(file)

        if self._in_use and file not in self._coming:
            self._coming.add(file)
            threading.Thread(target=make, name=__name__, daemon=True).start()

    def _copy(self, file: File, convert: Convert, name: str = "") -> File:
        """Returns what `convert` makes of a file. Errors call it `name`, if it is itself a copy."""
        _IN_USE[self._name] = self._in_use
        path = index_cache.entry("spool", file, convert)
        try:
            with contextlib.suppress(FileNotFoundError):
                return _used(path)
            with index_cache.lock(path):
                if not path.exists():
                    _make_room(path.parent, file.size)
                    _write(path, lambda out: convert(file, out))
                return _used(path)
        except OSError as error:
            raise UserError(
                f"Cannot copy {name or file.path} into {path.parent}: {error}. "
                "XDG_CACHE_HOME chooses the folder."
            ) from None
        except UserError as error:
            raise UserError(str(error).replace(file.path, name or file.path)) from None


def _make_room(folder: Path, new_size: int) -> None:
    """Deletes the copies that were read longest ago, until one of this size fits."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = []
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process is at it too.
            status = path.stat()
            copies.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    needed = sum(_IN_USE.copy().values())
    available = shutil.disk_usage(folder).free + sum(size for _, size, _ in copies)
    room = min(ROOM, available // 2)
    taken = new_size
    count = 1  # The new copy.
    for _, size, path in sorted(copies, reverse=True):
        taken += size
        count += 1
        if taken > room and count > needed:
            path.unlink(missing_ok=True)


class _Draft(io.BufferedWriter):
    """A file whose writing is interrupted when Python exits."""

    def write(self, data: Any) -> int:
        if _EXITING.is_set():
            raise InterruptedError
        return super().write(data)


@atexit.register
def _stop_copying() -> None:
    """Python aborts if it exits while a thread is inside Arrow."""
    _EXITING.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == __name__:
            thread.join(max(0, deadline - time.monotonic()))


def _write(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Makes a copy appear whole. A killed process's draft is overwritten or deleted later."""
    draft = path.with_suffix(".part")
    with _Draft(io.FileIO(draft, "w")) as out:
        write(out)
    _used(draft)
    draft.replace(path)


def _used(path: Path) -> File:
    """Notes that a copy was read just now, and returns it. All copies have the same version."""
    os.utime(path, (time.time(), 0))
    return File(str(path), path.stat().st_size, "0")
