"""Finds the tables and annotation files that describe the images in a folder."""

import collections
import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence

from jaxmem.data import splits
from jaxmem.data.folders import leftovers
from jaxmem.data.folders.listing import Listing, outside_of, some, stem
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.tables import annotations, table
from jaxmem.data.tables.file import TableFile
from jaxmem.data.tables.table import TableSource
from jaxmem.errors import UserError

_LABELS = re.compile(r"\b(label|class)", re.IGNORECASE)
_MAX_NAMES = 64
_TABLE = re.compile(r"\.(csv|tsv|jsonl|ndjson|json|txt)(\.gz|\.bz2|\.xz)?$", re.IGNORECASE)
# COCO's files of boxes are too large to parse for nothing, and they too have a "description".
_JSON_CAPTIONS = re.compile(r'caption|"(sentences|text|prompt)"|\.\w{3,4}"\s*:|^\W*\[', re.I)
_CAPTIONS = re.compile(r"caption|text|title|description|prompt|sentence", re.IGNORECASE)


def open_metadata(
    listing: Listing, name: str, folders: Sequence[str], data: Request
) -> TableSource | None:
    """Opens the folder's own `metadata.*`, with that of subfolders which it does not cover."""
    [top] = table.open_files(listing.whole([name]), data)
    _locate_images(top, set(listing.whole(listing.images)))
    below = [x for x in _metadata(outside_of(folders, listing.others)) if "/" in x]
    if below:
        covered = set(map(os.path.dirname, TableSource([top], data).image_paths()))
        below = [x for x in below if os.path.dirname(_plain(f"{listing.path}/{x}")) not in covered]
    tables = [top, *_usable(listing, below, data)]
    return _source(listing, tables, tables, folders, data)


def search(listing: Listing, folders: Sequence[str], data: Request) -> TableSource | None:
    """Opens the tables outside the splits' `folders` that give the images captions, if any do."""
    names = outside_of(folders, listing.others)
    metadata = _usable(listing, _metadata(names), data)
    found = metadata or _usable(listing, _likely(listing, names, data.caption_key), data)
    by_name = {x.path[len(listing.path) + 1 :]: x for x in found}
    named = splits.among(by_name)
    if not metadata and all(map(splits.kind, by_name)):
        named = list(by_name)
    split = data.split
    chosen = list(by_name)
    if named:
        if not splits.matching(named, split) and splits.matching(folders, split):
            return None
        chosen = splits.choose(named, data, listing.path)
    is_split = bool(named)
    if chosen and not (named or metadata or folders):
        chosen, is_split = splits.choose_files(chosen, data, listing.path)
    takes_all = bool(metadata) or split == splits.ALL
    if not takes_all and not _are_parts_of_one([by_name[name] for name in chosen]):
        if not named:
            listing.notes.append(
                f"The captions could be those in {some(listing.whole(chosen))}. Give one of them "
                "as data.path."
            )
            return None
        chosen = [splits.one(chosen, data, listing.path)]
    if not chosen:
        return None
    own = [by_name[name] for name in chosen]
    source = _source(listing, own, found, folders, data, is_split=is_split)
    if source is None:
        return None
    logging.getLogger(__name__).info("Reading %s through %s.", listing.path, some(chosen))
    if source.class_names and len(own) < len(found) and (named or not data.ignore_marks):
        source.renumber(TableSource(found, data).class_names or source.class_names)
    source.leave_out_images_of([x for x in found if x not in own], data)
    return source


def _source(
    listing: Listing,
    own: list[TableFile],
    found: list[TableFile],
    folders: Sequence[str],
    data: Request,
    is_split: bool = False,
) -> TableSource | None:
    """Returns the rows of `own` that are in the split, and counts images that no table names."""
    source = TableSource(own, data)
    split = data.split
    if is_split:
        source.split = split
    elif not annotations.select_split(source, data) and folders and not _names_it(source, data):
        homes = _split_folder_of_each(source, listing, folders)
        if any(homes):
            wanted = splits.one(folders, data, listing.path)
            source.keep(home == wanted or (not home and split == "train") for home in homes)
            if wanted not in homes:
                return None
            source.split = split
    used = set(map(_plain, TableSource(found, data).image_paths()))
    others = [folder for folder in folders if folder not in splits.matching(folders, split)]
    images = outside_of(others, listing.images)
    unlisted = [name for name in images if _plain(f"{listing.path}/{name}") not in used]
    listing.leave_out(unlisted, "images", f"they are not listed in {some([x.path for x in own])}")
    return source


