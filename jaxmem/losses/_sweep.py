"""One visit to every (image, text) pair of the global batch, a tile at a time.

Rows are this device's images and stay put. Columns are texts: each device's block comes by in
turn, and what the tiles add up for its columns goes back to it. All loops are rolled and nothing
here is differentiated, so neither memory nor compile time depends on the number of blocks.
`reference.fused_loss` is the same idea on one screen, without tiles.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem.losses._tiles import Arrays, Pairs, Tiles, pairs_of

LOWEST = -1e30
"""Stands for minus infinity, without the NaN of its differences."""
_CPU_TILE, _ACCELERATOR_TILE = 512, 2048


@dataclasses.dataclass(frozen=True)
class Partition:
    """How the pairs are split over devices and tiles."""

    axis_name: Any
    collective: str
    tile: int | None

    @property
    def devices(self) -> int:
        return 1 if self.axis_name is None else lax.axis_size(self.axis_name)

    def shift(self, tree: Any) -> Any:
        """Passes `tree` to the next device of the ring."""
        ring = [(i, (i + 1) % self.devices) for i in range(self.devices)]
        return lax.ppermute(tree, self.axis_name, ring)

    def broadcast(self, x: jax.Array, owner: jax.Array | int) -> jax.Array:
        """Gives every device the `x` of `owner`."""
        return lax.psum(jnp.where(lax.axis_index(self.axis_name) == owner, x, 0), self.axis_name)


@dataclasses.dataclass(frozen=True)
class Total:
    """A result for each row or column: its `shape`, and how the tiles' shares `add` up.

    They add up in float32. Once complete, a total may be rounded to `dtype`.
    """

    shape: tuple[int, ...] = ()
    add: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add
    dtype: Any = jnp.float32

    def empty(self, length: int, like: jax.Array) -> jax.Array:
        """Returns the totals before any share, varying over the same devices as `like`."""
        start = 0.0 if self.add is jnp.add else LOWEST
        return vary(jnp.full((length, *self.shape), start, jnp.float32), varying_axes(like))

    def over_devices(self, x: jax.Array, axis_name: Any) -> jax.Array:
        """Adds up the shares of all devices."""
        if self.add is jnp.add:
            return lax.psum(x, axis_name)
        assert self.add is jnp.logaddexp
        top = lax.pmax(x, axis_name)
        return top + jnp.log(lax.psum(jnp.exp(x - top), axis_name))


Visit = Callable[[Arrays, Arrays, Pairs], tuple[Arrays, jax.Array]]


def varying_axes(*arrays: jax.Array) -> frozenset[Any]:
    """Returns the mesh axes over which `shard_map(check_vma=True)` knows any array to vary."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Marks `x` as varying over `axes`."""
    missing = tuple(axes - varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def sweep(
    visit: Visit,
    rows: Arrays,
    columns: Arrays,
    row_totals: tuple[Total, ...],
    column_total: Total,
    ids: Arrays,
    partition: Partition,
) -> tuple[Arrays, jax.Array]:
    """Returns the totals of this device's rows and of its columns.

    Args:
        visit: From a tile's slices of `rows` and `columns`, its share of each total.
        rows: Arrays with an entry for each local image.
        columns: Arrays with an entry for each local text.
        row_totals: What `visit` returns for rows.
        column_total: What it returns for columns.
        ids: Those of the local examples, if any. They travel with the columns.
        partition: `ppermute` and `psum` hold up to two blocks of columns at once, `all_gather` all.
    """
    n, devices, axis = len(rows[0]), partition.devices, partition.axis_name
    by_row = tuple(total.empty(n, rows[0]) for total in row_totals)
    empty = column_total.empty(n, rows[0])
    first_id = len(columns)
    columns = *columns, *ids

    def tiled(
        side: int,
        columns: Arrays,
        offset: int | jax.Array,
        by_row: Arrays,
        by_column: jax.Array,
        stale: jax.Array | None = None,
    ) -> tuple[Arrays, jax.Array]:
        """Adds one block of columns to both totals. `pairs_of` explains `offset` and `stale`."""
        # Two loops, not one over all tiles: the GPU compiler's time grows with a loop's length.
        row_tiles, column_tiles = Tiles(n, side), Tiles(len(by_column), side)

        def tile(across: jax.Array, down: jax.Array, carry: Any) -> Any:
            by_row, by_column = carry
            row_window, column_window = row_tiles.window(down), column_tiles.window(across)
            ours = tuple(map(row_window.read, rows))
            theirs = tuple(map(column_window.read, columns))
            pairs = pairs_of(row_window, column_window, offset, stale)
            pairs = pairs.without_duplicates(tuple(map(row_window.read, ids)), theirs[first_id:])
            for_rows, for_columns = visit(ours, theirs[:first_id], pairs)
            adds = [total.add for total in row_totals]
            by_row = tuple(map(row_window.add, adds, by_row, for_rows))
            return by_row, column_window.add(column_total.add, by_column, for_columns)

        def strip(across: jax.Array, carry: Any) -> Any:
            return lax.fori_loop(0, row_tiles.count, functools.partial(tile, across), carry)

        return lax.fori_loop(0, column_tiles.count, strip, (by_row, by_column))

    def block(*args: Any) -> tuple[Arrays, jax.Array]:
        """Calls `tiled` with the side of a tile that was asked for or suits the platform."""
        if partition.tile or n * devices <= _CPU_TILE:
            return tiled(partition.tile or _CPU_TILE, *args)
        # Chosen when the program is lowered, so that a plan gets its target's tile.
        return lax.platform_dependent(
            cpu=lambda: tiled(_CPU_TILE, *args), default=lambda: tiled(_ACCELERATOR_TILE, *args)
        )

    def psum_hop(owner: jax.Array, carry: Any) -> Any:
        """Visits the block of `owner`, and sends it the sum of all devices' shares."""
        by_row, mine = carry
        visiting = tuple(partition.broadcast(x, owner) for x in columns)
        by_row, share = block(visiting, (me - owner) * n, by_row, empty)
        complete = column_total.over_devices(share, axis).astype(mine.dtype)
        return by_row, jnp.where(me == owner, complete, mine)

    if devices == 1:
        return block(columns, 0, by_row, empty)
    me = lax.axis_index(axis)
    if partition.collective == "ppermute":
        return _ring(block, columns, by_row, column_total, partition)
    if partition.collective == "psum":
        return lax.fori_loop(0, devices, psum_hop, (by_row, empty.astype(column_total.dtype)))
    everyone = lax.all_gather(columns, axis, tiled=True)
    by_row, share = block(everyone, me * n, by_row, column_total.empty(devices * n, rows[0]))
    if column_total.add is jnp.add:
        return by_row, lax.psum_scatter(share, axis, tiled=True)
    return by_row, lax.dynamic_slice_in_dim(column_total.over_devices(share, axis), me * n, n)


def _ring(
    block: Callable[..., Any], columns: Arrays, by_row: Arrays, total: Total, partition: Partition
) -> tuple[Arrays, jax.Array]:
    """Cuts each block in two. While one half is visited, the other travels with its total.

    So no transfer waits for the matmuls beside it. Of an odd block, both hold the middle column.
    """
    n = len(columns[0])
    size = -(-n // 2)

    def half_hop(index: jax.Array, carry: Any) -> Any:
        by_row, (here, by_column), leaving = carry
        arriving = partition.shift(leaving)
        # The first half is visited at home first, and the second half last.
        half = index % 2
        at_home = (index == 0) | (index == 2 * partition.devices - 1)
        offset = jnp.where(at_home, half * (size - n), n)  # With `n`, no pair matches.
        stale = half if n % 2 else None  # The second half's first column is the first half's last.
        by_row, by_column = block(here, offset, by_row, by_column, stale)
        # Without this, the GPU compiler waits for the transfer before it starts the matmuls.
        arriving, by_column = lax.optimization_barrier((arriving, by_column))
        return by_row, arriving, (here, by_column)

    halves = (
        (tuple(x[start : start + size] for x in columns), total.empty(size, columns[0]))
        for start in (0, n - size)
    )
    start = by_row, *halves
    by_row, (_, first), (_, second) = lax.fori_loop(0, 2 * partition.devices, half_hop, start)
    return by_row, jnp.concatenate([first, second[n % 2 :]])
