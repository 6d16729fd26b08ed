"""Hard negatives: wrong captions that come with an example, in any source's columns or fields.

Sources pass such fields on as they are stored, so only those who ask for negatives pay for them.
"""

import codecs
import collections
import json
import logging
import re
from collections.abc import Iterator

import numpy as np

from jaxmem import trees
from jaxmem.data.shards.tar_index import json_fields
from jaxmem.data.source import BadRecord, Example, Source, attempt, evenly
from jaxmem.data.splits import Data, Request
from jaxmem.data.storage import files
from jaxmem.data.storage.text import Decoder
from jaxmem.data.tables import columns
from jaxmem.errors import UserError

_LIST = re.compile(rf"\s*\[(?:\s*+(?:{columns.QUOTED}|{columns.NULL})\s*+,?)*+\s*\]\s*")
_NUMBERS = re.compile(r"(?:[\s\[\],.+-]|\d(?:e[+-]?\d)?|true|false)++", re.IGNORECASE)
_MISSING = ("nan", "NaN", "null")
_READ_AT_ONCE = 64
_MOST_SEARCHED = 8192


class HardNegatives:
    """Reads the hard negative captions of the examples that a config's `data` entry gives."""

    def __init__(self, data: Data) -> None:
        request = Request.of(data)
        self._key = request.negative_key
        self._where = request.path or request.name
        self._decoder = Decoder(f"the negatives in {self._where}", request.encoding)

    def of(self, example: Example) -> list[str]:
        """Returns those of a stored example, if any. Raises `BadRecord` if they are not text."""
        cells = self._cells(example).items()
        return [text for name, cell in cells for text in self._texts(name, cell)]

    def check(self, source: Source, seed: int = 0) -> None:
        """Raises `UserError` unless a sample of the source has a field of negatives, with text."""
        names: dict[str, None] = {}
        found: dict[str, list[list[str] | BadRecord]] = collections.defaultdict(list)
        for examples in _samples(source, seed):
            for example in examples:
                names |= dict.fromkeys(_fields(example))
                for name, cell in self._cells(example).items():
                    texts = attempt(self._texts, name, cell)
                    found[name] += [texts] if texts else []
            if any(found.values()):
                captions = [str(example.get("caption")) for example in examples]
                for name, cells in found.items():
                    self._check_text(name, cells, captions)
                return
        if found:
            logging.getLogger(__name__).warning(
                "The hard negatives in %s of %s are empty in every example that was looked at.",
                ", ".join(map(repr, found)),
                self._where,
            )
        elif names:  # Else no record can be read, which the loader reports.
            wanted = repr(self._key) if self._key else "of hard negatives, such as 'negatives'"
            listing = ", ".join(repr(name[:60]) for name in list(names)[:40])
            raise UserError(
                f"{self._where} has no column or field {wanted}. Its examples have: {listing}. "
                "Name the right one with input.data.negative_key, or set loss.negatives=0."
            )

    def _check_text(
        self, name: str, cells: list[list[str] | BadRecord], captions: list[str]
    ) -> None:
        """Refuses a field of objects, of images, or of numbers unless the captions are numbers."""
        texts = [text for cell in cells if isinstance(cell, list) for text in cell]
        numeric_captions = list(filter(_NUMBERS.fullmatch, captions))
        expects_words = 2 * len(numeric_captions) < len(captions)
        if cells and not texts:
            held = f"no text ({cells[0]})"
        elif texts and all("." in x and files.suffix(x) in files.IMAGE_SUFFIXES for x in texts):
            held = f"names of images, such as {texts[0]!r}"
        elif texts and expects_words and all(map(_NUMBERS.fullmatch, texts)):
            held = f"numbers, such as {texts[0]!r}"
        else:
            return
        raise UserError(
            f"Hard negatives are texts, but {name!r} in {self._where} holds {held}. Name a column "
            "of wrong captions with input.data.negative_key, or set loss.negatives=0."
        )

    def _cells(self, example: Example) -> Example:
        """Returns the fields that hold negatives."""
        fields = _fields(example)
        fields.pop("caption", None)
        if self._key and self._key in fields:
            return {self._key: fields[self._key]}
        return {name: x for name, x in fields.items() if columns.is_negative(name, self._key)}

    def _texts(self, name: str, cell: object) -> list[str]:
        """Returns the texts in a value, in a list, in a list written as text, or in a file."""
        if isinstance(cell, bytes):
            cell = self._content(name, cell)
        if isinstance(cell, str) and _LIST.fullmatch(cell):
            quoted = re.findall(columns.QUOTED, cell)
            cell = columns.listed(f"[{', '.join(quoted)}]")
        if isinstance(cell, np.ndarray | np.generic):
            cell = cell.tolist()
        items = list(cell) if isinstance(cell, list | tuple) else [cell]
        try:
            texts = columns.texts_in(items)
        except BadRecord as fault:
            raise BadRecord(fault.reason.replace("caption", "negative"), fault.detail) from None
        return [text for text in texts if text not in _MISSING]

    def _content(self, name: str, data: bytes) -> object:
        """Returns the JSON or the lines in a file, such as a tar member."""
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in data and not is_wide:
            raise BadRecord("negative is not text", "binary data")
        text = self._decoder.text(data)
        if not (text and name.endswith(".json")):
            return text if _LIST.fullmatch(text) else text.splitlines()
        try:
            return json.loads(text, parse_float=str, strict=False)
        except (ValueError, RecursionError):
            raise BadRecord("negatives are not JSON", name) from None


def _fields(example: Example) -> Example:
    """Returns an example's fields, with nested ones like `texts/wrong` and `json.wrong`."""
    fields = example | trees.flatten(example)
    if isinstance(fields.get("json"), bytes):
        inner = json_fields(fields.pop("json"))
        fields |= {f"json.{name}": value for name, value in inner.items()}
    return {str(name): value for name, value in fields.items()}


def _samples(source: Source, seed: int) -> Iterator[list[Example]]:
    """Yields good examples in groups: the first of training, and then some from all over."""

    def read(indices: list[int]) -> list[Example]:
        return [x for x in source.read(indices) if not isinstance(x, BadRecord)]

    count = min(len(source), _MOST_SEARCHED)
    for start in range(0, count, _READ_AT_ONCE):
        positions = range(start, min(start + _READ_AT_ONCE, count))
        yield read([source.record_at(seed, position) for position in positions])
    yield read(evenly(len(source), _READ_AT_ONCE))
