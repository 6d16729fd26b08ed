"""One visit to every (image, text) pair of the global batch, a tile at a time.

Rows are this device's images and stay put. Columns are texts: each device's block comes by in
turn, and what the tiles add up for its columns goes back to it. A block holds a text for each of
its device's images, and then any hard negatives. All loops are rolled and nothing here is
differentiated, so neither memory nor compile time depends on the number of blocks.
`reference.fused_loss` is the same idea on one screen, without tiles.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem.losses._block import Scorer, Side, Total, Totals, Visit
from jaxmem.losses._partition import Partition
from jaxmem.losses._ring import ring
from jaxmem.losses._tiles import Arrays, Identities

_CPU_TILE, _ACCELERATOR_TILE = 512, 4096


def sweep(
    visit: Visit,
    rows: Arrays,
    columns: Arrays,
    row_totals: tuple[Total, ...],
    column_total: Total,
    ids: Identities,
    partition: Partition,
) -> Totals:
    """Returns the totals of this device's rows and of its columns.

    Args:
        visit: From a tile's slices of `rows` and `columns`, its share of each total.
        rows: Arrays with an entry for each local image.
        columns: Arrays with an entry for each local text.
        row_totals: What `visit` returns for rows.
        column_total: What it returns for columns.
        ids: They say which pairs are left out. Those of the columns travel with them.
        partition: `ppermute` and `psum` hold up to two blocks of columns at once, `all_gather` all.
    """
    collective = _alone if partition.devices == 1 else _SWEEPS[partition.collective]

    def with_tile(tile: int) -> Totals:
        scorer = Scorer(visit, row_totals, column_total, tile)
        return collective(scorer, Side(rows, ids.rows), Side(columns, ids.columns), partition)

    if partition.tile or len(columns[0]) * partition.devices <= _CPU_TILE:
        return with_tile(partition.tile or _CPU_TILE)
    # Chosen when the program is lowered, so that a plan gets its target's tile.
    return lax.platform_dependent(
        cpu=lambda: with_tile(_CPU_TILE), default=lambda: with_tile(_ACCELERATOR_TILE)
    )


def _alone(scorer: Scorer, rows: Side, columns: Side, partition: Partition) -> Totals:
    return scorer.add_block(scorer.empty(rows, columns), rows, columns, offset=0)


def _broadcast(scorer: Scorer, rows: Side, columns: Side, partition: Partition) -> Totals:
    """Each device in turn gives all others its block, and gets the sum of their shares."""
    me, total = lax.axis_index(partition.axis_name), scorer.column_total
    empty_rows, empty = scorer.empty(rows, columns)

    def turn(owner: jax.Array, totals: Totals) -> Totals:
        by_row, mine = totals
        visiting = partition.broadcast(columns, owner)
        offset = (me - owner) * columns.length
        by_row, share = scorer.add_block((by_row, empty), rows, visiting, offset)
        complete = total.over_devices(share, partition.axis_name).astype(total.dtype)
        return by_row, jnp.where(me == owner, complete, mine)

    # So that the compiler does not fill a second sweep's totals while the first sweep still runs.
    zero, _ = lax.optimization_barrier((jnp.float32(0), columns))
    by_row, mine = jax.tree.map(lambda x: x + zero, (empty_rows, empty))
    return lax.fori_loop(0, partition.devices, turn, (by_row, mine.astype(total.dtype)))


def _gathered(scorer: Scorer, rows: Side, columns: Side, partition: Partition) -> Totals:
    """All blocks come at once."""
    axis, total = partition.axis_name, scorer.column_total
    first_own = lax.axis_index(axis) * columns.length
    everyone = lax.all_gather(columns, axis, tiled=True)
    by_row, share = scorer.add_block(scorer.empty(rows, everyone), rows, everyone, first_own)
    if total.add is jnp.add:
        return by_row, lax.psum_scatter(share, axis, tiled=True)
    complete = total.over_devices(share, axis)
    return by_row, lax.dynamic_slice_in_dim(complete, first_own, columns.length)


_SWEEPS = {"ppermute": ring, "psum": _broadcast, "all_gather": _gathered}
