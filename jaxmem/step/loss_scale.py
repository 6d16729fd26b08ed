"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero.

Whether a gradient overflows depends on how the batch is split. So a step that overflows is not
skipped but repeated at a lower scale, and the memory settings still cannot change the run.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmem.step.optim import Flat
from jaxmem.step.state import Controls, Metrics, RunStep, TrainState

Scale = jax.Array | None
"""What multiplies the loss during the backward pass, or None if the dtype needs nothing."""
FIRST, _LEAST, _MOST = 2.0**16, 2.0**-24, 2.0**40
_PATIENCE = 100
"""After this many steps without an overflow, the scale doubles. An overflow costs only a step."""
AGAIN = "loss_scale_overflowed"
"""The metric by which a step asks to be repeated."""


def start() -> Flat:
    """Returns the state before the first step."""
    return {"scale": jnp.float32(FIRST), "calm_steps": jnp.int32(0)}


def adjusted(state: Flat, loss: jax.Array, norm: jax.Array) -> tuple[Flat, Metrics]:
    """Returns the next state, and metrics.

    A gradient that overflows even at the least scale has another cause, so the scale starts over.
    """
    scale = state["scale"]
    calm = state["calm_steps"] + 1
    overflowed = jnp.isfinite(loss) & ~jnp.isfinite(norm)
    again = overflowed & (scale > _LEAST)
    grows = calm >= _PATIENCE
    choices: Any = [scale / 4, FIRST, jnp.minimum(2 * scale, _MOST)]
    new = {
        "scale": jnp.select([again, overflowed, grows], choices, scale),
        "calm_steps": jnp.where(overflowed | grows, 0, calm),
    }
    return new, {"loss_scale": scale, AGAIN: again}


def repeating(run: RunStep) -> RunStep:
    """Wraps a step so that it runs until it does not overflow. That waits for each step's end."""

    def step(state: TrainState, batch: Any, controls: Controls) -> tuple[TrainState, Metrics]:
        while True:
            state, metrics = run(state, batch, controls)
            if not metrics.pop(AGAIN):
                return state, metrics

    return step
