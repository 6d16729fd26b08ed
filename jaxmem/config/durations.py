"""Durations, which big_vision lets you give in steps, examples, epochs or a share of the run."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.keys import Number
from jaxmem.config.values import checked
from jaxmem.errors import UserError

UNITS = ("steps", "examples", "epochs", "percent")
RUN_DURATIONS = ("total", "ckpt", "keep_ckpt", "log_training")
SCHEDULE_DURATIONS = ("warmup", "cooldown", "timescale")
EVAL_DURATIONS = ("log",)


def spellings(*names: str) -> list[str]:
    """Returns the keys of these durations in every unit."""
    return [f"{name}_{unit}" for name in names for unit in UNITS]


def rivals(key: str) -> list[str]:
    """Returns every spelling of the duration that `key` gives, if it gives one."""
    name, _, unit = key.rpartition("_")
    if key == "timescale" or (name == "timescale" and unit in UNITS):
        return ["timescale", *spellings("timescale")]
    known = name in (*RUN_DURATIONS, *SCHEDULE_DURATIONS, *EVAL_DURATIONS)
    return spellings(name) if known and unit in UNITS else []


def check(options: Mapping[str, Any], names: Iterable[str], where: str = "") -> None:
    """Refuses a duration that is given twice or is no sensible number."""
    for name in names:
        given = [key for key in spellings(name) if options.get(key) is not None]
        if len(given) > 1:
            raise UserError(f"{' and '.join(where + key for key in given)} are both set. Keep one.")
        for key in given:
            checked(where + key, options[key], Number(0 if key.endswith("_steps") else 0.0))
            if key.endswith("_percent") and options[key] > 1:
                raise UserError(
                    f"{where}{key} is a fraction of the run, from 0 to 1. "
                    f"For {options[key]:g}%, write {options[key] / 100:g}."
                )


@dataclasses.dataclass(frozen=True)
class Timescale:
    """What converts the other units to steps."""

    batch_size: int
    examples_per_epoch: int
    total_steps: int = 0

    def steps(self, options: Mapping[str, Any], name: str, default: int = 0) -> int:
        """Returns a duration in steps: 0 only if it is given as 0, or absent with no default."""
        steps_per_unit = {
            "steps": 1,
            "examples": 1 / self.batch_size,
            "epochs": self.examples_per_epoch / self.batch_size,
            "percent": self.total_steps,
        }
        for unit, size in steps_per_unit.items():
            amount = options.get(f"{name}_{unit}")
            if amount is not None:
                return max(1, round(amount * size)) if amount else 0
        return default

    @classmethod
    def of(cls, config: ConfigDict, examples_per_epoch: int) -> "Timescale":
        """Returns the timescale of a run."""
        scale = cls(config.input.batch_size, examples_per_epoch)
        total = 0 if config.get("total_percent") else scale.steps(config, "total")
        if not total:
            raise UserError("Set total_steps, total_examples or total_epochs above 0.")
        return dataclasses.replace(scale, total_steps=total)