def _split_folder_of_each(
    source: TableSource, listing: Listing, folders: Sequence[str]
) -> list[str]:
    """Returns which of the `folders` has each row's image, or "" if none does."""
    roots = {folder: _plain(f"{listing.path}/{folder}") + "/" for folder in folders}
    return [
        next((folder for folder, root in roots.items() if path.startswith(root)), "")
        for path in map(_plain, source.image_paths())
    ]


def _names_it(source: TableSource, data: Request) -> bool:
    """Whether a column names the split, which then counts for more than the images' folders."""
    if data.ignore_marks:
        return False
    cells = set(source.split_marks().tolist())
    return len(cells) > 1 and bool(splits.asked_for(cells, data))


def _metadata(names: Sequence[str]) -> list[str]:
    """Returns the first `metadata.*` of each folder."""
    tables = [x for x in names if _TABLE.sub("/", posixpath.basename(x)).lower() == "metadata/"]
    return sorted({posixpath.dirname(name): name for name in reversed(tables)}.values())


def _likely(listing: Listing, names: Sequence[str], caption_key: str) -> list[str]:
    """Returns the files that speak of captions. Of those with one name, the first is looked at."""
    stems = {x for name in map(posixpath.basename, listing.images) for x in (name, stem(name))}
    alike = collections.defaultdict(list)
    for name in names:
        base = posixpath.basename(name)
        if _TABLE.search(name) and stem(base) not in stems:
            alike[re.sub(r"\d+", "", base)].append(name)
    wants_labels = bool(alike) and _has_no_classes(listing)
    likely = []
    for base in sorted(alike, key=lambda base: alike[base][0].count("/"))[:_MAX_NAMES]:
        text = leftovers.ends_of(f"{listing.path}/{alike[base][0]}")
        words = _JSON_CAPTIONS if files.suffix(base) == "json" else _CAPTIONS
        has_labels = wants_labels and _LABELS.search(text.partition("\n")[0])
        has_key = caption_key and caption_key in text
        is_compressed = "\0" in text
        if words.search(text) or has_labels or has_key or is_compressed:
            likely += alike[base]
    return sorted(likely)


def _usable(listing: Listing, names: list[str], data: Request) -> list[TableFile]:
    """Returns the tables that describe images which exist, and notes why others fail."""
    known = set(listing.whole(listing.images)) if names else set()
    usable = []
    faults = {}
    for name, found in zip(names, table.try_files(listing.whole(names), data), strict=True):
        if isinstance(found, UserError):
            faults[name] = found
            continue
        _, caption, label = found.format.columns
        if caption or (label and (_metadata([name]) or _has_no_classes(listing))):
            if _locate_images(found, known):
                usable.append(found)
            elif len(found):
                listing.notes.append(f"{found.path} is not used, as its images were not found.")
    good = {posixpath.basename(found.path) for found in usable}
    for name, fault in faults.items():
        if posixpath.basename(name) in good:  # It is a part of the data, and no stray file.
            raise fault
    if faults:
        count = f"{len(faults):,} tables are" if len(faults) > 1 else "A table is"
        listing.notes.append(f"{count} not used. {next(iter(faults.values()))}")
    return usable


def _has_no_classes(listing: Listing) -> bool:
    """Whether the subfolders cannot be classes, so that a table of labels is worth reading."""
    tops = {name.partition("/")[0] for name in listing.images if "/" in name}
    return len(tops - set(listing.split_folders())) < 2


def _locate_images(found: TableFile, known: set[str]) -> bool:
    """Returns whether the table's images exist, and points it at them if they are elsewhere."""
    beside = any(f"{found.folder}/{name}" in known for name in found.first_images)
    return beside or annotations.find_images(found)


def _are_parts_of_one(tables: list[TableFile]) -> bool:
    """Whether they are like `part1.csv` and `part2.csv`, or each is for a folder of its own."""
    if len({posixpath.dirname(x.path) for x in tables}) == len(tables):
        return len({(x.folder, *x.first_images) for x in tables}) == len(tables)
    names = {re.sub(r"\d+", "", posixpath.basename(x.path)) for x in tables}
    starts = {(x.folder, *x.first_images) for x in tables}
    return len(names) == 1 and len(starts) == len(tables) and not any(x.document for x in tables)


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))
