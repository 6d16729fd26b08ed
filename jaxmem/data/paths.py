"""Decides what kind of source a `data.path` is."""

import contextlib
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import braceexpand

from jaxmem.data import marks, splits
from jaxmem.data.folders import layouts
from jaxmem.data.folders.listing import Listing, is_parquet, is_shard
from jaxmem.data.folders.mask_folder import MaskFolderSource
from jaxmem.data.shards.tars import ShardSource
from jaxmem.data.source import Source
from jaxmem.data.storage import files
from jaxmem.data.subset import Subset
from jaxmem.data.tables import annotations, table
from jaxmem.data.tables.table_file import TableFile
from jaxmem.errors import UserError
from jaxmem.runtime import hub

_TABLE = re.compile(r"\.(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.xz)?$", re.IGNORECASE)
_MAX_FILES = 10**6
_BRACE_TOKEN = re.compile(r"\\.|\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{,}]")


class _Match(NamedTuple):
    """A file or folder, and what the user typed for it, which may hold `*` but no braces."""

    path: str
    typed: str

    @classmethod
    def literal(cls, path: str) -> "_Match":
        return cls(path, path)

    def is_spelled_out(self, root: str) -> bool:
        """Whether it took no `*` to match a word like `test` below `root`, as with `test-*.tar`."""
        if "*" not in self.typed:
            return True
        start = len(root)
        own, typed = (_test_words(posixpath.basename(name)) for name in self)
        if len(own) > max(len(typed), 1):  # `blood_test-*` does not ask for `blood_test-test`.
            return False
        return set(_test_words(self.path[start:])) <= set(_test_words(self.typed[start:]))

    def is_named_test(self) -> bool:
        """Whether the user asked for validation or test data, as with `test.csv` or `val/*.tar`."""
        folder, name = posixpath.split(self.typed)
        if not files.suffix(name):
            return splits.is_test_folder(name)
        return splits.is_test(name) or splits.is_test_folder(posixpath.basename(folder))


def _test_words(path: str) -> list[str]:
    """Returns "validation" or "test" for each word of a path that means it."""
    words = re.split(r"(?<!held)(?<!hold)[\W_]", path)
    return [splits.mark(word) for word in words if splits.is_test(word)]


def open_path(pattern: str, data: Mapping[str, Any]) -> list[Source]:
    """Opens one part of a path: one source for all its shards or tables, else one for each match.

    `data` is a config's entry of that name, with every key set.
    """
    try:
        return _open_split(pattern, data)
    except splits.NoSuchSplit as fault:
        if data["edition"] < 3:
            raise
        # The hub calls a lone file `train` or `test`, even if a column in it has all the splits.
        with contextlib.suppress(UserError):
            parts = _open_split(pattern, {**data, "split": "train", "named": True})
            wholes = [part.whole if isinstance(part, Subset) else part for part in parts]
            if all(marks.names_split(whole, data) for whole in wholes):
                return [marks.select(whole, data, pattern) for whole in wholes]
        raise fault from None


def open_masks(images: str, masks: str, data: Mapping[str, Any]) -> Source:
    """Opens the folders of `data.path` and `data.mask_path`."""
    images, masks = files.absolute(images), files.absolute(masks)
    source = MaskFolderSource(images, masks, data["edition"])
    data = {**data, "named": splits.is_test_folder(posixpath.basename(images))}
    return marks.select(source, data, images, Listing(images, [], data["edition"]))


def _open_split(pattern: str, data: Mapping[str, Any]) -> list[Source]:
    hub_id = _hub_id(pattern, data["edition"])
    matches = [_Match.literal(hub.dataset_folder(hub_id))] if hub_id else _expand(pattern)
    paths = [match.path for match in matches]
    is_named = all(match.is_named_test() for match in matches)
    data = {**data, "named": data["named"] or is_named}
    if all(map(is_parquet, paths)) and not files.is_folder(paths[0]):  # As Spark names a folder.
        return [marks.select(layouts.open_parquet(paths, data, typed=True), data, pattern)]
    root = _fixed_folder([match.typed for match in matches])
    by_name = {match.path.removeprefix(root): match for match in matches}
    names, are_split = splits.choose_files(
        [path.removeprefix(root) for path in paths],
        data,
        root,
        lambda name: by_name[name].is_spelled_out(root),
    )
    chosen = [by_name[name].path for name in names]
    others = sorted(set(paths) - set(chosen))
    if not are_split:
        return _open_all(chosen, others, data)
    parts = _open_all(chosen, others, {**data, "named": True})
    return [marks.chosen_as(part, data["split"]) for part in parts]


