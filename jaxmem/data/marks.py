"""Collects the split that each record of a source is marked with, and keeps those asked for."""

import collections
import itertools
import logging
import os
import posixpath
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmem.data import splits
from jaxmem.data.folders.listing import Listing, stem
from jaxmem.data.pixels import images
from jaxmem.data.source import NO_MARKS, Source
from jaxmem.data.storage import files
from jaxmem.data.subset import Subset

_MOST_LISTS = 200


def select(
    source: Source, data: Mapping[str, Any], where: str, listing: Listing | None = None
) -> Source:
    """Returns the records of `data.split`, or the source itself if they are not marked.

    A record's own mark comes first. In a folder's `listing`, lists of images such as `val.txt`
    come next. The names in the image's path come last.
    """
    if data["edition"] < 3 or data["split"] == splits.ALL:
        return source
    marks = source.split_marks()
    if not marks.size and not source.split:
        marks = _in_folder(source, listing) if listing else source.folder_marks()
    if not marks.size:
        return source
    if source.split and splits.is_test(data["split"]):
        data = {**data, "named": True}
    keep = splits.choose_rows(marks, data, where)
    is_test = np.isin(marks, list(filter(splits.is_test, np.unique(marks).tolist())))
    ids = source.image_ids() if is_for_training(data) and is_test.any() else None
    if ids is not None:
        tested = set(itertools.compress(ids, is_test))
        keep[keep] = untested(itertools.compress(ids, keep), tested, where)
    return chosen_as(source if keep.all() else Subset(source, keep), data["split"])


def is_for_training(data: Mapping[str, Any]) -> bool:
    """Whether the split that is asked for must be free of test images."""
    return data["edition"] > 2 and splits.mark(data["split"]) == "train" and not data["named"]


def untested(ids: Iterable[Hashable], tested: Collection[Hashable], where: str) -> np.ndarray:
    """Returns which of the training rows with these images to keep: those that are not `tested`.

    If every image is tested, the splits divide the captions and not the images, so all are kept.
    """
    keep = np.fromiter((image not in tested for image in ids), bool)
    log = logging.getLogger(__name__)
    if keep.all():
        return keep
    if not keep.any():
        log.warning("Every training image of %s is also validation or test data.", where)
        return ~keep
    log.warning(
        "Left out %d training examples in %s whose images are also validation or test data.",
        *(np.sum(~keep), where),
    )
    return keep


def chosen_as(source: Source, split: str) -> Source:
    """Notes on the source which split it is."""
    source.split = split
    return source


def names_split(source: Source, data: Mapping[str, Any]) -> bool:
    """Whether some records of the source are themselves marked with `data.split`."""
    cells = set(source.split_marks().tolist())
    return bool(splits.matching(cells, data["split"], data["edition"]))


def joined(parts: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Returns the marks of several files in turn, of which some may have none."""
    if not any(part.size for part in parts):
        return NO_MARKS
    pairs = zip(parts, sizes, strict=True)
    return np.concatenate([part if part.size else np.full(size, "") for part, size in pairs])


def _in_folder(source: Source, listing: Listing) -> np.ndarray:
    root = os.path.normpath(listing.path) + "/"
    paths = (os.path.normpath(path) for path in source.image_paths())
    names = [x.removeprefix(root) if x.startswith(root) else posixpath.basename(x) for x in paths]
    if not names:
        return NO_MARKS
    marks = _from_lists(names, listing) or splits.path_marks(names, images=True)
    return np.array(marks, str) if any(map(splits.is_test, set(marks))) else NO_MARKS


def _from_lists(names: Sequence[str], listing: Listing) -> list[str]:
    """Reads lists like VOC's `val.txt`, from the folder that lists the most images."""
    texts = [name for name in listing.others if files.suffix(name) == "txt"]
    lists = [name for name in texts if splits.mark(posixpath.basename(name))]
    pictures = set(map(posixpath.basename, listing.images if lists else ()))
    pictures |= set(map(stem, pictures))
    lists = [name for name in lists if stem(posixpath.basename(name)) not in pictures]
    folders = collections.defaultdict(list)
    for name in sorted(lists, key=lambda name: len(posixpath.basename(name)))[:_MOST_LISTS]:
        folders[posixpath.dirname(name)].append(name)
    best: list[str] = []
    most = 0
    for folder in sorted(folders, key=lambda name: (not name.endswith("Segmentation"), name)):
        entries: dict[str, str] = {}
        for name in sorted(folders[folder], key=_test_lists_first):
            title = stem(posixpath.basename(name))
            entries = dict.fromkeys(_entries(f"{listing.path}/{name}"), title) | entries
        marks = [_listed_as(name, entries) for name in names]
        count = len(marks) - marks.count("")
        if count > most:
            best, most = marks, count
    return best


def _test_lists_first(name: str) -> bool:
    """An image of `val.txt` is also in `trainval.txt`."""
    return not splits.is_test(posixpath.basename(name))


def _entries(path: str) -> set[str]:
    """Returns the images in a list, without their endings. A label may follow each."""
    text = (files.read_if_present(path) or b"").decode("utf-8-sig", "replace")
    entries = set()
    for line in text.replace("\\", "/").splitlines():
        for entry in {line.strip(), re.split(r"[\s,]", line.strip())[0]} - {""}:
            name = posixpath.normpath(entry).lstrip("/")
            entries.add(stem(name) if files.suffix(name) in images.SUFFIXES else name)
    return entries


def _listed_as(name: str, entries: Mapping[str, str]) -> str:
    """A list may leave out the first folders of an image's path."""
    parts = stem(name).split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((entries[ending] for ending in endings if ending in entries), "")
