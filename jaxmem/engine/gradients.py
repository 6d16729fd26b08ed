"""One device's part of a step: its examples' loss and gradient, reduced over all devices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem import trees
from jaxmem.engine.optim import Flat
from jaxmem.trainer import AXIS, Batch, Context, Loss, Mean, Trainer, Variables


class Gradients(NamedTuple):
    """The global batch's gradients, new `state` entries and metrics."""

    params: Flat
    state: Flat
    metrics: dict[str, jax.Array]


def replace(tree: trees.Tree, leaves: Flat) -> trees.Tree:
    """Returns `tree` with the named leaves replaced."""
    return trees.unflatten(trees.flatten(tree) | leaves)


@dataclasses.dataclass(frozen=True)
class Differentiator:
    """Call it under `pmap`, or `shard_map` with `check_vma=False`, whose conventions are the same.

    Attributes:
        trainer: The method.
        trained: The parameters to differentiate. Nothing is saved or computed for the others.
        finish: The preprocessing that runs on the device.
    """

    trainer: Trainer
    trained: list[str]
    finish: Callable[[Batch], Batch]

    def __call__(self, variables: Variables, batch: Batch, key: jax.Array) -> Gradients:
        size = len(jax.tree.leaves(batch)[0])
        places = lax.axis_index(AXIS) * size + jnp.arange(size)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)

        def objective(trained: Flat) -> tuple[jax.Array, Loss]:
            whole = variables._replace(params=replace(variables.params, trained))
            ctx, ready = Context(keys, AXIS), self.finish(batch)
            loss = self.trainer.loss(whole, self.trainer.forward(whole, ready, ctx), ready, ctx)
            return loss.value.total, loss

        params = trees.flatten(variables.params)
        gradients, loss = jax.grad(objective, has_aux=True)({k: params[k] for k in self.trained})
        means = jax.tree.map(jnp.float32, {"training_loss": loss.value, **loss.metrics})
        gradients, state, means = lax.psum((gradients, trees.flatten(loss.state), means), AXIS)
        weight = means["training_loss"].weight
        return Gradients(
            {name: _divide(Mean(total, weight)) for name, total in gradients.items()},
            {name: total / lax.axis_size(AXIS) for name, total in state.items()},
            {name: _divide(mean) for name, mean in means.items()},
        )


def _divide(mean: Mean) -> Any:
    """A batch with nothing to average, such as only ignored pixels, gives zero."""
    return mean.total / jnp.where(mean.weight > 0, mean.weight, 1)
