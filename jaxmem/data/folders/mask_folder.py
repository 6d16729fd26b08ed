"""A folder of images and a folder of their masks, paired by name."""

import collections
import logging
import os
from collections.abc import Iterator, Sequence

import numpy as np

from jaxmem.data.folders.folder import SPLIT_NAMES
from jaxmem.data.folders.listing import Listing, outside_of, spread, stem
from jaxmem.data.pixels.images import usual_mask_indices
from jaxmem.data.pixels.masks import MaskFile
from jaxmem.data.source import BadRecord, Example, Source, attempt, hashes
from jaxmem.data.storage import files
from jaxmem.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "segmentationclass")
_ENDINGS = ("", "_mask", "_label", "_seg", "_gtFine_labelTrainIds")
_PALETTES_COMPARED = 32


def find_folders(listing: Listing) -> tuple[str, str] | None:
    """Returns the subfolders of images and of masks, if the folder has such a pair."""
    tops = sorted({name.partition("/")[0] for name in listing.images if "/" in name})
    images = [top for usual in _IMAGE_FOLDERS for top in tops if top.lower() == usual]
    masks = [top for usual in _MASK_FOLDERS for top in tops if top.lower() == usual]
    return (images[0], masks[0]) if images and masks else None


class MaskFolderSource(Source):
    """A record for each image that has a mask: a picture of the same path, but for its ending.

    Subfolders like `train` and `test` are refused with `ignore_marks`, as none would be chosen.
    """

    def __init__(self, images: str, masks: str, ignore_marks: bool = False) -> None:
        self._images = images
        self._masks = masks
        self.remote = files.is_remote(images)
        image_names = _pictures_in(images)
        mask_names = _pictures_in(masks)
        if masks.startswith(f"{images}/"):
            image_names = outside_of([masks.removeprefix(f"{images}/")], image_names)

        pairs = _pairs(image_names, mask_names, in_one_folder=images == masks)
        if not pairs:
            raise UserError(
                f"No image in {images} has a mask of the same name in {masks}. Their first files "
                f"are {image_names[:1]} and {mask_names[:1]}. "
                "data.path and data.mask_path choose the two folders."
            )
        splits = {name.partition("/")[0].lower() for name in pairs} & SPLIT_NAMES
        if len(splits) > 1 and ignore_marks:
            raise UserError(
                f"{images} holds the splits {', '.join(sorted(splits))}. Give one of them as "
                "data.path, and its masks as data.mask_path."
            )
        used = {*pairs, *pairs.values()} if images == masks else set(pairs)
        lacking = [name for name in image_names if name not in used]
        if lacking:
            logging.getLogger(__name__).warning(
                "Left out %d images without a mask, such as %s/%s.",
                len(lacking),
                images,
                lacking[0],
            )
        self._names = np.array([[*map(os.fsencode, pair)] for pair in sorted(pairs.items())])

        sample = (self._paths(index) for index in spread(range(len(self)), _PALETTES_COMPARED))
        read = (attempt(files.read_whole, mask) for _, mask in sample)
        self._usual_indices = usual_mask_indices(x for x in read if not isinstance(x, BadRecord))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Example:
        image, mask = map(files.read_whole, self._paths(index))
        mask = MaskFile(mask)
        mask.usual_indices = self._usual_indices
        return {"image": image, "mask": mask}

    def record_name(self, index: int) -> str:
        return " with ".join(self._paths(index))

    def image_hashes(self) -> np.ndarray:
        return hashes(map(os.fsdecode, self._names[:, 0]))

    def image_paths(self) -> Iterator[str]:
        return (self._paths(index)[0] for index in range(len(self)))

    def _paths(self, index: int) -> tuple[str, str]:
        image, mask = map(os.fsdecode, self._names[index])
        return f"{self._images}/{image}", f"{self._masks}/{mask}"


def _pairs(images: Sequence[str], masks: Sequence[str], in_one_folder: bool) -> dict[str, str]:
    """Maps each image to its mask. `in_one_folder`, a mask is neither its own nor an image too."""
    by_stem = collections.defaultdict(list)
    for name in sorted(masks, key=lambda name: files.suffix(name) != "png"):
        by_stem[stem(name)].append(name)
    pairs = {}
    taken = set()
    for image in sorted(images, key=_likeliest_image_first):
        title = stem(image).removesuffix("_leftImg8bit")
        found = [mask for ending in _ENDINGS for mask in by_stem.get(title + ending, ())]
        if in_one_folder:
            found = [] if image in taken else [mask for mask in found if mask != image]
        if found:
            pairs[image] = found[0]
            taken.add(found[0])
    return pairs


def _likeliest_image_first(name: str) -> tuple[bool, bool]:
    return files.suffix(name) not in ("jpg", "jpeg"), files.suffix(name) == "png"


def _pictures_in(folder: str) -> list[str]:
    if not files.is_folder(folder):
        raise UserError(f"{folder} is not a folder. Masks need a folder of each kind.")
    return Listing(folder, files.names_under(folder)).images
