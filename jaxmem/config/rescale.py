"""Adapts a recipe to another global batch than the one that it was tuned for."""

from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import engine_value
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins

_PLAIN_SGD = ("identity", "trace", "big_vision.sgd", "big_vision.momentum_hp")


def rescale(config: ConfigDict) -> tuple[ConfigDict, list[str]]:
    """Returns the config for its own batch, and a line for each value that changed.

    With k times the `reference_batch_size`, each example keeps its share of the updates' noise,
    of the weight decay and of the EMA. The run and its ramps keep their number of examples.
    """
    reference = config.reference_batch_size
    if reference in (0, config.input.batch_size):
        return config, []
    values = plain(config)
    old = _by_name(values)
    momenta = _momenta(config)
    try:
        _scale(values, config.input.batch_size / reference, momenta)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot rescale the schedule or the EMA: {error}") from error
    new = _by_name(values)
    changes = [
        f"{key}: {_shown(x)} -> {_shown(new[key])}" for key, x in old.items() if new[key] != x
    ]
    return ConfigDict(values | {"reference_batch_size": 0}).lock(), changes


def _momenta(config: ConfigDict) -> list[str]:
    """Returns the keys that hold the momentum of a moving average."""
    if config.trainer.startswith(plugins.UNTRUSTED):
        return []
    keys = list(getattr(plugins.trainer_module(config.trainer), "MOMENTA", ()))
    if engine_value(config, "ema_decay"):
        keys.append("ema_decay")
    return keys


def _scale(values: dict[str, Any], k: float, momenta: Iterable[str]) -> None:
    """Changes a plain config in place, for k times the batch."""
    rate = k if values["optax_name"] in _PLAIN_SGD else k**0.5
    values["lr"] *= rate
    values["wd"] *= k / rate if values["wd_mode"] == "adamw" else k
    for key in values.keys() & momenta:
        old = values[key]
        values[key] = tuple(m**k for m in old) if isinstance(old, tuple | list) else old**k
    schedule = values["schedule"]
    rules = schedule if isinstance(schedule, list | tuple) else [(".*", schedule)]
    schedules = [options or {} for _, options in rules]
    for options in values, values["wd_schedule"], *schedules:
        _scale_durations(options, k)


def _scale_durations(options: dict[str, Any], k: float) -> None:
    for key in "total_steps", "warmup_steps", "cooldown_steps", "timescale_steps", "timescale":
        if options.get(key):
            options[key] = max(1, round(options[key] / k))
    if options.get("scale_with_batchsize"):
        raise ValueError("scale_with_batchsize scales the rate already. Keep one of the two.")
    if options.get("steps"):
        options["steps"] = [round(step / k) for step in options["steps"]]


def _by_name(values: dict[str, Any]) -> dict[str, Any]:
    return trees.flatten(plain(values), ".")


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
