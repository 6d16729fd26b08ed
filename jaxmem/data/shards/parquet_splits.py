"""Chooses Parquet files by the splits in their names, and in those of their folders."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxmem.data import splits
from jaxmem.data.shards.parquet import ParquetSource
from jaxmem.data.splits import Request
from jaxmem.errors import UserError

_NUMBERED = re.compile(r"(?P<split>.+?)-\d+-of-\d+")


class _Place(NamedTuple):
    """What a path like `en/train-00000-of-00002.parquet` or `en/train/0.parquet` says."""

    subset: str
    split: str


def open_files(paths: Sequence[str], data: Request, *, typed: bool) -> ParquetSource:
    """Opens those of `data.split`. They were `typed` as a pattern, or else found in a folder."""
    kind = splits.kind if data.ignore_marks else splits.mark
    root = posixpath.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071 (it keeps gs://)
    names = {path: path[len(root) + 1 :] for path in paths}
    if not data.ignore_marks:
        short = splits.without_title(names.values())
        names = {path: short[name] for path, name in names.items()}
    places = {path: _place(name, kind) for path, name in names.items()}
    kinds = {kind(place.split) for place in places.values()} - {""}
    if not kinds or data.split == splits.ALL:
        return ParquetSource(paths, data)
    if "train" not in kinds:  # Then it is what has no other name.
        for path, place in places.items():
            if not kind(place.split):
                places[path] = place._replace(split="train")
    split = splits.one(sorted({place.split for place in places.values()}), data, root)
    chosen = [path for path in paths if places[path].split == split]
    subsets = sorted({places[path].subset for path in chosen} - {""})
    if len(subsets) > 1 and not typed:
        raise UserError(
            f"{root} has the subsets {', '.join(subsets[:20])}. Add one of them to data.path, or "
            "give a pattern for all their files."
        )
    others = [path for path in paths if places[path].split != split]
    unexpected = [path for path in others if typed or not kind(places[path].split)]
    if unexpected:
        logging.getLogger(__name__).warning(
            "%d files, such as %s, are not read, as they are not of the split %r.",
            len(unexpected),
            unexpected[0],
            split,
        )
    source = ParquetSource(chosen, data, [path for path in others if kind(places[path].split)])
    source.split = split
    return source


def _place(name: str, kind: Callable[[str], str]) -> _Place:
    parts = posixpath.splitext(name)[0].split("/")
    numbered = _NUMBERED.match(parts[-1])
    for depth, part in reversed(list(enumerate(parts))):
        if not kind(part):
            continue
        subset = "/".join(parts[:depth])
        if numbered and depth == len(parts) - 1:
            return _Place(subset, numbered["split"])
        return _Place(subset, kind(part))
    if numbered:
        return _Place("", numbered["split"])
    return _Place("", re.sub(r"[\W\d_]+$", "", parts[0]) or parts[0])
