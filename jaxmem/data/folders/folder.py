"""A folder of images, with captions beside them or classes as subfolders."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmem.data import splits
from jaxmem.data.folders import leftovers
from jaxmem.data.folders.listing import Listing, some, stem
from jaxmem.data.folders.sidecars import Sidecars
from jaxmem.data.shards import counts
from jaxmem.data.source import NO_CAPTION, NO_MARKS, BadRecord, Example, Source, evenly, hashes
from jaxmem.data.splits import Request
from jaxmem.data.storage import files

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}

CLASS_CAPTION = "label"
"""The `caption_key` that asks for the names of the subfolders, whatever else is there."""
_PROBES = 16


class _Names(NamedTuple):
    """The files of a record, relative to the folder. The `caption` is empty if there is none."""

    image: str
    caption: str


class FolderSource(Source):
    """A record for each image, in the order of their paths. `captioned` ones have caption files."""

    def __init__(self, listing: Listing, data: Request) -> None:
        self._path = listing.path
        self.remote = files.is_remote(listing.path)
        self._key = data.caption_key
        self._is_plain = data.plain_folder
        self._sidecars = Sidecars(listing.path, data)
        self._has_json = any(files.suffix(name) == "json" for name in listing.others)
        self._reads_other_json = False

        images = listing.images
        captions = self._sidecars.pair(listing)
        present = [name for name in captions if name]
        classes = sorted({name.split("/")[0] for name in images if "/" in name})
        has_classes = len(classes) > 1
        are_most_captioned = 2 * len(present) >= len(images)
        self.captioned = bool(present and (self._key or are_most_captioned or not has_classes))
        # A class folder with a .json beside each image still has classes. Numbers are batches.
        is_labelled = not self.captioned or (
            has_classes
            and all("/" in name for name in images)
            and not any(map(str.isdecimal, classes))
            and all(files.suffix(name) == "json" for name in present)
        )
        self._classes_are_captions = not self.captioned and not self._sidecars.in_doubt
        self.renumber(classes if is_labelled and self._key != NO_CAPTION else [])

        # One string of bytes is far smaller than a list, and quick to pickle.
        pairs = zip(images, captions, strict=True)
        entries = [os.fsencode(f"{image}\0{caption}") for image, caption in pairs]
        self._entries = b"".join(entries)
        self._starts = np.cumsum([0, *map(len, entries)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Example:
        image, caption = self._names(index)
        example: Example = {}
        if self.captioned:
            if not caption:
                raise BadRecord("missing caption")
            example = self._sidecars.read(caption)
        if self._reads_other_json and "json" not in example:
            example |= self._sidecars.json_of(f"{stem(caption or image)}.json")
        if self.class_names:
            if "/" not in image:
                raise BadRecord("not in a class folder")
            name = image.split("/")[0]
            example["label"] = self._labels[name]
            if self._classes_are_captions:
                example["caption"] = name
        example["image"] = files.read_whole(f"{self._path}/{image}")
        return example

    def record_name(self, index: int) -> str:
        return f"{self._path}/{self._names(index).image}"

    def image_hashes(self) -> np.ndarray:
        return hashes(self._names(index).image for index in range(len(self)))

    def image_paths(self) -> Iterator[str]:
        return map(self.record_name, range(len(self)))

    def split_marks(self) -> np.ndarray:
        """Returns the split in the .json file of each image, if a sample of them names any."""

        def fields(index: int) -> dict[str, Any]:
            image, caption = self._names(index)
            is_json = files.suffix(caption) == "json"
            return self._sidecars.fields(caption if is_json else f"{stem(image)}.json")

        if not self._has_json:
            return NO_MARKS
        probed = evenly(len(self), _PROBES)
        names = splits.split_columns(sorted({name for index in probed for name in fields(index)}))
        if not names:
            return NO_MARKS

        def cells(index: int) -> list[object]:
            return list(map(fields(index).get, names))

        rows = counts.each(cells, range(len(self)), self.remote)
        columns = zip(*rows, strict=True)
        return splits.column_marks(dict(zip(names, columns, strict=True)))

    def excerpts(self) -> Iterator[bytes]:
        yield self._entries
        yield from super().excerpts()

    def renumber(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self._labels = {name: number for number, name in enumerate(class_names)}

    def settle_captions(self, listing: Listing) -> None:
        """Notes where the captions come from. Classes give none if other files seem to."""
        if self._key == NO_CAPTION:
            return
        indices = range(len(self)) if listing.others else ()
        captions = list(filter(None, (self._names(index).caption for index in indices)))
        if not captions or any(files.suffix(name) != "json" for name in captions):
            self._reads_other_json = self._sidecars.have_negatives(listing)
        if self.captioned:
            self._sidecars.note_more_lines(captions, listing)
            return
        if captions:
            listing.notes.append(
                f"Only {len(captions):,} images in {self._path} have a caption file "
                f"({some(captions)}), so its subfolders are taken as classes. "
                f"data.caption_key={files.suffix(captions[0])} uses the captions."
            )
        unread = [] if self._key else leftovers.unread(listing, set(captions))
        suspects = leftovers.like_captions(unread, listing)
        if suspects:
            self._classes_are_captions = self._is_plain
            listing.notes.append(
                f"Files that look like captions are not used: {some(suspects)}. Give a table with "
                "the columns image and caption as data.path, or their ending as data.caption_key."
            )
        elif unread:
            listing.notes.append(f"{len(unread):,} other files are not read: {some(unread)}.")
        if self.class_names and self._classes_are_captions:
            listing.notes.append(
                f"Each image in {self._path} has its folder's name as its class and caption: "
                f"{some(self.class_names)}."
            )
        elif self.class_names:
            listing.notes.append(
                f"The images in {self._path} have classes but no captions. "
                f"data.caption_key={CLASS_CAPTION} makes their folders' names the captions."
            )

    def _names(self, index: int) -> _Names:
        index = range(len(self))[index]
        entry = self._entries[self._starts[index] : self._starts[index + 1]]
        return _Names(*os.fsdecode(entry).split("\0"))
