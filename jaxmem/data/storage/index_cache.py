"""What is worked out once for a data file, kept under `$XDG_CACHE_HOME/jaxmem/data`."""

import bz2
import contextlib
import functools
import gzip
import hashlib
import logging
import lzma
import os
import re
import secrets
import shutil
import time
import zipfile
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO, Any, Protocol

import filelock
import numpy as np

from jaxmem.data.storage.files import File
from jaxmem.errors import UserError
from jaxmem.runtime.devices import cache_folder

Index = dict[str, np.ndarray]

_FORMAT = 5
"""Raise this when the content of any index changes."""
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class Copier(Protocol):
    """What gives a local copy of a file, as a `Spool` does."""

    def local(self, file: File) -> File: ...


@functools.lru_cache(maxsize=64)
def index_of(
    file: File, build: Callable[..., Index], *options: Hashable, spool: Copier | None = None
) -> Index:
    """Returns `build(file, *options)` from memory, else from disk, else by calling it.

    A source holds only the `File`, so it pickles cheaply and each process loads what it reads.
    With a `spool`, the index is built from the copy there.
    """
    path = entry("data", file, build, options).with_suffix(".npz")
    stored = _load(path)
    if stored:
        return stored
    local = spool.local(file) if spool else file
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Writing fails too then, and says so.
            stack.enter_context(lock(path))
        stored = _load(path)  # Another process may have built it meanwhile.
        if stored:
            return stored
        index: dict[str, Any] = build(local, *options)
        local.check_unchanged()
        _store(path, index)
    return index


def remembered(digest: str, build: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns `build()`, or what it gave before. The `digest` covers all that it depends on."""
    path = cache_folder() / "data" / f"{digest[:32]}-{_FORMAT}.npz"
    stored = _load(path)
    if not stored:
        stored = {"array": build()}
        _store(path, stored)
    return stored["array"]


def copy_of(file: File, convert: Callable[..., object], *options: Hashable) -> File:
    """Returns a local file with what `convert(file, out, *options)` writes."""
    path = entry("data", file, convert, options)
    if not path.exists():
        try:
            _write(path, lambda out: convert(file, out, *options))
        except OSError as error:
            raise UserError(
                f"Cannot copy {file.path} into {path.parent}: {error}. "
                "XDG_CACHE_HOME chooses the folder."
            ) from None
    return File.at(str(path))


def uncompressed(file: File) -> File:
    """Returns the file, or a plain copy if it is compressed, as that allows no random access."""
    return copy_of(file, decompress) if is_compressed(file) else file


def is_compressed(file: File) -> bool:
    return bool(_opener(file))


def _opener(file: File) -> Callable[..., Any] | None:
    head = file.read(0, 8) if file.size else b""
    return next((opener for magic, opener in _COMPRESSED.items() if re.match(magic, head)), None)


def decompress(file: File, out: IO[bytes]) -> None:
    """Writes the content of a file that `is_compressed` to `out`."""
    opener = _opener(file)
    assert opener
    _warn_once("Compressed data is decompressed into the cache, which takes disk space.")
    try:
        with file.open() as raw, opener(raw) as stream:
            shutil.copyfileobj(stream, out)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{file.path} is damaged: {error}. Copy it again.") from None


def entry(
    folder: str, file: File, maker: Callable[..., object], options: tuple[Hashable, ...] = ()
) -> Path:
    """Returns where the cache keeps what `maker` makes of this version of the file."""
    key = ascii((_FORMAT, file, maker.__module__, maker.__name__, options))
    return cache_folder() / folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def lock(path: Path) -> filelock.BaseFileLock:
    """Lets one process make an entry while the others wait. Entries share 4,096 locks a folder."""
    return filelock.FileLock(cache_folder() / "locks" / f"{path.parent.name}-{path.name[:3]}")


def _load(path: Path) -> Index:
    """Returns a stored index, or an empty one if it is missing or damaged."""
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        path.open("rb") as stream,
        np.load(stream, allow_pickle=False) as stored,
    ):
        return dict(stored)
    return {}


def _store(path: Path, index: dict[str, Any]) -> None:
    try:
        _write(path, lambda out: np.savez(out, **index))
    except OSError as error:
        _warn_once(f"Cannot keep indexes in {path.parent} ({error.strerror}). Set XDG_CACHE_HOME.")


def _write(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Makes the file appear whole or not at all. Racing writers make identical files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as out:
            write(out)
        os.utime(draft, (time.time(), 0))  # Else a second writer would seem to have changed it.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
