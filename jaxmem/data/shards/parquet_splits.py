"""Chooses Parquet files by the splits in their names, and in those of their folders."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxmem.data import splits
from jaxmem.data.shards.parquet import ParquetSource
from jaxmem.errors import UserError

_NUMBERED = re.compile(r"(.+?)-\d+-of-\d+")


def open_files(paths: Sequence[str], data: Mapping[str, Any], *, typed: bool) -> ParquetSource:
    """Opens those of `data.split`. They were `typed` as a pattern, or else found in a folder."""
    kind = splits.mark if data["edition"] > 2 else splits.kind
    root = posixpath.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071 (it keeps gs://)
    names = {path: path[len(root) + 1 :] for path in paths}
    if data["edition"] > 2:
        short = splits.without_title(names.values())
        names = {path: short[name] for path, name in names.items()}
    places = {path: _place(name, kind) for path, name in names.items()}
    kinds = {kind(split) for _, split in places.values()} - {""}
    if not kinds or data["split"] == splits.ALL:
        return ParquetSource(paths, data)
    if "train" not in kinds:  # Then it is what has no other name.
        places = {k: (x[0], x[1] if kind(x[1]) else "train") for k, x in places.items()}
    split = splits.one(sorted({split for _, split in places.values()}), data, root)
    chosen = [path for path in paths if places[path][1] == split]
    subsets = sorted({places[path][0] for path in chosen} - {""})
    if len(subsets) > 1 and not typed:
        raise UserError(
            f"{root} has the subsets {', '.join(subsets[:20])}. Add one of them to data.path, or "
            "give a pattern for all their files."
        )
    others = [path for path in paths if places[path][1] != split]
    if unexpected := [x for x in others if typed or not kind(places[x][1])]:
        logging.getLogger(__name__).warning(
            "%d files, such as %s, are not read, as they are not of the split %r.",
            *(len(unexpected), unexpected[0], split),
        )
    source = ParquetSource(chosen, data, [x for x in others if kind(places[x][1])])
    source.split = split
    return source


def _place(name: str, kind: Callable[[str], str]) -> tuple[str, str]:
    """Returns the subset and split of `en/train-00000-of-00002.parquet` or `en/train/0.parquet`."""
    parts = posixpath.splitext(name)[0].split("/")
    numbered = _NUMBERED.match(parts[-1])
    for depth, part in reversed(list(enumerate(parts))):
        if kind(part):
            is_own = numbered and depth == len(parts) - 1
            return "/".join(parts[:depth]), numbered[1] if numbered and is_own else kind(part)
    return "", numbered[1] if numbered else re.sub(r"[\W\d_]+$", "", parts[0]) or parts[0]
