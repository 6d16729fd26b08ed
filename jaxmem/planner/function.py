"""Plans any jitted function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.errors import UserError
from jaxmem.planner import costs, targets
from jaxmem.planner.compiled.footprint import compile_traced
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


def _is_on_host(x: Any) -> bool:
    is_placed = isinstance(x, jax.ShapeDtypeStruct | jax.Array) and x.sharding is not None
    return is_placed and x.sharding.memory_kind == HOST


def _on_target(mesh: Mesh, x: Any) -> Any:
    """Returns an argument's shape, with its own sharding if that is over `mesh`."""
    if not isinstance(x, jax.ShapeDtypeStruct | jax.Array | np.ndarray):
        return x
    sharding = None if isinstance(x, np.ndarray) else x.sharding
    if _is_on_host(x):
        # JAX drops the memory kind over devices that are only described. An abstract mesh keeps it.
        spec = P()
        if isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape:
            spec = sharding.spec
        sharding = NamedSharding(mesh.abstract_mesh, spec, memory_kind=HOST)
    elif isinstance(sharding, NamedSharding) and sharding.mesh == mesh.abstract_mesh:
        sharding = NamedSharding(mesh, sharding.spec)
    elif sharding is None or sharding.device_set != set(mesh.devices):
        sharding = NamedSharding(mesh, P())
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def plan_function(
    function: Callable[..., Any],
    *args: Any,
    target: str = "local",
    mem_fraction: float | None = None,
) -> Row:
    """Compiles `function(*args)` for hardware that need not be here, and returns its plan.

    Args:
        function: A jitted function, or a plain one to be jitted.
        *args: Trees of `jax.ShapeDtypeStruct` or arrays. Shard them over the devices of
            `target_mesh(target)`; any other is replicated. One in `pinned_host` memory stays there;
            shard it over that mesh's `abstract_mesh`. Static arguments pass unchanged.
        target: As for `python -m jaxmem.plan --target`, with one count.
        mem_fraction: JAX's share of a GPU: the environment's, else JAX's own.
    """
    mesh = target_mesh(target)
    arguments = jax.tree.map(functools.partial(_on_target, mesh), args)
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    # An argument on the host names no devices, so those must come from the context.
    any_on_host = any(map(_is_on_host, jax.tree.leaves(arguments)))
    with jax.set_mesh(mesh) if any_on_host else contextlib.nullcontext():
        with compiling.tracing_for(compiling.Chip.of(mesh.devices[0])):
            traced = jitted.trace(*arguments)
        compiled, footprint = compile_traced(traced, mesh)
    hardware = _target(target)
    row = Row(hardware.name, mesh.size, peak_bytes=footprint.peak, error=footprint.refusal)
    if footprint.peak is not None and footprint.temporaries is not None:
        held = footprint.peak - footprint.temporaries
        row.parts = {"arguments_and_outputs": held, "temporaries": footprint.temporaries}
    row.notes += footprint.notes
    row.host_bytes = footprint.host * min(mesh.size, hardware.card.devices_per_host)
    costs.add_to(row, traced, compiled, hardware.card)
    row.judge(hardware.capacity(mem_fraction))
    return row
