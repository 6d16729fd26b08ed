"""The price of a program: FLOPs and collectives."""

from typing import Any

import jax

from jaxmem.planner.arithmetic import UnknownFlops, flops
from jaxmem.planner.row import Row
from jaxmem.planner.traffic import UnknownTraffic, collectives

__all__ = ["add_to", "collectives", "flops"]


def add_to(row: Row, traced: Any, compiled: Any) -> None:
    """Fills in the FLOPs and, if there is a program, its collectives.

    A figure that cannot be known stays None, and a note says why.
    """
    try:
        row.flops = flops(traced, row.devices if _is_split(compiled) else 1)
        if row.flops != flops(traced):
            row.notes.append("FLOPs outside shard_map are taken to be split evenly over devices.")
    except UnknownFlops as reason:
        row.notes.append(f"FLOPs are not counted: {reason}.")
    if compiled is not None:
        try:
            row.collective_count, row.collective_bytes = collectives(compiled)
        except UnknownTraffic as reason:
            row.notes.append(f"Collectives are not counted: {reason}.")


def _is_split(compiled: Any) -> bool:
    """With whole arguments and results, every device does all the work."""
    if compiled is None:
        return True
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return not all(sharding.is_fully_replicated for sharding in shardings)
