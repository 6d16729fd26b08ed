"""Runs the entries of `config.evals`."""

import functools
from collections.abc import Iterable
from typing import Any

from etils import epath

from jaxmem import evaluators
from jaxmem.config import durations
from jaxmem.config.load import plain
from jaxmem.config.values import checked
from jaxmem.data.splits import for_evaluator
from jaxmem.errors import UserError
from jaxmem.evaluators.registry import build_evaluator, check_evaluator
from jaxmem.step import ema
from jaxmem.step.builder import Step
from jaxmem.step.optim import Flat
from jaxmem.step.scoring import Scorer
from jaxmem.trainer import Variables


class Evaluation:
    """The evaluators of a config. An entry of None is switched off.

    Attributes:
        on_ema: The names of those that see the average of the weights.
    """

    def __init__(self, step: Step, workdir: epath.Path | None, batch_size: int = 0) -> None:
        self._step, self._workdir, config = step, workdir, plain(step.config)
        config["input"]["batch_size"] = batch_size or step.config.input.batch_size
        self._score = Scorer(step)
        self.on_ema: list[str] = []
        self._entries: dict[str, Any] = {k: x for k, x in config["evals"].items() if x is not None}
        self._evaluators = {}
        for name, entry in self._entries.items():
            if not isinstance(entry, dict):
                raise UserError(f"evals.{name} must be a dict, or None to switch it off.")
            durations.check(entry, durations.EVAL_DURATIONS, f"evals.{name}.")
            if checked(f"evals.{name}.ema", entry.get("ema") or False, False):
                if not ema.of(step.state.variables, step.state.ema):
                    raise UserError(f"evals.{name}.ema needs an average. Set ema_decay above 0.")
                self.on_ema.append(name)
            options = dict(entry)
            for key in "data", "fit_data":
                data = options.get(key)
                if isinstance(data, dict):
                    options[key] = for_evaluator(config["input"]["data"], data)
            check_evaluator(name, options, step.trainer.predict)
            self._evaluators[name] = build_evaluator(name, options, config, step.mesh)

    def periods(self, scale: durations.Timescale) -> dict[str, int]:
        """Returns the steps between each evaluator's turns. 0 means only at the end."""
        return {name: scale.steps(entry, "log") for name, entry in self._entries.items()}

    def run(
        self,
        variables: Variables,
        step: int,
        names: Iterable[str] | None = None,
        means: Flat | None = None,
        folder: str | None = None,
    ) -> dict[str, float]:
        """Returns the metrics of the named evaluators, or of all.

        `means` is the state's EMA. With a `folder`, they write there and not in the workdir.
        """
        metrics: dict[str, float] = {}
        for name in self._evaluators if names is None else names:
            seen = ema.averaged(variables, means or {}) if name in self.on_ema else variables
            predict, score = (functools.partial(f, seen) for f in (self._step.predict, self._score))
            model = evaluators.Model(predict, step, folder or self._workdir, score)
            metrics |= self._evaluators[name](model)
        return metrics
