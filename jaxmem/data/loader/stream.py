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

_SUBSTITUTE_TRIES = 300
_NEAR_TRIES = 20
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
            self._fetch_ahead(positions)
        examples = []
        skips = []
        for position, index, example in zip(positions, indices, loaded, strict=True):
            if isinstance(example, BadRecord):
                skip = Skip(index, batching.describe(self.source, index, example))
                skips.append(skip)
                example = self._substitute(position, skip)
            examples.append(example)
        return Rows(batching.stack(examples), skips)

    def record_at(self, position: int) -> int:
        """Returns the index of the record at a position of the stream."""
        return self.source.record_at(self.seed, self._lanes.position(position))

    def _fetch_ahead(self, positions: Sequence[int]) -> None:
        """Asks the source for the shards that follow those of a few of these positions."""
        stride = 1 + len(positions) // _LOOKS_AHEAD
        for position in positions[::stride]:
            self.source.expect(self.record_at(self._lanes.later(position)))

    def _substitute(self, position: int, skip: Skip) -> Example:
        """Returns a good example, drawn at random, for the slot of a bad record."""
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
        """Yields random positions in the source's order, at which to look for a substitute.

        They are not indices, so that a mixture keeps its weights. With shards, the first ones lie
        near the bad record, so that no other shard must be fetched.
        """
        draws = np.random.default_rng([self.seed, position])
        if self._locality.near:
            here = self._lanes.position(position)
            reach = 1 + self._locality.reach // 8
            yield from draws.integers(max(here - reach, 0), here + reach, _NEAR_TRIES).tolist()
        while True:
            yield int(draws.integers(len(self.source)))
