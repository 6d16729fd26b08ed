"""Requests to object stores. Each ends in an answer, a UserError for a refusal, or an outage.

Only a 404 is `FileNotFoundError`. That rules out fsspec's `exists`, `isdir` and `glob`, which
answer some faults with "nothing there". Its `cat_file` hides the version and size that a reply
states, so Google Cloud Storage and S3 are read through their clients' own sessions.
"""

import asyncio
import contextlib
import fnmatch
import logging
import os
import re
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from etils.epath import backend

from jaxmem.data.storage import outages
from jaxmem.errors import UserError

_T = TypeVar("_T")

_EXTRAS = {"gs": "gcs", "s3": "s3"}
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "created")
_OBJECT = re.compile(r"\w+://[^/]+/[^\r\n\0\ud800-\udfff]+")
_LONGEST_NAME = 1024
_SILENCE_SECONDS = 30.0
_REFUSED_UNASKED = re.compile("Credential|Token|Profile|ParamValidation|NonRetryable")
"""In the class names of errors that a client raises without asking the store."""


class Entry(NamedTuple):
    """What a store says of a name."""

    size: int
    version: str
    is_folder: bool


class Changed(Exception):
    """An object is no longer the version that was asked for."""


class _Reply(NamedTuple):
    """Some bytes of an object. A size or version is None if the store does not state it."""

    data: bytes
    size: int | None = None
    version: str | None = None


def entry(path: str) -> Entry:
    """Describes an object or folder as it is now."""

    def request(store: Any) -> Entry:
        store.invalidate_cache(path)
        if _getter(store) is _get_gcs:  # Its `info` takes up to three requests, one a listing.
            with contextlib.suppress(FileNotFoundError):
                return _entry(_awaited(store, store._get_object(path.rstrip("/"))))
        return _entry(store.info(path))

    return _asked(path, request)


def children(folder: str) -> dict[str, Entry]:
    """Describes all that lies directly in a folder, by its whole path."""
    with contextlib.suppress(FileNotFoundError):
        found = _asked(folder, lambda store: store.ls(folder, detail=True))
        entries = {folder[:5] + info["name"].strip("/"): _entry(info) for info in found}
        return {path: x for path, x in entries.items() if path != folder}
    return {}


def descendants(folder: str, *, folders: bool = False) -> list[str]:
    """Returns the paths of all objects under a folder, and on request those of the folders."""
    with contextlib.suppress(FileNotFoundError):
        names = _asked(folder, lambda store: store.find(folder, withdirs=folders))
        paths = (folder[:5] + name.lstrip("/") for name in names)
        return [path for path in paths if path.startswith(f"{folder}/")]
    return []


def matching(pattern: str) -> list[str]:
    """Returns the paths that match a glob pattern. Only folders that may hold one are listed."""
    from fsspec.utils import glob_translate

    root = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    if len(root) <= 5:
        raise UserError(f"Cannot read {pattern}: write out the name of the bucket.")
    parts = pattern[len(root) + 1 :].split("/")
    if "**" in parts:
        wanted = re.compile(glob_translate(pattern[5:]))
        return [path for path in descendants(root, folders=True) if wanted.match(path[5:])]
    found = {root: Entry(0, "", True)}
    for part in parts:
        found = {
            path: child
            for folder, parent in found.items()
            if parent.is_folder
            for path, child in children(folder).items()
            if fnmatch.fnmatchcase(path.rpartition("/")[2], part)
        }
    return list(found)


def read_range(path: str, start: int, end: int, size: int, version: str) -> bytes:
    """Returns a range that lies within this size and version of an object, or raises `Changed`."""

    def request(store: Any) -> bytes:
        reply = _get(store, path, start, end, version)
        if reply.size not in (None, size) or reply.version not in (None, version):
            raise Changed
        return _complete(reply.data, end - start)

    return _asked(path, request)


def read_object(path: str, limit: int) -> tuple[bytes, int]:
    """Returns an object and its size, in one request. One above `limit` is left unread."""
    if not _OBJECT.fullmatch(path) or len(path.split("/", 3)[3].encode()) > _LONGEST_NAME:
        raise FileNotFoundError(path)  # No object has such a name, and a store would refuse it.

    def request(store: Any) -> tuple[bytes, int]:
        data, size, _ = _get(store, path, 0, limit, None)
        size = len(data) if size is None else size
        return (b"" if size > limit else _complete(data, size)), size

    try:
        return _asked(path, request)
    except Changed:  # An empty object has no range to give.
        return b"", 0


