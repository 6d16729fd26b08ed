"""Cuts the optimizer's state into chunks that wait on the host, and joins them for checkpoints.

A chunk is one layer of a stacked group, or some whole parameters of the unstacked one. Each is a
state of the optimizer's transform in its own right, with its own copy of any count.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmem.step.optim import UNSTACKED, Flat, Moments, Optimizer
from jaxmem.step.state import TrainState, shardings

HOST = "pinned_host"
ON_DEVICE = 3
"""One chunk arrives and one leaves while a third is updated."""
_UNSTACKED_CHUNKS, _FEWEST_WEIGHTS = 16, 2**23
"""Each unstacked chunk is compiled apart, so there are about this many, and none is tiny."""


class Chunk(NamedTuple):
    """Some parameters of an optimizer's group. A `layer` of None is all that they have."""

    group: str
    names: tuple[str, ...]
    layer: int | None = None

    def select(self, arrays: Flat) -> Flat:
        """Returns the entries that belong to these parameters."""
        return {name: arrays[name] for name in self.names}


class Chunks(dict[str, Chunk]):
    """The chunks, by their keys in a running `TrainState.optimizer`.

    A state that stays on the devices has one chunk for each group, as checkpoints do.

    Attributes:
        offloaded: Whether they wait on the host.
        abstract: The shapes and shardings of each one while it is on the devices.
    """

    def __init__(self, optimizer: Optimizer, params: Flat, state: Moments, offloaded: bool) -> None:
        self._optimizer, self.offloaded = optimizer, offloaded
        for group, names in optimizer.groups.items():
            if offloaded:
                own = {name: params[name] for name in names}
                for number, chunk in enumerate(_small_chunks(group, own)):
                    self[f"{group}/{number}"] = chunk
            else:
                self[group] = Chunk(group, tuple(names))
        self.abstract = self._cut(state, lambda x, _: x.update(shape=(1, *x.shape[1:])))

    def init(self, params: Flat) -> Moments:
        """Returns the state before the first step. The devices hold one chunk of it at a time."""

        @functools.cache
        def starter(group: str, key: str) -> Callable[..., Any]:
            def start(params: Flat, layer: jax.Array | None) -> Any:
                if layer is not None:
                    params = {k: lax.dynamic_slice_in_dim(x, layer, 1) for k, x in params.items()}
                return self._optimizer.init_group(group, params)

            return jax.jit(start, out_shardings=shardings(self.abstract[key]))

        state = {}
        for key, chunk in self.items():
            # The layers of a group are alike, so they share the first one's program.
            start = starter(chunk.group, key if chunk.layer is None else f"{chunk.group}/0")
            own = start(chunk.select(params), chunk.layer)
            state[key] = jax.block_until_ready(self.put_away(own))
        return state

    def fetch(self, moments: Any) -> Any:
        """Starts bringing a chunk to the devices."""
        return _moved(moments, "device") if self.offloaded else moments

    def put_away(self, moments: Any) -> Any:
        """Starts sending a chunk to where it waits."""
        return _moved(moments, HOST) if self.offloaded else moments

    def split(self, stored: TrainState) -> TrainState:
        """Turns the state of a checkpoint into the state that a step takes."""

        def cut(x: jax.Array, layer: int) -> jax.Array:
            return _on_host([x], 1, lambda shards: shards[0][layer : layer + 1].copy())

        return stored._replace(optimizer=self._cut(stored.optimizer, cut))

    def joined(self, running: TrainState) -> TrainState:
        """Undoes `split`."""

        def stack(*layers: jax.Array) -> jax.Array:
            return _on_host(layers, len(layers), np.concatenate)

        def unite(first: Any, *others: Any) -> Any:
            if not _is_by_name(first):
                return first
            return {name: x for part in (first, *others) for name, x in part.items()}

        whole = {}
        for group in self._optimizer.groups:
            parts = [running.optimizer[key] for key, x in self.items() if x.group == group]
            if self.offloaded and group != UNSTACKED:
                whole[group] = jax.tree.map(stack, *parts)
            else:
                whole[group] = jax.tree.map(unite, *parts, is_leaf=_is_by_name)
        return running._replace(optimizer=whole)

    def _cut(self, state: Mapping[str, Any], cut: Callable[[Any, int], Any]) -> Moments:
        """Returns each chunk's part of a stored state. `cut` takes one layer of an array."""

        def share(chunk: Chunk) -> Any:
            group, layer = state[chunk.group], chunk.layer
            if layer is not None:
                return jax.tree.map(lambda x: cut(x, layer), group)
            return jax.tree.map(
                lambda x: chunk.select(x) if _is_by_name(x) else x, group, is_leaf=_is_by_name
            )

        return {key: share(chunk) for key, chunk in self.items()}


def _small_chunks(group: str, params: Flat) -> Iterator[Chunk]:
    """Cuts a stacked group into its layers, and the other into runs of whole parameters."""
    if group != UNSTACKED:
        depth = next(iter(params.values())).shape[0]
        yield from (Chunk(group, tuple(params), layer) for layer in range(depth))
        return
    most = max(_FEWEST_WEIGHTS, sum(x.size for x in params.values()) / _UNSTACKED_CHUNKS)
    names: list[str] = []
    for name, x in params.items():
        if names and sum(params[k].size for k in names) + x.size > most:
            yield Chunk(group, tuple(names))
            names = []
        names.append(name)
    yield Chunk(group, tuple(names))


def _is_by_name(x: Any) -> bool:
    """Whether a part of an Optax state has an entry for each parameter, unlike a count."""
    return isinstance(x, dict)


def _moved(arrays: Any, kind: str) -> Any:
    places = jax.tree.map(lambda x: x.sharding.with_memory_kind(kind), arrays)
    return jax.device_put(arrays, places, may_alias=False)


def _on_host(arrays: Sequence[jax.Array], depth: int, make: Callable[[Any], Any]) -> jax.Array:
    """Makes an array of another depth shard by shard, with NumPy. Depth is never what is split."""
    shards = [{s.device: s.data for s in x.addressable_shards} for x in arrays]
    parts = [
        jax.device_put(make([np.asarray(each[device]) for each in shards]), data.sharding)
        for device, data in shards[0].items()
    ]
    shape = depth, *arrays[0].shape[1:]
    return jax.make_array_from_single_device_arrays(shape, arrays[0].sharding, parts)
