"""The labels in a table's cell, which may be a list as Python, NumPy, JSON or Spark wrote it."""

import re
from collections.abc import Iterable

from jaxmem.data.tables import columns
from jaxmem.data.tables.columns import NULL, QUOTED

_NUMBER = r"[+-]?\d++(?:\.\d*+)?"
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({QUOTED}|{_NUMBER})\)")
_ITEM = re.compile(rf"({QUOTED})|({_NUMBER})|{NULL}")
_LIST = re.compile(rf"\[(?:\s*+(?:{QUOTED}|{NULL}|{_NUMBER}(?![+-]))\s*+,?)*+\s*\]")
_TUPLE_OR_SET = re.compile(rf"[({{](?:\s*+(?:{QUOTED})\s*+,?)++\s*[)}}]")
_UNQUOTED_LIST = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}")
_NESTED = re.compile(rf"\[\s*[\[{{].*\]|\{{\s*(?:{QUOTED})\s*:.*\}}", re.DOTALL)


def labels_by_cell(cells: Iterable[str]) -> dict[str, list[str]]:
    """Returns the labels in each distinct cell of a column, given as text.

    Some forms are a list only beside others: `[rust]` is one beside `[rust, scab]`, and else a
    name. A column whose lists all have one length, and only 0 and 1, holds one-hot rows.
    """
    cells = set(cells)
    has_unquoted_lists = any(
        "," in cell and _UNQUOTED_LIST.fullmatch(cell) and _items(cell) is None for cell in cells
    )
    found: dict[str, list[str]] = {}
    for cell in cells:
        items = _items(cell)
        if items is None and has_unquoted_lists and _UNQUOTED_LIST.fullmatch(cell):
            items = cell[1:-1].split(",")
        found[cell] = [cell] if items is None else items
    if _are_one_hot([items for cell, items in found.items() if cell]):
        found = {cell: _hot_places(items) for cell, items in found.items()}
    return {cell: _distinct(items) for cell, items in found.items()}


def _items(cell: str) -> list[str] | None:
    """Returns the items of a list, or None for any other text. Objects, such as boxes, are none."""
    if not cell.startswith(("[", "(", "{")):
        return None
    if _NESTED.fullmatch(cell):
        return []
    cell = _NUMPY_SCALAR.sub(r"\1", cell)
    if not (_LIST.fullmatch(cell) or _TUPLE_OR_SET.fullmatch(cell)):
        return None
    return [number or _unquoted(quoted) for quoted, number in _ITEM.findall(cell)]


def _unquoted(quoted: str) -> str:
    texts = columns.listed(f"[{quoted}]")
    return "".join(texts) if isinstance(texts, list) else quoted[1:-1]


def _are_one_hot(lists: list[list[str]]) -> bool:
    lengths = set(map(len, lists))
    is_binary = all(re.fullmatch(r"[01](\.0*)?", item) for items in lists for item in items)
    return is_binary and len(lengths) == 1 and min(lengths) > 1


def _hot_places(row: list[str]) -> list[str]:
    return [str(place) for place, item in enumerate(row) if item.startswith("1")]


def _distinct(items: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, items))))
