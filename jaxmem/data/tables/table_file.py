"""One table, read a row at a time through an index in the cache."""

import functools
import io
import json
import logging
from collections.abc import Iterator, Mapping
from typing import IO, Any

from jaxmem.data.storage import files, index_cache
from jaxmem.data.storage.files import File
from jaxmem.data.tables import columns, table_index, table_text
from jaxmem.data.tables.table_index import SPAN, Layout
from jaxmem.errors import UserError

_LENGTH_BYTES = 8


class TableFile:
    """Keeps nothing for each row, and no file open, so that there may be any number of them.

    The index holds the span of each row, then a summary in JSON, then the summary's length.
    """

    def __init__(self, file: File, data: Mapping[str, Any]) -> None:
        self.path, self.folder = file.path, file.path.rpartition("/")[0] or "/"
        options = data["image_key"], data["caption_key"], data["encoding"]
        self._index: File | _Held
        try:
            self._index = index_cache.copy_of(file, _write_index, *options)
        except UserError:  # A fault of the table is raised again here, but not one of the cache.
            _write_index(file, out := io.BytesIO(), *options)
            self._index = _Held(out.getvalue())
            _warn_of_cache()
        found, self.encoding, self.document, copied = self._summary()
        (delimiter, names, chosen, *rest), self._count, _, _, self.first_images = found
        self.layout = Layout(delimiter, tuple(names), columns.Columns(*chosen), *rest)
        self.text = table_text.as_utf8(file, self.encoding).file if copied else file

    def __len__(self) -> int:
        return self._count

    def row(self, index: int) -> dict[str, Any]:
        """Returns the cells of a row, or raises `BadRecord`."""
        offset, size, _ = self._span(index)
        files.check_size(size)
        return self.layout.parse(self.text.read(offset, size).decode())

    def row_name(self, index: int) -> str:
        return f"{self.path}, {'entry' if self.document else 'line'} {self._span(index)[2]}"

    def column(self, name: str) -> Iterator[str]:
        """Yields a column's text in each row."""
        return table_index.column(self.text, self.layout, name, self.path)

    def labels(self, edition: int) -> list[str]:
        """Returns the distinct labels. The first edition counts those of shifted rows too."""
        if not self.layout.columns.label:
            return []
        found = table_index.Scan(*self._summary()[0])
        return found.labels + found.strays if edition == 1 else found.labels

    def _summary(self) -> list[Any]:
        end = self._index.size - _LENGTH_BYTES
        length = int.from_bytes(self._index.read(end, _LENGTH_BYTES))
        return json.loads(self._index.read(end - length, length))

    def _span(self, index: int) -> tuple[int, ...]:
        return SPAN.unpack(self._index.read(index * SPAN.size, SPAN.size))


class _Held:
    """An index in memory, for a machine whose cache cannot be written."""

    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)

    def read(self, start: int, size: int) -> bytes:
        return self._content[start : start + size]


def _write_index(
    file: File, out: IO[bytes], image_key: str, caption_key: str, encoding: str
) -> None:
    text = table_text.as_utf8(file, encoding)
    layout = table_index.find_layout(text.file, image_key, caption_key, file.path)
    found = table_index.scan(text.file, layout, out, file.path)
    text.file.check_unchanged()
    summary = json.dumps([found, text.encoding, text.document, text.file != file]).encode()
    out.write(summary + len(summary).to_bytes(_LENGTH_BYTES))


@functools.cache
def _warn_of_cache() -> None:
    logging.getLogger(__name__).warning("Cannot keep indexes in the cache. Set XDG_CACHE_HOME.")
