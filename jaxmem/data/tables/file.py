"""One table, read a row at a time through an index in the cache."""

import functools
import io
import json
import logging
from collections.abc import Iterator
from typing import IO, Any

from jaxmem.data.splits import Request
from jaxmem.data.storage import files, index_cache
from jaxmem.data.storage.files import File
from jaxmem.data.tables import columns, index, text
from jaxmem.data.tables.index import SPAN, Format, Span
from jaxmem.errors import UserError

_LENGTH_BYTES = 8


class TableFile:
    """Keeps nothing for each row, and no file open, so that there may be any number of them.

    The index holds the span of each row, then a summary in JSON, then the summary's length.

    Attributes:
        path: The table.
        folder: Where its relative image paths start.
        format: How its rows are written.
        text: The table as a local UTF-8 file with a row on each line.
        encoding: That of the original.
        document: Whether the original is one JSON object, as COCO's annotations are.
        first_images: The image cells of the first few rows.
    """

    def __init__(self, file: File, data: Request) -> None:
        self.path = file.path
        self.folder = file.path.rpartition("/")[0] or "/"
        self._index = _index_of(file, data)
        summary = self._summary()
        self._count: int = summary["rows"]
        self.first_images: list[str] = summary["first_images"]
        self.encoding: str = summary["encoding"]
        self.document: bool = summary["document"]
        stored = Format(*summary["format"])  # JSON has made lists of its tuples.
        chosen = columns.Columns(*stored.columns)
        self.format = stored._replace(names=tuple(stored.names), columns=chosen)
        self.text = text.as_utf8(file, self.encoding).file if summary["is_copied"] else file

    def __len__(self) -> int:
        return self._count

    def row(self, place: int) -> dict[str, Any]:
        """Returns the cells of a row, or raises `BadRecord`."""
        span = self._span(place)
        files.check_size(span.size)
        return self.format.parse(self.text.read(span.offset, span.size).decode())

    def row_name(self, place: int) -> str:
        return f"{self.path}, {'entry' if self.document else 'line'} {self._span(place).line}"

    def column(self, name: str) -> Iterator[str]:
        """Yields a column's text in each row."""
        return index.column(self.text, self.format, name, self.path)

    def labels(self) -> list[str]:
        """Returns the distinct cells of the label column."""
        return self._summary()["labels"] if self.format.columns.label else []

    def _summary(self) -> dict[str, Any]:
        end = self._index.size - _LENGTH_BYTES
        length = int.from_bytes(self._index.read(end, _LENGTH_BYTES))
        return json.loads(self._index.read(end - length, length))

    def _span(self, place: int) -> Span:
        return Span(*SPAN.unpack(self._index.read(place * SPAN.size, SPAN.size)))


class _InMemory:
    """An index in memory, for a machine whose cache cannot be written."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size = len(content)

    def read(self, start: int, size: int) -> bytes:
        return self._content[start : start + size]


def _index_of(file: File, data: Request) -> File | _InMemory:
    options = [data.image_key, data.caption_key, data.encoding]
    if data.negative_key:  # The options name the index in the cache.
        options.append(data.negative_key)
    try:
        return index_cache.copy_of(file, _write_index, *options)
    except UserError:  # A fault of the table is raised again here, but not one of the cache.
        out = io.BytesIO()
        _write_index(file, out, *options)
        _warn_of_cache()
        return _InMemory(out.getvalue())


def _write_index(
    file: File,
    out: IO[bytes],
    image_key: str,
    caption_key: str,
    encoding: str,
    negative_key: str = "",
) -> None:
    readable = text.as_utf8(file, encoding)
    form = index.find_format(readable.file, image_key, caption_key, file.path, negative_key)
    summary = index.scan(readable.file, form, out, file.path)._asdict()
    readable.file.check_unchanged()
    summary["encoding"] = readable.encoding
    summary["document"] = readable.document
    summary["is_copied"] = readable.file != file
    encoded = json.dumps(summary).encode()
    out.write(encoded + len(encoded).to_bytes(_LENGTH_BYTES))


@functools.cache
def _warn_of_cache() -> None:
    logging.getLogger(__name__).warning("Cannot keep indexes in the cache. Set XDG_CACHE_HOME.")
