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
from jaxmem.data.tables.text import ENCODING_HINT
from jaxmem.errors import UserError

SPAN = struct.Struct("<QII")
"""How an index stores a `Span`."""

_HEADER_WITHIN_LINES = 30
_FIRST_IMAGES = 8
_JSON = json.JSONDecoder(strict=False)
_JSON_AS_WRITTEN = json.JSONDecoder(strict=False, parse_float=str, parse_int=str)
_COMMENTS = ("#", "//", "```")
_IMAGE_CELL = rf"\.(?:{'|'.join(files.IMAGE_SUFFIXES)})\"?\s*"
_PLAIN_TEXT = re.compile(rb'[^",\t;|\r\n ][^",\t;|\r\n]*')

csv.field_size_limit(2**31 - 1)  # A row's size is checked when it is read.


class Span(NamedTuple):
    """Where a row is: its first byte, its number of bytes, and its first line."""

    offset: int
    size: int
    line: int


class Format(NamedTuple):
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
        caption = self.columns.caption
        if caption:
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
    """What a pass over all rows finds."""

    format: Format
    rows: int
    labels: list[str]
    first_images: list[str]


class _Header(NamedTuple):
    """A line that may be the header, as one delimiter splits it."""

    line: int
    delimiter: str
    names: tuple[str, ...]
    has_image: bool

    def likelihood(self) -> tuple[bool, bool, int, int]:
        return len(self.names) > 1, self.has_image, -self.line, len(self.names)


class _Lines:
    """The lines of a UTF-8 file. `end` and `number` are those of the last one taken.

    Of a row above the size limit, counted from `start`, only the punctuation is passed on.
    """

    def __init__(self, stream: IO[bytes], where: str) -> None:
        self._stream = stream
        self.where = where
        self.start = self.end = self.number = 0

    def __iter__(self) -> Iterator[str]:
        limit = records.MAX_RECORD_BYTES
        try:
            for line in self._stream:
                self.end += len(line)
                self.number += 1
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


def find_format(
    file: File, image_key: str, caption_key: str, where: str, negative_key: str = ""
) -> Format:
    """Finds the header, below any title, and the delimiter that splits it into known names."""
    with file.open() as stream:
        head = _Lines(stream, where).head(_HEADER_WITHIN_LINES)
        lines = [line.removeprefix("\ufeff") for line in head]
    content = [line.strip() for line in lines if _is_content(line)]
    if content and content[0].startswith("{"):
        names = _json_names(content, where)
        chosen = columns.choose(names, image_key, caption_key, where, negative_key)
        return Format("", names, chosen, 0)
    header = _find_header(lines, image_key, where)
    chosen = columns.choose(header.names, image_key, caption_key, where, negative_key)
    return Format(header.delimiter, header.names, chosen, header.line)


def scan(file: File, form: Format, out: IO[bytes], where: str) -> Scan:
    """Writes the `SPAN` of each row that is not blank."""
    try:
        return _scan(file, form, out, where)
    except UserError:
        if form.delimiter != "\t":
            raise
        # Many programs write tabs and never quote, so a quotation mark is just a character.
        out.seek(0)
        out.truncate()
        return _scan(file, form._replace(quoted=False), out, where)


def column(file: File, form: Format, name: str, where: str) -> Iterator[str]:
    """Yields a column's text in each row, far faster than reading the rows one by one."""
    return (_cell(row, form, name) for _, row in _rows(file, form, where))


def all_names(file: File, form: Format, where: str) -> list[str]:
    """Returns every column. In JSON Lines, a field may first occur long after the first rows."""
    names = dict.fromkeys(form.names)
    if not form.delimiter:
        for _, row in _rows(file, form, where):
            names.update(_json_object(row.removeprefix("\ufeff")) or {})
    return list(names)


def _json_names(lines: list[str], where: str) -> tuple[str, ...]:
    """Returns the fields in some JSON lines, each as the earliest line spells it."""
    rows = list(filter(None, map(_json_object, lines)))
    if not rows:
        raise UserError(
            f"{where} is not JSON Lines, which has one whole object on each line, or a whole "
            "file of COCO or Karpathy annotations."
        )
    keys = [key for shape in reversed(dict.fromkeys(map(tuple, rows))) for key in shape]
    return tuple({columns.canonical(key): key for key in keys}.values())


def _find_header(lines: list[str], image_key: str, where: str) -> _Header:
    headers = []
    for number, line in enumerate(lines, 1):
        for delimiter in ",\t;|":
            names = _header_cells(line, delimiter)
            if names:
                has_image = bool(columns.candidates(names, "image", image_key))
                headers.append(_Header(number, delimiter, names, has_image))
    if not headers:
        raise UserError(f"{where} is empty. It needs a header such as `image,caption`, and rows.")
    return max(headers, key=_Header.likelihood)


def _scan(file: File, form: Format, out: IO[bytes], where: str) -> Scan:
    labels: set[str] = set()
    first_images: list[str] = []
    image, _, label = form.columns
    for span, row in _rows(file, form, where):
        out.write(SPAN.pack(span.offset, min(span.size, 2**32 - 1), span.line % 2**32))
        if span.size > records.MAX_RECORD_BYTES:
            continue
        if len(first_images) < _FIRST_IMAGES:
            first_images.append(_cell(row, form, image)[:1024])
        if label and not _has_extra_cells(row, form):
            labels.add(_cell(row, form, label))
    return Scan(form, out.tell() // SPAN.size, sorted(labels), first_images)


def _has_extra_cells(row: Any, form: Format) -> bool:
    return bool(form.delimiter and "".join(row[len(form.names) :]).strip())


def _rows(file: File, form: Format, where: str) -> Iterator[tuple[Span, Any]]:
    """Yields each row as a list of cells, or in JSON Lines as its text."""
    with file.open() as stream:
        lines = _Lines(stream, where)
        yield from _csv_rows(lines, form) if form.delimiter else _json_rows(lines)


def _cell(row: Any, form: Format, name: str) -> str:
    if form.delimiter:
        place = form.names.index(name)
        return row[place].strip() if place < len(row) else ""
    try:
        cell = form.parse(row).get(name)
        return columns.text_of(cell.get("path") if isinstance(cell, dict) else cell)
    except BadRecord:
        return ""


def _json_rows(lines: _Lines) -> Iterator[tuple[Span, str]]:
    for line in lines:
        if line.startswith("{") or _is_content(line):
            yield Span(lines.start, lines.end - lines.start, lines.number), line
        lines.start = lines.end


def _csv_rows(lines: _Lines, form: Format) -> Iterator[tuple[Span, list[str]]]:
    done = len(list(lines.head(form.header_lines)))
    another_row = re.compile(rf"{_IMAGE_CELL}(?:{re.escape(form.delimiter)}|$)", re.IGNORECASE)
    header = list(form.names)
    try:
        for cells in form.reader(lines):
            if lines.number > done + 1 and any(
                another_row.search(line) for cell in cells for line in cell.split("\n")[1:]
            ):
                raise csv.Error("a quotation runs on into the next rows")
            is_comment = len(cells) == 1 and len(header) > 1 and not _is_content(cells[0])
            if cells != header and not is_comment and "".join(cells).strip(" \t\xa0\x1a"):
                yield Span(lines.start, lines.end - lines.start, done + 1), cells
            lines.start = lines.end
            done = lines.number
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
