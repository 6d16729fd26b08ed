"""Decides how to read a folder from the files that it holds."""

import collections
import contextlib
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmem.data import marks, splits
from jaxmem.data.folders import folder_tables, leftovers, mask_folder
from jaxmem.data.folders.folder import CLASS_CAPTION, SPLIT_NAMES, FolderSource
from jaxmem.data.folders.listing import Listing, is_parquet, outside_of, some
from jaxmem.data.shards.tars import ShardSource
from jaxmem.data.source import NO_CAPTION, Source
from jaxmem.data.storage import files
from jaxmem.data.tables import table
from jaxmem.errors import UserError

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_PROBES = 8
_MAX_NOTES = 40


def open_folder(path: str, data: Mapping[str, Any]) -> Source:
    """Opens a folder, and warns of what it takes for granted or leaves out."""
    listing = Listing(path, files.names_under(path), data["edition"])
    try:
        resumed = data["edition"] == 1 and data["split"] == "train"
        source = _open_first_edition(listing, data) if resumed else None
        source = _open(listing, data) if source is None else source
        return marks.select(source, data, path, listing)
    finally:
        leftovers.note_images(listing)
        for note in list(dict.fromkeys(listing.notes))[-_MAX_NOTES:]:
            logging.getLogger(__name__).warning(note)


def open_parquet(paths: Sequence[str], data: Mapping[str, Any], typed: bool = False) -> Source:
    from jaxmem.data.shards import parquet_splits  # Other data need not wait for Arrow's import.

    return parquet_splits.open_files(paths, data, typed=typed)


def _open_first_edition(listing: Listing, data: Mapping[str, Any]) -> Source | None:
    """That edition knows no splits, and no table but the folder's own `metadata.*`."""
    if name := _own_metadata(listing):
        return table.TableSource(table.open_files(listing.whole([name]), data), data)
    if pair := mask_folder.find_folders(listing.names, 1):
        images, masks = listing.whole(pair)
        return mask_folder.MaskFolderSource(images, masks, 1)
    if len(listing.images) <= len(listing.shards):
        return ShardSource(listing.whole(listing.shards), data) if listing.shards else None
    source = FolderSource(listing, data)
    return None if _has_splits_as_classes(source) else _settled(source, listing, data)


def _open(listing: Listing, data: Mapping[str, Any]) -> Source:
    folders = listing.split_folders()
    source: Source | None
    if name := _own_metadata(listing):
        source = folder_tables.open_metadata(listing, name, folders, data)
        return _open_split(listing, folders, data) if source is None else source
    if pair := mask_folder.find_folders(listing.names, data["edition"]):
        return _open_masks(listing, pair, data)
    if listing.shards and len(listing.images) <= len(listing.shards):
        return _open_split(listing, folders, data) if folders else _open_shards(listing, data)
    pictures = FolderSource(listing, data)
    if not pictures.captioned:
        settled = listing.images and data["caption_key"] in (NO_CAPTION, CLASS_CAPTION)
        for search in [_open_parquet] + [folder_tables.search] * (not settled):
            if (source := search(listing, folders, data)) is not None:
                return source
    if folders:
        return _open_split(listing, folders, data)
    if listing.test_folders() and data["split"] != splits.ALL:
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


def _open_split(listing: Listing, folders: list[str], data: Mapping[str, Any]) -> Source:
    """Opens the folder of one split, with the class numbers that all of them share."""
    chosen = splits.one(folders, data, listing.path)
    part, whole = listing.of_split(chosen), _inside(chosen, data)
    part.outside, part.notes = listing.whole(outside_of(folders, listing.others)), listing.notes
    strays = outside_of(folders, [*listing.images, *listing.shards])
    listing.leave_out(strays, "images or shards", f"they are in none of {', '.join(folders)}")
    source = _open_beside_captions(listing, chosen, data) or _open(part, whole)
    if source.class_names:
        found = {chosen: set(source.class_names)}
        for other in set(folders) - {chosen}:
            with contextlib.suppress(UserError):  # It is raised when that split is used.
                opened = _open(listing.of_split(other), _inside(other, data))
                found[other] = set(opened.class_names)
        source.renumber(_shared_classes(found, chosen))
    source.split = data["split"]
    return source


def _inside(folder: str, data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entry that reads the whole of a split's folder, whatever its files are called."""
    return {**data, "split": "train", "named": splits.is_test(folder)}


def _open_around_tests(listing: Listing, data: Mapping[str, Any]) -> Source:
    """Opens all but the folders like `test`, or one of those if it is asked for."""
    tests = listing.test_folders()
    rest = listing.without(tests)
    if rest.images and not splits.matching(tests, data["split"], data["edition"]):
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
        source.renumber(trained + sorted(set(source.class_names) - set(trained)))
    return marks.chosen_as(source, data["split"])


def _open_beside_captions(listing: Listing, folder: str, data: Mapping[str, Any]) -> Source | None:
    """Opens `images/train` if its captions are in a folder like `captions/train`."""
    if "/" not in folder:
        return None
    names = [*outside_of([folder.partition("/")[0]], listing.others)]
    names += [name for name in listing.images if name.startswith(f"{folder}/")]
    part = Listing(listing.path, names, data["edition"])
    part.notes = listing.notes
    source = FolderSource(part, data)
    return _settled(source, part, data) if source.captioned else None


def _shared_classes(found: dict[str, set[str]], chosen: str) -> list[str]:
    """A split with no class in common, such as `test/unknown`, adds none to the training split."""
    train = found[min(found, key=lambda name: (splits.kind(name) != "train", name))]
    shared = train.union(*(classes for classes in found.values() if classes & train))
    return sorted(shared) + sorted(found[chosen] - shared)


def _open_masks(listing: Listing, pair: tuple[str, str], data: Mapping[str, Any]) -> Source:
    paths, folders = listing.whole(pair), listing.under(pair[0]).split_folders()
    if len(folders) < 2:
        return mask_folder.MaskFolderSource(paths[0], paths[1], data["edition"])
    chosen = splits.one(folders, data, paths[0])
    images, masks = (f"{path}/{chosen}" for path in paths)
    source = mask_folder.MaskFolderSource(images, masks, data["edition"])
    source.split = data["split"]
    return source


def _open_shards(listing: Listing, data: Mapping[str, Any]) -> Source:
    """Shards named like `train-000.tar` and `test-000.tar` are splits."""
    listing.leave_out(listing.images, "images", "only the shards there are read")
    titles = [re.sub(r"\d+", "", name) for name in listing.shards]
    named = splits.among(set(titles))
    if len(named) < 2:
        names, are_split = splits.choose_files(listing.shards, data, listing.path)
        shards = ShardSource(listing.whole(names), data)
        return marks.chosen_as(shards, data["split"]) if are_split else shards
    wanted = splits.choose(named, data, listing.path)
    pairs = list(zip(listing.shards, titles, strict=True))
    listing.leave_out(
        [x for x, title in pairs if title not in named], "shards", "they name no split"
    )
    source = ShardSource(listing.whole([x for x, title in pairs if title in wanted]), data)
    source.split = data["split"]
    return source


def _open_parquet(listing: Listing, folders: list[str], data: Mapping[str, Any]) -> Source | None:
    """Beside loose images, Parquet files are read if they say more than the folder does."""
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


def _settled(source: FolderSource, listing: Listing, data: Mapping[str, Any]) -> FolderSource:
    key = data["caption_key"]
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
