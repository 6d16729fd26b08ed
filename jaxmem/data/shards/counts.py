"""How many examples each shard has, found out without reading them all."""

import contextlib
import json
import logging
import posixpath
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tqdm

from jaxmem.data.order import lanes_for
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.errors import UserError

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_log = logging.getLogger(__name__)

EXACT = "exact"
"""The `num_examples` that has every shard counted."""

# What can be counted in about ten seconds. Opening a file costs as much as some examples.
_QUICK_EXAMPLES = 100_000
_QUICK_DOWNLOAD = 2**30
_EXAMPLES_PER_FILE = 30
_EXAMPLES_PER_REQUEST = 300

# What is counted, in a few minutes, if an epoch would otherwise leave examples out.
PATIENT_EXAMPLES = 1_000_000
_PATIENT_DOWNLOAD = 16 * 2**30

_MOST_WHEN_REACHED = 50_000_000
"""To count shards as they are reached, a host that resumes must index all that came before."""
_FEW_SHARDS = 16
"""So few are all read in the first steps, and so are counted even if they come with counts."""
_MOST_REQUESTS = 5000
_USUAL_SIZE = 0.2
"""Shards within this share of the median size are taken to be full, and so of one length."""


class Counts(NamedTuple):
    """How many records each shard has.

    Attributes:
        sizes: The number for each shard.
        slack: By what share a number may be off with no warning. It is None if they are certain.
        when_reached: Whether the order follows the true numbers, which are learnt during training.
    """

    sizes: list[int]
    slack: float | None = None
    when_reached: bool = False


def of_shards(
    shards: Sequence[File],
    data: Request,
    count: Callable[[int], int],
    has_footers: bool,
) -> Counts:
    """Returns a number for each shard. All hosts get the same.

    Args:
        shards: The files.
        data: What was asked for, with the `num_examples` of these shards.
        count: Reads the shard of that number, and gives its true count.
        has_footers: Whether that takes only a look at the shard's end.
    """
    if data.num_examples == EXACT:
        return _counted(shards, count)
    is_cheap = has_footers and _is_affordable(shards)
    total = data.num_examples
    if isinstance(total, int) and total > 0:
        guess = _shared_out(total, _relative_sizes(shards) + 1e-9)
        if data.estimate_counts:
            return Counts(guess, _USUAL_SIZE)
        if is_cheap:
            return _within_total(_counted(shards, count).sizes, total)
        return _with_total(shards, guess, count, data.resample)

    stated = _stated([shard.path for shard in shards], _is_affordable(shards))
    if is_cheap and not stated:
        return _counted(shards, count)
    guess = _estimated(shards, stated, count)
    is_worth_it = not stated or len(shards) <= _FEW_SHARDS
    if len(shards) == 1 or (is_worth_it and _is_quick(shards, sum(guess))):
        return _counted(shards, count)
    if len(stated) == len(shards):
        return Counts(guess, 0)
    is_uneven = not data.estimate_counts and _usual_count(shards, count) is None
    if is_uneven and _can_wait_for(shards, sum(guess)):
        return _counted(shards, count)
    _log.warning(
        "%d of the shards from %s on come with no count, so the %d examples of an epoch are "
        "an estimate. input.data.num_examples gives the number, or with %r has it counted.",
        len(shards) - len(stated),
        shards[0].path,
        sum(guess),
        EXACT,
    )
    if data.estimate_counts:
        return Counts(guess, _USUAL_SIZE)
    when_reached = is_uneven and _can_count_later(shards, sum(guess), data.resample)
    return Counts(guess, 0, when_reached)


def _counted(shards: Sequence[File], count: Callable[[int], int]) -> Counts:
    return Counts(each(count, range(len(shards)), files.is_remote(shards[0].path)))


