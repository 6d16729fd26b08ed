"""One device's part of a step: its examples' loss and gradient, reduced over all devices."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxmem import trees
from jaxmem.runtime.compiling import FIRST_PASS
from jaxmem.runtime.marks import Trained
from jaxmem.step import sharding
from jaxmem.step.in_place import pulled_back
from jaxmem.step.loss_scale import Scale
from jaxmem.step.optim import Flat
from jaxmem.trainer import AXIS, Batch, Context, Loss, Mean, Sum, Trainer, Variables


class Gradients(NamedTuple):
    """The global batch's gradients, its `state` entries and its metrics."""

    params: Flat
    state: Flat
    metrics: dict[str, jax.Array]


class Sums(NamedTuple):
    """What one device has added up so far: float32 gradients, and the loss."""

    gradients: Flat
    loss: Loss


class Examples(NamedTuple):
    """Some of a device's examples. `previous` has a row for each micro-batch among them."""

    batch: Batch
    keys: jax.Array
    previous: Batch | None


@dataclasses.dataclass(frozen=True)
class Differentiator:
    """Differentiates a trainer's loss, in micro-batches if need be, with the same result.

    Call it under `pmap`, or `shard_map` with `check_vma=False`, whose conventions are the same.
    A call loops over the micro-batches itself. An offloaded step makes a program of each method.

    Attributes:
        trainer: The method.
        finish: The preprocessing that runs on the device.
        size: The examples on each device.
        passes: The number of micro-batches.
        specs: How each variable is split as it arrives.
        gradient_specs: How to split the gradients. Other parameters are not differentiated.
        widened: The parameters in `frozen_dtype` that the trainer gets in float32.
        first_layers: The lowest trained layer of each trained stack, if `run_stack` reads them.
    """

    trainer: Trainer
    finish: Callable[[Batch], Batch]
    size: int
    passes: int
    specs: Variables
    gradient_specs: dict[str, P]
    widened: list[str]
    first_layers: dict[str, int]

    @property
    def needs_two_passes(self) -> bool:
        """Whether a first pass must make all outputs, before the second can pull any back."""
        return self.trainer.couples_examples and self.passes > 1

    @property
    def result_specs(self) -> Any:
        """How the entries of `Gradients` are split."""
        return Gradients._make((self.gradient_specs, trees.flatten(self.specs.state), P()))

    def __call__(
        self, variables: Variables, batch: Batch, key: jax.Array, scale: Scale
    ) -> Gradients:
        """Returns the global batch's gradients, from this device's part of the batch."""
        examples = self.examples(batch, key)
        if self.passes == 1:
            sums = self._at_once(variables, examples, scale)
        elif self.needs_two_passes:
            sums = self._in_two_passes(variables, examples, scale)
        else:
            sums = self._in_one_pass(variables, examples, scale)
        return self.reduce(variables, sums, scale)

    def _at_once(self, variables: Variables, examples: Examples, scale: Scale) -> Sums:
        objective = functools.partial(self._objective, variables, examples, scale)
        return Sums(*jax.grad(objective, has_aux=True)(self._trained(variables)))

    def _in_one_pass(self, variables: Variables, examples: Examples, scale: Scale) -> Sums:
        """Adds up the micro-batches' losses and gradients."""

        def add(sums: Sums, microbatch: Examples) -> tuple[Sums, None]:
            return self.add(sums, variables, microbatch, scale), None

        microbatches = _split(examples, self.passes)
        first = jax.tree.map(lambda x: x[0], microbatches)
        sums, _ = lax.scan(add, self.zeros(variables, first, scale), microbatches)
        return sums

    def _in_two_passes(self, variables: Variables, examples: Examples, scale: Scale) -> Sums:
        """Makes all outputs, differentiates the loss once, and then each micro-batch again."""

        def pull_back(gradients: Flat, inputs: tuple[Examples, Any]) -> tuple[Flat, None]:
            microbatch, cotangents = inputs
            return self.pull_back(gradients, variables, microbatch, cotangents), None

        microbatches = _split(examples, self.passes)
        outputs = lax.map(self.first_pass(variables), microbatches)
        outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)
        sums, cotangents = self.score(variables, outputs, examples, scale)
        inputs = microbatches, _split(cotangents, self.passes)
        gradients, _ = lax.scan(pull_back, sums.gradients, inputs)
        return Sums(gradients, sums.loss)

    def keys(self, key: jax.Array, first: int | jax.Array, count: int) -> jax.Array:
        """Returns the keys of some of this device's examples, by their places in the batch."""
        places = lax.axis_index(AXIS) * self.size + first + jnp.arange(count)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, places)

    def examples(self, batch: Batch, key: jax.Array) -> Examples:
        """Returns this device's whole batch with its keys, and the examples that precede."""
        microbatch = self.size // self.passes
        previous = _previous(batch, microbatch) if self.trainer.sees_previous else None
        return Examples(batch, self.keys(key, 0, self.size), previous)

    def zeros(self, variables: Variables, some: Examples, scale: Scale) -> Sums:
        """Returns the sums before any example."""
        trained = self._trained(variables)
        loss = jax.eval_shape(self._adding, trained, variables, some, scale).loss
        return jax.tree.map(jnp.zeros_like, Sums(trained, loss))

    def add(self, sums: Sums, variables: Variables, some: Examples, scale: Scale) -> Sums:
        """Adds these examples' own loss, and its gradient."""
        gradients, loss = self._adding(sums.gradients, variables, some, scale)
        return Sums(gradients, jax.tree.map(jnp.add, sums.loss, loss))

    @functools.cached_property
    def _adding(self) -> Callable[..., Sums]:
        def adding(gradients: Flat, variables: Variables, some: Examples, scale: Scale) -> Sums:
            objective = functools.partial(self._objective, variables, some, scale)
            trained, one = self._trained(variables), jnp.float32(1)
            return Sums(*pulled_back(objective, trained, one, gradients, self.first_layers))

        return jax.jit(adding)  # So that finding the shapes and adding share one trace.

    def first_pass(self, variables: Variables) -> Callable[[Examples], Any]:
        """Returns what makes the trainer's outputs in the first of two passes.

        All its calls share the variables that are gathered whole, as this pass has room for them.
        """
        seen, ctx = self.for_trainer(variables)

        def outputs(some: Examples) -> Any:
            with jax.named_scope(FIRST_PASS):
                return self.trainer.forward(seen, *self._inputs(some, ctx))

        return outputs

    def score(
        self, variables: Variables, outputs: Any, examples: Examples, scale: Scale
    ) -> tuple[Sums, list[jax.Array]]:
        """Differentiates the loss alone. Also returns its gradient for each output of floats."""

        def objective(trained: Flat, floats: list[jax.Array]) -> tuple[jax.Array, Loss]:
            given = iter(floats)
            scored = jax.tree.map(lambda x: next(given) if _floats(x) else x, outputs)
            seen, ctx = self.for_trainer(_with_trained(variables, trained))
            return _scaled(self.trainer.loss(seen, scored, *self._inputs(examples, ctx)), scale)

        (gradients, cotangents), loss = jax.grad(objective, (0, 1), has_aux=True)(
            self._trained(variables), _floats(outputs)
        )
        return Sums(gradients, loss), cotangents

    def pull_back(
        self, gradients: Flat, variables: Variables, some: Examples, cotangents: list[jax.Array]
    ) -> Flat:
        """Repeats the first pass with its keys, and adds the gradient for these `cotangents`."""

        def outputs(trained: Flat) -> tuple[list[jax.Array], None]:
            seen, ctx = self.for_trainer(_with_trained(variables, trained))
            return _floats(self.trainer.forward(seen, *self._inputs(some, ctx))), None

        trained = self._trained(variables)
        gradients, _ = pulled_back(outputs, trained, cotangents, gradients, self.first_layers)
        return gradients

    def reduce(self, variables: Variables, sums: Sums, scale: Scale) -> Gradients:
        """Turns the sums of all devices into the global batch's means."""
        means = lax.psum({"training_loss": sums.loss.value, **sums.loss.metrics}, AXIS)
        weight = means["training_loss"].weight * (1 if scale is None else scale)

        gradients = dict(sums.gradients)
        param_specs = trees.flatten(self.specs.params)
        for name, spec in self.gradient_specs.items():
            if sharding.split_axis(param_specs[name]) is None:  # Else `gather` has reduced it.
                gradients[name] = sharding.total(gradients[name], spec)
            gradients[name] = _divide(Mean(gradients[name], weight))

        state = trees.flatten(variables.state)
        state_specs = trees.flatten(self.specs.state)
        for name, change in sums.loss.state.items():
            state[name] = _changed(state[name], change, state_specs[name])
        return Gradients(gradients, state, {name: _divide(mean) for name, mean in means.items()})

    def for_trainer(self, variables: Variables) -> tuple[Variables, Context]:
        """Returns this device's variables as the trainer gets them, and a context without keys.

        Split variables are gathered, except the layered ones: the model gathers those itself, a
        layer at a time, with `Context.gather`.
        """

        def gathered(tree: trees.Tree, spec_tree: trees.Tree) -> dict[str, Any]:
            specs = trees.flatten(spec_tree)
            flat = {}
            for name, x in trees.flatten(tree).items():
                axis = sharding.split_axis(specs[name])
                shard = x if axis is None else sharding.Shard(x, axis - x.ndim)
                is_layered = re.fullmatch(self.trainer.layered, name)
                flat[name] = shard if is_layered else sharding.gather(shard)
            return flat

        params, state, frozen = map(gathered, variables, self.specs)
        for name in self.widened:
            params[name] = jnp.float32(params[name])
        has_frozen_layers = any(self.first_layers.values())
        if has_frozen_layers:
            for name, first in self.first_layers.items():
                params[name] = Trained(params[name], first)
        has_shards = any(len(spec) for spec in jax.tree.leaves(self.specs))
        gather = sharding.gather if has_frozen_layers or has_shards else None
        seen = Variables(trees.unflatten(params), trees.unflatten(state), trees.unflatten(frozen))
        return seen, Context(keys=None, axis_name=AXIS, gather=gather)

    def _trained(self, variables: Variables) -> Flat:
        params = trees.flatten(variables.params)
        return {name: jnp.float32(params[name]) for name in self.gradient_specs}

    def _inputs(self, some: Examples, ctx: Context) -> tuple[Batch, Context]:
        """Returns the last two arguments of the trainer's `forward` and `loss`."""
        previous = None
        if some.previous:
            previous = self.finish({name: x[:1] for name, x in some.previous.items()})
        return self.finish(some.batch), dataclasses.replace(ctx, keys=some.keys, previous=previous)

    def _objective(
        self, variables: Variables, some: Examples, scale: Scale, trained: Flat
    ) -> tuple[jax.Array, Loss]:
        seen, ctx = self.for_trainer(_with_trained(variables, trained))
        outputs = self.trainer.forward(seen, *self._inputs(some, ctx))
        return _scaled(self.trainer.loss(seen, outputs, *self._inputs(some, ctx)), scale)


