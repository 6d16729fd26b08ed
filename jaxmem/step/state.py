"""What a step takes and returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmem.step.optim import Flat, Moments
from jaxmem.trainer import Clock, Variables


class TrainState(NamedTuple):
    """Everything that a step reads and replaces. `ema` and `loss_scale` are empty if unused."""

    variables: Variables
    optimizer: Moments
    ema: Flat = {}  # noqa: RUF012
    loss_scale: Flat = {}  # noqa: RUF012


class Controls(NamedTuple):
    """The few numbers that the host gives each step, so that the program depends on none.

    Attributes:
        seed: The config's.
        clock: How far the run is.
        rates: The value of each schedule at this step.
    """

    seed: Any
    clock: Clock
    rates: Any

    @property
    def key(self) -> jax.Array:
        """The key from which the examples of this step get theirs."""
        stream = jax.random.fold_in(jax.random.key(self.seed), 1)
        return jax.random.fold_in(stream, self.clock.step)


Metrics = dict[str, jax.Array]
RunStep = Callable[[TrainState, Any, Controls], tuple[TrainState, Metrics]]
"""A compiled step: from the state, a batch and the controls to the next state and the metrics."""


def if_finite(loss: jax.Array, norm: jax.Array, new: Any, old: Any) -> Any:
    """Returns `new` in the dtypes of `old`, or `old` if the loss or its gradient is not finite."""
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)

    def choose(x: jax.Array, before: jax.Array) -> jax.Array:
        if x is before:
            return x
        return jnp.where(finite, x.astype(before.dtype), before)

    return jax.tree.map(choose, new, old)


def shardings(abstract: Any) -> Any:
    """Returns the sharding of each leaf."""
    return jax.tree.map(lambda x: x.sharding, abstract)
