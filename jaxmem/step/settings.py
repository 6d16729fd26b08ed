"""Builds a config's trainer, and refuses settings that cannot combine."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.defaults import ENGINE_KEYS, trainer_levers
from jaxmem.config.keys import Situation
from jaxmem.config.load import override
from jaxmem.data import Source
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.step.dtypes import AUTO
from jaxmem.trainer import Trainer


def build_trainer(config: ConfigDict) -> Trainer:
    """Returns what the config's trainer builds. With no device to choose for, `auto` is float32."""
    if config.dtype == AUTO:
        config = override(config, {"dtype": "float32"})
    trainer = plugins.trainer_module(config.trainer).build(config)
    if not isinstance(trainer, Trainer):
        raise UserError(f"build() in {config.trainer} must return a jaxmem.trainer.Trainer.")
    return trainer


def with_data(
    config: ConfigDict, source: Source | None = None, earlier: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Returns the config with the keys that its trainer takes from the data, if there are any.

    Args:
        config: The run.
        source: Its training data, if that is open.
        earlier: The stored config of a run, which has those keys as its data gave them.
    """
    from_data = getattr(plugins.trainer_module(config.trainer), "overrides_from_data", None)
    if not from_data:
        return config
    unset = [key for key, value in config.items() if value in (None, ()) and key not in ENGINE_KEYS]
    inherited = {key: value for key, value in (earlier or {}).items() if key in unset}
    config = override(config, inherited)
    return override(config, from_data(config, source))


def check(config: ConfigDict, trainer: Trainer, devices: int, platform: str) -> None:
    """Checks the batch and each lever, for this many devices of this kind."""
    batch = config.input.batch_size
    if batch % devices:
        below = batch // devices * devices
        nearest = " or ".join(str(n) for n in (below, below + devices) if n)
        raise UserError(
            f"input.batch_size={batch} does not divide among {devices} devices. Use {nearest}."
        )
    for lever in trainer_levers(config.trainer).values():
        if lever.check:
            lever.check(Situation(config, devices, platform, trainer.batch_statistics))
