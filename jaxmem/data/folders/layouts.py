"""Decides how to read a folder from the files that it holds."""

import collections
import contextlib
import logging
import posixpath
import re
from collections.abc import Sequence

from jaxmem.data import splits
from jaxmem.data.folders import leftovers, mask_folder, split_lists, table_search
from jaxmem.data.folders.folder import CLASS_CAPTION, SPLIT_NAMES, FolderSource
from jaxmem.data.folders.listing import Listing, is_parquet, outside_of, some
from jaxmem.data.shards import descriptions
from jaxmem.data.shards.tars import ShardSource
from jaxmem.data.source import NO_CAPTION, Source
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.tables import table
from jaxmem.data.views import marks
from jaxmem.errors import UserError

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_PROBES = 8
_MAX_NOTES = 40


def open_folder(path: str, data: Request) -> Source:
    """Opens a folder, and warns of what it takes for granted or leaves out."""
    listing = Listing(path, files.names_under(path))
    try:
        source = _open_plain(listing, data) if data.plain_folder and data.split == "train" else None
        if source is None:
            source = _open(listing, data)
        return split_lists.select(source, listing, data)
    finally:
        leftovers.note_images(listing)
        for note in list(dict.fromkeys(listing.notes))[-_MAX_NOTES:]:
            logging.getLogger(__name__).warning(note)


def open_parquet(paths: Sequence[str], data: Request, typed: bool = False) -> Source:
    from jaxmem.data.shards import parquet_splits  # Other data need not wait for Arrow's import.

    return parquet_splits.open_files(paths, data, typed=typed)


def _open_plain(listing: Listing, data: Request) -> Source | None:
    """Opens all of a folder for `data.plain_folder`, or returns None if it needs another layout."""
    metadata = _own_metadata(listing)
    if metadata:
        return table.TableSource(table.open_files(listing.whole([metadata]), data), data)
    pair = mask_folder.find_folders(listing)
    if pair:
        images, masks = listing.whole(pair)
        return mask_folder.MaskFolderSource(images, masks, data.ignore_marks)
    if len(listing.images) <= len(listing.shards):
        return ShardSource(listing.whole(listing.shards), data) if listing.shards else None
    source = FolderSource(listing, data)
    return None if _has_splits_as_classes(source) else _settled(source, listing, data)


def _open(listing: Listing, data: Request) -> Source:
    """Tries each layout in turn: metadata, masks, shards, other tables, splits, then images."""
    folders = listing.split_folders()
    metadata = _own_metadata(listing)
    if metadata:
        listed = table_search.open_metadata(listing, metadata, folders, data)
        return _open_split(listing, folders, data) if listed is None else listed
    pair = mask_folder.find_folders(listing)
    if pair:
        return _open_masks(listing, pair, data)
    if listing.shards and len(listing.images) <= len(listing.shards):
        return _open_split(listing, folders, data) if folders else _open_shards(listing, data)
    pictures = FolderSource(listing, data)
    described = None if pictures.captioned else _open_described(listing, folders, data)
    if described is not None:
        return described
    if folders:
        return _open_split(listing, folders, data)
    if not data.ignore_marks and data.split != splits.ALL and listing.test_folders():
        return _open_around_tests(listing, data)
    if not listing.images:
        kinds = collections.Counter(map(files.suffix, listing.names)).most_common(8)
        found = ", ".join(f"{count} .{kind}" for kind, count in kinds) or "none"
        raise UserError(
            f"{listing.path} has no images, .tar shards or Parquet files. Files found: {found}."
        )
    if _has_splits_as_classes(pictures):
        raise UserError(
            f"The subfolders of {listing.path} are splits, not classes. Give one of them, such "
            f"as {listing.path}/{pictures.class_names[0]}."
        )
    return _settled(pictures, listing, data)


def _open_described(listing: Listing, folders: list[str], data: Request) -> Source | None:
    """Opens the Parquet files or tables that describe the images, if there are any."""
    parquet = _open_parquet(listing, folders, data)
    needs_no_table = listing.images and data.caption_key in (NO_CAPTION, CLASS_CAPTION)
    if parquet is not None or needs_no_table:
        return parquet
    return table_search.search(listing, folders, data)


def _open_split(listing: Listing, folders: list[str], data: Request) -> Source:
    """Opens the folder of one split, with the class numbers that all of them share."""
    chosen = splits.one(folders, data, listing.path)
    part = listing.of_split(chosen)
    part.outside = listing.whole(outside_of(folders, listing.others))
    part.notes = listing.notes
    strays = outside_of(folders, [*listing.images, *listing.shards])
    listing.leave_out(strays, "images or shards", f"they are in none of {', '.join(folders)}")
    source = _open_beside_captions(listing, chosen, data) or _open(part, _inside(chosen, data))
    if source.class_names and not isinstance(
        source, ShardSource
    ):  # Shards hold the numbers of their classes.
        found = {chosen: set(source.class_names)}
        for other in set(folders) - {chosen}:
            with contextlib.suppress(UserError):  # It is raised when that split is used.
                opened = _open(listing.of_split(other), _inside(other, data))
                found[other] = set(opened.class_names)
        source.renumber(_shared_classes(found, chosen))
    return marks.chosen_as(source, data.split)


def _inside(folder: str, data: Request) -> Request:
    """Returns the request that reads all of a split's folder, whatever its files are called."""
    return data._replace(split="train", named=splits.is_test(folder))


