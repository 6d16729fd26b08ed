"""A folder of images and a folder of their masks, paired by name."""

import logging
import os
from collections.abc import Iterator, Sequence

import numpy as np

from jaxmem.data.folders.folder import SPLIT_NAMES
from jaxmem.data.pixels.images import SUFFIXES, usual_mask_indices
from jaxmem.data.pixels.masks import MaskFile
from jaxmem.data.source import BadRecord, Example, Source, attempt, hashes
from jaxmem.data.storage import files
from jaxmem.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "segmentationclass")
_ENDINGS = ("", "_mask", "_label", "_seg", "_gtFine_labelTrainIds")
_PALETTES_COMPARED = 32


def find_folders(names: Sequence[str], edition: int = 2) -> tuple[str, str] | None:
    """Returns the subfolders of images and of masks, if these files lie in such a pair."""
    tops = {name.partition("/")[0] for name in _pictures(names, edition) if "/" in name}
    images, masks = (
        next((top for kind in kinds for top in sorted(tops) if top.lower() == kind), None)
        for kinds in (_IMAGE_FOLDERS, _MASK_FOLDERS)
    )
    return (images, masks) if images and masks else None


class MaskFolderSource(Source):
    """A record for each image that has a mask: a picture of the same path, but for its ending."""

    def __init__(self, images: str, masks: str, edition: int = 2) -> None:
        self._folders, self.remote = (images, masks), files.is_remote(images)
        for folder in self._folders:
            if not files.is_folder(folder):
                raise UserError(f"{folder} is not a folder. Masks need a folder of each kind.")
        image_names, mask_names = (_pictures(files.names_under(x), edition) for x in self._folders)
        known = set(mask_names) if images == masks else set()
        by_stem: dict[str, list[str]] = {}
        for name in sorted(mask_names, key=lambda name: files.suffix(name) != "png"):
            by_stem.setdefault(os.path.splitext(name)[0], []).append(name)
        if masks.startswith(f"{images}/"):
            inside = f"{masks.removeprefix(images)[1:]}/"
            image_names = [name for name in image_names if not name.startswith(inside)]

        pairs = {}
        for image in sorted(image_names, key=_likeliest_image_first):
            stems = (
                os.path.splitext(image)[0].removesuffix("_leftImg8bit") + ending
                for ending in _ENDINGS
            )
            found = [
                x for stem in stems for x in by_stem.get(stem, ()) if not (known and x == image)
            ]
            if found and (not known or image in known):
                pairs[image] = found[0]
                known.discard(found[0])  # In a shared folder, a mask is not an image too.
        if not pairs:
            raise UserError(
                f"No image in {images} has a mask of the same name in {masks}. Their first files "
                f"are {image_names[:1]} and {mask_names[:1]}. "
                "data.path and data.mask_path choose the two folders."
            )
        splits = {name.partition("/")[0].lower() for name in pairs} & SPLIT_NAMES
        if len(splits) > 1 and edition < 3:  # Since then, `marks` chooses one.
            raise UserError(
                f"{images} holds the splits {', '.join(sorted(splits))}. Give one of them as "
                "data.path, and its masks as data.mask_path."
            )
        used = {*pairs, *(pairs.values() if images == masks else ())}
        if lacking := [name for name in image_names if name not in used]:
            logging.getLogger(__name__).warning(
                "Left out %d images without a mask, such as %s/%s.",
                len(lacking),
                images,
                lacking[0],
            )
        self._names = np.array([[*map(os.fsencode, pair)] for pair in sorted(pairs.items())])
        self._edition = edition
        sample = range(0, len(self), -(-len(self) // _PALETTES_COMPARED))
        read = (attempt(files.read_whole, self._paths(index)[1]) for index in sample)
        self._usual_indices = usual_mask_indices(x for x in read if not isinstance(x, BadRecord))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Example:
        image, mask = map(files.read_whole, self._paths(index))
        mask = MaskFile(mask)
        mask.usual_indices, mask.unquestioned = self._usual_indices, self._edition == 1
        return {"image": image, "mask": mask}

    def record_name(self, index: int) -> str:
        return " with ".join(self._paths(index))

    def image_hashes(self) -> np.ndarray:
        return hashes(map(os.fsdecode, self._names[:, 0]))

    def image_paths(self) -> Iterator[str]:
        return (self._paths(index)[0] for index in range(len(self)))

    def _paths(self, index: int) -> list[str]:
        pairs = zip(self._folders, self._names[index], strict=True)
        return [f"{folder}/{os.fsdecode(name)}" for folder, name in pairs]


def _likeliest_image_first(name: str) -> tuple[bool, bool]:
    return files.suffix(name) not in ("jpg", "jpeg"), files.suffix(name) == "png"


def _pictures(names: Sequence[str], edition: int) -> list[str]:
    suffixes = files.IMAGE_SUFFIXES if edition == 1 else SUFFIXES
    return [name for name in names if files.suffix(name) in suffixes]
