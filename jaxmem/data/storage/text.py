"""From the bytes of a table or a caption file to text."""

import codecs
import functools
import io
import logging
import re
from typing import IO

import chardet

from jaxmem.data.source import BadRecord

_RECOGNISED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""With more code pages to choose from, short Western text is taken for Russian or Chinese."""
_HEAD_BYTES = 256
_LONG_LINE = 2**16
_NOT_ASCII = re.compile(rb"[\x80-\xff].{0,4096}[\x80-\xbf]{0,3}")


class Decoder:
    """Reads the text of one source, and says once for each encoding but UTF-8 that it is in use.

    Args:
        where: The source, for that message.
        encoding: `data.encoding`, which may be unset.
    """

    def __init__(self, where: str, encoding: str) -> None:
        self._where, self._named, self._told = where, encoding, {"utf-8", "utf-8-sig"}

    def announce(self, encoding: str) -> None:
        """Says that a codec is in use, unless that has been said."""
        if encoding not in self._told:
            self._told.add(encoding)
            logging.getLogger(__name__).log(
                logging.INFO if self._named else logging.WARNING,
                "Reading the text of %s as %s. If that garbles it, name its encoding with "
                "input.data.encoding, or --encoding in a preview.",
                self._where,
                encoding,
            )

    def text(self, data: bytes) -> str:
        """Returns a caption file. What does not decode is marked, for `caption_of` to refuse."""
        self.announce(encoding := codec_of(io.BytesIO(data), self._named))
        try:
            text = data.decode(encoding, "surrogateescape")
        except UnicodeError:  # Only bytes above 127 can be marked.
            raise BadRecord("caption is not UTF-8", "data.encoding names another") from None
        return text.removeprefix("\ufeff").strip()


def codec_of(stream: IO[bytes], named: str) -> str:
    """Returns the name of a file's codec: that of `data.encoding` if it is set."""
    return codecs.lookup(named or _recognise(_sample(stream))).name


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the part that tells most: a table may not fit in memory, and ASCII tells nothing."""
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    if b"\0" in head:
        return head
    line = next((line for line in stream if not line.isascii()), b"")
    # A whole JSON file may be one line.
    return line if len(line) < _LONG_LINE else next(_NOT_ASCII.finditer(line))[0]


@functools.lru_cache(maxsize=1)  # Most captions have the same sample, the empty one.
def _recognise(sample: bytes) -> str:
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_RECOGNISED)
    return found["encoding"] or "utf-8"
