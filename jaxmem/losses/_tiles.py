"""How a block of pairs is cut into tiles, and which pairs in a tile match or are left out."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Arrays = tuple[jax.Array, ...]


class Identities(NamedTuple):
    """Ids of the rows and of the columns: for each kind of id, a matrix of integer words."""

    rows: Arrays = ()
    columns: Arrays = ()


class Pairs(NamedTuple):
    """Masks over a tile.

    Attributes:
        match: An image with its own text.
        fresh: Those that no earlier tile has covered, or None for all.
        kept: Those that are not left out as duplicates, or None for all.
    """

    match: jax.Array
    fresh: jax.Array | None = None
    kept: jax.Array | None = None

    def without_duplicates(self, ids: Identities) -> "Pairs":
        """Leaves out a wrong pair if all the words of any one of its ids are equal."""
        if not ids.rows:
            return self
        # Word by word, so that nothing larger than the tile is formed.
        differ = [
            functools.reduce(jnp.logical_or, map(jnp.not_equal, i.T[:, :, None], j.T))
            for i, j in zip(ids.rows, ids.columns, strict=True)
        ]
        return self._replace(kept=self.match | functools.reduce(jnp.logical_and, differ))

    def only_kept(self, x: jax.Array, otherwise: float) -> jax.Array:
        return x if self.kept is None else jnp.where(self.kept, x, otherwise)

    def counted(self, x: jax.Array, otherwise: float) -> jax.Array:
        """Returns `x` where a pair is both kept and fresh."""
        x = self.only_kept(x, otherwise)
        return x if self.fresh is None else jnp.where(self.fresh, x, otherwise)


class _Window(NamedTuple):
    """A tile's rows or columns. Those before `first_fresh` belong to the tile before it too."""

    start: jax.Array
    size: int
    first_fresh: jax.Array | None

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, allow_negative_indices=False)

    def write(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.start, 0, allow_negative_indices=False)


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


def pairs_of(
    rows: _Window, columns: _Window, offset: int | jax.Array, stale: jax.Array | None
) -> Pairs:
    """Row i matches column i + `offset`. The first `stale` columns have been counted already."""
    i = rows.start + jnp.arange(rows.size)[:, None]
    j = columns.start + jnp.arange(columns.size)[None, :]
    fresh = None if stale is None else j >= stale
    for index, window in (i, rows), (j, columns):
        if window.first_fresh is not None:
            unseen = index >= window.first_fresh
            fresh = unseen if fresh is None else fresh & unseen
    return Pairs(i + offset == j, fresh)
