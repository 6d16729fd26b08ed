"""Works out how a CSV, TSV or JSON Lines file is written, and where each row starts."""

# Arrow's readers cannot do this. They give no offsets, so a row could not be read alone. Its CSV
# reader takes every later row into a quotation that is never closed, and its JSON reader refuses
# the whole file for one broken line, or for one caption that is a number.

import csv
import itertools
import json
import re
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from jaxmem.data import source as records
from jaxmem.data.source import BadRecord
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.data.tables import columns
from jaxmem.data.tables.table_text import ENCODING_HINT
from jaxmem.errors import UserError

SPAN = struct.Struct("<QII")
"""A row's offset, size and line."""

_HEADER_WITHIN_LINES = 30
_FIRST_IMAGES = 8
_JSON = json.JSONDecoder(strict=False)
_JSON_AS_WRITTEN = json.JSONDecoder(strict=False, parse_float=str, parse_int=str)
_COMMENTS = ("#", "//", "```")
_IMAGE_CELL = rf"\.(?:{'|'.join(files.IMAGE_SUFFIXES)})\"?\s*"
_PLAIN_TEXT = re.compile(rb'[^",\t;|\r\n ][^",\t;|\r\n]*')

csv.field_size_limit(2**31 - 1)  # A row's size is checked when it is read.


class Layout(NamedTuple):
    """How rows are written. JSON Lines has no `delimiter`."""

    delimiter: str
    names: tuple[str, ...]
    columns: columns.Columns
    header_lines: int
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True
        )

    def parse(self, text: str) -> dict[str, Any]:
        """Returns the row that `text` starts with, or raises `BadRecord`."""
        text = text.removeprefix("\ufeff")
        if not self.delimiter:
            return self._parse_json(text)
        cells = next(self.reader(re.findall(r"[^\n]*\n?", text.replace("\r\n", "\n"))))
        if any(cell.strip() for cell in cells[len(self.names) :]):
            raise BadRecord("more cells than columns", f"quote text that has {self.delimiter!r}")
        row: dict[str, Any] = dict(zip(self.names, cells + [""] * len(self.names), strict=False))
        if caption := self.columns.caption:
            row[caption] = columns.listed(row[caption])
        return row

    def _parse_json(self, text: str) -> dict[str, Any]:
        row = _json_object(text)
        if row is None:
            raise BadRecord("not a JSON object")
        for name in filter(None, self.columns):
            found = [name] if name in row else columns.candidates(list(row), "", name)
            value = row.pop(found[0]) if len(found) == 1 else None
            if found and not isinstance(value, str | None):  # 1.50 stays "1.50".
                value = (_json_object(text, _JSON_AS_WRITTEN) or {})[found[0]]
            row[name] = value
        return row


class Scan(NamedTuple):
    """What a pass over all rows finds. `strays` are the labels in rows with too many cells."""

    layout: Layout
    rows: int
    labels: list[str]
    strays: list[str]
    first_images: list[str]


class _Lines:
    """The lines of a UTF-8 file. `end` and `number` are those of the last one taken.

    Of a row above the size limit, counted from `start`, only the punctuation is passed on.
    """

    def __init__(self, stream: IO[bytes], where: str) -> None:
        self._stream, self.where = stream, where
        self.start = self.end = self.number = 0

    def __iter__(self) -> Iterator[str]:
        limit = records.MAX_RECORD_BYTES
        try:
            for line in self._stream:
                self.end, self.number = self.end + len(line), self.number + 1
                oversized = self.end - self.start > limit
                yield (_PLAIN_TEXT.sub(b"x", line) if oversized else line).decode()
        except UnicodeDecodeError:
            raise UserError(
                f"{self.where}, line {self.number} is not in the encoding that the table is read "
                f"in. {ENCODING_HINT}"
            ) from None

    def head(self, count: int) -> Iterator[str]:
        """Yields some lines, each as a row of its own."""
        for line in itertools.islice(self, count):
            self.start = self.end
            yield line


def find_layout(file: File, image_key: str, caption_key: str, where: str) -> Layout:
    """Finds the header, below any title, and the delimiter that splits it into known names."""
    with file.open() as stream:
        head = _Lines(stream, where).head(_HEADER_WITHIN_LINES)
        lines = [line.removeprefix("\ufeff") for line in head]
    content = [line.strip() for line in lines if _is_content(line)]
    if content and content[0].startswith("{"):
        rows = list(filter(None, map(_json_object, content)))
        if not rows:
            raise UserError(
                f"{where} is not JSON Lines, which has one whole object on each line, or a whole "
                "file of COCO or Karpathy annotations."
            )
        keys = [key for shape in reversed(dict.fromkeys(map(tuple, rows))) for key in shape]
        names = tuple({columns.canonical(key): key for key in keys}.values())
        return Layout("", names, columns.choose(names, image_key, caption_key, where), 0)
    headers: list[tuple[bool, bool, int, int, str, tuple[str, ...]]] = []
    for number, line in enumerate(lines, 1):
        for delimiter in ",\t;|":
            if names := _header_cells(line, delimiter):
                image = bool(columns.candidates(names, "image", image_key))
                headers.append((len(names) > 1, image, -number, len(names), delimiter, names))
        if any(split and image for split, image, *_ in headers[-4:]):
            break
    if not headers:
        raise UserError(f"{where} is empty. It needs a header such as `image,caption`, and rows.")
    _, _, before, _, delimiter, names = max(headers, key=lambda header: header[:4])
    return Layout(delimiter, names, columns.choose(names, image_key, caption_key, where), -before)