def _fixed_folder(patterns: list[str]) -> str:
    """Returns the folder that they all start with, up to its last slash and before any wildcard."""
    common = os.path.commonprefix(patterns)  # noqa: RUF071 (it keeps gs://)
    if "*" in common:
        common = re.split(r"[*?\[]", common)[0]
    return common[: common.rfind("/") + 1]


def _open_all(paths: list[str], other_splits: list[str], data: Mapping[str, Any]) -> list[Source]:
    if all(map(is_shard, paths)):
        return [marks.select(ShardSource(paths, data), data, _in_words(paths))]
    if len(paths + other_splits) == 1 or not all(map(_TABLE.search, paths)):
        return [_open_one(path, data) for path in paths]
    tables = table.open_files(paths, data)
    if data["edition"] == 1:
        return [table.TableSource([found], data) for found in tables]
    source = table.TableSource(tables, data)
    tried = table.try_files(list(filter(_TABLE.search, other_splits)), data)
    others = [found for found in tried if isinstance(found, TableFile)]
    if source.class_names and others:  # A class has the same number in every split.
        source.renumber(table.TableSource(tables + others, data).class_names or source.class_names)
    source.leave_out_images_of(others, data)
    return [marks.select(source, data, _in_words(paths))]


def _in_words(paths: list[str]) -> str:
    return f"the files from {paths[0]} on" if paths[1:] else paths[0]


def _hub_id(pattern: str, edition: int) -> str:
    """Returns the data set on the hub that is meant, if any. A mistyped `data/a.csv` is none."""
    kinds = is_shard, is_parquet, _TABLE.search, lambda name: name.endswith((".json", ".txt"))
    if any(is_kind(pattern) for is_kind in kinds):
        return ""
    if edition > 1 and (whole := re.fullmatch(r"hf://datasets/([^/]+/[^/]+)/?", pattern)):
        pattern = whole[1]
    return pattern if hub.is_id(pattern) else ""


def _expand(pattern: str) -> list[_Match]:
    """Expands braces and `*`, unless a file has that very name."""
    pattern = files.absolute(pattern) if "{" not in pattern else pattern
    if not set("{*") & set(pattern) or files.exists(pattern):
        return [_Match.literal(files.absolute(pattern))]
    try:
        names = list(braceexpand.braceexpand(pattern)) if _count(pattern) <= _MAX_FILES else []
    except (IndexError, RecursionError, ValueError):
        raise UserError(f"The braces in {pattern} are not like {{0000..0575}}.") from None
    if not names:
        raise UserError(f"{pattern} stands for more than {_MAX_FILES:,} files. Check its braces.")
    found = []
    for name in map(files.absolute, names):
        matches = files.matching(name) if "*" in name else [name]
        if not matches:
            raise UserError(f"No file matches {name}.")
        found += [_Match(path, name) for path in matches]
    return found


def _count(pattern: str) -> int:
    """Counts the names without making them: `braceexpand` holds each range whole in memory."""
    levels = [[1]]  # For each open brace, the number of names in each of its alternatives.
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            levels[-1][-1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            levels.append([1])
        elif token[0] == "," and len(levels) > 1:
            levels[-1].append(1)
        elif token[0] == "}":
            alternatives = levels.pop()
            levels[-1][-1] *= sum(alternatives)
    [[count]] = levels
    return count


def _open_one(path: str, data: Mapping[str, Any]) -> Source:
    if not files.is_folder(path):
        return marks.select(_open_file(path, data), data, path)
    if all(files.exists(f"{path}/{name}.json") for name in ("dataset_info", "features")):
        from jaxmem.data.tfds.tfds_source import open_prepared  # TFDS takes seconds to import.

        return open_prepared(path, data)
    return layouts.open_folder(path, data)


def _open_file(path: str, data: Mapping[str, Any]) -> Source:
    file = files.File.at(path)
    head = file.read(0, 262)
    if is_shard(path) or head[257:] == b"ustar":
        return ShardSource([path], data)
    if head.startswith(b"PAR1\x15"):
        return layouts.open_parquet([path], data)
    found = TableFile(file, data)
    if found.document:
        return annotations.open_document(found, data)
    return table.TableSource([found], data)
