"""The one training loop."""

import contextlib
import dataclasses
import logging
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import tqdm
from ml_collections import ConfigDict

from jaxmem import units
from jaxmem.config.durations import Timescale
from jaxmem.config.load import plain
from jaxmem.data.sources import open_source
from jaxmem.engine import memory
from jaxmem.engine import workdir as workdirs
from jaxmem.engine.checkpoint import Checkpoints
from jaxmem.engine.evaluation import Evaluation
from jaxmem.engine.inputs import Inputs
from jaxmem.engine.metrics import MetricWriter
from jaxmem.engine.step import Step
from jaxmem.errors import UserError

_log = logging.getLogger(__name__)
_FREE_ON_RESUME = (
    r"(memory|evals)\..*|loss\.(collective|backward|tile)|input\.(workers|max_skipped)"
    r"|spmd|fake_devices|prefetch_to_device|(total|ckpt|keep_ckpt|log_training)_.*"
)
"""The keys that change only a run's cost, its reports or its length."""


@dataclasses.dataclass(frozen=True)
class Summary:
    """How a run ended."""

    workdir: str
    steps: int
    metrics: dict[str, float]
    peak_bytes: int

    def __str__(self) -> str:
        shown = {
            k: x for k, x in self.metrics.items() if k == "training_loss" or k.startswith("z/")
        }
        return "\n".join(
            [
                f"Trained {self.steps:,} steps in {self.workdir}",
                *(f"  {name} = {x:.4f}" for name, x in shown.items() if x is not None),
                f"  step memory = {units.memory(self.peak_bytes)} per device (compiled)",
            ]
        )


def train(
    config: ConfigDict,
    devices: Sequence[Any],
    path: str,
    *,
    force: bool = False,
    change_config: bool = False,
) -> Summary:
    """Trains to the end, from the newest checkpoint in the workdir `path` if there is one.

    Without `force`, a step that is planned not to fit raises `DoesNotFit` before any is run.
    Without `change_config`, a resume must have the config that the run began with.
    """
    step = Step(config, devices)
    source = open_source(plain(config.input.data))
    if step.rescaled:
        _log.info(
            "Rescaled from a batch of %d:\n  %s",
            config.reference_batch_size,
            "\n  ".join(step.rescaled),
        )
    scale = Timescale.of(step.config, len(source))
    total, rates = scale.total_steps, step.optimizer.rates(scale)
    log_steps = scale.steps(config, "log_training", 50)
    ckpt_steps, keep_steps = scale.steps(config, "ckpt", 1000), scale.steps(config, "keep_ckpt")

    with contextlib.ExitStack() as stack:
        workdir = stack.enter_context(workdirs.prepare(path))
        checkpoints = Checkpoints(workdir, keep_steps)
        stack.callback(checkpoints.close)
        start = checkpoints.latest
        inputs = Inputs(step, source, start, stack)
        evaluation = Evaluation(step, workdir)
        eval_steps = evaluation.periods(scale)
        if start:
            checkpoints.check(step.state)
            changed = workdirs.differences(workdir, config, _FREE_ON_RESUME)
            if changed and not change_config:
                raise UserError(
                    f"The run in {path} has another config. Give a new --workdir, or "
                    f"--change_config to go on with these changes:{changed}"
                )
        pretrained = None if start else step.pretrained()
        _log.info("Workdir: %s%s", path, f", resuming from step {start}" if start else "")
        run, peak = memory.compile_if_it_fits(step, force)
        state = checkpoints.restore(step.state) if start else step.init(pretrained)
        del pretrained

        if start < total:
            workdirs.write_config(workdir, config)
        else:
            _log.warning("The run is at step %d already, so nothing is left to train.", start)
        writer = stack.enter_context(contextlib.closing(MetricWriter(workdir, start)))
        progress = stack.enter_context(contextlib.closing(_Progress(step, start, total)))
        for done in range(start + 1, total + 1):
            controls = step.controls(done - 1, total, rates(done - 1))
            state, metrics = run(state, inputs.next(), controls)
            inputs.used_by(metrics)
            progress.advance()

            save = _due(done, ckpt_steps, total) or _due(done, keep_steps, total)
            evals = [name for name, period in eval_steps.items() if _due(done, period, total)]
            if not (save or evals or done == 1 or _due(done, log_steps, total)):
                continue
            record = {name: float(x) for name, x in jax.device_get(metrics).items()}
            record["learning_rate"] = step.optimizer.learning_rate(controls.rates)
            record |= progress.report(done, record["training_loss"]) | memory.in_use(step)
            record |= inputs.report()
            writer.write(done, record)
            if not math.isfinite(record["training_loss"] + record["l2_grads"]):
                raise FloatingPointError(
                    f"The loss or its gradient is not finite at step {done}. No checkpoint holds "
                    "these weights. Lower lr, lengthen the warm-up or set grad_clip_norm."
                )
            # After the log line, which a resume from here would not write again, and before the
            # evaluators, whose failure must not cost any training.
            if save:
                checkpoints.save(done, state)
            writer.amend(done, evaluation.run(state.variables, done, evals))
            progress.restart(done)
    return Summary(path, max(start, total), writer.latest, peak)


def _due(done: int, period: int, total: int) -> bool:
    return done == total or (period > 0 and done % period == 0)


class _Progress:
    """The progress bar, and throughput without the pauses for evaluation and saving."""

    def __init__(self, step: Step, start: int, total: int) -> None:
        self._batch, self._devices = step.config.input.batch_size, step.mesh.size
        self._bar = tqdm.tqdm(
            initial=min(start, total),
            total=total,
            bar_format="{l_bar}{bar}| step {n}/{total}, {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 15,
        )
        self.restart(start)

    def restart(self, done: int) -> None:
        self._since = done, time.perf_counter()

    def advance(self) -> None:
        self._bar.update()

    def report(self, done: int, loss: float) -> dict[str, float]:
        speed = (done - self._since[0]) * self._batch / (time.perf_counter() - self._since[1])
        self._bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} examples/s", refresh=False)
        return {"img/sec/core": speed / self._devices}

    def close(self) -> None:
        self._bar.close()