def _middle(shards: Sequence[File]) -> int:
    """Returns the shard of the median size."""
    return sorted(range(len(shards)), key=lambda shard: shards[shard].size)[len(shards) // 2]


def _relative_sizes(shards: Sequence[File]) -> np.ndarray:
    """Returns each shard's size as a multiple of the median, and 1 if it is near that."""
    sizes = np.array([shard.size for shard in shards]) / max(shards[_middle(shards)].size, 1)
    sizes[abs(sizes - 1) <= _USUAL_SIZE] = 1
    return sizes


def _estimated(
    shards: Sequence[File], stated: dict[int, int], count: Callable[[int], int]
) -> list[int]:
    """Fills in the counts that are not `stated` from the sizes. If none is, it counts one shard."""
    sizes = _relative_sizes(shards)
    middle = _middle(shards)
    known = stated or {middle: count(middle)}
    rates = [number / (sizes[shard] or 1) for shard, number in known.items() if number]
    rate = statistics.median(rates) if rates else 0
    return [known.get(shard, max(1, round(rate * size))) for shard, size in enumerate(sizes)]


def _with_total(
    shards: Sequence[File], guess: list[int], count: Callable[[int], int], resample: bool
) -> Counts:
    """Finds the cheapest way to give each record once in an epoch, whose length is known."""
    total = sum(guess)
    can_count_later = _can_count_later(shards, total, resample)
    if can_count_later and lanes_for(len(shards)) == 1:
        return Counts(guess, 0, when_reached=True)
    usual = _usual_count(shards, count)
    rest = total - (usual or 0) * (len(shards) - 1)
    if usual and 0 < rest <= usual:  # As a writer leaves them that fills one shard after another.
        smallest = min(reversed(shards), key=lambda shard: shard.size)
        if rest == usual or count(shards.index(smallest)) == rest:
            return Counts([rest if shard == smallest else usual for shard in shards], 0)
    if can_count_later:
        return Counts(guess, 0, when_reached=True)
    if _can_wait_for(shards, total):
        return _within_total(_counted(shards, count).sizes, total)
    _log.warning(
        "The shards from %s on do not share data.num_examples=%d evenly, and are too many to "
        "count first. So one epoch leaves out some examples and repeats others, which later "
        "epochs make up for. A sizes.json beside the shards, or input.data.num_examples=%s, "
        "gives each example once in every epoch.",
        shards[0].path,
        total,
        EXACT,
    )
    return Counts(guess, 0)


def _within_total(sizes: list[int], total: int) -> Counts:
    """Returns the true sizes, or their shares of an epoch that was given another length."""
    if sum(sizes) == total:
        return Counts(sizes)
    return Counts(_shared_out(total, np.array(sizes) + 1e-9), 0)


def _usual_count(shards: Sequence[File], count: Callable[[int], int]) -> int | None:
    """Returns the count that a small, a middling and the largest shard share, if they do.

    The very smallest is passed over, as the last shard that was written is seldom full.
    """
    by_size = sorted(range(len(shards)), key=lambda shard: shards[shard].size)
    sample = [*by_size[1:2], by_size[-1]]
    middle = by_size[len(shards) // 2]
    others = {shard for shard in sample if shards[shard].size != shards[middle].size}
    found = {count(shard) for shard in (middle, *others)}
    return found.pop() if len(found) == 1 else None


def _is_affordable(shards: Sequence[File]) -> bool:
    """Whether there is time to ask for a little of every shard."""
    return not files.is_remote(shards[0].path) or len(shards) <= _MOST_REQUESTS


def _is_quick(shards: Sequence[File], total: int) -> bool:
    if not files.is_remote(shards[0].path):
        return total + _EXAMPLES_PER_FILE * len(shards) <= _QUICK_EXAMPLES
    is_small = sum(shard.size for shard in shards) <= _QUICK_DOWNLOAD
    return is_small and total + _EXAMPLES_PER_REQUEST * len(shards) <= _QUICK_EXAMPLES


def _can_wait_for(shards: Sequence[File], total: int) -> bool:
    is_local = not files.is_remote(shards[0].path)
    fits = is_local or sum(shard.size for shard in shards) <= _PATIENT_DOWNLOAD
    return fits and total <= PATIENT_EXAMPLES


def _can_count_later(shards: Sequence[File], total: int, resample: bool) -> bool:
    return not (resample or files.is_remote(shards[0].path)) and total <= _MOST_WHEN_REACHED


def _shared_out(total: int, weights: np.ndarray) -> list[int]:
    """Returns numbers of at least 1 that add up to `total`, in proportion to the weights."""
    if total < len(weights):
        raise UserError(
            f"data.num_examples={total} is less than the {len(weights):,} shards. Give the number "
            "of examples in all of them together."
        )
    ends = np.round(np.cumsum(weights) / weights.sum() * (total - len(weights))).astype(int)
    return (1 + np.diff(ends, prepend=0)).tolist()


def _stated(paths: Sequence[str], affordable: bool) -> dict[int, int]:
    """Returns the counts that come with the shards. A request for each may not be `affordable`."""
    folders = list(dict.fromkeys(map(posixpath.dirname, paths)))
    remote = files.is_remote(paths[0])
    listed: dict[str, Any] = {}
    if affordable or len(folders) <= _MOST_REQUESTS:
        for found in each(_listed, folders, remote):
            listed |= found
    counts = [listed.get(path) for path in paths]
    if affordable and not any(counts) and _successes(paths[0]) is not None:
        counts = each(_successes, paths, remote)
    return {shard: n for shard, n in enumerate(counts) if type(n) is int and n >= 0}


def _listed(folder: str) -> dict[str, Any]:
    """Reads open_clip's sizes.json, or the _info.json of timm's data sets."""
    counts = _json(f"{folder}/sizes.json")
    if not counts:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            for split in _json(f"{folder}/_info.json")["splits"].values():
                counts |= zip(split["filenames"], split["shard_lengths"], strict=True)
    as_numbers = {name: int(n) for name, n in counts.items() if str(n).isdecimal()}
    return {f"{folder}/{posixpath.basename(name)}": n for name, n in as_numbers.items()}


def _successes(path: str) -> Any:
    """Reads what img2dataset writes beside each shard."""
    return _json(f"{posixpath.splitext(path)[0]}_stats.json").get("successes")


def _json(path: str) -> dict[str, Any]:
    data = files.read_if_present(path)
    with contextlib.suppress(ValueError):
        value = json.loads(data or "{}")
        if isinstance(value, dict):
            return value
    _log.warning("%s is not a JSON object, so its counts are not used.", path)
    return {}


def each(function: Callable[[_Item], _T], items: Sequence[_Item], remote: bool) -> list[_T]:
    """Returns the result for each item, several at a time if `remote`, and shows progress."""
    with ThreadPoolExecutor(16) as pool:
        results: Iterable[_T] = pool.map(function, items) if remote else map(function, items)
        return list(tqdm.tqdm(results, "Counting examples", len(items), leave=False, delay=2))
