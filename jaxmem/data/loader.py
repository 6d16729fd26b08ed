"""The training loader. A batch is a pure function of (seed, step), so it has no state to save."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import grain
import numpy as np

from jaxmem.data.batching import load_batch
from jaxmem.data.pp import Pipeline
from jaxmem.data.sources import Source
from jaxmem.errors import UserError

_SMALL_SOURCE = 2**16
"""grain's shuffle walks a range at least this long, which is slow for fewer records."""


@contextlib.contextmanager
def train_batches(
    source: Source,
    pipeline: Pipeline,
    *,
    seed: int,
    batch_size: int,
    start_step: int,
    rows: range,
    options: Mapping[str, Any],
) -> Iterator[Iterator[dict[str, np.ndarray]]]:
    """Gives this host's share of every batch from `start_step` on, read ahead by a thread.

    Args:
        source: The raw examples. Each is used once an epoch, in a new order every epoch.
        pipeline: Its host part is applied here.
        seed: Decides the order and the augmentation.
        batch_size: The global batch.
        start_step: The number of batches to skip, which costs nothing.
        rows: This host's places in the global batch.
        options: `config.input`. Its `prefetch` is the number of batches held ready.
    """
    if not len(source):
        raise UserError("The training data has no examples. Check input.data.")
    steps = grain.MapDataset.range(start_step, sys.maxsize // batch_size)
    batches = steps.map(_BatchAtStep(source, pipeline, seed, batch_size, rows))
    serial = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    ahead = grain.experimental.ThreadPrefetchIterDataset(
        serial, prefetch_buffer_size=options.get("prefetch", 2)
    )
    # The caller gets a wrapper: grain's iterator prints a traceback if it lives until exit.
    with (
        contextlib.closing(iter(ahead)) as iterator,
        contextlib.closing(batch for batch in iterator) as wrapper,
    ):
        yield wrapper


@dataclasses.dataclass(frozen=True)
class _BatchAtStep:
    source: Source
    pipeline: Pipeline
    seed: int
    batch_size: int
    rows: range

    def __call__(self, step: int) -> dict[str, np.ndarray]:
        positions = [step * self.batch_size + row for row in self.rows]
        count = len(self.source)
        indices = [_record_at(self.seed, position, count) for position in positions]
        return load_batch(self.source, self.pipeline, indices, self.seed, positions)


def _record_at(seed: int, position: int, count: int) -> int:
    """Returns the record at a position of the endless shuffled stream, in constant memory."""
    epoch, index = divmod(position, count)
    if count < _SMALL_SOURCE:
        return int(_permutation(seed, epoch, count)[index])
    # grain's shuffle loses a record when max_index is a power of two. So shuffle up to an odd
    # one, and step over the record that this may add.
    while True:
        index = grain.experimental.index_shuffle(
            index, max_index=(count - 1) | 1, seed=_epoch_seed(seed, epoch), rounds=4
        )
        if index < count:
            return index


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState(_epoch_seed(seed, epoch)).permutation(count)


@functools.lru_cache(maxsize=4)
def _epoch_seed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(1)[0])
