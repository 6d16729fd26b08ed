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

_FEWEST_LANES = 8
_MOST_LANES = 64
_ROWS_PER_LANE = 512
_SHARDS_PER_LANE = 8
"""Two lanes share the shard where they meet, so this bounds what is fetched twice to an eighth."""

_SMALL_SOURCE = 2**16
"""grain's shuffle walks a range at least this long, which is slow for fewer records."""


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
    the batch and the data, and not on the hosts. A slot is a row's number in the endless run of
    batches.
    """

    def __init__(self, locality: Locality, batch_size: int, epoch_size: int) -> None:
        wanted = min(max(_FEWEST_LANES, batch_size // _ROWS_PER_LANE), _MOST_LANES)
        self._count = min(wanted, locality.lanes, batch_size)
        self._batch = batch_size
        self._epoch = epoch_size
        self._reach = locality.reach

    def position(self, slot: int) -> int:
        """Returns a slot's position in the source's order."""
        if self._count == 1:
            return slot
        lane = (slot % self._batch) * self._count // self._batch
        first_row = _ceil_div(lane * self._batch, self._count)
        end_row = _ceil_div((lane + 1) * self._batch, self._count)
        epoch_start = slot - slot % self._epoch
        of_earlier_lanes = self._slots(epoch_start, epoch_start + self._epoch, 0, first_row)
        earlier_in_lane = self._slots(epoch_start, slot, first_row, end_row)
        return epoch_start + of_earlier_lanes + earlier_in_lane

    def later(self, slot: int) -> int:
        """Returns the slot at which this one's lane has reached its next shards."""
        steps = _ceil_div(self._reach * self._count, self._batch)
        return slot + (steps * self._batch if steps > 1 else self._reach)

    def _slots(self, start: int, stop: int, first_row: int, end_row: int) -> int:
        """Counts the slots in `range(start, stop)` with a row in `range(first_row, end_row)`."""

        def below(slot: int) -> int:
            batches, row = divmod(slot, self._batch)
            return batches * (end_row - first_row) + min(row, end_row) - min(row, first_row)

        return below(stop) - below(start)


def shards_in_use(shards: int) -> int:
    """Returns how many of so many a host may be reading, leaving or fetching at one time."""
    lanes = min(lanes_for(shards), _MOST_LANES)
    return 3 * lanes if lanes > 1 else shards


def lanes_for(shards: int) -> int:
    """Returns the most lanes that so many shards allow. Few shards have one."""
    lanes = shards // _SHARDS_PER_LANE
    return lanes if lanes >= _FEWEST_LANES else 1


class Blocks:
    """Records numbered through consecutive blocks, such as the shards of a data set.

    Args:
        sizes: The number of records in each block.
        resample: Whether an epoch draws blocks with replacement.
        in_lanes: Whether many blocks may be read in lanes.
    """

    def __init__(self, sizes: Sequence[int], resample: bool = False, in_lanes: bool = True) -> None:
        self.sizes = list(sizes)
        self.resample = resample
        self.starts = [0, *itertools.accumulate(self.sizes)]
        lanes = lanes_for(len(self.sizes)) if in_lanes else 1
        self.at_once = SHARDS_AT_ONCE if lanes == 1 else 1
        reach = self.at_once * len(self) // max(len(self.sizes), self.at_once)
        self.locality = Locality(lanes, reach, near=True)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the block of a record, and its place there."""
        index = range(len(self))[index]
        block = bisect.bisect_right(self.starts, index) - 1
        return block, index - self.starts[block]

    def record_at(self, seed: int, position: int) -> int:
        """Shuffles the blocks, then windows of records from a few of them at a time.

        Each record comes once an epoch, unless blocks are resampled.
        """
        epoch, place = divmod(position, len(self))
        starts = _epoch(self, seed, epoch).first_records
        group = int(starts.searchsorted(place, "right")) - 1
        return int(_group(self, seed, epoch, group)[place - starts[group]])


class CountedWhenReached:
    """The order of `Blocks` for shards whose sizes are learnt only as the stream gets to them.

    Each record comes once before any comes again, whatever was `expected`. A position depends on
    the sizes of all shards before it, so there are no lanes.
    """

    def __init__(self, expected: Sequence[int]) -> None:
        self._expected = Blocks(expected, in_lanes=False)
        self.locality = self._expected.locality
        self._sizes: dict[int, int] = {}
        self._starts: dict[tuple[int, int], list[int]] = {}
        self._total = 0

    def locate(self, seed: int, position: int, count: Callable[[int], int]) -> tuple[int, int]:
        """Returns the shard and the place in it. `count` gives a shard's true size."""
        epoch, place = divmod(position, self._total) if self._total else (0, position)
        plan = _epoch(self._expected, seed, epoch)
        starts = self._starts.get((seed, epoch), [0])  # Of the groups that have been counted.
        while starts[-1] <= place and len(starts) < len(plan.first_blocks):
            shards = plan.members(len(starts) - 1)
            self._sizes |= {shard: count(shard) for shard in shards if shard not in self._sizes}
            starts = [*starts, starts[-1] + sum(self._sizes[shard] for shard in shards)]
            self._starts = {(seed, epoch): starts}
        if starts[-1] <= place:
            self._note_total(starts[-1])
            return self.locate(seed, position, count)
        group = bisect.bisect_right(starts, place) - 1
        shards = plan.members(group)
        sizes = tuple(self._sizes[shard] for shard in shards)
        blocks, records = _shuffled_group(sizes, seed, epoch, group)
        member, place = blocks.locate(int(records[place - starts[group]]))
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


class _Epoch(NamedTuple):
    """The blocks of an epoch in turn, cut into groups that are read together.

    The other two arrays say where each group starts, and where the last ends.
    """

    blocks: np.ndarray
    first_blocks: np.ndarray
    first_records: np.ndarray

    def members(self, group: int) -> list[int]:
        return self.blocks[self.first_blocks[group] : self.first_blocks[group + 1]].tolist()


@functools.lru_cache(maxsize=32)
def _epoch(blocks: Blocks, seed: int, epoch: int) -> _Epoch:
    random = _random(seed, epoch)
    sizes = np.array(blocks.sizes)
    filled = np.flatnonzero(sizes)
    chosen = random.choice(filled, len(filled), replace=blocks.resample)
    while sizes[chosen].sum() < len(blocks):
        chosen = np.append(chosen, random.choice(filled, SHARDS_AT_ONCE))
    count = _ceil_div(len(chosen), blocks.at_once)
    each, longer = divmod(len(chosen), count)  # The first `longer` groups have one block more.
    groups = np.arange(count + 1)
    first_blocks = groups * each + np.minimum(groups, longer)
    block_starts = np.append(0, sizes[chosen].cumsum())
    return _Epoch(chosen, first_blocks, block_starts[first_blocks])


@functools.lru_cache(maxsize=2 * _MOST_LANES)
def _group(blocks: Blocks, seed: int, epoch: int, group: int) -> np.ndarray:
    """Returns the records of a group in order."""
    members = _epoch(blocks, seed, epoch).members(group)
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
    count = _ceil_div(sum(map(len, runs)), WINDOW)
    windows = np.concatenate([np.arange(len(run)) * count // len(run) for run in runs])
    keys = random.permutation(count)[windows] + random.random_sample(len(windows))
    return np.concatenate(runs)[np.argsort(keys, kind="stable")]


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


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