def _open_around_tests(listing: Listing, data: Request) -> Source:
    """Opens all but the folders like `test`, or one of those if it is asked for."""
    tests = listing.test_folders()
    rest = listing.without(tests)
    if rest.images and not splits.asked_for(tests, data):
        why = "they are named as validation or test data. If they are not, set data.split=all"
        listing.leave_out(tests, "folders", why)
        return _open(rest, data)
    chosen = splits.one(tests, data, listing.path)
    part = listing.under(chosen)
    part.notes = listing.notes
    source = _open(part, _inside(chosen, data))
    if isinstance(source, FolderSource) and source.class_names:
        folders = splits.matching(rest.split_folders(), "train")
        trained = FolderSource(rest.under(folders[0]) if folders else rest, data).class_names
        source.renumber([*trained, *sorted(set(source.class_names) - set(trained))])
    return marks.chosen_as(source, data.split)


def _open_beside_captions(listing: Listing, folder: str, data: Request) -> Source | None:
    """Opens `images/train` if its captions are in a folder like `captions/train`."""
    if "/" not in folder:
        return None
    names = [*outside_of([folder.partition("/")[0]], listing.others)]
    names += [name for name in listing.images if name.startswith(f"{folder}/")]
    part = Listing(listing.path, names)
    part.notes = listing.notes
    source = FolderSource(part, data)
    return _settled(source, part, data) if source.captioned else None


def _shared_classes(found: dict[str, set[str]], chosen: str) -> list[str]:
    """Returns the classes of all splits, then any that only the `chosen` one has.

    A split with no class in common, such as `test/unknown`, adds none to the training split.
    """
    train = found[min(found, key=lambda name: (splits.kind(name) != "train", name))]
    shared = train.union(*(classes for classes in found.values() if classes & train))
    return sorted(shared) + sorted(found[chosen] - shared)


def _open_masks(listing: Listing, pair: tuple[str, str], data: Request) -> Source:
    images, masks = listing.whole(pair)
    folders = listing.under(pair[0]).split_folders()
    if len(folders) < 2:
        return mask_folder.MaskFolderSource(images, masks, data.ignore_marks)
    chosen = splits.one(folders, data, images)
    source = mask_folder.MaskFolderSource(
        f"{images}/{chosen}", f"{masks}/{chosen}", data.ignore_marks
    )
    return marks.chosen_as(source, data.split)


def _open_shards(listing: Listing, data: Request) -> Source:
    """Opens the shards of the split, if they are named like `train-000.tar`, or else all."""
    listing.leave_out(listing.images, "images", "only the shards there are read")
    titles = {name: re.sub(r"\d+", "", name) for name in listing.shards}
    named = splits.among(set(titles.values()))
    if len(named) < 2:
        names, are_split = splits.choose_files(listing.shards, data, listing.path)
        shards = ShardSource(_whole_shards(listing, names, data), data)
        return marks.chosen_as(shards, data.split) if are_split else shards
    wanted = splits.choose(named, data, listing.path)
    unnamed = [name for name, title in titles.items() if title not in named]
    listing.leave_out(unnamed, "shards", "they name no split")
    chosen = [name for name, title in titles.items() if title in wanted]
    source = ShardSource(_whole_shards(listing, chosen, data), data)
    return marks.chosen_as(source, data.split)


def _whole_shards(listing: Listing, names: list[str], data: Request) -> list[str]:
    """Returns the shards' paths. To be scored, they must be those that `nshards.txt` counts."""
    paths = listing.whole(names)
    folders = {posixpath.dirname(path) for path in paths}
    folder = min(folders)
    is_counted = f"{folder}/{descriptions.SHARD_COUNT}" in listing.whole(listing.others)
    if data.training or len(folders) > 1 or not is_counted:
        return paths
    declared = descriptions.declared_shards(folder, paths)
    surplus = sorted(set(paths) - set(declared))
    listing.leave_out(surplus, "shards", f"{descriptions.SHARD_COUNT} does not count them")
    return declared


def _open_parquet(listing: Listing, folders: list[str], data: Request) -> Source | None:
    """Opens the Parquet files, unless they say no more than the loose images beside them do."""
    names = [name for name in outside_of(folders, listing.others) if is_parquet(name)]
    if not names:
        return None
    if not listing.images:
        return open_parquet(listing.whole(names), data)
    try:
        source = open_parquet(listing.whole(names), data)
    except UserError as fault:
        listing.notes.append(f"A table is not used. {fault}")
        return None
    if len(source) <= len(listing.images):
        first = source.read(range(min(len(source), _PROBES)))
        if not any(isinstance(x, dict) and x.keys() & {"caption", "label"} for x in first):
            return None
    if len(source) < len(listing.images) and not source.split:
        listing.notes.append(
            f"{listing.path} has {len(listing.images):,} images, but only the {len(source):,} "
            f"rows of {some(names)} are read."
        )
    return source


def _settled(source: FolderSource, listing: Listing, data: Request) -> FolderSource:
    """Checks and notes where the captions come from, once it is certain that these are read."""
    key = data.caption_key
    if key not in ("", NO_CAPTION, CLASS_CAPTION) and not source.captioned:
        raise UserError(
            f"No image in {listing.path} has a .{key.lstrip('.').lower()} file beside it, or a "
            f".json file with the field {key!r}."
        )
    listing.leave_out(listing.shards, "shards", "only the images there are read")
    source.settle_captions(listing)
    return source


def _own_metadata(listing: Listing) -> str:
    return next((name for name in listing.others if name.lower() in _METADATA), "")


def _has_splits_as_classes(source: FolderSource) -> bool:
    names = {name.lower() for name in source.class_names}
    return bool(names) and names <= SPLIT_NAMES and not source.captioned
