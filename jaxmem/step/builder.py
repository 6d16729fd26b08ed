"""The one step builder. Training runs what it builds, and the planner compiles the same."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config import levers
from jaxmem.config.defaults import engine_value
from jaxmem.config.rescale import rescale
from jaxmem.data import pp
from jaxmem.runtime.compiling import Pool
from jaxmem.step import dtypes, lora, loss_scale, prediction, settings
from jaxmem.step.batches import Batches
from jaxmem.step.gradients import Differentiator
from jaxmem.step.initial import Initializer
from jaxmem.step.offloading import OffloadedStep
from jaxmem.step.programs import Program, Tracer
from jaxmem.step.sharding import Placement
from jaxmem.step.single import SingleProgram
from jaxmem.step.state import Controls, RunStep
from jaxmem.step.update import Updater
from jaxmem.trainer import AXIS, Clock


class Step:
    """A config's training step on some devices, which need not exist. Building it compiles nothing.

    It only puts the parts together. `differentiator` computes the gradients and `optimizer` the new
    weights, and `programs` traces both for the compiler. A GPU's is told to fit them to `pool`,
    which by default is that of the devices, if they exist.

    Attributes:
        config: The one given, with a real dtype for `auto`, and adapted to its batch if it has a
            `reference_batch_size`.
        rescaled: A line for each key that this changed.
        mesh: The devices, along the one axis that splits the batch.
        trainer: The method, with LoRA's adapters if the config asks for them.
        pipeline: `input.pp`.
        offloaded: The parts of `memory.offload`.
        initializer: Makes the state before the first step.
        optimizer: Updates the parameters.
        state: Shapes and shardings of the `TrainState`, as checkpoints hold it.
        chunks: How a running step holds the optimizer's part of that.
        differentiator: Computes one device's part of the gradients.
        batches: The shapes of a batch, and its way to the devices.
        tracer: Traces functions for these devices.
        single: The step as one program, which is how it runs unless inputs or the optimizer are
            offloaded.
        predict: Runs a function of `Trainer.predict` on a sharded batch.
    """

    def __init__(
        self, config: ConfigDict, devices: Sequence[Any], pool: Pool | None = None
    ) -> None:
        config, self.rescaled = rescale(dtypes.resolved(config, devices[0]))
        self.config = config
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.offloaded = levers.offloaded(config)
        self.trainer = settings.build_trainer(config)
        self.pipeline = pp.parse(config.input.pp, self.trainer.extend_example)
        settings.check(config, self.trainer, len(devices), devices[0].platform)
        trainable = None
        if lora.is_wanted(config):
            adaptation = lora.Adaptation(self.trainer, config)
            self.trainer, trainable = adaptation.trainer, adaptation.eligible

        placement = Placement(self.mesh, config.memory.sharding, self.trainer.stacked)
        self.initializer = Initializer(config, self.trainer, placement, trainable)
        self.optimizer = self.initializer.optimizer
        self.state = self.initializer.shapes
        self.chunks = self.initializer.chunks
        self.differentiator = self._differentiator(placement)
        self.batches = Batches(config, self.pipeline, self.mesh, self.differentiator)

        self.tracer = Tracer(self.mesh, config.memory, self.optimizer.rate_count, pool)
        decay = engine_value(config, "ema_decay") or 0.0
        updater = Updater(self.differentiator, self.optimizer, placement, decay)
        parts = self.tracer, self.differentiator, updater, self.state, self.batches
        use_pmap = config.spmd == "pmap" and not self.batches.in_pieces
        self.single = SingleProgram(*parts, use_pmap)
        self._form = OffloadedStep(*parts, self.chunks) if self.batches.in_pieces else self.single
        self.predict = prediction.jitted(self.tracer, self.differentiator, config.memory.microbatch)

    def programs(self) -> dict[str, Program]:
        """Returns all that a step runs, traced and by name. The last one returns the metrics."""
        return self._form.programs

    def runner(self, compiled: Mapping[str, jax.stages.Compiled]) -> RunStep:
        """Joins the compiled `programs` into `(state, batch, controls) -> (state, metrics)`.

        That function uses up the state. Its batch is what `batches.send` returns.
        """
        run = functools.partial(self._form.run, compiled)
        return loss_scale.repeating(run) if self.state.loss_scale else run

    def controls(self, step: int, total_steps: int, rates: np.ndarray) -> Controls:
        """Returns the controls of the update that follows `step` others."""
        clock = Clock._make((np.int32(step), np.float32(step / total_steps)))
        return Controls(np.uint32(self.config.seed), clock, rates)

    def _differentiator(self, placement: Placement) -> Differentiator:
        params = trees.flatten(self.state.variables.params)
        trained = self.optimizer.trained
        device_batch = self.config.input.batch_size // self.mesh.size
        microbatch = self.config.memory.microbatch or device_batch
        is_layered = re.compile(self.trainer.layered).fullmatch
        stacks = [name for name in trained if placement.is_stacked(name)]
        if not (self.trainer.uses_run_stack and all(map(is_layered, stacks))):
            stacks = []
        return Differentiator(
            trainer=self.trainer,
            finish=self.pipeline.device,
            size=device_batch,
            passes=device_batch // microbatch,
            specs=jax.tree.map(lambda x: x.sharding.spec, self.state.variables),
            gradient_specs={name: placement.gradient_spec(name, params[name]) for name in trained},
            widened=[name for name in self.initializer.narrowed if not is_layered(name)],
            first_layers={name: self.optimizer.first_layer(name) for name in stacks},
        )
