"""How a block of pairs is cut into tiles, and which pairs in a tile match."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Pairs(NamedTuple):
    """Which entries of a tile match, and which no earlier tile has covered (None: all)."""

    match: jax.Array
    fresh: jax.Array | None = None

    def only_fresh(self, x: jax.Array, otherwise: float) -> jax.Array:
        return x if self.fresh is None else jnp.where(self.fresh, x, otherwise)


class _Window(NamedTuple):
    start: jax.Array
    size: int
    first_fresh: jax.Array | None

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, allow_negative_indices=False)

    def add(
        self, add: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, share: jax.Array
    ) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            x, add(self.read(x), share), self.start, 0, allow_negative_indices=False
        )


class Tiles:
    """Equal tiles over `length` entries. The last one steps back rather than pad a copy."""

    def __init__(self, length: int, largest: int) -> None:
        self.length = length
        self.count = -(-length // largest)
        self.size = -(-length // self.count)

    def window(self, index: jax.Array) -> _Window:
        start = index * self.size
        if self.count * self.size == self.length:
            return _Window(start, self.size, None)
        return _Window(jnp.minimum(start, self.length - self.size), self.size, start)


def pairs_of(rows: _Window, columns: _Window, offset: Any, stale: Any) -> Pairs:
    """Row i matches column i + `offset`. The first `stale` columns have been counted already."""
    i = rows.start + jnp.arange(rows.size)[:, None]
    j = columns.start + jnp.arange(columns.size)[None, :]
    fresh = None if stale is None else j >= stale
    for index, window in (i, rows), (j, columns):
        if window.first_fresh is not None:
            unseen = index >= window.first_fresh
            fresh = unseen if fresh is None else fresh & unseen
    return Pairs(i + offset == j, fresh)
