"""The endless training stream. What a position holds depends only on it and on the seed."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem.data import order
from jaxmem.data.loader import batching
from jaxmem.data.loader.skipping import Skip
from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Example, Source
from jaxmem.errors import UserError

_SUBSTITUTE_TRIES, _NEAR_TRIES = 300, 20
_LOOKS_AHEAD = 16
"""The most rows of one load whose next shards are asked for."""


class Rows(NamedTuple):
    """Stacked examples, and the bad records in whose slots substitutes stand."""

    arrays: dict[str, np.ndarray]
    skips: list[Skip]


@dataclasses.dataclass(frozen=True)
class Stream:
    """The examples of a source, shuffled anew each epoch and preprocessed.

    Its positions count through the rows of all batches, each of `batch_size`.
    """

    source: Source
    pipeline: Pipeline
    seed: int
    batch_size: int = 1

    @functools.cached_property
    def _locality(self) -> order.Locality:
        return self.source.locality or order.Locality()

    @functools.cached_property
    def _lanes(self) -> order.Lanes:
        return order.Lanes(self._locality, self.batch_size, len(self.source))

    def load(self, positions: Sequence[int]) -> Rows:
        """Returns the examples at these positions."""
        indices = [self.record_at(position) for position in positions]
        loaded = batching.load_examples(self.source, self.pipeline, indices, self.seed, positions)
        if self._locality.reach:
            for position in positions[:: 1 + len(positions) // _LOOKS_AHEAD]:
                self.source.expect(self.record_at(self._lanes.later(position)))
        examples, skips = [], []
        for position, index, example in zip(positions, indices, loaded, strict=True):
            if isinstance(example, BadRecord):
                skips.append(Skip(index, batching.describe(self.source, index, example)))
                example = self._substitute(position, skips[-1])
            examples.append(example)
        return Rows(batching.stack(examples), skips)

    def record_at(self, position: int) -> int:
        """Returns the index of the record whose turn it is."""
        return self.source.record_at(self.seed, self._lanes.position(position))

    def _substitute(self, position: int, skip: Skip) -> Example:
        for drawn in itertools.islice(self._draws(position), _SUBSTITUTE_TRIES):
            index = self.source.record_at(self.seed, drawn)
            [example] = batching.load_examples(
                self.source, self.pipeline, [index], self.seed, [position]
            )
            if not isinstance(example, BadRecord):
                return example
        raise UserError(
            f"Cannot use {skip.description}, nor any of {_SUBSTITUTE_TRIES} records drawn at "
            "random. Check input.data; `python -m jaxmem.preview PATH` lists the faults."
        )

    def _draws(self, position: int) -> Iterator[int]:
        """Yields places in the source's order, so that a mixture keeps its weights.

        Those of shards begin near the bad record, where no other shard must be fetched.
        """
        draws = np.random.default_rng([self.seed, position])
        if self._locality.near:
            here, reach = self._lanes.position(position), 1 + self._locality.reach // 8
            yield from draws.integers(max(here - reach, 0), here + reach, _NEAR_TRIES).tolist()
        while True:
            yield int(draws.integers(len(self.source)))
