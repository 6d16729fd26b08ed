"""Which files, folders and rows `data.split` takes."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem.data.splits.names import ALL, is_test, kind, mark, matching, path_marks
from jaxmem.data.splits.request import Request
from jaxmem.errors import UserError

_log = logging.getLogger(__name__)


class NoSuchSplit(UserError):
    """None of the names that were looked at is the split that was asked for."""


class Files(NamedTuple):
    """The files to read. `are_split` if their names are those of the split that was asked for."""

    names: list[str]
    are_split: bool


def asked_for(names: Iterable[str], data: Request) -> list[str]:
    """Returns the names that `data.split` means, which may be none."""
    return matching(names, data.split, kind if data.ignore_marks else mark)


def is_for_training(data: Request) -> bool:
    """Whether the split that is asked for must be kept free of test images."""
    return mark(data.split) == "train" and not data.named and not data.ignore_marks


def choose(names: Collection[str], data: Request, where: str) -> list[str]:
    """Returns the names that `data.split` means, or raises `NoSuchSplit`.

    Data that has only one split gives it in place of "train", but not to a run that trains on it.
    """
    split = data.split
    found = asked_for(names, data)
    if found:
        return found
    if split == ALL:
        return list(names)
    listing = ", ".join(list(names)[:20])
    kinds = set(map(kind if data.ignore_marks else mark, names))
    if data.named and not data.ignore_marks and (len(kinds) == 1 or "train" not in kinds):
        return list(names)
    if split != "train" or len(kinds) > 1:
        raise NoSuchSplit(
            f"{where} has no split {split!r}. It has {listing}. Choose one with data.split."
        )
    if data.training and not data.ignore_marks:
        raise NoSuchSplit(
            f"{where} has no training split, only {listing}. To train on that all the same, "
            f"name it: --config.input.data.split={kinds.pop()}."
        )
    _log.warning("%s has no training split, so %s is read.", where, listing)
    return list(names)


def one(names: Collection[str], data: Request, where: str) -> str:
    """Returns the one name that `data.split` means, and raises if several fit equally well."""
    split = data.split
    found = choose(names, data, where)
    found = [name for name in found if name.lower() == split.lower()] or found
    found = matching(found, split) or found  # `val` is preferred to `minival`.
    if len(found) > 1:
        raise UserError(
            f"{where}: the split {split!r} could be {' or '.join(found[:20])}. Give more of its "
            "name as data.split, or its whole path as data.path."
        )
    return found[0]


def choose_files(
    names: Sequence[str],
    data: Request,
    where: str,
    is_spelled_out: Callable[[str], bool] = lambda name: False,
) -> Files:
    """Chooses among the shards, tables or folders that a pattern or a folder gave.

    Args:
        names: Their paths, relative to `where`.
        data: What was asked for.
        where: The folder.
        is_spelled_out: Whether the user wrote out the split in a name, and so may train on it.
    """
    split = data.split
    if data.ignore_marks or split == ALL:
        return Files(list(names), are_split=False)
    marks = dict(zip(names, path_marks(names), strict=True))
    if split != "train":
        wanted = set(asked_for(set(marks.values()), data))
        if wanted:
            return Files([name for name in names if marks[name] in wanted], are_split=True)
    marked = (name for name in names if marks[name] and is_test(marks[name]))
    tests = {name for name in marked if not is_spelled_out(name)}
    if len(tests) == len(marks):
        choose(sorted(set(marks.values())), data, where)  # It raises unless test data will do.
        return Files(list(names), are_split=False)
    if tests:
        _log.warning(
            "Left out %d files or folders in %s that are marked as validation or test data, such "
            "as %s. data.split=%s reads them.",
            len(tests),
            where,
            min(tests),
            mark(marks[min(tests)]),
        )
    return Files([name for name in names if name not in tests], are_split=False)


def choose_rows(marks: np.ndarray, data: Request, where: str) -> np.ndarray:
    """Returns whether each record is of `data.split`, given the name of its own split or "".

    Without a split that is called training, training takes all but validation and test records.
    """
    values = np.unique(marks).tolist()
    names = [value for value in values if value]
    is_training = data.split.lower() in ("train", "training")
    wanted = asked_for(names, data)
    asks_for_tests = data.named and any(map(is_test, names))
    if is_training and not wanted and not asks_for_tests:
        wanted = [value for value in values if not is_test(value)]
        if len(wanted) > 1 and not any(map(mark, names)):
            _log.warning(
                "%s has the splits %s, and all are read. data.split chooses one of them.",
                where,
                ", ".join(names[:20]),
            )
    wanted = wanted or choose(names, data, where)
    takes_unmarked = is_training or data.named
    keep = np.isin(marks, [*wanted, ""] if takes_unmarked else wanted)
    if is_training and not keep.all():
        others = ", ".join(np.unique(marks[~keep])[:5].tolist())
        _log.info("Left out %d examples in %s that are marked %s.", np.sum(~keep), where, others)
    return keep