def _asked(path: str, request: Callable[[Any], _T]) -> _T:
    store = _store(path)
    try:
        return outages.retried(path, lambda: request(store), _may_pass)
    except Exception as error:  # The clients have no error class in common.
        if _status(error) == 404:
            raise FileNotFoundError(path) from None
        if _status(error) in (412, 416):
            raise Changed from None
        if not _is_refusal(error):
            raise
        raise UserError(
            f"Cannot read {path}: {outages.cause(error)}. Check the path, and that your "
            "credentials may read and list it."
        ) from None


def _status(error: Exception) -> int | None:
    """Returns the HTTP status behind an error of any client."""
    if isinstance(error, FileNotFoundError):  # With a local path, it is about credentials.
        return 401 if os.path.isabs(error.filename or "") else 404
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if str(error).startswith(("Bad Request", "Bucket is requester pays")):
        return 400
    codes = (getattr(x, name, None) for x in (error, response) for name in ("code", "status_code"))
    return next((code for code in codes if isinstance(code, int)), None)


def _is_refusal(error: Exception) -> bool:
    if status := _status(error):
        return 400 <= status < 500 and status not in (408, 429, 499)
    return bool(_REFUSED_UNASKED.search(type(error).__name__))


def _may_pass(error: Exception) -> bool:
    return not (isinstance(error, Changed) or _is_refusal(error))


def _complete(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ConnectionError(f"{len(data):,} bytes came instead of {size:,}")
    return data


def _entry(info: Mapping[str, Any]) -> Entry:
    version = str(next(filter(None, map(info.get, _VERSION_FIELDS)), "")).strip('"')
    return Entry(info["size"] or 0, version, info["type"] == "directory")


def _store(path: str) -> Any:
    """Returns the file system behind `epath`, with no memory of what it has listed."""
    try:
        store = backend.fsspec_backend.fs(path)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(path[:2])
        remedy = f" It needs pip install 'jaxmem[{extra}]'." if extra else ""
        raise UserError(f"Cannot read {path}: {outages.cause(error)}.{remedy}") from None
    if _getter(store) and store.dircache.use_listings_cache:
        store.dircache.use_listings_cache = False
        store.dircache.clear()
        # gcsfs logs a traceback for each error that it raises.
        logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    return store


def _get(store: Any, path: str, start: int, end: int, version: str | None) -> _Reply:
    """Asks for a range of one version. With no version, an object longer than it is not read."""
    if get := _getter(store):
        return _awaited(store, get(store, path, start, end, version))
    if version is None and (size := store.info(path)["size"]) > end:
        return _Reply(b"", size)
    data = store.cat_file(path, start=start, end=end)
    store.invalidate_cache(path)
    return _Reply(data, *_entry(store.info(path))[:2])


def _awaited(store: Any, request: Coroutine[Any, Any, _T]) -> _T:
    return asyncio.run_coroutine_threadsafe(request, store.loop).result()


def _getter(store: Any) -> Callable[..., Any] | None:
    return {"gcsfs": _get_gcs, "s3fs": _get_s3}.get(type(store).__module__.partition(".")[0])


async def _get_gcs(store: Any, path: str, start: int, end: int, version: str | None) -> _Reply:
    import aiohttp
    from gcsfs.retry import HttpError

    session = await store._set_session()
    async with session.get(
        store.url(path),
        params=store._get_params({"ifGenerationMatch": version}),
        headers=store._get_headers({"Range": f"bytes={start}-{end - 1}"}),
        timeout=aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS),
        auto_decompress=version is None,  # Offsets count the bytes as they are stored.
    ) as reply:
        if reply.status not in (200, 206):
            raise HttpError({"code": reply.status, "message": reply.reason or ""})
        size = _whole_size(reply.headers.get("Content-Range"), reply.content_length)
        if version is None and (size or 0) > end:
            return _Reply(b"", size)
        if version is None and reply.headers.get("Content-Encoding") == "gzip":
            size = None
        return _Reply(await reply.read(), size, reply.headers.get("x-goog-generation"))


async def _get_s3(store: Any, path: str, start: int, end: int, version: str | None) -> _Reply:
    bucket, key, _ = store.split_path(path)
    asked = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
    asked |= {"IfMatch": f'"{version}"'} if version else {}
    reply = await asyncio.wait_for(store._call_s3("get_object", **asked), _SILENCE_SECONDS)
    with contextlib.closing(reply["Body"]) as body:
        size = _whole_size(reply.get("ContentRange"), reply.get("ContentLength"))
        if version is None and (size or 0) > end:
            return _Reply(b"", size)
        return _Reply(await body.read(), size, reply.get("ETag", "").strip('"') or None)


def _whole_size(content_range: str | None, content_length: int | None) -> int | None:
    return int(content_range.rpartition("/")[2]) if content_range else content_length
