"""Applies `data.holdout` to sources: finds what identifies each image, and keeps one side."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxmem.data import checksums, splits
from jaxmem.data.mixture import Mixture
from jaxmem.data.source import Source
from jaxmem.data.subset import Subset, subset


def divide(parts: Sequence[Source], share: float, *, heldout: bool, copies: bool) -> list[Source]:
    """Returns about `share` of the images of each part if `heldout`, else the rest.

    With `copies`, an image that is stored under several names or in several parts is on one side.
    """
    known = np.concatenate([_image_hashes(part) for part in parts])
    if copies:
        whole = Mixture(parts)

        def contents(indices: Sequence[int]) -> Iterator[int | None]:
            return (_hash(image) if image else None for image in checksums.images(whole, indices))

        sums = np.concatenate([checksums.of_source(part) for part in parts])
        held = splits.with_copies_together(known, share, sums, contents)
    else:
        held = splits.is_held_out(known, share)
    ends = np.cumsum([len(part) for part in parts])
    sides = zip(parts, np.split(held == heldout, ends[:-1]), strict=True)
    return [subset(part, keep) for part, keep in sides]


def hashes(images: Iterable[str | bytes]) -> np.ndarray:
    """Returns 64 bits for each name or content, the same in every process and release."""
    return np.fromiter(map(_hash, images), np.uint64)


def _image_hashes(source: Source) -> np.ndarray:
    if isinstance(source, Subset):
        return _image_hashes(source.whole)[source.indices]
    if hasattr(source, "image_hashes"):
        return source.image_hashes()
    images = checksums.images(source, range(len(source)))
    return hashes(str(index) if image is None else image for index, image in enumerate(images))


def _hash(name: str | bytes) -> int:
    data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
