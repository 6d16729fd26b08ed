"""Brings a table, however it is stored, to a local UTF-8 file with a row on each line."""

import contextlib
import io
import json
import re
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from jaxmem.data.storage import files, index_cache, text
from jaxmem.data.storage.files import File
from jaxmem.data.tables import documents
from jaxmem.errors import UserError

ENCODING_HINT = "Save it as UTF-8, or name its encoding with data.encoding."

_HEAD_BYTES = 2**18
_JSON_ARRAY = re.compile(r"\ufeff?\s*\[\s*\{")
_JSON_OBJECT = re.compile(r"\ufeff?\s*\{")


class Text(NamedTuple):
    """The file to read, the encoding of the original, and whether that is one JSON object."""

    file: File
    encoding: str
    document: bool = False


def as_utf8(file: File, encoding: str) -> Text:
    """Returns this file if it is fit to read, else a cached copy."""
    local = index_cache.copy_of(file, File.copy_to) if files.is_remote(file.path) else file
    plain = index_cache.uncompressed(local)
    with plain.open() as stream:
        encoding = text.codec_of(stream, encoding)
    head = plain.read(0, _HEAD_BYTES).decode(encoding, "replace")
    if "\0" in head.partition("\n")[0]:
        raise UserError(
            f"{file.path} is not a table in text form or a tar shard. Save it as CSV, TSV, "
            "JSON Lines or Parquet."
        )
    is_array = bool(_JSON_ARRAY.match(head))
    try:
        if _JSON_OBJECT.match(head) and not _is_json_lines(plain, head):
            unfolded = index_cache.copy_of(plain, _unfold, encoding)
            if unfolded.size:
                return Text(unfolded, encoding, document=True)
        if encoding.startswith("utf-8") and "\n" in head[:-1] and not is_array:
            return Text(plain, encoding)
        return Text(index_cache.copy_of(plain, _recode, encoding, is_array), encoding)
    except UnicodeError:
        raise UserError(f"{file.path} is not {encoding}. {ENCODING_HINT}") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{file.path} is not valid JSON: {error}.") from None


def _is_json_lines(file: File, head: str) -> bool:
    """Whether more follows the first object, as far as that shows without parsing it all."""
    head = head.lstrip("\ufeff \t\r\n")
    with contextlib.suppress(ValueError, RecursionError):
        _, end = json.JSONDecoder(strict=False).raw_decode(head)
        return bool(head[end:].strip())
    with file.open() as stream:
        return stream.readline().rstrip().endswith(b"}") and stream.readline().startswith(b"{")


def _unfold(file: File, out: IO[bytes], encoding: str) -> None:
    """Writes the rows in a JSON object, or nothing if the file is not one."""
    with io.TextIOWrapper(file.open(), encoding, "surrogateescape") as stream:
        try:
            document = _parse(stream)
        except (ValueError, RecursionError):
            return
    out.writelines(f"{json.dumps(row)}\n".encode() for row in documents.rows_of(document))


def _recode(file: File, out: IO[bytes], encoding: str, is_array: bool) -> None:
    """Writes the file as UTF-8. Bytes that do not decode stay, so that their line is named."""
    with io.TextIOWrapper(file.open(), encoding, "surrogateescape") as stream:
        lines: Iterable[str] = stream
        if is_array:
            lines = (json.dumps(row) + "\n" for row in _parse(stream))
        out.writelines(line.encode(errors="surrogateescape") for line in lines)


def _parse(stream: IO[str]) -> Any:
    return json.loads(stream.read().removeprefix("\ufeff"), parse_float=str, strict=False)
