"""Asks XLA's compilers what a step would cost, with or without the hardware.

Start at `planning.Planner`, which turns a config and a `targets.Target` into a `Row`. It compiles
the step (`compiled/`), splits its memory into parts (`breakdown`), and predicts its time (`costs`,
`timing/`). `search/` chooses what to compile by rough estimates (`traced/`), and `report/` shows
the rows.
"""

from jaxmem.planner.function import plan_function, target_mesh
from jaxmem.planner.row import Row

__all__ = ["Row", "plan_function", "target_mesh"]
