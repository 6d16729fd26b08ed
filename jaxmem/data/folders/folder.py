"""A folder of images, with captions beside them or classes as subfolders."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmem.data import splits
from jaxmem.data.folders import leftovers
from jaxmem.data.folders.listing import Listing, some, stem
from jaxmem.data.folders.sidecars import Sidecars
from jaxmem.data.shards import counts
from jaxmem.data.source import NO_CAPTION, NO_MARKS, BadRecord, Example, Source, evenly, hashes
from jaxmem.data.storage import files

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}

CLASS_CAPTION = "label"
"""The `caption_key` that asks for the names of the subfolders, whatever else is there."""
_PROBES = 16


class FolderSource(Source):
    """A record for each image, in the order of their paths. `captioned` ones have caption files."""

    def __init__(self, listing: Listing, data: Mapping[str, Any]) -> None:
        self._path, self.remote = listing.path, files.is_remote(listing.path)
        self._key, self._released = data["caption_key"], data["edition"] == 1
        self._sidecars, images = Sidecars(listing.path, data), listing.images
        captions = self._sidecars.pair(listing)
        count = sum(map(bool, captions))
        classes = sorted({name.split("/")[0] for name in images if "/" in name})
        self.captioned = bool(count and (self._key or 2 * count >= len(images) or not classes[1:]))
        # A class folder with a .json beside each image still has classes. Numbers are batches.
        labelled = not self.captioned or (
            len(classes) > 1
            and all("/" in name for name in images)
            and not any(map(str.isdecimal, classes))
            and all(files.suffix(name) == "json" for name in captions if name)
        )
        self._named = not (self.captioned or self._sidecars.in_doubt)
        self.renumber(classes if labelled and self._key != NO_CAPTION else [])
        self._has_json = any(files.suffix(name) == "json" for name in listing.others)
        # One string of bytes is far smaller than a list, and quick to pickle.
        entries = [os.fsencode(f"{i}\0{c}") for i, c in zip(images, captions, strict=True)]
        self._entries, self._starts = b"".join(entries), np.cumsum([0, *map(len, entries)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Example:
        image, caption = self._names(index)
        example: Example = {}
        if self.captioned:
            if not caption:
                raise BadRecord("missing caption")
            example["caption"] = self._sidecars.caption(caption)
        if self.class_names:
            if "/" not in image:
                raise BadRecord("not in a class folder")
            name = image.split("/")[0]
            example["label"] = self._labels[name]
            if self._named:
                example["caption"] = name
        example["image"] = files.read_whole(f"{self._path}/{image}")
        return example

    def record_name(self, index: int) -> str:
        return f"{self._path}/{self._names(index)[0]}"

    def image_hashes(self) -> np.ndarray:
        return hashes(self._names(index)[0] for index in range(len(self)))

    def image_paths(self) -> Iterator[str]:
        return map(self.record_name, range(len(self)))

    def split_marks(self) -> np.ndarray:
        """Returns the split in the .json file of each image, if a sample of them names any."""

        def fields(index: int) -> dict[str, Any]:
            image, caption = self._names(index)
            is_json = files.suffix(caption) == "json"
            return self._sidecars.fields(caption if is_json else f"{stem(image)}.json")

        probed = evenly(len(self) if self._has_json else 0, _PROBES)
        names = splits.split_columns(sorted({name for index in probed for name in fields(index)}))
        if not names:
            return NO_MARKS

        def cells(index: int) -> list[object]:
            return list(map(fields(index).get, names))

        rows = counts.each(cells, range(len(self)), self.remote)
        return splits.column_marks(dict(zip(names, zip(*rows, strict=True), strict=True)))

    def excerpts(self) -> Iterator[bytes]:
        yield self._entries
        yield from super().excerpts()

    def renumber(self, class_names: Sequence[str]) -> None:
        """Numbers the classes by their place in a list that has them all."""
        self.class_names = class_names
        self._labels = {name: number for number, name in enumerate(class_names)}

    def settle_captions(self, listing: Listing) -> None:
        """Notes where the captions come from. Classes give none if other files seem to."""
        if self._key == NO_CAPTION:
            return
        indices = range(len(self) if listing.others else 0)
        captions = [name for index in indices if (name := self._names(index)[1])]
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
        if suspects := leftovers.like_captions(unread, listing):
            self._named = self._released
            listing.notes.append(
                f"Files that look like captions are not used: {some(suspects)}. Give a table with "
                "the columns image and caption as data.path, or their ending as data.caption_key."
            )
        elif unread:
            listing.notes.append(f"{len(unread):,} other files are not read: {some(unread)}.")
        if self.class_names and self._named:
            listing.notes.append(
                f"Each image in {self._path} has its folder's name as its class and caption: "
                f"{some(self.class_names)}."
            )
        elif self.class_names:
            listing.notes.append(
                f"The images in {self._path} have classes but no captions. "
                f"data.caption_key={CLASS_CAPTION} makes their folders' names the captions."
            )

    def _names(self, index: int) -> list[str]:
        index = range(len(self))[index]
        return os.fsdecode(self._entries[self._starts[index] : self._starts[index + 1]]).split("\0")
