"""The price of a program: FLOPs and collectives."""

from typing import Any

from jaxmem.planner.row import Row


def add_to(row: Row, traced: Any, compiled: Any) -> None:
    """Fills in the FLOPs and, if there is a program, its collectives."""
