"""Finds the split of each image in a folder, from lists like VOC's `val.txt` or from its path."""

import collections
import os
import posixpath
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxmem.data import splits
from jaxmem.data.folders.listing import Listing, stem
from jaxmem.data.pixels import images
from jaxmem.data.source import NO_MARKS, Source
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.views import marks

_MOST_LISTS = 200


def select(source: Source, listing: Listing, data: Request) -> Source:
    """Returns the records of `data.split` among those that were read from a folder.

    A record's own mark comes first, lists of images next, and the names in its image's path last.
    """
    return marks.select(source, data, listing.path, lambda: _marks(source, listing))


def _marks(source: Source, listing: Listing) -> np.ndarray:
    root = os.path.normpath(listing.path) + "/"
    names = [
        path.removeprefix(root) if path.startswith(root) else posixpath.basename(path)
        for path in map(os.path.normpath, source.image_paths())
    ]
    if not names:
        return NO_MARKS
    found = _from_lists(names, listing) or splits.path_marks(names, images=True)
    return np.array(found, str) if any(map(splits.is_test, set(found))) else NO_MARKS


def _from_lists(names: Sequence[str], listing: Listing) -> list[str]:
    """Returns the list that has each image, in the folder whose lists have the most images."""
    folders = _lists_by_folder(listing)
    best: list[str] = []
    most = 0
    for folder in sorted(folders, key=lambda name: (not name.endswith("Segmentation"), name)):
        entries: dict[str, str] = {}
        for name in sorted(folders[folder], key=_test_lists_first):
            title = stem(posixpath.basename(name))
            entries = dict.fromkeys(_entries(f"{listing.path}/{name}"), title) | entries
        found = [_listed_as(name, entries) for name in names]
        count = len(found) - found.count("")
        if count > most:
            best = found
            most = count
    return best


def _lists_by_folder(listing: Listing) -> dict[str, list[str]]:
    """Returns the text files that are named for a split, and are not the caption of an image."""
    texts = [name for name in listing.others if files.suffix(name) == "txt"]
    lists = [name for name in texts if splits.mark(posixpath.basename(name))]
    if not lists:
        return {}
    pictures = set(map(posixpath.basename, listing.images))
    pictures |= set(map(stem, pictures))
    lists = [name for name in lists if stem(posixpath.basename(name)) not in pictures]
    folders = collections.defaultdict(list)
    for name in sorted(lists, key=lambda name: len(posixpath.basename(name)))[:_MOST_LISTS]:
        folders[posixpath.dirname(name)].append(name)
    return folders


def _test_lists_first(name: str) -> bool:
    """A key to sort by, because an image of `val.txt` is also in `trainval.txt`."""
    return not splits.is_test(posixpath.basename(name))


def _entries(path: str) -> set[str]:
    """Returns the images in a list, without their endings. A label may follow each."""
    text = (files.read_if_present(path) or b"").decode("utf-8-sig", "replace")
    entries = set()
    for line in map(str.strip, text.replace("\\", "/").splitlines()):
        first_word = re.split(r"[\s,]", line)[0]
        for entry in {line, first_word} - {""}:
            name = posixpath.normpath(entry).lstrip("/")
            entries.add(stem(name) if files.suffix(name) in images.SUFFIXES else name)
    return entries


def _listed_as(name: str, entries: Mapping[str, str]) -> str:
    """Returns the list that has an image, or "". It may leave out the path's first folders."""
    parts = stem(name).split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((entries[ending] for ending in endings if ending in entries), "")
