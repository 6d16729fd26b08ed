"""The one step builder. Training runs what it builds, and the planner compiles the same."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.data.loader.turns import Turns
from jaxmem.data.pp import Pipeline
from jaxmem.runtime import compiling
from jaxmem.step import ema, loss_scale
from jaxmem.step.gradients import Differentiator, Gradients, replace
from jaxmem.step.layout import Layout
from jaxmem.step.offloading import Schedule
from jaxmem.step.optim import Flat
from jaxmem.step.state import Controls, Program, TrainState, if_finite, shardings
from jaxmem.trainer import AXIS, Batch, Clock, Variables


class Step(Layout):
    """A config's training step on some devices, which need not exist. Building it compiles nothing.

    Attributes:
        chip: The kind of device, by which models choose their kernels.
        scheduled: Whether the step is several programs, which take the batch in pieces.
        batch: Shapes and shardings of the global batch.
        piece: Those of what one program takes: the batch, or a micro-batch for each device.
    """

    def __init__(self, config: ConfigDict, devices: Sequence[Any]) -> None:
        super().__init__(config, devices)
        self.chip = compiling.Chip.of((self.mesh.local_devices or devices)[0])
        self.scheduled = bool(self.offloaded & {"inputs", "optimizer"})
        self._pmap = config.spmd == "pmap" and not self.scheduled
        self.differentiator = self._differentiator()
        example = self.trainer.example
        self.batch = self.piece = self.examples(example, config.input.batch_size, self.pipeline)
        if self.scheduled:
            rows = config.input.batch_size // self.differentiator.passes
            if self.trainer.sees_previous:
                rows += len(devices)
            self.piece = self.examples(example, rows, self.pipeline)

    @property
    def rereads(self) -> bool:
        """Whether the host loads a batch anew for each pass, so that it need not hold it."""
        size = sum(x.size * x.dtype.itemsize for x in self.batch.values()) // self.mesh.size
        return "inputs" in self.offloaded and size > self.config.memory.hold_inputs_mib << 20

    @property
    def turns(self) -> Turns:
        """The places in a batch that this host loads, for each `piece` of a step."""
        own = [i for i, x in enumerate(self.mesh.devices) if x.process_index == jax.process_index()]
        turns = Turns(self.config.input.batch_size, self.mesh.size, tuple(own))
        if not self.scheduled:
            return turns
        reads = 2 if self.rereads and self.differentiator.twice else 1
        passes, overlap = self.differentiator.passes, self.trainer.sees_previous
        return dataclasses.replace(turns, passes=passes, overlap=overlap, reads=reads)

    def _differentiator(self) -> Differentiator:
        params = trees.flatten(self.state.variables.params)
        size, trained = self.config.input.batch_size // self.mesh.size, self.optimizer.trained
        is_layered = re.compile(self.trainer.layered).fullmatch
        first_layers = {k: self.optimizer.first_layer(k) for k in trained if self._is_stacked(k)}
        if not (self.trainer.uses_run_stack and all(map(is_layered, first_layers))):
            first_layers = {}
        return Differentiator(
            self.trainer,
            self.pipeline.device,
            size,
            size // (self.config.memory.microbatch or size),
            jax.tree.map(lambda x: x.sharding.spec, self.state.variables),
            {k: self._spec(params[k], self._is_stacked(k), "optimizer", "fsdp") for k in trained},
            [name for name in self.narrowed if not is_layered(name)],
            first_layers,
        )

    def examples(
        self, example: Mapping[str, jax.ShapeDtypeStruct], count: int, pipeline: Pipeline
    ) -> Batch:
        """Returns the shapes and shardings of `count` examples, as they leave the host."""
        floats = pipeline.float_keys
        return {
            name: self.abstract((count, *x.shape), "f4" if name in floats else x.dtype, P(AXIS))
            for name, x in example.items()
        }

    def gradients(
        self, variables: Variables, batch: Batch, controls: Controls, scale: Any = None
    ) -> Gradients:
        """The raw gradients. Under `spmd=pmap`, call it inside the map; otherwise under `jit`."""

        def local(variables: Variables, batch: Batch, controls: Controls, scale: Any) -> Gradients:
            return self.differentiator(variables, batch, controls.key, scale)

        if self._pmap:
            with compiling.tracing_for(self.chip):
                return local(variables, batch, controls, scale)
        specs = self.differentiator.specs, P(AXIS), P(), P()
        mapped = self.shard_map(local, specs, self.differentiator.result_specs)
        return mapped(variables, batch, controls, scale)

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """Maps over the devices with `pmap`'s conventions, so that one trainer serves both."""

        def local(*arguments: Any) -> Any:
            with compiling.tracing_for(self.chip):
                return function(*arguments)

        return jax.shard_map(
            local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _step(self, state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Any]:
        gradients = self.gradients(state.variables, batch, controls, state.loss_scale.get("scale"))
        params, optimizer, norm = self.optimizer.update(
            gradients.params, state.optimizer, trees.flatten(state.variables.params), controls.rates
        )
        return self.conclude(state, self.as_updated(params), optimizer, gradients, norm, controls)

    def as_updated(self, params: Flat) -> Flat:
        """Has a split optimizer update its shards, so that only the results are gathered."""
        if self.config.memory.sharding != "optimizer":
            return params
        specs = self.differentiator.gradient_specs
        split = {name: NamedSharding(self.mesh, specs[name]) for name in params}
        return jax.lax.with_sharding_constraint(params, split)

    def conclude(
        self,
        state: TrainState,
        params: Flat,
        optimizer: dict[str, Any],
        gradients: Gradients,
        norm: jax.Array,
        controls: Controls,
    ) -> tuple[TrainState, Any]:
        """Returns the next state and the metrics, given what the optimizer has made."""
        old, loss = state.variables, gradients.metrics["training_loss"]
        new = Variables(
            replace(old.params, params), replace(old.state, gradients.state), old.frozen
        )
        if self.trainer.after_update:
            new = self.trainer.after_update(new, controls.clock)
        means = ema.update(state.ema, new.params, self._decay)
        state = if_finite(loss, norm, TrainState(new, optimizer, means, state.loss_scale), state)
        metrics = self.trainer.finish_metrics(gradients.metrics) | {"l2_grads": norm}
        if state.loss_scale:
            scaling, reported = loss_scale.adjusted(state.loss_scale, loss, norm)
            return state._replace(loss_scale=scaling), metrics | reported
        return state, metrics

    def trace(self) -> Any:
        """Returns the step as one program, `(state, batch, controls) -> (state, metrics)`."""

        def step(state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Any]:
            if not self._pmap:
                return self._step(state, batch, controls)
            if self.mesh.is_multi_process:  # Inside `jit`, `pmap` would span only this host.
                return self.shard_map(self._step, (P(), P(AXIS), P()), P())(state, batch, controls)
            devices = list(self.mesh.devices)
            batch = {name: x.reshape(len(devices), -1, *x.shape[1:]) for name, x in batch.items()}
            mapped = jax.pmap(
                self._step, AXIS, in_axes=(None, 0, None), out_axes=None, devices=devices
            )
            return mapped(state, batch, controls)

        return self.program(step, (self.state, self.batch), (shardings(self.state), P())).traced

    def program(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], out: Any, **facts: Any
    ) -> Program:
        """Traces `function(*arguments, controls)`. `out` has its results' shardings or specs."""
        memory = self.config.memory  # A run with micro-batches has no room for a second layer.
        prefetch = memory.sharding == "fsdp" and self.mesh.size > 1 and not memory.microbatch
        overlap = memory.attention != "blockwise"  # Whoever asks for that puts memory first.
        options = compiling.options(self.chip, overlap=overlap, prefetch_layers=prefetch)
        out = jax.tree.map(lambda x: NamedSharding(self.mesh, x) if isinstance(x, P) else x, out)
        jitted = jax.jit(
            function,
            donate_argnums=0,
            out_shardings=out,
            keep_unused=True,
            compiler_options=options,
        )
        return Program(jitted.trace(*arguments, self.abstract_controls), arguments, **facts)

    def programs(self) -> dict[str, Program]:
        """Returns all that a step runs, by name. The last one returns the metrics."""
        return self._programs

    @functools.cached_property
    def _programs(self) -> dict[str, Program]:
        if self.scheduled:
            return Schedule(self).programs()
        return {"step": Program(self.trace(), (self.state, self.batch), inputs=self.batch)}

    def runner(self, compiled: Mapping[str, Any]) -> Callable[..., tuple[TrainState, Any]]:
        """Joins compiled `programs` into `(state, batch, controls) -> (state, metrics)`.

        It uses up the state. The batch is what `put` or `send` returns.
        """
        run = (
            functools.partial(Schedule(self).run, compiled) if self.scheduled else compiled["step"]
        )
        return loss_scale.repeating(run) if self.state.loss_scale else run

    @property
    def abstract_controls(self) -> Controls:
        """Shapes and shardings of what `controls` returns."""
        scalar = functools.partial(self.abstract, ())
        return Controls(
            scalar(jnp.uint32),
            Clock(scalar(jnp.int32), scalar(jnp.float32)),
            self.abstract([self.optimizer.rate_count], jnp.float32),
        )

    def controls(self, step: int, total_steps: int, rates: np.ndarray) -> Controls:
        """Returns the controls of the update that follows `step` others."""
        clock: Any = Clock._make((np.int32(step), np.float32(step / total_steps)))
        return Controls(np.uint32(self.config.seed), clock, rates)

    def put(self, rows: Batch) -> Batch:
        """Starts moving this host's rows of a batch, or of one of its `turns`, to its devices."""
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(AXIS)), rows)

    def send(self, turns: Iterable[Batch]) -> Any:
        """Returns a batch as the step takes it. Offloaded, `turns` is gone through in each pass."""
        if "inputs" in self.offloaded:
            return _Streamed(self.put, turns)
        pieces = [self.put(rows) for rows in turns]
        return pieces if self.scheduled else pieces[0]

    @functools.cached_property
    def predict(self) -> jax.stages.Wrapped:
        """Is `(variables, name, batch, finish) -> rows`, for a function in `Trainer.predict`.

        It runs on a sharded batch, after `finish`, and on one micro-batch at a time.
        """

        def predict(
            variables: Variables, name: str, batch: Batch, finish: Callable[[Batch], Batch]
        ) -> Any:
            def local(variables: Variables, batch: Batch) -> Any:
                opened, ctx = self.differentiator.open(variables)

                def one_pass(some: Batch) -> Any:
                    return self.trainer.predict[name](opened, finish(some), ctx)

                return _in_passes(one_pass, batch, self.config.memory.microbatch)

            specs = self.differentiator.specs, P(AXIS)
            return self.shard_map(local, specs, P(AXIS))(variables, batch)

        return jax.jit(predict, static_argnums=(1, 3), keep_unused=True)


def _in_passes(function: Callable[[Batch], Any], batch: Batch, size: int) -> Any:
    """Returns `function(batch)`, computed `size` examples at a time. A size of 0 means all."""
    count = len(jax.tree.leaves(batch)[0])
    if not size or count <= size:
        return function(batch)

    def one_pass(first: jax.Array) -> Any:
        places = jnp.minimum(first + jnp.arange(size), count - 1)
        return function(jax.tree.map(lambda x: x[places], batch))

    passes = jax.lax.map(one_pass, jnp.arange(0, count, size))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], passes)


@dataclasses.dataclass(frozen=True)
class _Streamed:
    put: Callable[[Batch], Batch]
    turns: Iterable[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.put, self.turns)
