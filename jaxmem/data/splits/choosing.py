"""Which files, folders and rows `data.split` takes.

While a source is being opened, its `data` entry has three more keys:

- `holdout_from` is the split that the held-out share is taken from.
- `training` says that a run is going to train on it.
- `named` says that the user asked for this very file or folder as validation or test data.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmem.config.defaults import DATA_KEYS, default_values
from jaxmem.data.splits.names import ALL, HELDOUT, is_test, kind, mark, matching, path_marks
from jaxmem.errors import UserError

_log = logging.getLogger(__name__)

Data = Mapping[str, Any]
"""A config's `data` entry."""


class NoSuchSplit(UserError):
    """None of the names that were looked at is the split that was asked for."""


class Files(NamedTuple):
    """The files to read. `are_split` if their names are those of the split that was asked for."""

    names: list[str]
    are_split: bool


def with_defaults(data: Data) -> dict[str, Any]:
    """Returns a `data` entry with every key set. Empty values count as unset."""
    defaults = default_values(DATA_KEYS) | {"holdout_from": "train"}
    return {**data, **{key: value for key, value in defaults.items() if not data.get(key)}}


def for_evaluator(train_data: Data, eval_data: Data) -> dict[str, Any]:
    """Completes an evaluator's `data`. With no `name` or `path`, it is a split of the run's data.

    Its held-out share then comes from the split that the run trains on, whatever that is called.
    """
    if eval_data.get("name") or eval_data.get("path"):
        return dict(eval_data)
    train = with_defaults(train_data)
    if train["holdout"] and train["edition"] > 2 and train["split"] not in ("train", HELDOUT):
        return {**train_data, "holdout_from": train["split"], **eval_data}
    return {**train_data, **eval_data}


def choose(names: Collection[str], data: Data, where: str) -> list[str]:
    """Returns the names that `data.split` means, or raises `NoSuchSplit`.

    Data that has only one split gives it in place of "train", but not to a run that trains on it.
    """
    split, edition = data["split"], data["edition"]
    found = matching(names, split, edition)
    if found:
        return found
    if split == ALL:
        return list(names)
    listing = ", ".join(list(names)[:20])
    kinds = set(map(mark if edition > 2 else kind, names))
    if data["named"] and edition > 2 and (len(kinds) == 1 or "train" not in kinds):
        return list(names)
    if split != "train" or len(kinds) > 1:
        raise NoSuchSplit(
            f"{where} has no split {split!r}. It has {listing}. Choose one with data.split."
        )
    if data["training"] and edition > 2:
        raise NoSuchSplit(
            f"{where} has no training split, only {listing}. To train on that all the same, "
            f"name it: --config.input.data.split={kinds.pop()}."
        )
    _log.warning("%s has no training split, so %s is read.", where, listing)
    return list(names)


def one(names: Collection[str], data: Data, where: str) -> str:
    """Like `choose`, where there must be no doubt."""
    split, found = data["split"], choose(names, data, where)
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
    data: Data,
    where: str,
    is_spelled_out: Callable[[str], bool] = lambda name: False,
) -> Files:
    """Chooses among the shards, tables or folders that a pattern or a folder gave.

    Args:
        names: Their paths, relative to `where`.
        data: The config's entry.
        where: The folder.
        is_spelled_out: Whether the user wrote out the split in a name, and so may train on it.
    """
    split = data["split"]
    if data["edition"] < 3 or split == ALL:
        return Files(list(names), False)
    marks = dict(zip(names, path_marks(names), strict=True))
    if split != "train":
        wanted = set(matching(set(marks.values()), split, data["edition"]))
        if wanted:
            return Files([name for name in names if marks[name] in wanted], True)
    marked = (name for name in names if marks[name] and is_test(marks[name]))
    tests = {name for name in marked if not is_spelled_out(name)}
    if len(tests) == len(marks):
        choose(sorted(set(marks.values())), data, where)
        return Files(list(names), False)
    if tests:
        _log.warning(
            "Left out %d files or folders in %s that are marked as validation or test data, such "
            "as %s. data.split=%s reads them.",
            *(len(tests), where, min(tests), mark(marks[min(tests)])),
        )
    return Files([name for name in names if name not in tests], False)


def choose_rows(marks: np.ndarray, data: Data, where: str) -> np.ndarray:
    """Returns whether each record is of `data.split`, given the name of its own split or "".

    Without a split that is called training, training takes all but validation and test records.
    """
    values, split = np.unique(marks).tolist(), data["split"]
    names = [value for value in values if value]
    is_training = split.lower() in ("train", "training")
    wanted = matching(names, split, data["edition"])
    if is_training and not wanted and not (data["named"] and any(map(is_test, names))):
        wanted = [value for value in values if not is_test(value)]
        if len(wanted) > 1 and not any(map(mark, names)):
            _log.warning(
                "%s has the splits %s, and all are read. data.split chooses one of them.",
                *(where, ", ".join(names[:20])),
            )
    wanted = wanted or choose(names, data, where)
    keep = np.isin(marks, [*wanted, ""] if is_training or data["named"] else wanted)
    if is_training and not keep.all():
        others = ", ".join(np.unique(marks[~keep])[:5].tolist())
        _log.info("Left out %d examples in %s that are marked %s.", np.sum(~keep), where, others)
    return keep
