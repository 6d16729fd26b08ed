"""The sweep with `ppermute`: each block of columns goes round the devices with its totals."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem.losses._block import Scorer, Side, Totals
from jaxmem.losses._partition import Partition
from jaxmem.losses._route import Hop, Route, route


def ring(scorer: Scorer, rows: Side, columns: Side, partition: Partition) -> Totals:
    """Returns the totals of this device's rows and of its columns.

    A hop must give the matmuls enough to do while the next block arrives. So if a device's images
    make only one strip of tiles, it also scores those of a partner.
    """
    n, axis = rows.length, partition.axis_name
    way = route(partition.places_by_host(), with_partners=n <= scorer.tile)
    if not way.partners:
        return _in_halves(scorer, rows, 0, columns, way, axis)
    borrowed = lax.ppermute(rows, axis, way.partners)
    both = jax.tree.map(lambda *x: jnp.concatenate(x), borrowed, rows)
    by_row, by_column = _in_halves(scorer, both, n, columns, way, axis)
    returned = lax.ppermute(tuple(x[:n] for x in by_row), axis, way.partners)
    return scorer.add_rows(tuple(x[n:] for x in by_row), returned), by_column


def _in_halves(
    scorer: Scorer, rows: Side, first_own: int, columns: Side, way: Route, axis: Any
) -> Totals:
    """Cuts each block in two. While one half is scored, the other travels with its total.

    Of an odd block, both hold the middle column. The device's own rows start at `first_own`.
    """
    count = columns.length
    size = -(-count // 2)
    last = 2 * way.hosts * way.stops - 1

    def half_hop(hop: Hop, index: jax.Array, carry: Any) -> Any:
        by_row, (here, by_column), leaving = carry
        arriving = lax.ppermute(leaving, axis, hop)
        # The first half is scored at home first, and the second half last.
        half = index % 2
        at_home = (index == 0) | (index == last)
        offset = jnp.where(at_home, half * (size - count) - first_own, count)  # Or none matches.
        stale = half if count % 2 else None  # The second half starts with the first half's last.
        by_row, by_column = scorer.add_block((by_row, by_column), rows, here, offset, stale)
        # Without this, the GPU compiler waits for the transfer before it starts the matmuls.
        arriving, by_column = lax.optimization_barrier((arriving, by_column))
        return by_row, arriving, (here, by_column)

    by_row, by_column = scorer.empty(rows, columns)
    first = jax.tree.map(lambda x: x[:size], (columns, by_column))
    second = jax.tree.map(lambda x: x[-size:], (columns, by_column))
    by_row, (_, of_first), (_, of_second) = _follow(way, half_hop, (by_row, first, second))
    return by_row, jnp.concatenate([of_first, of_second[count % 2 :]])


def _follow(way: Route, half_hop: Callable[[Hop, jax.Array, Any], Any], start: Any) -> Any:
    """Calls `half_hop(hop, index, carry)` twice for each hop of the route."""

    def repeated(hop: Hop, first: int | jax.Array, hops: int, carry: Any) -> Any:
        return lax.fori_loop(0, 2 * hops, lambda i, x: half_hop(hop, 2 * first + i, x), carry)

    def round_of_host(host: jax.Array, carry: Any) -> Any:
        carry = repeated(way.within, host * way.stops, way.stops - 1, carry)
        return repeated(way.onward, (host + 1) * way.stops - 1, 1, carry)

    if way.hosts == 1 or way.stops == 1:  # Then all hops are alike.
        return repeated(way.onward, 0, way.hosts * way.stops, start)
    return lax.fori_loop(0, way.hosts, round_of_host, start)
