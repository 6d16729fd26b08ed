"""One pass over a whole source, in padded batches. Each host reads only its devices' rows."""

import copy
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem import trees
from jaxmem.data.loader.batching import describe, load_batch
from jaxmem.data.loader.screening import usable_records
from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Example, Examples, as_source
from jaxmem.errors import UserError
from jaxmem.evaluators.base import Model
from jaxmem.runtime import hosts
from jaxmem.trainer import AXIS, Batch

_READ_AT_ONCE = 64


class Feed:
    """The entries `keys` of every good example, in source order.

    Bad records are left out, whatever `keys` are, so all feeds of one source have the same rows.
    With `screen_pp`, so are those that `pipeline` finds bad.
    All batches have one size, which the devices divide. Rows from `count` on are padding: they
    repeat the last example, and the caller leaves them out of its metrics.

    Results are gathered on the host, so the devices hold one batch however large the source is.

    Attributes:
        count: The number of examples.
        batch_size: The rows in each batch.
        finish: The preprocessing that is left for the device.
    """

    def __init__(
        self,
        source: Examples,
        pipeline: Pipeline,
        keys: Sequence[str],
        batch_size: int,
        mesh: Mesh,
        *,
        screen_pp: bool = False,
    ) -> None:
        source = as_source(source)
        self._records = usable_records(source, pipeline if screen_pp else None)
        self.count = len(self._records)
        self._source = source
        self._pipeline = pipeline
        self._keys = keys
        self._mesh = mesh
        per_device = math.ceil(min(batch_size, self.count) / mesh.size)
        self.batch_size = per_device * mesh.size
        self.finish = pipeline.device
        self._load([0])  # A mistake in pp shows now, rather than at the first evaluation.

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches of global arrays, sharded on their first axis."""
        return map(self.batch_at, range(0, self.count, self.batch_size))

    def batch_at(
        self, start: int, complete: Callable[[Batch, list[int]], Batch] = lambda batch, _: batch
    ) -> Batch:
        """Returns the batch from example `start` on.

        `complete` may change this host's rows first. It gets them, and their places in the feed.
        """
        places = self._own_places(start)
        return self._shard(complete(self._load(places), places))

    def embed(self, model: Model, fn_name: str) -> np.ndarray:
        """Returns the model's output for every row, on every host. Keep the first `count`."""
        parts = []
        local = self._load(self._own_places(0))
        for start in range(0, self.count, self.batch_size):
            output = model.predict(fn_name, self._shard(local), self.finish)
            next_start = start + self.batch_size
            if next_start < self.count:
                local = self._load(self._own_places(next_start))  # The devices work meanwhile.
            parts.append(to_host(output, self._mesh).copy())  # A view would keep their buffer.
        return np.concatenate(parts)

    def collect(self, key: str) -> np.ndarray:
        """Returns a small entry of every example, without padding, on every host."""
        parts = [to_host(batch[key], self._mesh).copy() for batch in self]
        return np.concatenate(parts)[: self.count]

    def examples(self) -> Iterator[Example]:
        """Yields every example as it is stored, before preprocessing, on every host."""
        for start in range(0, self.count, _READ_AT_ONCE):
            indices = self._records[start : start + _READ_AT_ONCE].tolist()
            for index, example in zip(indices, self._source.read(indices), strict=True):
                if isinstance(example, BadRecord):
                    fault = describe(self._source, index, example)
                    raise UserError(f"Cannot use {fault}. Repair or remove it.")
                yield example

    def identified(self, key: str) -> Iterator[tuple[int, Example]]:
        """Yields each of `examples`, after the place of the first whose entry `key` is the same.

        An example that has no bytes or pixels under `key` is the same as no other.
        """
        firsts: dict[bytes | int, int] = {}
        for place, example in enumerate(self.examples()):
            value = trees.flatten(example).get(key)
            if isinstance(value, np.ndarray):
                value = value.tobytes()
            digest = hashlib.sha256(value).digest() if isinstance(value, bytes) else place
            yield firsts.setdefault(digest, place), example

    def identities(self, key: str) -> np.ndarray:
        """Returns the places that `identified` yields, without the examples."""
        return np.array([place for place, _ in self.identified(key)])

    def take(self, places: Sequence[int]) -> "Feed":
        """Returns a feed of only the examples at these places, in batches of the same size."""
        other = copy.copy(self)
        other._records = self._records[list(places)]
        other.count = len(places)
        return other

    def _own_places(self, start: int) -> list[int]:
        """Returns the examples that this host reads of the batch from `start` on."""
        rows = hosts.own_rows(list(self._mesh.devices), self.batch_size)
        return [min(start + row, self.count - 1) for row in rows]

    def _shard(self, local: Batch) -> Batch:
        return jax.make_array_from_process_local_data(NamedSharding(self._mesh, P(AXIS)), local)

    def _load(self, places: list[int]) -> Batch:
        indices = self._records[places].tolist()
        batch = load_batch(self._source, self._pipeline, indices, 0, indices, self._keys)
        for key in self._keys:
            if key not in batch:
                raise UserError(
                    f"The evaluator needs numbers under {key!r} after pp. Check that the data has "
                    "them, that pp decodes them, and that keep(...) names them."
                )
        return batch


def from_host(batch: Batch, mesh: Mesh) -> Batch:
    """Shards arrays that every host has whole."""
    sharding = NamedSharding(mesh, P(AXIS))
    return {
        k: jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for k, x in batch.items()
    }


def to_host(array: jax.Array | np.ndarray, mesh: Mesh) -> np.ndarray:
    """Returns all of a sharded array, on every host."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = _replicator(mesh)(array)
    return np.asarray(array)


@functools.cache
def _replicator(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, P()))
