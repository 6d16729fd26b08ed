"""Runs the entries of `config.evals`."""

import functools
from collections.abc import Iterable
from typing import Any

from etils import epath

from jaxmem import evaluators
from jaxmem.config import durations
from jaxmem.config.load import plain
from jaxmem.engine.step import Step
from jaxmem.errors import UserError
from jaxmem.trainer import Variables

_WHEN = durations.spellings(*durations.EVAL_DURATIONS)


class Evaluation:
    """The evaluators of a config. An entry of None is switched off."""

    def __init__(self, step: Step, workdir: epath.Path) -> None:
        self._step, self._workdir, config = step, workdir, plain(step.config)
        self._entries: dict[str, Any] = {k: x for k, x in config["evals"].items() if x is not None}
        self._evaluators = {}
        for name, entry in self._entries.items():
            if not isinstance(entry, dict):
                raise UserError(f"evals.{name} must be a dict, or None to switch it off.")
            durations.check(entry, durations.EVAL_DURATIONS, f"evals.{name}.")
            options = {key: value for key, value in entry.items() if key not in _WHEN}
            evaluators.check_evaluator(name, options, step.trainer.predict)
            self._evaluators[name] = evaluators.build_evaluator(name, options, config, step.mesh)

    def periods(self, scale: durations.Timescale) -> dict[str, int]:
        """Returns the steps between each evaluator's turns. 0 means only at the end."""
        return {name: scale.steps(entry, "log") for name, entry in self._entries.items()}

    def run(
        self, variables: Variables, step: int, names: Iterable[str] | None = None
    ) -> dict[str, float]:
        """Returns the metrics of the named evaluators, or of all."""
        model = evaluators.Model(
            functools.partial(self._step.predict, variables), step, self._workdir
        )
        metrics: dict[str, float] = {}
        for name in self._evaluators if names is None else names:
            metrics |= self._evaluators[name](model)
        return metrics
