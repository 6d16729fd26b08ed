"""Applies `data.holdout` to sources: finds what identifies each image, and keeps one side."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxmem.data import splits
from jaxmem.data.source import Source, hash_of
from jaxmem.data.views import checksums
from jaxmem.data.views.mixture import Mixture
from jaxmem.data.views.subset import Subset


def divide(parts: Sequence[Source], share: float, *, heldout: bool, copies: bool) -> list[Source]:
    """Returns about `share` of the images of each part if `heldout`, else the rest.

    With `copies`, an image that is stored under several names or in several parts is on one side.
    """
    hashes = np.concatenate([part.image_hashes() for part in parts])
    if copies:
        whole = Mixture(parts)

        def contents(indices: Sequence[int]) -> Iterator[int | None]:
            return (hash_of(image) if image else None for image in whole.images(indices))

        sums = np.concatenate([checksums.of_source(part) for part in parts])
        is_held = splits.with_copies_together(hashes, share, sums, contents)
    else:
        is_held = splits.is_held_out(hashes, share)
    keep = is_held if heldout else ~is_held
    ends = np.cumsum([len(part) for part in parts])
    return list(map(Subset, parts, np.split(keep, ends[:-1])))
