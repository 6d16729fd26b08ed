"""One request to an object store, through the public methods of its fsspec client.

fsspec's `cat_file` hides the version and size that a reply states, and checking them would take
a second request. So Google Cloud Storage and S3 are asked through `call` and `call_s3`.
`obstore` would do that too, but it does not read the profiles and logins in `~/.aws`.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmem.data.storage import outages
from jaxmem.errors import UserError

_SILENCE_SECONDS = 30.0
_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "created")
_REFUSED_UNASKED = re.compile("Credential|Token|Profile|ParamValidation|NonRetryable")
"""In the class names of errors that a client raises without asking the store."""


class Entry(NamedTuple):
    """What a store says of a name."""

    size: int
    version: str
    is_folder: bool

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "Entry":
        """Returns the entry for one of fsspec's descriptions."""
        versions = (info[field] for field in _VERSION_FIELDS if info.get(field))
        version = str(next(versions, "")).strip('"')
        return cls(info["size"] or 0, version, info["type"] == "directory")


class Reply(NamedTuple):
    """Some bytes of an object, with its whole size and its version where the store states them."""

    data: bytes
    size: int | None = None
    version: str | None = None


class Client:
    """A client for any store that fsspec knows. It takes two requests to read a range.

    Attributes:
        fs: The fsspec file system.
    """

    def __init__(self, scheme: str, **options: Any) -> None:
        import fsspec

        self.fs = fsspec.filesystem(scheme, **options)

    def entry(self, path: str) -> Entry:
        """Describes an object or folder as it is now."""
        self.fs.invalidate_cache(path)
        return Entry.from_info(self.fs.info(path))

    def get(self, path: str, start: int, end: int, version: str | None) -> Reply:
        """Returns a range of that version. With no version, a longer object may be left unread."""
        if version is None:
            size = self.fs.info(path)["size"]
            if size > end:
                return Reply(b"", size)
        data = self.fs.cat_file(path, start=start, end=end)
        entry = self.entry(path)
        return Reply(data, entry.size, entry.version)


class _Gcs(Client):
    def __init__(self) -> None:
        import aiohttp
        import fsspec

        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        super().__init__("gcs", use_listings_cache=False, requests_timeout=timeout)
        # Offsets count the bytes as they are stored, also where an object is encoded with gzip.
        session = {**self.fs.session_kwargs, "auto_decompress": False}
        self._as_stored = fsspec.filesystem("gcs", requests_timeout=timeout, session_kwargs=session)
        # gcsfs logs a traceback for each error that it raises.
        logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)

    def entry(self, path: str) -> Entry:
        bucket, key, _ = self.fs.split_path(path.rstrip("/"))
        if not key:
            return super().entry(path)
        try:  # `info` takes up to three requests for an object, one of them a listing.
            found = self.fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        except OSError as error:
            if status_of(error) in (403, 404) and self._is_folder(bucket, key):
                return Entry(0, "", is_folder=True)
            raise
        return Entry(int(found["size"]), found["generation"], is_folder=False)

    def _is_folder(self, bucket: str, key: str) -> bool:
        page = self.fs.call("GET", "b/{}/o", bucket, prefix=f"{key}/", maxResults=1, json_out=True)
        return bool(page.get("items") or page.get("nextPageToken"))

    def get(self, path: str, start: int, end: int, version: str | None) -> Reply:
        fs = self.fs if version is None else self._as_stored
        span = {"Range": f"bytes={start}-{end - 1}"}
        headers, data = fs.call("GET", fs.url(path), headers=span, ifGenerationMatch=version)
        content_range = headers.get("Content-Range")
        generation = headers.get("x-goog-generation")
        if not (content_range or generation):  # gcsfs lets the status 499 pass for an answer.
            raise ConnectionError("the reply holds no object")
        if version is None and headers.get("Content-Encoding") == "gzip":
            return Reply(data, None, generation)
        return Reply(data, _whole_size(content_range, data), generation)


class _S3(Client):
    def __init__(self) -> None:
        super().__init__("s3", use_listings_cache=False)

    def get(self, path: str, start: int, end: int, version: str | None) -> Reply:
        from fsspec.asyn import sync

        bucket, key, _ = self.fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
        if version:
            request["IfMatch"] = f'"{version}"'
        reply = self.fs.call_s3("get_object", timeout=_SILENCE_SECONDS, **request)

        async def read_body() -> bytes:
            with contextlib.closing(reply["Body"]) as body:
                return await body.read()

        data = sync(self.fs.loop, read_body)
        etag = reply.get("ETag", "").strip('"')
        return Reply(data, _whole_size(reply.get("ContentRange"), data), etag or None)


def client_for(path: str) -> Client:
    """Returns this process's client for the store that a path names."""
    scheme = path.partition("://")[0]
    try:
        return _client(scheme)
    except ImportError:
        raise UserError(f"{path} needs a package: pip install {_PACKAGES[scheme]}") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {outages.cause(error)}.") from None


@functools.cache
def _client(scheme: str) -> Client:
    if scheme == "gs":
        return _Gcs()
    if scheme == "s3":
        return _S3()
    return Client(scheme)


def status_of(error: Exception) -> int | None:
    """Returns the HTTP status behind an error of any client, if there is one."""
    if isinstance(error, FileNotFoundError):  # With a local path, it is about credentials.
        return 401 if os.path.isabs(error.filename or "") else 404
    if isinstance(error, FileExistsError):  # What gcsfs makes of a failed condition.
        return 412
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if str(error).startswith(("Bad Request", "Bucket is requester pays")):
        return 400
    codes = (getattr(x, name, None) for x in (error, response) for name in ("code", "status_code"))
    return next((code for code in codes if isinstance(code, int)), None)


def is_refusal(error: Exception) -> bool:
    """Whether asking again would bring the same error."""
    status = status_of(error)
    if status:
        return 400 <= status < 500 and status not in (408, 429, 499)
    return bool(_REFUSED_UNASKED.search(type(error).__name__))


def _whole_size(content_range: str | None, data: bytes) -> int:
    return int(content_range.rpartition("/")[2]) if content_range else len(data)
