"""Objects and folders in buckets. Each request ends in an answer, a UserError, or an outage.

Only a 404 is `FileNotFoundError`. That rules out fsspec's `exists`, `isdir` and `glob`, which
answer some faults with "nothing there".
"""

import fnmatch
import re
from collections.abc import Callable
from typing import TypeVar

from jaxmem.data.storage import clients, outages
from jaxmem.data.storage.clients import Client, Entry
from jaxmem.errors import UserError

_T = TypeVar("_T")

_OBJECT = re.compile(r"\w+://[^/]+/(?P<name>[^\r\n\0\ud800-\udfff]+)")
_LONGEST_NAME = 1024


class Changed(Exception):
    """An object is no longer the version that was asked for."""


def entry(path: str) -> Entry:
    """Describes an object or folder as it is now."""
    return _ask(path, lambda client: client.entry(path))


def children(folder: str) -> dict[str, Entry]:
    """Describes all that lies directly in a folder, by its whole path."""
    try:
        infos = _ask(folder, lambda client: client.fs.ls(folder, detail=True))
    except FileNotFoundError:
        return {}
    scheme = _scheme(folder)
    entries = {scheme + info["name"].strip("/"): Entry.from_info(info) for info in infos}
    entries.pop(folder, None)
    return entries


def descendants(folder: str, *, folders: bool = False) -> list[str]:
    """Returns the paths of all objects under a folder, and on request those of the folders."""
    try:
        names = _ask(folder, lambda client: client.fs.find(folder, withdirs=folders))
    except FileNotFoundError:
        return []
    scheme = _scheme(folder)
    paths = (scheme + name.lstrip("/") for name in names)
    return [path for path in paths if path.startswith(f"{folder}/")]


def matching(pattern: str) -> list[str]:
    """Returns the paths that match a glob pattern. Only folders that may hold one are listed."""
    from fsspec.utils import glob_translate

    scheme = _scheme(pattern)
    before_wildcard = re.split(r"[*?[]", pattern)[0]
    root = before_wildcard.rpartition("/")[0]
    if len(root) <= len(scheme):
        raise UserError(f"Cannot read {pattern}: write out the name of the bucket.")
    parts = pattern.removeprefix(f"{root}/").split("/")
    if "**" in parts:
        wanted = re.compile(glob_translate(pattern.removeprefix(scheme)))
        paths = descendants(root, folders=True)
        return [path for path in paths if wanted.match(path.removeprefix(scheme))]
    folders = [root]
    found: dict[str, Entry] = {}
    for part in parts:
        found = {
            path: child
            for folder in folders
            for path, child in children(folder).items()
            if fnmatch.fnmatchcase(path.rpartition("/")[2], part)
        }
        folders = [path for path, child in found.items() if child.is_folder]
    return list(found)


def read_range(path: str, start: int, end: int, size: int, version: str) -> bytes:
    """Returns a range that lies within this size and version of an object, or raises `Changed`."""

    def request(client: Client) -> bytes:
        reply = client.get(path, start, end, version)
        if reply.size not in (None, size) or reply.version not in (None, version):
            raise Changed
        return _complete(reply.data, end - start)

    return _ask(path, request)


def read_object(path: str, limit: int) -> tuple[bytes, int]:
    """Returns an object and its size, in one request. One above `limit` gives no bytes."""
    match = _OBJECT.fullmatch(path)
    if not match or len(match["name"].encode()) > _LONGEST_NAME:
        raise FileNotFoundError(path)  # No object has such a name, and a store would refuse it.

    def request(client: Client) -> tuple[bytes, int]:
        reply = client.get(path, 0, limit, None)
        size = len(reply.data) if reply.size is None else reply.size
        if size > limit:
            return b"", size
        return _complete(reply.data, size), size

    try:
        return _ask(path, request)
    except Changed:  # An empty object has no range to give.
        return b"", 0


def _ask(path: str, request: Callable[[Client], _T]) -> _T:
    """Returns the answer to a request, after any outage, or raises an error of ours."""
    client = clients.client_for(path)
    try:
        return outages.retried(path, lambda: request(client), _may_pass)
    except Exception as error:  # The clients have no error class in common.
        status = clients.status_of(error)
        if status == 404:
            raise FileNotFoundError(path) from None
        if status in (412, 416):
            raise Changed from None
        if not clients.is_refusal(error):
            raise
        raise UserError(
            f"Cannot read {path}: {outages.cause(error)}. Check the path, and that your "
            "credentials may read and list it."
        ) from None


def _may_pass(error: Exception) -> bool:
    return not (isinstance(error, Changed) or clients.is_refusal(error))


def _complete(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ConnectionError(f"{len(data):,} bytes came instead of {size:,}")
    return data


def _scheme(path: str) -> str:
    """Returns the start of a path, such as `gs://`."""
    return path.partition("://")[0] + "://"
