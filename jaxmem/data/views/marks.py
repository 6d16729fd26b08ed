"""Keeps the records of a source that are marked with the split that was asked for."""

import itertools
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import numpy as np

from jaxmem.data import splits
from jaxmem.data.source import NO_MARKS, Source
from jaxmem.data.splits import Request
from jaxmem.data.views.subset import Subset

_log = logging.getLogger(__name__)


def select(
    source: Source, data: Request, where: str, by_place: Callable[[], np.ndarray] | None = None
) -> Source:
    """Returns the records of `data.split`, or the source itself if they are not marked.

    Args:
        source: All records.
        data: What was asked for.
        where: Names the source in messages.
        by_place: Gives the marks that follow from where the images lie, in place of the source's
            `folder_marks`. Those count only if neither the records nor the source name a split.
    """
    if data.ignore_marks or data.split == splits.ALL:
        return source
    marks = source.split_marks()
    if not marks.size and not source.split:
        marks = by_place() if by_place else source.folder_marks()
    if not marks.size:
        return source
    if source.split and splits.is_test(data.split):
        data = data._replace(named=True)
    keep = splits.choose_rows(marks, data, where)
    test_marks = list(filter(splits.is_test, np.unique(marks).tolist()))
    ids = source.image_ids() if test_marks and splits.is_for_training(data) else None
    if ids is not None:
        tested = set(itertools.compress(ids, np.isin(marks, test_marks)))
        keep[keep] = untested(itertools.compress(ids, keep), tested, where)
    return chosen_as(source if keep.all() else Subset(source, keep), data.split)


def untested(ids: Iterable[Hashable], tested: Collection[Hashable], where: str) -> np.ndarray:
    """Returns which of the training rows with these images to keep: those that are not `tested`.

    If every image is tested, the splits divide the captions and not the images, so all are kept.
    """
    keep = np.fromiter((image not in tested for image in ids), bool)
    if keep.all():
        return keep
    if not keep.any():
        _log.warning("Every training image of %s is also validation or test data.", where)
        return ~keep
    _log.warning(
        "Left out %d training examples in %s whose images are also validation or test data.",
        np.sum(~keep),
        where,
    )
    return keep


def chosen_as(source: Source, split: str) -> Source:
    """Notes on the source which split it is, and returns it."""
    source.split = split
    return source


def names_split(source: Source, data: Request) -> bool:
    """Whether some records of the source are themselves marked with `data.split`."""
    return bool(splits.asked_for(set(source.split_marks().tolist()), data))


def joined(parts: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Returns the marks of several files in turn, of which some may have none."""
    if not any(part.size for part in parts):
        return NO_MARKS
    pairs = zip(parts, sizes, strict=True)
    return np.concatenate([part if part.size else np.full(size, "") for part, size in pairs])
