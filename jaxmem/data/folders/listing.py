"""The files under a folder, sorted into images, shards and the rest."""

import math
import os
from collections.abc import Sequence
from typing import TypeVar

from jaxmem.data import splits
from jaxmem.data.pixels import images
from jaxmem.data.storage import files

_T = TypeVar("_T")
_IMAGE_ENDINGS = frozenset(images.SUFFIXES)
_SHARD_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class Listing:
    """Holds relative paths in sorted order, and the warnings that reading them calls for.

    Args:
        path: The folder.
        names: The files under it.
    """

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self.path = path
        self.names = names
        self.images: list[str] = []
        self.shards: list[str] = []
        self.others: list[str] = []
        for name in names:
            if is_shard(name):
                self.shards.append(name)
            elif files.suffix(name) in _IMAGE_ENDINGS:
                self.images.append(name)
            else:
                self.others.append(name)
        self.outside: list[str] = []
        """The whole paths of files that lie beside the folders of all splits."""
        self.notes: list[str] = []
        self.is_split = False
        """Whether it is the folder of one split, beside those of the others."""

    def under(self, folder: str) -> "Listing":
        """Returns the listing of a subfolder, with no notes yet."""
        names = [name[len(folder) + 1 :] for name in self.names if name.startswith(f"{folder}/")]
        return Listing(f"{self.path}/{folder}", names)

    def whole(self, names: Sequence[str]) -> list[str]:
        """Returns the whole path of each name."""
        return [f"{self.path}/{name}" for name in names]

    def split_folders(self) -> list[str]:
        """Returns the folders like `train` and `test`, looking through one that holds all data."""
        data = [*self.images, *self.shards]
        tops = {name.partition("/")[0] for name in data if "/" in name}
        loose = [name for name in data if "/" not in name]
        if 2 * len(loose) >= len(data):
            tops.add("")
        found = splits.among(tops)
        if found or len(tops) > 1 or "" in tops:
            return found
        [top] = tops
        inner = self.under(top).split_folders()
        return [f"{top}/{name}" for name in inner] if len(inner) > 1 else []

    def test_folders(self) -> list[str]:
        """Returns the folders like `test` that lie among others, such as those of classes."""
        tops = sorted({name.partition("/")[0] for name in self.images if "/" in name})
        marks = splits.path_marks([f"{top}/" for top in tops])
        tests = [top for top, mark in zip(tops, marks, strict=True) if splits.is_test(mark)]
        if self.is_split and len(tests) < len(tops):  # `train/test/1.jpg` is of the class `test`.
            nested = {name.partition("/")[0] for name in self.images if name.count("/") > 1}
            return [top for top in tests if top in nested or top.lower() != "test"]
        return tests

    def of_split(self, folder: str) -> "Listing":
        """Like `under`, for one of the `split_folders`."""
        part = self.under(folder)
        part.is_split = True
        return part

    def without(self, folders: Sequence[str]) -> "Listing":
        """Returns the listing of all else, which adds to the same notes."""
        rest = Listing(self.path, outside_of(folders, self.names))
        rest.outside = self.outside
        rest.notes = self.notes
        rest.is_split = self.is_split
        return rest

    def leave_out(self, names: Sequence[str], what: str, why: str) -> None:
        """Counts and names files that are not used."""
        if names:
            self.notes.append(
                f"Left out {len(names):,} {what} in {self.path} ({some(names)}): {why}."
            )


def is_shard(path: str) -> bool:
    return path.lower().endswith(_SHARD_ENDINGS)


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def outside_of(folders: Sequence[str], names: Sequence[str]) -> list[str]:
    prefixes = tuple(f"{folder}/" for folder in folders)
    return [name for name in names if not name.startswith(prefixes)]


def stem(name: str) -> str:
    return os.path.splitext(name)[0]


def some(names: Sequence[str]) -> str:
    """Returns the first few names, for a message."""
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def spread(items: Sequence[_T], count: int) -> Sequence[_T]:
    """Returns at most `count` items, evenly spaced."""
    step = max(math.ceil(len(items) / count), 1)
    return items[::step]
