"""Asks XLA's compilers what a step would cost, with or without the hardware."""

from jaxmem.planner.function import plan_function, target_mesh
from jaxmem.planner.row import Row

__all__ = ["Row", "plan_function", "target_mesh"]
