"""Recognises splits in the columns of a table, or in the fields of JSON objects."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from jaxmem.data.splits.names import is_bare, is_test, kind, mark

_COLUMN = re.compile(r"(data|dataset|traintest|trainval|trainvaltest)?splits?(name|type)?")
_FLAG_COLUMN = re.compile(r"is(train|training|val|valid|validation|test|testing)(set|image|img)?")
_VAGUE_COLUMN = re.compile(
    r"(sub|data|image)?set(name|type)?|partition|usage|phase|stage|fold|mode|traintest|evalstatus"
    r"|.*split.*"
)
_YES = {"1", "1.0", "true", "t", "yes", "y"}
_NO = {"0", "0.0", "false", "f", "no", "n"}
_MISSING = {"none", "null", "nan", "na", "n/a", "<na>"}
_LONGEST_CELL = 32


def split_columns(names: Iterable[str]) -> list[str]:
    """Returns the columns or fields that may hold each row's split, the likeliest first."""
    names = list(names)
    patterns = _COLUMN, _FLAG_COLUMN, _VAGUE_COLUMN
    found = [name for pattern in patterns for name in names if pattern.fullmatch(_letters(name))]
    return list(dict.fromkeys(found))


def column_marks(columns: Mapping[str, Iterable[object]]) -> np.ndarray:
    """Returns each row's split as text, from the first of the `split_columns` that gives it one.

    A `split` column of numbers or other words counts only if no column names splits. The array is
    empty if no column holds splits.
    """
    stated = []
    implied = []  # `is_test` of false implies training.
    unknown = []
    for name in split_columns(columns):
        cells = list(map(_text, columns[name]))
        values = set(cells) - {""}
        flag = _FLAG_COLUMN.fullmatch(_letters(name))
        if flag:
            if _is_flag(flag[1], cells):
                opposite = "test" if kind(flag[1]) == "train" else "train"
                stated.append([flag[1] if cell.lower() in _YES else "" for cell in cells])
                implied.append([opposite if cell else "" for cell in cells])
        elif _COLUMN.fullmatch(_letters(name)):
            if any(map(mark, values)):
                stated.append(cells)
            elif values:
                unknown.append(cells)
        elif _are_splits(values):
            stated.append(cells)
    deciding = stated + implied if stated else unknown[:1]
    rows = zip(*deciding, strict=True)
    return np.array([next(filter(None, row), "") for row in rows], str)


def _is_flag(split: str, cells: list[str]) -> bool:
    """Whether a column like `is_test` holds yes and no for that split.

    fastai's `is_valid` marks the few validation rows. Elsewhere it marks the many sound ones.
    """
    answers = [cell.lower() for cell in cells if cell]
    if not answers or not set(answers) <= _YES | _NO:
        return False
    agreed = len([answer for answer in answers if answer in _YES])
    return split != "valid" or 0 < 2 * agreed < len(cells)


def _are_splits(values: set[str]) -> bool:
    """Whether a column with a vague name, such as `set`, holds splits and not `test tube`."""
    bare = set(filter(is_bare, values))
    if bare and all(map(mark, values)):
        return True
    has_both = "train" in map(mark, bare) and any(map(is_test, bare))
    return has_both and 2 * len(bare) > len(values)


def _text(cell: object) -> str:
    text = str(cell).strip()[:_LONGEST_CELL]
    return "" if text.lower() in _MISSING else text


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
