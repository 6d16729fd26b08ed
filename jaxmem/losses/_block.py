"""Scores some rows against one block of columns, a tile at a time, and adds up the results."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem.losses._partition import vary, varying_axes
from jaxmem.losses._tiles import Arrays, Identities, Pairs, Tiles, pairs_of

LOWEST = -1e30
"""Stands for minus infinity, without the NaN of its differences."""
Totals = tuple[Arrays, jax.Array]
"""Some results for each row, and one for each column."""
Visit = Callable[[Arrays, Arrays, Pairs], Totals]
"""From a tile's rows, columns and masks, its share of each total."""


@dataclasses.dataclass(frozen=True)
class Total:
    """A result for each row or column: its `shape`, and how the tiles' shares `add` up.

    They add up in float32. Once complete, a total may be rounded to `dtype`.
    """

    shape: tuple[int, ...] = ()
    add: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add
    dtype: Any = jnp.float32

    def empty(self, like: jax.Array) -> jax.Array:
        """Returns the totals before any share, for the rows of `like` and on its devices."""
        start = 0.0 if self.add is jnp.add else LOWEST
        return vary(jnp.full((len(like), *self.shape), start, jnp.float32), varying_axes(like))

    def over_devices(self, x: jax.Array, axis_name: Any) -> jax.Array:
        """Adds up the shares of all devices."""
        if self.add is jnp.add:
            return lax.psum(x, axis_name)
        assert self.add is jnp.logaddexp
        top = lax.pmax(x, axis_name)
        return top + jnp.log(lax.psum(jnp.exp(x - top), axis_name))


class Side(NamedTuple):
    """The rows or the columns: the arrays that a `Visit` gets, and their ids."""

    arrays: Arrays
    ids: Arrays

    @property
    def length(self) -> int:
        return len(self.arrays[0])


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A `visit` to each tile, whose sides are at most `tile`, and the totals that it adds to."""

    visit: Visit
    row_totals: tuple[Total, ...]
    column_total: Total
    tile: int

    def empty(self, rows: Side, columns: Side) -> Totals:
        """Returns the totals before any tile."""
        by_row = tuple(total.empty(rows.arrays[0]) for total in self.row_totals)
        return by_row, self.column_total.empty(columns.arrays[0])

    def add_rows(self, by_row: Arrays, shares: Arrays) -> Arrays:
        each = zip(self.row_totals, by_row, shares, strict=True)
        return tuple(total.add(x, share) for total, x, share in each)

    def add_block(
        self,
        totals: Totals,
        rows: Side,
        columns: Side,
        offset: int | jax.Array,
        stale: jax.Array | None = None,
    ) -> Totals:
        """Adds all of these pairs to the totals. `pairs_of` explains `offset` and `stale`."""
        row_tiles, column_tiles = Tiles(rows.length, self.tile), Tiles(columns.length, self.tile)

        # Two loops, not one over all tiles: the GPU compiler's time grows with a loop's length.
        def strip(down: jax.Array, totals: Totals) -> Totals:
            """Takes some rows and their totals out once, for all the tiles across."""
            by_row, by_column = totals
            row_window = row_tiles.window(down)
            ours, of_ours = jax.tree.map(row_window.read, (rows, by_row))

            def tile(across: jax.Array, totals: Totals) -> Totals:
                of_ours, by_column = totals
                window = column_tiles.window(across)
                theirs, of_theirs = jax.tree.map(window.read, (columns, by_column))
                pairs = pairs_of(row_window, window, offset, stale)
                pairs = pairs.without_duplicates(Identities(ours.ids, theirs.ids))
                for_rows, for_columns = self.visit(ours.arrays, theirs.arrays, pairs)
                of_theirs = self.column_total.add(of_theirs, for_columns)
                return self.add_rows(of_ours, for_rows), window.write(by_column, of_theirs)

            of_ours, by_column = lax.fori_loop(0, column_tiles.count, tile, (of_ours, by_column))
            return jax.tree.map(row_window.write, by_row, of_ours), by_column

        return lax.fori_loop(0, row_tiles.count, strip, totals)
