"""The moving average of the trained parameters, which `ema_decay` asks for."""

from collections.abc import Iterable

import jax.numpy as jnp
import optax

from jaxmem import trees
from jaxmem.step import lora
from jaxmem.step.optim import Flat
from jaxmem.trainer import Variables


def start(params: trees.Tree, names: Iterable[str]) -> Flat:
    """Copies the named parameters in float32, because bfloat16 would lose the small updates."""
    flat = trees.flatten(params)
    return {name: jnp.array(flat[name], jnp.float32) for name in names}


def update(ema: Flat, params: trees.Tree, decay: float) -> Flat:
    """Moves the average towards `params`."""
    return optax.incremental_update(start(params, ema), ema, 1 - decay)


def of(variables: Variables, ema: Flat) -> Flat:
    """Returns the engine's average, or else one that the trainer keeps as `state["ema"]`."""
    state, params = trees.flatten(variables.state), trees.flatten(variables.params)
    return ema or {name: state[f"ema/{name}"] for name in params if f"ema/{name}" in state}


def averaged(variables: Variables, ema: Flat) -> Variables:
    """Returns `variables` with the averages in the place of their parameters."""
    params = trees.flatten(variables.params)
    if ema:
        averages = {name: x.astype(params[name].dtype) for name, x in ema.items()}
    else:
        averages = of(variables, ema)
        # A trainer averages the kernels that it sees, which hold their adapters already.
        covered = {name: x for name, x in params.items() if name in averages or "lora_" in name}
        averages = lora.silenced(covered) | averages
    return variables._replace(params=trees.replace(variables.params, averages))
