"""The step as one program: the gradients, then the update. `offloading.py` has the other form."""

import functools
from collections.abc import Mapping

import jax
from jax.sharding import PartitionSpec as P

from jaxmem import trees
from jaxmem.runtime import compiling
from jaxmem.step.batches import Batches
from jaxmem.step.gradients import Differentiator, Gradients
from jaxmem.step.loss_scale import Scale
from jaxmem.step.programs import Program, Tracer
from jaxmem.step.state import Controls, Metrics, TrainState, shardings
from jaxmem.step.update import Updater
from jaxmem.trainer import AXIS, Batch, Variables


class SingleProgram:
    """Takes the whole batch at once, and loops over any micro-batches on the devices."""

    def __init__(
        self,
        tracer: Tracer,
        differentiator: Differentiator,
        updater: Updater,
        state: TrainState,
        batches: Batches,
        use_pmap: bool,
    ) -> None:
        self._tracer = tracer
        self._differentiator = differentiator
        self._updater = updater
        self._arguments = state, batches.whole
        self._use_pmap = use_pmap

    def step(
        self, state: TrainState, batch: Batch, controls: Controls
    ) -> tuple[TrainState, Metrics]:
        """Returns the next state and the metrics.

        Only the gradients are computed device by device. The optimizer sees whole arrays, because
        clipping and Adafactor would be wrong on shards.
        """
        gradients = self.gradients(state.variables, batch, controls, state.loss_scale.get("scale"))
        params, moments, norm = self._updater.optimizer.update(
            gradients.params, state.optimizer, trees.flatten(state.variables.params), controls.rates
        )
        params = self._updater.keep_split(params)
        return self._updater.conclude(state, params, moments, gradients, norm, controls)

    def gradients(
        self, variables: Variables, batch: Batch, controls: Controls, scale: Scale = None
    ) -> Gradients:
        """Returns the global batch's gradients. With `spmd=pmap`, call it inside the map."""

        def on_one_device(
            variables: Variables, batch: Batch, controls: Controls, scale: Scale
        ) -> Gradients:
            return self._differentiator(variables, batch, controls.key, scale)

        if self._use_pmap:
            with compiling.tracing_for(self._tracer.chip):
                return on_one_device(variables, batch, controls, scale)
        specs = self._differentiator.specs, P(AXIS), P(), P()
        mapped = self._tracer.shard_map(on_one_device, specs, self._differentiator.result_specs)
        return mapped(variables, batch, controls, scale)

    def trace(self) -> jax.stages.Traced:
        """Returns `(state, batch, controls) -> (state, metrics)`, ready to be compiled."""
        return self.programs["step"].traced

    @functools.cached_property
    def programs(self) -> dict[str, Program]:
        """The one program, by its name."""
        state, batch = self._arguments
        function = self._step_under_pmap if self._use_pmap else self.step
        out = shardings(state), P()
        return {"step": self._tracer.program(function, (state, batch), out, inputs=batch)}

    def run(
        self,
        compiled: Mapping[str, jax.stages.Compiled],
        state: TrainState,
        batch: Batch,
        controls: Controls,
    ) -> tuple[TrainState, Metrics]:
        """Takes one step, and uses up `state`."""
        return compiled["step"](state, batch, controls)

    def _step_under_pmap(
        self, state: TrainState, batch: Batch, controls: Controls
    ) -> tuple[TrainState, Metrics]:
        mesh = self._tracer.mesh
        if mesh.is_multi_process:  # Inside `jit`, `pmap` would span only this host.
            mapped = self._tracer.shard_map(self.step, (P(), P(AXIS), P()), P())
            return mapped(state, batch, controls)
        by_device = {name: x.reshape(mesh.size, -1, *x.shape[1:]) for name, x in batch.items()}
        mapped = jax.pmap(
            self.step, AXIS, in_axes=(None, 0, None), out_axes=None, devices=list(mesh.devices)
        )
        return mapped(state, by_device, controls)
