"""Decides what kind of source a `data.path` is, and opens it."""

import contextlib
import posixpath
import re

from jaxmem.data import patterns, splits
from jaxmem.data.folders import layouts, split_lists
from jaxmem.data.folders.listing import Listing, is_parquet, is_shard
from jaxmem.data.folders.mask_folder import MaskFolderSource
from jaxmem.data.shards import descriptions
from jaxmem.data.shards.tars import ShardSource
from jaxmem.data.source import Source
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.tables import annotations, table
from jaxmem.data.tables.file import TableFile
from jaxmem.data.views import marks
from jaxmem.data.views.subset import Subset
from jaxmem.errors import UserError
from jaxmem.runtime import hub

_TABLE = re.compile(r"\.(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.xz)?$", re.IGNORECASE)
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_PARQUET_MAGIC = b"PAR1\x15"


def open_pattern(pattern: str, data: Request) -> list[Source]:
    """Opens one part of a path: one source for all its shards or tables, else one for each file."""
    try:
        return _open_split(pattern, data)
    except splits.NoSuchSplit as fault:
        if data.ignore_marks:
            raise
        # The hub calls a lone file `train` or `test`, even if a column in it has all the splits.
        with contextlib.suppress(UserError):
            parts = _open_split(pattern, data._replace(split="train", named=True))
            wholes = [part.whole if isinstance(part, Subset) else part for part in parts]
            if all(marks.names_split(whole, data) for whole in wholes):
                return [marks.select(whole, data, pattern) for whole in wholes]
        raise fault from None


def open_masks(data: Request) -> Source:
    """Opens the folders of `data.path` and `data.mask_path`."""
    images = files.absolute(data.path)
    source = MaskFolderSource(images, files.absolute(data.mask_path), data.ignore_marks)
    is_named = splits.is_test_folder(posixpath.basename(images))
    return split_lists.select(source, Listing(images, []), data._replace(named=is_named))


def _open_split(pattern: str, data: Request) -> list[Source]:
    """Opens those files of a pattern that belong to `data.split`."""
    hub_id = _hub_id(pattern)
    if hub_id:
        matches = [patterns.Match.literal(_download(hub_id, data))]
    else:
        matches = patterns.expand(pattern)
    paths = [match.path for match in matches]
    if all(match.is_named_test() for match in matches):
        data = data._replace(named=True)
    if all(map(is_parquet, paths)) and not files.is_folder(paths[0]):  # As Spark names a folder.
        return [marks.select(layouts.open_parquet(paths, data, typed=True), data, pattern)]

    root = patterns.fixed_folder(matches)
    by_name = {match.path.removeprefix(root): match for match in matches}
    names, are_split = splits.choose_files(
        [path.removeprefix(root) for path in paths],
        data,
        root,
        lambda name: by_name[name].is_spelled_out(root),
    )
    chosen = [by_name[name].path for name in names]
    others = sorted(set(paths) - set(chosen))
    if not are_split and not _is_folder_of_split(root, chosen, data):
        return _open_all(chosen, others, data)
    parts = _open_all(chosen, others, data._replace(named=True))
    return [marks.chosen_as(part, data.split) for part in parts]


def _is_folder_of_split(root: str, paths: list[str], data: Request) -> bool:
    """Whether these are shards like `test/0.tar` in CLIP_benchmark's layout, of `data.split`."""
    folder = root.rstrip("/")
    is_named = data.split != "train" and splits.asked_for([posixpath.basename(folder)], data)
    return bool(is_named) and all(map(is_shard, paths)) and descriptions.is_split_folder(folder)


def _hub_id(pattern: str) -> str:
    """Returns the data set on the hub that is meant, if any. A mistyped `data/a.csv` is none."""
    is_table = _TABLE.search(pattern) or pattern.endswith((".json", ".txt"))
    if is_table or is_shard(pattern) or is_parquet(pattern):
        return ""
    address = re.fullmatch(r"hf://datasets/(?P<id>[^/]+/[^/]+)/?", pattern)
    name = address["id"] if address else pattern
    return name if hub.is_id(name) else ""


def _download(hub_id: str, data: Request) -> str:
    """Returns a data set's folder. Of one in CLIP_benchmark's layout, only one split is fetched."""
    folder = hub.dataset_folder(hub_id, descriptions.PATTERNS)
    split = "test" if data.prefers_test else data.split
    is_apart = descriptions.is_split_folder(f"{folder}/{split}")
    hub.dataset_folder(f"{hub_id}/{split}" if is_apart else hub_id)
    return folder


def _open_all(paths: list[str], other_splits: list[str], data: Request) -> list[Source]:
    where = f"the files from {paths[0]} on" if len(paths) > 1 else paths[0]
    if all(map(is_shard, paths)):
        return [marks.select(ShardSource(paths, data), data, where)]
    if len(paths + other_splits) > 1 and all(map(_TABLE.search, paths)):
        return [marks.select(_open_tables(paths, other_splits, data), data, where)]
    return [_open_one(path, data) for path in paths]


def _open_tables(paths: list[str], other_splits: list[str], data: Request) -> Source:
    tables = table.open_files(paths, data)
    source = table.TableSource(tables, data)
    tried = table.try_files(list(filter(_TABLE.search, other_splits)), data)
    others = [found for found in tried if isinstance(found, TableFile)]
    if source.class_names and others:  # A class has the same number in every split.
        source.renumber(table.TableSource(tables + others, data).class_names or source.class_names)
    source.leave_out_images_of(others, data)
    return source


def _open_one(path: str, data: Request) -> Source:
    if not files.is_folder(path):
        return marks.select(_open_file(path, data), data, path)
    if all(files.exists(f"{path}/{name}.json") for name in ("dataset_info", "features")):
        from jaxmem.data.tfds.source import open_prepared  # TFDS takes seconds to import.

        return open_prepared(path, data)
    if data.prefers_test and descriptions.is_split_folder(f"{path}/test"):
        data = data._replace(split="test")
    return layouts.open_folder(path, data)


def _open_file(path: str, data: Request) -> Source:
    file = files.File.at(path)
    head = file.read(0, _TAR_MAGIC_AT + len(_TAR_MAGIC))
    if is_shard(path) or head[_TAR_MAGIC_AT:] == _TAR_MAGIC:
        return ShardSource([path], data)
    if head.startswith(_PARQUET_MAGIC):
        return layouts.open_parquet([path], data)
    found = TableFile(file, data)
    if found.document:
        return annotations.open_document(found, data)
    return table.TableSource([found], data)
