"""Traces functions for a step's devices, with the compiler's options that its settings call for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem.runtime import compiling
from jaxmem.step.sharding import abstract, device_bytes
from jaxmem.step.state import Controls
from jaxmem.trainer import Clock


class Program(NamedTuple):
    """One compile of a step. Its arrays are shapes with shardings.

    Attributes:
        traced: The result of `jax.jit(f).trace(*arguments, controls)`.
        arguments: It donates the first, and its leading results take that one's place.
        calls: How often a step runs it.
        carried: All that is on the devices while it runs, beyond the state and the inputs.
        inputs: What comes from the host for each call, ahead of it if `prefetch_to_device` allows.
        moments: What comes from the host for each call, always ahead, and goes back after it.
    """

    traced: jax.stages.Traced
    arguments: tuple[Any, ...]
    calls: int = 1
    carried: Any = ()
    inputs: Any = ()
    moments: Any = ()


class Tracer:
    """Turns functions into programs for the devices of `mesh`.

    Attributes:
        mesh: The devices.
        chip: Their kind, by which models choose their kernels.
        controls: Shapes and shardings of the `Controls`, which every program takes last.
    """

    def __init__(
        self, mesh: Mesh, memory: ConfigDict, rate_count: int, pool: compiling.Pool | None
    ) -> None:
        self.mesh = mesh
        device = (mesh.local_devices or mesh.devices)[0]
        self.chip = compiling.Chip.of(device)
        self._pool = pool or compiling.Pool.of(device)
        clock = Clock._make((abstract(mesh, (), jnp.int32), abstract(mesh, (), jnp.float32)))
        self.controls = Controls(
            seed=abstract(mesh, (), jnp.uint32),
            clock=clock,
            rates=abstract(mesh, [rate_count], jnp.float32),
        )
        # Whoever asks for blockwise attention puts memory first.
        self._overlap = memory.attention != "blockwise"
        # A run with micro-batches has no room for a second layer.
        self._prefetch = memory.sharding == "fsdp" and mesh.size > 1 and not memory.microbatch

    def shard_map(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """Maps over the devices with `pmap`'s conventions, so that one trainer serves both."""

        def local(*arguments: Any) -> Any:
            with compiling.tracing_for(self.chip):
                return function(*arguments)

        return jax.shard_map(
            local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def program(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], out: Any, **facts: Any
    ) -> Program:
        """Traces `function(*arguments, controls)`.

        Args:
            function: Its first argument is donated.
            arguments: Shapes with shardings.
            out: The shardings of the results, or their specs.
            **facts: The other fields of the `Program`.
        """
        out = jax.tree.map(lambda x: NamedSharding(self.mesh, x) if isinstance(x, P) else x, out)
        options = compiling.options(
            self.chip,
            overlap=self._overlap,
            prefetch_layers=self._prefetch,
            slop_factor=self._pool.slop_factor(device_bytes(arguments)) if self._pool else None,
        )
        jitted = jax.jit(
            function,
            donate_argnums=0,
            out_shardings=out,
            keep_unused=True,
            compiler_options=options,
        )
        return Program(jitted.trace(*arguments, self.controls), arguments, **facts)


def opened(jaxpr: Any) -> Jaxpr:
    """Returns a jaxpr without its constants. JAX gives some closed over theirs, and some bare."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def reads_arguments(traced: jax.stages.Traced) -> list[bool]:
    """Returns for each leaf of a program's arguments whether any result depends on it."""
    jaxpr = opened(traced.jaxpr)
    _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return is_read
