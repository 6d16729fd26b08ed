"""From the bytes of a table or a caption file to text."""

import codecs
import logging
from typing import IO

import chardet

from jaxmem.data.source import BadRecord
from jaxmem.data.storage import files
from jaxmem.errors import UserError

_RECOGNISED = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"),
)
"""With more code pages to choose from, short Western text is taken for Russian or Chinese."""
_HEAD_BYTES = 256


class Decoder:
    """Reads the text of one source, and says once for each encoding but UTF-8 that it is in use.

    Args:
        where: The source, for that message.
        encoding: `data.encoding`, which may be unset.
    """

    def __init__(self, where: str, encoding: str) -> None:
        self._where = where
        self._named = encoding
        self._announced = {"utf-8", "utf-8-sig"}

    def announce(self, encoding: str) -> None:
        """Says that a codec is in use, unless that has been said."""
        if encoding not in self._announced:
            self._announced.add(encoding)
            logging.getLogger(__name__).log(
                logging.INFO if self._named else logging.WARNING,
                "Reading the text of %s as %s. If that garbles it, name its encoding with "
                "input.data.encoding, or --encoding in a preview.",
                self._where,
                encoding,
            )

    def text(self, data: bytes) -> str:
        """Returns a caption file. What does not decode is marked, for `caption_of` to refuse."""
        encoding = codecs.lookup(self._named or _recognise(data)).name
        self.announce(encoding)
        try:
            text = data.decode(encoding, "surrogateescape")
        except UnicodeError:  # Only bytes above 127 can be marked.
            raise BadRecord("caption is not UTF-8", "data.encoding names another") from None
        return text.removeprefix("\ufeff").strip()


def read_lines(path: str) -> list[str] | None:
    """Returns the stripped lines of a text file, but for blank ones, or None if there is none."""
    data = files.read_if_present(path)
    if data is None:
        return None
    try:
        text = data.decode(_recognise(data))
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it again as that.") from None
    return [line.strip() for line in text.removeprefix("\ufeff").splitlines() if line.strip()]


def codec_of(table: IO[bytes], named: str) -> str:
    """Returns the name of a table's codec: that of `data.encoding` if it is set."""
    return codecs.lookup(named or _recognise(_telling_line(table))).name


def _telling_line(table: IO[bytes]) -> bytes:
    """Returns the first line that is not ASCII, or the start of a file in UTF-16 or UTF-32.

    chardet by itself reads the first 200 kB. It would miss an accent that comes later, and one
    damaged row among them would make it garble all other rows of a table in UTF-8.
    """
    head = table.read(_HEAD_BYTES)
    if b"\0" in head:
        return head
    table.seek(0)
    return next((line for line in table if not line.isascii()), b"")


def _recognise(data: bytes) -> str:
    if data.startswith(codecs.BOM_UTF8):  # chardet overrules that mark for one stray byte.
        return "utf-8-sig"
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_RECOGNISED)["encoding"]
    return "utf-8" if found in (None, "ascii") else found
