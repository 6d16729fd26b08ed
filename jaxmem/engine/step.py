"""The one step builder. Training runs what it builds, and the planner compiles the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem import plugins, trees
from jaxmem.data import pp
from jaxmem.engine.gradients import Differentiator, Gradients, replace
from jaxmem.engine.optim import Optimizer
from jaxmem.errors import UserError
from jaxmem.trainer import AXIS, Batch, Clock, Context, Trainer, Variables


class TrainState(NamedTuple):
    """Everything that a step reads and replaces."""

    variables: Variables
    optimizer: dict[str, Any]


class Controls(NamedTuple):
    """The few numbers that the host gives each step, so that the program depends on none."""

    seed: Any
    clock: Clock
    rates: Any


def check_batch(config: ConfigDict, devices: int) -> None:
    """Refuses a batch that cannot be split as the config asks."""
    batch = config.input.batch_size
    if batch % devices:
        below = batch // devices * devices
        nearest = " or ".join(str(n) for n in (below, below + devices) if n)
        raise UserError(
            f"input.batch_size={batch} does not divide among {devices} devices. Use {nearest}."
        )


class Step:
    """A config's training step on some devices, which need not exist. Building it compiles nothing.

    Attributes:
        state: Shapes and shardings of the `TrainState`.
        batch: Shapes and shardings of the global batch.
    """

    def __init__(self, config: ConfigDict, devices: Sequence[Any]) -> None:
        check_batch(config, len(devices))
        self.config, self.mesh = config, Mesh(np.array(devices), (AXIS,))
        self.pipeline = pp.parse(config.input.pp)
        self.trainer: Trainer = plugins.trainer_module(config.trainer).build(config)
        if not isinstance(self.trainer, Trainer):
            raise UserError(f"build() in {config.trainer} must return a jaxmem.trainer.Trainer.")
        variables = jax.eval_shape(lambda: self._init_variables(0))
        self.optimizer = Optimizer(config, trees.flatten(variables.params), self.trainer.stacked)
        state = jax.eval_shape(self._with_optimizer, variables)
        self.state: TrainState = jax.tree.map(lambda x: self._abstract(x.shape, x.dtype), state)
        self.batch = {
            name: self._abstract(
                (config.input.batch_size, *x.shape),
                jnp.float32 if name in self.pipeline.float_keys else x.dtype,
                P(AXIS),
            )
            for name, x in self.trainer.example.items()
        }
        self._differentiate = Differentiator(
            self.trainer, self.optimizer.trained, self.pipeline.device
        )
        self._pmap = config.spmd == "pmap"

    def _abstract(self, shape: Sequence[int], dtype: Any, spec: P | None = None) -> Any:
        sharding = NamedSharding(self.mesh, P() if spec is None else spec)
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)

    def _init_variables(self, seed: Any) -> Variables:
        variables = self.trainer.init(jax.random.fold_in(jax.random.key(seed), 0))
        return Variables(*(trees.unflatten(trees.flatten(tree)) for tree in variables))

    def _with_optimizer(self, variables: Variables) -> TrainState:
        return TrainState(variables, self.optimizer.init(trees.flatten(variables.params)))

    def init(self) -> TrainState:
        """Returns the state before the first step."""
        init = jax.jit(
            lambda seed: self._with_optimizer(self._init_variables(seed)),
            out_shardings=shardings(self.state),
        )
        return init(np.uint32(self.config.seed))

    def gradients(self, variables: Variables, batch: Batch, controls: Controls) -> Gradients:
        """The raw gradients. Under `spmd=pmap`, call it inside the map; otherwise under `jit`."""

        def local(variables: Variables, batch: Batch, controls: Controls) -> Gradients:
            stream = jax.random.fold_in(jax.random.key(controls.seed), 1)
            key = jax.random.fold_in(stream, controls.clock.step)
            return self._differentiate(variables, batch, key)

        if self._pmap:
            return local(variables, batch, controls)
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=(P(), P(AXIS), P()), out_specs=P(), check_vma=False
        )(variables, batch, controls)

    def _step(self, state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Any]:
        old = state.variables
        gradients = self.gradients(old, batch, controls)
        params, optimizer, norm = self.optimizer.update(
            gradients.params, state.optimizer, trees.flatten(old.params), controls.rates
        )
        new = Variables(
            replace(old.params, params), replace(old.state, gradients.state), old.frozen
        )
        if self.trainer.after_update:
            new = self.trainer.after_update(new, controls.clock)
        return TrainState(new, optimizer), gradients.metrics | {"l2_grads": norm}

    def trace(self) -> Any:
        """Returns the traced step, `(state, batch, controls) -> (state, metrics)`. It donates."""

        def step(state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Any]:
            if not self._pmap:
                return self._step(state, batch, controls)
            devices = list(self.mesh.devices)
            batch = {name: x.reshape(len(devices), -1, *x.shape[1:]) for name, x in batch.items()}
            mapped = jax.pmap(
                self._step, AXIS, in_axes=(None, 0, None), out_axes=None, devices=devices
            )
            return mapped(state, batch, controls)

        scalar = functools.partial(self._abstract, ())
        controls = Controls(
            scalar(jnp.uint32),
            Clock(scalar(jnp.int32), scalar(jnp.float32)),
            self._abstract([self.optimizer.rate_count], jnp.float32),
        )
        out = shardings(self.state), NamedSharding(self.mesh, P())
        jitted = jax.jit(step, donate_argnums=0, out_shardings=out, keep_unused=True)
        return jitted.trace(self.state, self.batch, controls)

    def controls(self, step: int, total_steps: int, rates: np.ndarray) -> Controls:
        """Returns the controls of the update that follows `step` others."""
        clock: Any = Clock._make((np.int32(step), np.float32(step / total_steps)))
        return Controls(np.uint32(self.config.seed), clock, rates)

    def put(self, rows: Batch) -> Batch:
        """Starts moving this host's rows of a batch to its devices."""
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(AXIS)), rows)

    @functools.cached_property
    def predict(self) -> Callable[[Variables, str, Batch, Callable[[Batch], Batch]], Any]:
        """Runs one of the trainer's `predict` functions on a sharded batch, after `finish`."""

        def predict(variables: Variables, name: str, batch: Batch, finish: Any) -> Any:
            def local(variables: Variables, batch: Batch) -> Any:
                return self.trainer.predict[name](variables, finish(batch), Context(None, AXIS))

            return jax.shard_map(
                local, mesh=self.mesh, in_specs=(P(), P(AXIS)), out_specs=P(AXIS), check_vma=False
            )(variables, batch)

        return jax.jit(predict, static_argnums=(1, 3))


def shardings(abstract: Any) -> Any:
    """Returns the sharding of each leaf."""
    return jax.tree.map(lambda x: x.sharding, abstract)
