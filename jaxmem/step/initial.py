"""The state before the first step: its shapes, and its values from `init` or from `model_init`."""

import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config import levers
from jaxmem.config.defaults import engine_value
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import mapped
from jaxmem.step import ema, loss_scale
from jaxmem.step.chunks import HOST, Chunks
from jaxmem.step.optim import Optimizer
from jaxmem.step.sharding import Placement
from jaxmem.step.state import TrainState, shardings
from jaxmem.trainer import Trainer, Variables

_UNOPTIMIZED_INIT_SIZE = 10**7
"""For fewer weights, a CPU takes longer to optimize `init` than to run it unoptimized."""


class Initializer:
    """Knows which arrays a config trains, and makes them. Building it allocates nothing.

    Attributes:
        optimizer: The config's, for these parameters.
        shapes: Shapes and shardings of the `TrainState`, as checkpoints hold it.
        chunks: How a running step holds the optimizer's part of that.
        narrowed: The names of the parameters that are stored in `frozen_dtype`.
    """

    def __init__(
        self,
        config: ConfigDict,
        trainer: Trainer,
        placement: Placement,
        trainable: Mapping[str, np.ndarray | np.bool] | None,
    ) -> None:
        """`trainable` limits training to some parameters or layers, as `Optimizer` describes."""
        self._config, self._trainer, self._placement = config, trainer, placement
        variables = jax.eval_shape(lambda: self._random_variables(0))
        params = trees.flatten(variables.params)
        self.optimizer = Optimizer(config, params, trainer.stacked, trainable)
        state = jax.eval_shape(lambda x: self._with_optimizer(self._narrow(x)), variables)
        self.shapes = placement.sharded(state)
        stored = trees.flatten(state.variables.params)
        self.narrowed = [name for name, x in params.items() if stored[name].dtype != x.dtype]

        offloaded = "optimizer" in levers.offloaded(config)
        self.chunks = Chunks(self.optimizer, params, self.shapes.optimizer, offloaded)
        if offloaded:
            moments = jax.tree.map(_in_host_memory, self.shapes.optimizer)
            self.shapes = self.shapes._replace(optimizer=moments)

    def pretrained(self) -> Variables:
        """Reads `model_init` and any teacher on the host. Variables that neither gives are None."""
        return host_variables(self.shapes.variables, lambda: self._with_teacher(self._started()))

    def _started(self) -> Variables:
        """Returns the variables' shapes, with the arrays of `model_init` in their places."""
        source = plain(self._config.model_init)
        load = self._trainer.load_pretrained
        if source:
            if not load:
                raise UserError(f"The trainer {self._config.trainer} cannot load a model_init.")
            return load(self.shapes.variables, source)
        if self._trainer.without_init:
            logging.getLogger(__name__).warning(
                "model_init is not set, so %s.", self._trainer.without_init
            )
        return self.shapes.variables

    def _with_teacher(self, variables: Variables) -> Variables:
        if not self._trainer.load_teacher:
            return variables
        teacher = self._trainer.load_teacher(variables.frozen["teacher"])
        return variables._replace(frozen=variables.frozen | {"teacher": teacher})

    def variables(self, given: Variables | None = None) -> Variables:
        """Puts the `given` NumPy variables on the devices. The others start at random."""
        shapes = self.shapes.variables
        if given is None:
            given = jax.tree.map(lambda _: None, shapes)

        def not_given(tree: Variables) -> Variables:
            return jax.tree.map(lambda x, y: x if y is None else None, tree, given)

        size = sum(x.size for x in jax.tree.leaves(shapes))
        on_cpu = self._placement.mesh.devices[0].platform == "cpu"
        is_small = on_cpu and size < _UNOPTIMIZED_INIT_SIZE
        init = jax.jit(
            lambda seed: not_given(self._narrow(self._random_variables(seed))),
            out_shardings=not_given(shardings(shapes)),
            compiler_options={"xla_backend_optimization_level": 0} if is_small else None,
        )
        return jax.tree.map(_on_devices, shapes, given, init(np.uint32(self._config.seed)))

    def state(self, given: Variables | None = None) -> TrainState:
        """Returns `variables(given)` with all else that the first step takes."""
        variables = self.variables(given)

        def others_on_devices(state: TrainState) -> tuple[Any, ...]:
            moments = {} if self.chunks.offloaded else state.optimizer
            return moments, state.ema, state.loss_scale

        others = jax.jit(
            lambda x: others_on_devices(self._with_optimizer(x)),
            out_shardings=shardings(others_on_devices(self.shapes)),
        )
        state = TrainState(variables, *others(variables))
        if self.chunks.offloaded:
            return state._replace(optimizer=self.chunks.init(trees.flatten(variables.params)))
        return state

    def _random_variables(self, seed: int | jax.Array) -> Variables:
        """Returns what the trainer's `init` makes, as plain nested dicts."""
        variables = self._trainer.init(jax.random.fold_in(jax.random.key(seed), 0))
        return Variables(*(trees.unflatten(trees.flatten(tree)) for tree in variables))

    def _narrow(self, variables: Variables) -> Variables:
        """Stores the matrices that are not trained in `frozen_dtype`.

        Vectors stay as they are: they are few, and some, like a temperature, are sensitive.
        """
        dtype = engine_value(self._config, "frozen_dtype") or "float32"

        def narrow(tree: trees.Tree, trained: Container[str]) -> trees.Tree:
            narrowed = {}
            for name, x in trees.flatten(tree).items():
                rank = x.ndim - 1 if self._placement.is_stacked(name) else x.ndim
                if x.dtype == "float32" and rank > 1 and name not in trained:
                    narrowed[name] = x.astype(dtype)
            return trees.replace(tree, narrowed)

        return variables._replace(
            params=narrow(variables.params, self.optimizer.trained),
            frozen=narrow(variables.frozen, ()),
        )

    def _with_optimizer(self, variables: Variables) -> TrainState:
        averaged = self.optimizer.trained if engine_value(self._config, "ema_decay") else ()
        averages = ema.start(variables.params, averaged)
        scaling = loss_scale.start() if self._config.dtype == "float16" else {}
        moments = self.optimizer.init(trees.flatten(variables.params))
        return TrainState(variables, moments, averages, scaling)


def host_variables(shapes: Variables, read: Callable[[], Variables]) -> Variables:
    """Returns what `read` gives, in the dtypes of `shapes`, with None where it gives a shape.

    Only this function holds the arrays, so each is freed as soon as it has been converted.
    """
    wanted, structure = jax.tree.flatten(shapes)
    arrays = jax.tree.leaves(jax.tree.map(lambda _, x: x, shapes, read()))
    for i in sorted(range(len(wanted)), key=lambda i: -wanted[i].size):
        arrays[i] = None if arrays[i] is wanted[i] else mapped.loaded(arrays[i], wanted[i].dtype)
    return jax.tree.unflatten(structure, arrays)


def _in_host_memory(shape: Any) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=shape.sharding.with_memory_kind(HOST))


def _on_devices(shape: jax.ShapeDtypeStruct, x: np.ndarray | None, random: jax.Array) -> jax.Array:
    if x is None:
        return random
    return jax.make_array_from_callback(x.shape, shape.sharding, x.__getitem__)
