"""Runs the functions of `Trainer.predict` for evaluators, within the step's micro-batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmem.step.gradients import Differentiator
from jaxmem.step.programs import Tracer
from jaxmem.trainer import AXIS, Batch, Variables


def jitted(tracer: Tracer, differentiator: Differentiator, microbatch: int) -> jax.stages.Wrapped:
    """Returns `(variables, name, batch, finish) -> rows`, whose batch and rows are sharded.

    `name` chooses the trainer's function, and `finish` is the preprocessing on the device.
    """

    def predict(
        variables: Variables, name: str, batch: Batch, finish: Callable[[Batch], Batch]
    ) -> Any:
        function = differentiator.trainer.predict[name]

        def on_one_device(variables: Variables, batch: Batch) -> Any:
            seen, ctx = differentiator.for_trainer(variables)
            return _in_passes(lambda some: function(seen, finish(some), ctx), batch, microbatch)

        mapped = tracer.shard_map(on_one_device, (differentiator.specs, P(AXIS)), P(AXIS))
        return mapped(variables, batch)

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
