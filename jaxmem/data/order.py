"""Training orders, as pure functions from a position in an endless stream to a record."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem.data import notices
from jaxmem.errors import UserError

SHARDS_AT_ONCE = 8
WINDOW = 8192
"""Records shuffled together: a run of neighbours from each of the shards being read."""

_FEWEST_LANES, _MOST_LANES, _ROWS_PER_LANE = 8, 64, 512
_SHARDS_PER_LANE = 8
"""Two lanes share the shard where they meet, so this bounds what is fetched twice to an eighth."""

_SMALL_SOURCE = 2**16
"""grain's shuffle walks a range at least this long, which is slow for fewer records."""


class Locality(NamedTuple):
    """How a source that is read shard by shard is best gone through.

    Attributes:
        lanes: Into how many parts an epoch may be cut, which are then read side by side.
        reach: The positions for which the same shards are in use.
        near: Whether a bad record's substitute comes from those shards.
    """

    lanes: int = 1
    reach: int = 0
    near: bool = False


class Lanes:
    """Gives each run of neighbouring rows in a batch its own part of every epoch.

    A host loads neighbouring rows, so it needs only the shards of its lanes. The lanes depend on
    the batch and the data, and not on the hosts.
    """

    def __init__(self, locality: Locality, batch_size: int, epoch_size: int) -> None:
        wanted = min(max(_FEWEST_LANES, batch_size // _ROWS_PER_LANE), _MOST_LANES)
        self._count = min(wanted, locality.lanes, batch_size)
        self._batch, self._epoch, self._reach = batch_size, epoch_size, locality.reach

    def position(self, slot: int) -> int:
        """Returns the position in the source's order for a row of the endless run of batches."""
        if self._count == 1:
            return slot
        lane, first = slot % self._batch * self._count // self._batch, slot - slot % self._epoch
        left, right = (-(-n * self._batch // self._count) for n in (lane, lane + 1))

        def before(end: int, row: int) -> int:
            """Counts this epoch's slots below `end` that are in earlier rows than `row`."""
            high, low = (x // self._batch * row + min(x % self._batch, row) for x in (end, first))
            return high - low

        return first + before(first + self._epoch, left) + before(slot, right) - before(slot, left)

    def later(self, slot: int) -> int:
        """Returns the slot at which this one's lane has reached its next shards."""
        steps = -(-self._reach * self._count // self._batch)
        return slot + (steps * self._batch if steps > 1 else self._reach)


def shards_in_use(shards: int) -> int:
    """Returns how many of so many a host may be reading, leaving or fetching at one time."""
    lanes = min(shards // _SHARDS_PER_LANE, _MOST_LANES)
    return 3 * lanes if lanes >= _FEWEST_LANES else shards


class Blocks:
    """Records numbered through consecutive blocks, such as the shards of a data set."""

    def __init__(self, sizes: Sequence[int], resample: bool = False, edition: int = 1) -> None:
        self.sizes, self.resample, self.edition = list(sizes), resample, edition
        self.starts = [0, *itertools.accumulate(self.sizes)]
        lanes = len(self.sizes) // _SHARDS_PER_LANE
        lanes = lanes if edition > 1 and lanes >= _FEWEST_LANES else 1
        self.at_once = SHARDS_AT_ONCE if lanes == 1 else 1
        reach = self.at_once * len(self) // max(len(self.sizes), self.at_once)
        self.locality = Locality(lanes, reach, near=edition > 1)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the block of a record, and its place there."""
        index = range(len(self))[index]
        block = bisect.bisect_right(self.starts, index) - 1
        return block, index - self.starts[block]

    def record_at(self, seed: int, position: int) -> int:
        """Shuffles the blocks, then windows of records from a few of them at a time.

        Each record comes once an epoch, unless blocks are resampled: drawn with replacement.
        """
        epoch, place = divmod(position, len(self))
        starts = _epoch(self, seed, epoch)[2]
        group = int(starts.searchsorted(place, "right")) - 1
        return int(_group(self, seed, epoch, group)[place - starts[group]])


class CountedWhenReached:
    """The order of `Blocks` for shards whose sizes are learnt only as the stream gets to them.

    Each record comes once before any comes again, whatever was `expected`. A position depends on
    the sizes of all shards before it, so there are no lanes.
    """

    def __init__(self, expected: Sequence[int]) -> None:
        self._expected = Blocks(expected)
        self.locality = self._expected.locality._replace(near=True)
        self._sizes: dict[int, int] = {}
        self._starts: dict[tuple[int, int], list[int]] = {}
        self._total = 0

    def locate(self, seed: int, position: int, count: Callable[[int], int]) -> tuple[int, int]:
        """Returns the shard and the place in it. `count` gives a shard's true size."""
        epoch, place = divmod(position, self._total) if self._total else (0, position)
        chosen, firsts, _ = _epoch(self._expected, seed, epoch)
        starts = self._starts.get((seed, epoch), [0])
        while starts[-1] <= place and len(starts) < len(firsts):
            shards = chosen[firsts[len(starts) - 1] : firsts[len(starts)]].tolist()
            self._sizes |= {shard: count(shard) for shard in shards if shard not in self._sizes}
            starts = [*starts, starts[-1] + sum(self._sizes[shard] for shard in shards)]
            self._starts = {(seed, epoch): starts}
        if starts[-1] <= place:
            self._note_total(starts[-1])
            return self.locate(seed, position, count)
        group = bisect.bisect_right(starts, place) - 1
        shards = chosen[firsts[group] : firsts[group + 1]].tolist()
        sizes = tuple(self._sizes[shard] for shard in shards)
        blocks, shuffled = _shuffled_group(sizes, seed, epoch, group)
        member, place = blocks.locate(int(shuffled[place - starts[group]]))
        return shards[member], place

    def _note_total(self, total: int) -> None:
        if not total:
            raise UserError("The shards have no examples. Check input.data.path.")
        if total != len(self._expected):
            notices.warn_once(
                f"total_{total}_{len(self._expected)}",
                f"The shards have {total:,} examples, but an epoch was taken to be "
                f"{len(self._expected):,}. Each still comes once before any comes again. "
                f"In a new run, input.data.num_examples={total} makes the epochs exact.",
            )
        self._total = total


def shuffled(count: int, seed: int, position: int, *, mixed: bool = False) -> int:
    """Returns the record at a position, when all `count` are shuffled anew in each epoch.

    A source that is `mixed` with others has another permutation than it has alone. Neither is
    better, but runs on disk have followed each, and must resume in the same order.
    """
    epoch, index = divmod(position, count)
    if mixed or count < _SMALL_SOURCE:
        return int(_permutation(seed, epoch, count, mixed)[index])
    import grain  # It takes seconds, which small data need not wait for.

    # grain's shuffle needs no memory, but loses a record when max_index is a power of two. So
    # shuffle up to an odd one, and step over the record that this may add.
    while True:
        index = grain.experimental.index_shuffle(
            index, max_index=(count - 1) | 1, seed=_epoch_seed(seed, epoch), rounds=4
        )
        if index < count:
            return index


def _random(seed: int, *key: int) -> np.random.RandomState:
    """NumPy freezes the streams of RandomState, so an upgrade does not reorder a resumed run."""
    return np.random.RandomState(np.random.SeedSequence(seed, spawn_key=key).generate_state(4))


@functools.lru_cache(maxsize=4)
def _epoch_seed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(1)[0])


@functools.lru_cache(maxsize=32)
def _permutation(seed: int, epoch: int, count: int, mixed: bool) -> np.ndarray:
    random = _random(seed, epoch) if mixed else np.random.RandomState(_epoch_seed(seed, epoch))
    return random.permutation(count).astype(np.min_scalar_type(count))


@functools.lru_cache(maxsize=32)
def _epoch(blocks: Blocks, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the blocks in turn, and each group's start among them and among the records."""
    random, sizes = _random(seed, epoch), np.array(blocks.sizes)
    filled = np.flatnonzero(sizes)
    chosen = random.choice(filled, len(filled), replace=blocks.resample)
    while sizes[chosen].sum() < len(blocks):
        chosen = np.append(chosen, random.choice(filled, SHARDS_AT_ONCE))
    groups = np.arange(-(-len(chosen) // blocks.at_once) + 1)
    each, longer = divmod(len(chosen), groups[-1])
    firsts = groups * each + np.minimum(groups, longer)
    return chosen, firsts, np.append(0, sizes[chosen].cumsum())[firsts]


@functools.lru_cache(maxsize=2 * _MOST_LANES)
def _group(blocks: Blocks, seed: int, epoch: int, group: int) -> np.ndarray:
    """Returns the records of a group in order."""
    chosen, firsts, _ = _epoch(blocks, seed, epoch)
    members = chosen[firsts[group] : firsts[group + 1]]
    runs = [np.arange(blocks.starts[block], blocks.starts[block + 1]) for block in members]
    return _in_windows(runs, _random(seed, epoch, group))


@functools.lru_cache(maxsize=8)
def _shuffled_group(
    sizes: tuple[int, ...], seed: int, epoch: int, group: int
) -> tuple[Blocks, np.ndarray]:
    """Like `_group`, with the records numbered within the group."""
    blocks = Blocks(sizes)
    runs = [np.arange(a, b) for a, b in itertools.pairwise(blocks.starts) if b > a]
    return blocks, _in_windows(runs, _random(seed, epoch, group))


def _in_windows(runs: list[np.ndarray], random: np.random.RandomState) -> np.ndarray:
    """Shuffles windows, and the records in each. Window k holds the k-th part of each run."""
    count = -(-sum(map(len, runs)) // WINDOW)
    windows = np.concatenate([np.arange(len(run)) * count // len(run) for run in runs])
    keys = random.permutation(count)[windows] + random.random_sample(len(windows))
    return np.concatenate(runs)[np.argsort(keys, kind="stable")]
