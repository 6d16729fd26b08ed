"""How many examples each shard has, found out without reading them all."""

import contextlib
import json
import logging
import posixpath
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tqdm

from jaxmem.data.order import Blocks
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.errors import UserError

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

EXACT = "exact"
"""The `num_examples` that has every shard counted."""

_QUICK_EXAMPLES, _EXAMPLES_PER_FILE, _QUICK_DOWNLOAD = 100_000, 30, 2**30
"""What can be counted in about ten seconds. Opening a file costs as much as some examples."""
PATIENT_EXAMPLES, _PATIENT_DOWNLOAD = 1_000_000, 16 * 2**30
"""What is counted, in a few minutes, if an epoch would otherwise leave examples out."""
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
    data: Mapping[str, Any],
    count: Callable[[int], int],
    has_footers: bool,
) -> Counts:
    """Returns a number for each shard. All hosts get the same.

    Args:
        shards: The files.
        data: The config's entry, with the `num_examples` of these shards.
        count: Reads the shard of that number, and gives its true count.
        has_footers: Whether that takes only a look at the shard's end.
    """
    every, remote = range(len(shards)), files.is_remote(shards[0].path)
    given = data["num_examples"]
    if given == EXACT:
        return Counts(each(count, every, remote))
    middle = sorted(every, key=lambda shard: shards[shard].size)[len(shards) // 2]
    weights = np.array([shard.size for shard in shards]) / max(shards[middle].size, 1)
    weights[abs(weights - 1) <= _USUAL_SIZE] = 1
    affordable = not remote or len(shards) <= _MOST_REQUESTS
    if given:
        guess = _shared_out(given, weights + 1e-9)
        if data["edition"] < 3:
            return Counts(guess, _USUAL_SIZE)
        if has_footers and affordable:
            return _within_total(each(count, every, remote), given)
        return _with_total(shards, guess, count, data["resample"])
    stated = _stated([shard.path for shard in shards], affordable)
    if has_footers and affordable and not stated:
        return Counts(each(count, every, remote))
    known = stated or {middle: count(middle)}
    rate = statistics.median([n / (weights[shard] or 1) for shard, n in known.items() if n] or [0])
    counts = [known.get(shard, max(1, round(rate * weights[shard]))) for shard in every]
    quick = (
        sum(counts) + _EXAMPLES_PER_FILE * (10 if remote else 1) * len(shards) <= _QUICK_EXAMPLES
    )
    quick &= not remote or sum(shard.size for shard in shards) <= _QUICK_DOWNLOAD
    if len(shards) == 1 or (quick and (not stated or len(shards) <= _FEW_SHARDS)):
        return Counts(each(count, every, remote))
    if len(stated) == len(shards):
        return Counts(counts, 0)
    is_uneven = data["edition"] > 2 and _usual_count(shards, count) is None
    if is_uneven and _can_wait_for(shards, sum(counts)):
        return Counts(each(count, every, remote))
    _log.warning(
        "%d of the shards from %s on come with no count, so the %d examples of an epoch are "
        "an estimate. input.data.num_examples gives the number, or with %r has it counted.",
        *(len(shards) - len(stated), shards[0].path, sum(counts), EXACT),
    )
    if data["edition"] < 3:
        return Counts(counts, _USUAL_SIZE)
    return Counts(counts, 0, is_uneven and _can_count_later(shards, sum(counts), data["resample"]))


def _with_total(
    shards: Sequence[File], guess: list[int], count: Callable[[int], int], resample: bool
) -> Counts:
    """Finds the cheapest way to give each record once in an epoch, whose length is known."""
    total, remote = sum(guess), files.is_remote(shards[0].path)
    can_count_later = _can_count_later(shards, total, resample)
    if can_count_later and Blocks(guess, edition=3).locality.lanes == 1:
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
        return _within_total(each(count, range(len(shards)), remote), total)
    _log.warning(
        "The shards from %s on do not share data.num_examples=%d evenly, and are too many to "
        "count first. So one epoch leaves out some examples and repeats others, which later "
        "epochs make up for. A sizes.json beside the shards, or input.data.num_examples=%s, "
        "gives each example once in every epoch.",
        *(shards[0].path, total, EXACT),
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


def _can_wait_for(shards: Sequence[File], total: int) -> bool:
    is_near = not files.is_remote(shards[0].path)
    fits = is_near or sum(shard.size for shard in shards) <= _PATIENT_DOWNLOAD
    return fits and total <= PATIENT_EXAMPLES


def _can_count_later(shards: Sequence[File], total: int, resample: bool) -> bool:
    return not (resample or files.is_remote(shards[0].path)) and total <= _MOST_WHEN_REACHED


def _shared_out(total: int, weights: np.ndarray) -> list[int]:
    if total < len(weights):
        raise UserError(
            f"data.num_examples={total} is less than the {len(weights):,} shards. Give the number "
            "of examples in all of them together."
        )
    ends = np.round(np.cumsum(weights) / weights.sum() * (total - len(weights))).astype(int)
    return (1 + np.diff(ends, prepend=0)).tolist()


def _stated(paths: Sequence[str], affordable: bool) -> dict[int, int]:
    """Returns the counts that come with the shards. A request for each may not be `affordable`."""
    folders, remote = list(dict.fromkeys(map(posixpath.dirname, paths))), files.is_remote(paths[0])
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
        if isinstance(value := json.loads(data or "{}"), dict):
            return value
    _log.warning("%s is not a JSON object, so its counts are not used.", path)
    return {}


def each(function: Callable[[Any], _T], items: Sequence[Any], remote: bool) -> list[_T]:
    """Applies it to all, several at a time if that waits for the network, and shows progress."""
    with ThreadPoolExecutor(16) as pool:
        results: Iterable[_T] = pool.map(function, items) if remote else map(function, items)
        return list(tqdm.tqdm(results, "Counting examples", len(items), leave=False, delay=2))