def _with_trained(variables: Variables, trained: Flat) -> Variables:
    params = trees.flatten(variables.params)
    cast = {name: x.astype(params[name].dtype) for name, x in trained.items()}
    return variables._replace(params=trees.unflatten(params | cast))


def _floats(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]


def _scaled(loss: Loss, scale: Scale) -> tuple[jax.Array, Loss]:
    """Returns what to differentiate, and the loss in a form whose pieces add up."""
    value, metrics = jax.tree.map(jnp.float32, (loss.value, loss.metrics))
    state = {name: _addable(x) for name, x in trees.flatten(loss.state).items()}
    return value.total if scale is None else value.total * scale, Loss(value, metrics, state)


def _addable(change: Any) -> Mean | Sum:
    """Returns a change of state in a form whose pieces add up. Counts stay whole numbers."""
    if isinstance(change, Sum):
        return Sum(jnp.asarray(change.total, jnp.result_type(change.total, jnp.int32)))
    return jax.tree.map(jnp.float32, change if isinstance(change, Mean) else Mean(change))


def _changed(old: jax.Array, change: Any, spec: P) -> jax.Array:
    """Applies the changes of all devices to this one's part of an entry of the state."""
    total = sharding.total(change.total, spec)
    if isinstance(change, Sum):
        return old + total.astype(old.dtype)
    if change.weight.ndim:
        weight = sharding.total(jnp.broadcast_to(change.weight, change.total.shape), spec)
    else:
        weight = lax.psum(change.weight, AXIS)
    mean = _divide(Mean(total, weight))
    mean = mean if jnp.issubdtype(old.dtype, jnp.floating) else mean.round()
    return jnp.where(weight > 0, mean.astype(old.dtype), old)


def _previous(batch: Batch, size: int) -> Batch:
    """Returns the example before each micro-batch of `size`. The first is another device's last."""
    count = lax.axis_size(AXIS)
    ring = [(i, (i + 1) % count) for i in range(count)]
    return {
        name: jnp.concatenate([lax.ppermute(x[-1:], AXIS, ring), x[size - 1 : -1 : size]])
        for name, x in batch.items()
    }


def _split(rows: Any, passes: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(passes, -1, *x.shape[1:]), rows)


def _divide(mean: Mean) -> jax.Array:
    """A batch with nothing to average, such as only ignored pixels, gives zero."""
    return mean.total / jnp.where(mean.weight > 0, mean.weight, 1)
