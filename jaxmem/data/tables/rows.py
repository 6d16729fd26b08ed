"""From a row of named cells to an example, whatever kind of file the row came from."""

import copy
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmem.data.source import BadRecord, Example, hashes
from jaxmem.data.storage import files
from jaxmem.data.tables import columns, label_lists

_NO_NUMBER = re.compile(r"n/?a|<na>|nan|null|none|\\n|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""What R, pandas, spreadsheets and databases write for a missing number."""
_WHOLE = re.compile(r"([+-]?\d+)(\.0*|,00?)?")
_EXPONENT = re.compile(r"[+-]?\d(\.\d+)?e\+?\d\d?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")


class Rows:
    """Makes examples of the rows of a table.

    If any cell of the label column lists several labels, every example's "label" is a list.

    Args:
        folder: Where relative image paths are looked up before the working directory.
        chosen: The columns to read.
        labels: The distinct cells of the label column.
        names: What labels that are numbers stand for, if the file says so.
    """

    def __init__(
        self,
        folder: str,
        chosen: columns.Columns,
        labels: Iterable[Any] = (),
        names: Sequence[str] = (),
    ) -> None:
        self._folders = list(dict.fromkeys([folder, os.getcwd()]))
        self._columns = chosen
        self._cells = label_lists.labels_by_cell(map(columns.text_of, labels))
        self._has_lists = any(len(listed) > 1 for listed in self._cells.values())
        texts = {text for listed in self._cells.values() for text in listed}
        if not self._has_lists and not all(self._cells.values()):
            texts.add("")
        numbers = _numbers(texts - {""})
        self.class_names = sorted(texts - {""}) if numbers is None else list(names)
        self._labels = numbers or {name: n for n, name in enumerate(self.class_names)}
        self.label_numbers = [] if self.class_names else sorted(set(self._labels.values()))
        if chosen.caption and texts - self._labels.keys():  # Else such a row is skipped.
            self.label_numbers.insert(0, -1)

    def beside(self, folder: str, chosen: columns.Columns, *also: str) -> "Rows":
        """Returns a reader of another table, which shares these labels, and looks in `also` too."""
        other = copy.copy(self)
        other._folders = list(dict.fromkeys([folder, *also, self._folders[-1]]))
        other._columns = chosen
        return other

    def renumbered(self, class_names: Sequence[str]) -> "Rows":
        """Returns a reader that numbers the classes by their place in another list."""
        other = copy.copy(self)
        other.class_names = list(class_names)
        other._labels = {name: number for number, name in enumerate(class_names)}
        return other

    def example(self, row: Mapping[str, Any]) -> Example:
        """Reads the row's image, or raises `BadRecord`. Other cells keep their names."""
        image, caption, label = self._columns
        example = {name: value for name, value in row.items() if name not in ("", image, caption)}
        if caption:
            example["caption"] = columns.caption_of(row[caption])
        if label:
            numbers = self._label_numbers(example.pop(label))
            if not caption and numbers is None:
                raise BadRecord("empty label")
            numbers = numbers or []
            example["label"] = numbers if self._has_lists else next(iter(numbers), -1)
            names = [self.class_names[n] for n in numbers if 0 <= n < len(self.class_names)]
            if not caption and names:
                example["caption"] = names if len(names) > 1 else names[0]
        example["image"] = self.image(row[image])
        return example

    def image(self, cell: Any) -> bytes:
        """Returns the image that a cell holds or names. The hub writes {"bytes", "path"}."""
        data = cell.get("bytes") if isinstance(cell, Mapping) else cell
        name = image_name(cell)
        if isinstance(data, bytes) and (data or not name):
            if not data:
                raise BadRecord("empty file")
            files.check_size(len(data))
            return data
        if not name:
            raise BadRecord("no image path")
        if name.startswith(("http://", "https://")):
            raise BadRecord("image is a web address", "download the images first")
        for path in self._places(name):
            try:
                return files.read_whole(path)
            except BadRecord as fault:
                if fault.reason != "missing file":
                    raise
        where = "" if os.path.isabs(name) else f"looked in {' and '.join(self._folders)}"
        raise BadRecord("missing file", name if files.is_remote(name) else where)

    def _label_numbers(self, cell: Any) -> list[int] | None:
        """Returns a cell's labels, or None if missing. Among lists, `[]` is of no class."""
        text = columns.text_of(cell)
        listed = self._cells.get(text, [text])
        numbers = [self._labels[name] for name in listed if name in self._labels]
        is_empty_list = self._has_lists and text and not listed
        return numbers if numbers or is_empty_list else None

    def _places(self, name: str) -> Iterator[str]:
        """Yields where the image may be: as written, then as Windows or macOS meant it."""
        if files.is_remote(name):
            yield name
            return
        posix = os.path.expanduser(name.replace("\\", "/"))
        forms = [unicodedata.normalize("NFC", posix), unicodedata.normalize("NFD", posix)]
        for folder in self._folders:
            for form in dict.fromkeys([name, posix, *forms]):
                if files.is_remote(folder) and not os.path.isabs(form):
                    scheme, _, bucket_path = folder.partition("://")
                    yield f"{scheme}://" + os.path.normpath(f"{bucket_path}/{form}")
                else:
                    yield os.path.join(folder, form)


def image_name(cell: Any) -> str:
    """Returns the path in an image cell. It is empty if there is none."""
    name = cell.get("path") if isinstance(cell, Mapping) else cell
    return name.strip().removeprefix("file://") if isinstance(name, str) else ""


def path_hashes(names: Iterable[str], folder: str) -> np.ndarray:
    """Hashes each image's path, spelled one way and relative to `folder` where it can be."""
    prefix = os.path.normpath(folder) + "/"
    return hashes(os.path.normpath(name.replace("\\", "/")).removeprefix(prefix) for name in names)


def _numbers(texts: set[str]) -> dict[str, int] | None:
    """Returns the number of each label that is not missing, or None if the labels are names."""
    present = {text: _whole(text) for text in texts if not _NO_NUMBER.fullmatch(text)}
    if any(map(str.isdecimal, present)):  # Beside `7`, `1.000` may be a thousand.
        present |= dict.fromkeys(filter(_THOUSANDS.fullmatch, present))
    numbers = {text: number for text, number in present.items() if number is not None}
    if len(numbers) < len(present) <= 2 * len(numbers):
        logging.getLogger(__name__).warning(
            "The label %r is not a plain whole number, so all labels are taken as names and "
            "numbered in sorted order. If they are numbers, correct it or leave it empty.",
            min(present.keys() - numbers.keys()),
        )
    return numbers if len(numbers) == len(present) else None


def _whole(text: str) -> int | None:
    """Reads `7`, and `7.0`, `7,0` and `7.00e+00` as programs write it in a column of floats."""
    match = _WHOLE.fullmatch(text)
    if match:
        return int(match[1])
    return int(float(text)) if _EXPONENT.fullmatch(text) and float(text).is_integer() else None
