"""Finds the image, the caption and the label among named fields, as people name them."""

import ast
import contextlib
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxmem.data.source import NO_CAPTION, BadRecord
from jaxmem.errors import UserError

_USUAL = {
    "image": re.compile(
        r"(image|img|photo|picture)s?(file)?(path|name)?|file(path|name)?|path|jpg|png"
    ),
    "caption": re.compile(
        r"(image)?(caption|text|title|description)s?|txt|alt(text)?|prompt|sentence|captiontext"
    ),
    "label": re.compile(r"label|class(name)?"),
}
_NEGATIVES = re.compile(r"(hard)?neg(ative)?(caption|text)?s?\d*")
_WRAPPING = re.compile(r"^json[./]|\.(txt|json)$")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
NULL = r"None|null|nan|NaN"
_LIST = re.compile(rf"\s*\[(?:\s*(?:{QUOTED})\s*+,?)*+\s*\]\s*")


class Columns(NamedTuple):
    """The names of the fields, as the file spells them. An empty one is absent."""

    image: str
    caption: str
    label: str


def canonical(name: str) -> str:
    """Makes `Image Path`, `image_path` and `imagePath` equal."""
    return re.sub(r"[\W_]", "", name).casefold()


def candidates(names: Sequence[str], role: str, key: str = "") -> list[str]:
    """Returns the names that match `key`, or without one the names that are usual for a role."""
    if key:
        exact = [name for name in names if name == key]
        return exact or [name for name in names if canonical(name) == canonical(key)]
    return [name for name in names if _USUAL[role].fullmatch(canonical(name))]


@functools.lru_cache(maxsize=1024)
def is_negative(name: str, key: str) -> bool:
    """Whether a field has the name `key`, or without one a name that is usual for hard negatives.

    A tar member's ending is optional, and so is the `json.` before a field of its JSON.
    """
    bare = canonical(_WRAPPING.sub("", name))
    if key:
        return canonical(key) in (bare, canonical(name))
    return bool(_NEGATIVES.fullmatch(bare))


def without_negatives(names: Sequence[str], negative_key: str) -> list[str]:
    """Returns the names that may be the caption's, once the hard negatives have taken theirs."""
    key = negative_key.removeprefix("json.")
    return [name for name in names if not (key and is_negative(name, key))]


def choose(
    names: Sequence[str], image_key: str, caption_key: str, where: str, negative_key: str = ""
) -> Columns:
    """Returns the columns to read. Raises unless there is exactly one reading."""
    images = candidates(names, "image", image_key)
    texts = without_negatives(names, negative_key)
    captions = [] if caption_key == NO_CAPTION else candidates(texts, "caption", caption_key)
    labels = [name for name in candidates(names, "label") if name not in captions]
    label = labels[0] if len(labels) == 1 else ""
    needs_none = label or len(names) == 1
    is_caption_optional = caption_key == NO_CAPTION or (not caption_key and needs_none)
    for role, key, found in (("image", image_key, images), ("caption", caption_key, captions)):
        if len(found) > 1:
            problem = f"{' and '.join(map(repr, found))} could each be the {role} column"
        elif not found and key != NO_CAPTION and candidates(names, role, key):
            problem = f"data.negative_key={negative_key!r} names the only caption column"
        elif not found and (role == "image" or not is_caption_optional):
            problem = f"there is no column {key!r}" if key else f"there is no {role} column"
        else:
            continue
        listing = ", ".join(repr(name[:60]) for name in names[:40])
        raise UserError(
            f"{where}: {problem}. Columns found: {listing}. Name the columns in a header such as "
            f"`image,caption`, or choose one with data.{role}_key."
        )
    return Columns(images[0], captions[0] if captions else "", label)


def text_of(value: object) -> str:
    """Returns a field as a name. Only null and NaN are empty: `false` and 0 are names too."""
    return "" if _is_null(value) else str(value).strip()


def caption_of(value: object) -> str | list[str]:
    """Returns a field as a caption, or several. Raises `BadRecord` if it holds none."""
    texts = texts_in(value)
    if not texts:
        raise BadRecord("empty caption")
    return texts if len(texts) > 1 else texts[0]


def texts_in(value: object) -> list[str]:
    """Returns the texts in a field, but for empty ones. Raises `BadRecord` for other content."""
    values = [v for v in (value if isinstance(value, list) else [value]) if not _is_null(v)]
    values = [v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for v in values]
    if not all(isinstance(v, str | int | float) for v in values):
        raise BadRecord("caption is not text", repr(value)[:80])
    texts = list(filter(None, (str(v).replace("\0", "").strip() for v in values)))
    if any(map(_SURROGATE.search, texts)):
        raise BadRecord("caption is not UTF-8", "data.encoding names another")
    return texts


def listed(cell: str) -> str | list[str]:
    """Returns the texts in a cell where pandas, NumPy or JSON wrote a list. Others stay whole."""
    if _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError):
            return json.loads(cell, strict=False)
        with contextlib.suppress(SyntaxError, ValueError):
            return [ast.literal_eval(text) for text in re.findall(QUOTED, cell)]
    return cell


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