def scan(file: File, layout: Layout, out: IO[bytes], where: str) -> Scan:
    """Writes the `SPAN` of each row that is not blank."""
    try:
        return _scan(file, layout, out, where)
    except UserError:
        if layout.delimiter != "\t":
            raise
        # Many programs write tabs and never quote, so a quotation mark is just a character.
        out.seek(0)
        out.truncate()
        return _scan(file, layout._replace(quoted=False), out, where)


def column(file: File, layout: Layout, name: str, where: str) -> Iterator[str]:
    """Yields a column's text in each row, far faster than reading the rows one by one."""
    return (_cell(row, layout, name) for _, row in _rows(file, layout, where))


def all_names(file: File, layout: Layout, where: str) -> list[str]:
    """Returns every column. In JSON Lines, a field may first occur long after the first rows."""
    names = dict.fromkeys(layout.names)
    if not layout.delimiter:
        for _, row in _rows(file, layout, where):
            names.update(_json_object(row.removeprefix("\ufeff")) or {})
    return list(names)


def _scan(file: File, layout: Layout, out: IO[bytes], where: str) -> Scan:
    labels: set[str] = set()
    strays: set[str] = set()
    first: list[str] = []
    image, _, label = layout.columns
    for (offset, size, line), row in _rows(file, layout, where):
        out.write(SPAN.pack(offset, min(size, 2**32 - 1), line % 2**32))
        if size > records.MAX_RECORD_BYTES:
            continue
        if len(first) < _FIRST_IMAGES:
            first.append(_cell(row, layout, image)[:1024])
        if label:
            shifted = layout.delimiter and "".join(row[len(layout.names) :]).strip()
            (strays if shifted else labels).add(_cell(row, layout, label))
    return Scan(layout, out.tell() // SPAN.size, sorted(labels), sorted(strays), first)


def _rows(file: File, layout: Layout, where: str) -> Iterator[tuple[tuple[int, int, int], Any]]:
    with file.open() as stream:
        lines = _Lines(stream, where)
        yield from _csv_rows(lines, layout) if layout.delimiter else _json_rows(lines)


def _cell(row: Any, layout: Layout, name: str) -> str:
    if layout.delimiter:
        place = layout.names.index(name)
        return row[place].strip() if place < len(row) else ""
    try:
        cell = layout.parse(row).get(name)
        return columns.text_of(cell.get("path") if isinstance(cell, dict) else cell)
    except BadRecord:
        return ""


def _json_rows(lines: _Lines) -> Iterator[tuple[tuple[int, int, int], str]]:
    for line in lines:
        if line.startswith("{") or _is_content(line):
            yield (lines.start, lines.end - lines.start, lines.number), line
        lines.start = lines.end


def _csv_rows(lines: _Lines, layout: Layout) -> Iterator[tuple[tuple[int, int, int], list[str]]]:
    done = len(list(lines.head(layout.header_lines)))
    another_row = re.compile(rf"{_IMAGE_CELL}(?:{re.escape(layout.delimiter)}|$)", re.IGNORECASE)
    header = list(layout.names)
    try:
        for cells in layout.reader(lines):
            if lines.number > done + 1 and any(
                another_row.search(line) for cell in cells for line in cell.split("\n")[1:]
            ):
                raise csv.Error("a quotation runs on into the next rows")
            comment = len(cells) == 1 < len(header) and not _is_content(cells[0])
            if cells != header and not comment and "".join(cells).strip(" \t\xa0\x1a"):
                yield (lines.start, lines.end - lines.start, done + 1), cells
            lines.start, done = lines.end, lines.number
    except csv.Error as error:
        raise UserError(
            f"{lines.where}, line {done + 1}: {error}. Put text that has a quotation mark or a "
            'line break in quotes, and double the marks inside it: "a 5"" disk".'
        ) from None


def _header_cells(line: str, delimiter: str) -> tuple[str, ...]:
    try:
        cells = next(csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return ()
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _json_object(text: str, decoder: json.JSONDecoder = _JSON) -> dict[str, Any] | None:
    try:
        row = decoder.decode(text.rstrip().removesuffix(","))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _is_content(line: str) -> bool:
    line = line.strip("\ufeff \t\r\n\x1a")
    return bool(line) and not line.startswith(_COMMENTS)
