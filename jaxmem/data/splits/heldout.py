"""Which images `data.holdout` sets aside. A hash of each image decides, whatever the seed."""

import collections
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from jaxmem.data.splits.names import HELDOUT, mark
from jaxmem.data.splits.request import Request

_FILLER_NAMES = 4
_FILLER_SHARE = 0.05
"""An image under so many names, which are also such a share of all names, is a placeholder."""


def is_divided(data: Request) -> bool:
    """Whether `data.holdout` takes its share from the split that is asked for.

    An evaluator inherits the share from the run, and still scores a test split whole.
    """
    split = data.split
    if not data.holdout:
        return False
    if split == HELDOUT or split.startswith("train"):
        return True
    if data.simple_holdout:
        return False
    return data.training or split == data.holdout_from or mark(split) == "train"


def is_held_out(hashes: np.ndarray, share: float) -> np.ndarray:
    """Returns the side of each 64-bit hash. A larger share holds out all that a smaller does."""
    return hashes / 2.0**64 < share


def with_copies_together(
    hashes: np.ndarray,
    share: float,
    checksums: np.ndarray,
    contents: Callable[[Sequence[int]], Iterable[Hashable]],
) -> np.ndarray:
    """Like `is_held_out`, but every copy of an image goes to the side of the first.

    Args:
        hashes: For each record, a hash of its image's name or content.
        share: `data.holdout`.
        checksums: For each record, a number that copies of an image share, and a few others too.
        contents: Identifies the images of the records at some indices beyond doubt, or gives None
            for one that cannot be read. It is asked only where a checksum is on both sides.
    """
    held = is_held_out(hashes, share)
    on_both_sides = np.intersect1d(checksums[held], checksums[~held])
    suspects = np.flatnonzero(np.isin(checksums, on_both_sides)).tolist()
    copies = collections.defaultdict(list)
    for index, content in zip(suspects, contents(suspects), strict=True):
        if content is not None:
            copies[content].append(index)
    filler_names = max(_FILLER_NAMES, _FILLER_SHARE * len(np.unique(hashes)))
    for indices in copies.values():
        if len(set(hashes[indices].tolist())) < filler_names:
            held[indices] = held[indices[0]]
            continue
        logging.getLogger(__name__).warning(
            "%d of the %d examples show one and the same image. That is too many to put on one "
            "side of data.holdout, so it is both trained on and held out.",
            len(indices),
            len(hashes),
        )
    return held
