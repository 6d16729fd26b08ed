"""Runs the entries of `config.evals`."""

import functools
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from jaxmem import evaluators
from jaxmem.config import durations
from jaxmem.config.values import checked, plain
from jaxmem.data.splits import for_evaluator
from jaxmem.errors import UserError
from jaxmem.evaluators.registry import build_evaluator, check_evaluator
from jaxmem.loop.opening import Run
from jaxmem.step import ema
from jaxmem.step.builder import Step
from jaxmem.step.optim import Flat
from jaxmem.step.scoring import Scorer
from jaxmem.step.state import TrainState
from jaxmem.trainer import Variables
from jaxmem.workdir import leaks

SECONDS = "eval/seconds"
"""The metric that every evaluation during training logs: how long it took."""


class Evaluation:
    """The evaluators of a config. An entry of None is switched off.

    Attributes:
        on_ema: The names of those that see the average of the weights.
    """

    def __init__(self, step: Step, workdir: epath.Path | None, batch_size: int = 0) -> None:
        self._step = step
        self._workdir = workdir
        self._score = Scorer(step)
        config = plain(step.config)
        if batch_size:
            config["input"]["batch_size"] = batch_size
        self._entries: dict[str, Any] = {
            name: entry for name, entry in config["evals"].items() if entry is not None
        }
        self.on_ema: list[str] = []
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
        """Returns the steps between the runs of each evaluator. 0 means only at the end."""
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
            predict = functools.partial(self._step.predict, seen)
            score = functools.partial(self._score, seen)
            model = evaluators.Model(predict, step, folder or self._workdir, score)
            metrics |= self._evaluators[name](model)
        return metrics


class PeriodicEvaluation:
    """The evaluators of a training run. Building it refuses any that would score trained data.

    Attributes:
        periods: The steps between the runs of each evaluator, by name.
    """

    def __init__(self, run: Run, earlier_data: Sequence[dict[str, Any]]) -> None:
        self._run = run
        self._evaluation = Evaluation(run.step, run.workdir)
        leaks.refuse(run.config, [*earlier_data, plain(run.config.input.data)])
        self.periods = self._evaluation.periods(run.scale)

    def due(self, done: int) -> list[str]:
        """Returns the names of the evaluators that follow step `done`.

        At 0, all score the weights of `model_init`, if the run has one.
        """
        if not done:
            return list(self.periods) if self._run.config.model_init else []
        return [name for name, period in self.periods.items() if self._run.is_due(done, period)]

    def run(self, done: int, state: TrainState) -> dict[str, float]:
        """Returns the metrics of the evaluators that are due."""
        began = time.perf_counter()
        metrics = self._evaluation.run(state.variables, done, self.due(done), state.ema)
        return metrics | {SECONDS: time.perf_counter() - began}

    def metric_names(self, done: int, state: TrainState) -> Iterator[list[str]]:
        """Runs each evaluator outside the workdir, as nothing else tells which metrics it gives."""
        for name in self.periods:
            with tempfile.TemporaryDirectory() as scratch:
                metrics = self._evaluation.run(state.variables, done, [name], state.ema, scratch)
            yield list(metrics)
