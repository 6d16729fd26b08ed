"""Plans any jitted function."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.errors import UserError
from jaxmem.planner import costs, targets
from jaxmem.planner.footprint import compile_traced
from jaxmem.planner.row import Row
from jaxmem.runtime import compiling
from jaxmem.step.chunks import HOST
from jaxmem.trainer import AXIS


def _target(text: str) -> targets.Target:
    target, *more = targets.parse(text)
    if more:
        raise UserError(f"Give one device count, as in {target}, not {text!r}.")
    return target


def target_mesh(target: str = "local") -> Mesh:
    """Returns a mesh with one axis, "data", over a target such as "h100:8" or "tpu-v5e:16"."""
    return Mesh(np.array(_target(target).devices()), (AXIS,))


def plan_function(
    function: Any, *args: Any, target: str = "local", mem_fraction: float | None = None
) -> Row:
    """Compiles `function(*args)` for hardware that need not be here, and returns its plan.

    Args:
        function: A jitted function, or a plain one to be jitted.
        *args: Trees of `jax.ShapeDtypeStruct` or arrays. Shard them over the devices of
            `target_mesh(target)`; any other is replicated. One in `pinned_host` memory stays there.
            Static arguments pass unchanged.
        target: As for `python -m jaxmem.plan --target`, with one count.
        mem_fraction: JAX's share of a GPU: the environment's, else JAX's own.
    """
    mesh = target_mesh(target)

    def abstract(x: Any) -> Any:
        if not isinstance(x, jax.ShapeDtypeStruct | jax.Array | np.ndarray):
            return x
        sharding = getattr(x, "sharding", None)
        if sharding is None or sharding.device_set != set(mesh.devices):
            on_host = sharding is not None and sharding.memory_kind == HOST
            sharding = NamedSharding(mesh, P(), memory_kind=HOST if on_host else None)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    jitted = function if hasattr(function, "trace") else jax.jit(function)
    with compiling.tracing_for(compiling.Chip.of(mesh.devices[0])):
        traced = jitted.trace(*jax.tree.map(abstract, args))
    compiled, footprint = compile_traced(traced, mesh)
    row = Row(_target(target).name, mesh.size, peak_bytes=footprint.peak, error=footprint.refusal)
    if footprint.peak is not None and footprint.temporaries is not None:
        held = footprint.peak - footprint.temporaries
        row.parts = {"arguments_and_outputs": held, "temporaries": footprint.temporaries}
    row.notes += footprint.notes
    row.host_bytes = footprint.host * min(mesh.size, _target(target).card.devices_per_host)
    costs.add_to(row, traced, compiled, _target(target).card)
    row.judge(_target(target).capacity(mem_fraction))
    return row
