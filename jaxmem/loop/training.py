"""The one training loop."""

import contextlib
import errno
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxmem.config.defaults import engine_value
from jaxmem.config.durations import Timescale
from jaxmem.config.load import override, plain
from jaxmem.data.opening import open_for_training
from jaxmem.errors import RunFailed, UserError, unknown
from jaxmem.loop import finite, memory, room
from jaxmem.loop.evaluation import Evaluation
from jaxmem.loop.inputs import Inputs
from jaxmem.loop.interrupts import Interrupts
from jaxmem.loop.progress import Profile, Progress
from jaxmem.loop.summary import Summary
from jaxmem.loop.tracking import Tracker
from jaxmem.runtime import hosts
from jaxmem.runtime.devices import start as start_devices
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.workdir import claim, leaks, resuming, runs
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import Checkpoints, TrainingData, saved_steps
from jaxmem.workdir.exact_values import as_json
from jaxmem.workdir.metrics import MetricWriter
from jaxmem.workdir.staging import Staging
from jaxmem.workdir.storage_faults import reported

_log = logging.getLogger(__name__)
_EVALUATED = "eval/seconds"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None = None,
    *,
    change_config: bool = False,
) -> Summary:
    """Trains as `python -m jaxmem.train` does, on this process's devices.

    Args:
        config: From `load_config`, edited or not.
        workdir: The run's folder, where it resumes if it can. By default, a new one under runs/.
        change_config: Whether a resume may alter the run.

    Returns:
        The `workdir`, the `steps` done, and the last value of each of the `metrics`.
    """
    config = override(config, {})
    path = os.fspath(workdir or claim.fresh_name(config.trainer))
    devices = start_devices(without_accelerator=config.fake_devices)
    return train(config, devices, path, change_config=change_config)


def train(
    config: ConfigDict,
    devices: Sequence[Any],
    path: str,
    *,
    force: bool = False,
    change_config: bool = False,
    profile: int = 0,
) -> Summary:
    """Trains to the end, from the newest checkpoint in the workdir `path` if there is one.

    Args:
        config: The run.
        devices: Those of all hosts, which call this together.
        path: The workdir.
        force: Whether to try a step that is planned not to fit, or to raise `DoesNotFit`.
        change_config: Whether a resume may alter the run.
        profile: The number of steps to trace.
    """
    try:
        with contextlib.ExitStack() as stack:
            job = _Run(config, devices, path, change_config, force, stack)
            job.load(force)
            done, signal = job.steps(profile)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise RunFailed(
            f"Cannot write in {path}: {error.strerror}. The checkpoints there are whole. Make "
            "room, and the same command goes on from the newest."
        ) from error
    best = (job.kept, job.best.name, job.best.values[job.kept]) if job.kept else None
    return Summary(path, done, job.writer.latest, job.plan.peak_bytes or 0, signal, best)


class _Run:
    """Building one notices every mistake that needs no compile."""

    def __init__(
        self,
        config: ConfigDict,
        devices: Sequence[Any],
        path: str,
        change_config: bool,
        force: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        self.config, self.stack, self.step = config, stack, Step(config, devices)
        room.check(self.step, force)
        self.tracker = Tracker(config)
        self.workdir = stack.enter_context(claim.prepare(path))
        config = resuming.with_edition(self.workdir, config)
        self.stored_keep_best = resuming.stored_keep_best(self.workdir)
        if engine_value(config, "keep_best") == "":
            config = override(config, {"keep_best": self.stored_keep_best})
        self.best = Best(engine_value(config, "keep_best") or "")
        self.source = open_for_training(plain(config.input.data))
        config = with_data(config, self.source)
        if as_json(config) != as_json(self.config):
            self.config, self.step = config, Step(config, devices)
        if changes := "\n  ".join(self.step.rescaled):
            _log.info("Rescaled from a batch of %d:\n  %s", config.reference_batch_size, changes)
        self.scale = Timescale.of(self.step.config, len(self.source))
        self.total, self.rates = self.scale.total_steps, self.step.optimizer.rates(self.scale)
        self.periods = {
            name: self.scale.steps(config, name, default)
            for name, default in (("log_training", 50), ("ckpt", 1000), ("keep_ckpt", 0))
        }
        self.checkpoints = Checkpoints(
            self.workdir, config.ckpt_keep_last, self.periods["keep_ckpt"], self.best
        )
        stack.push(self._finish_saving)
        self.start = self.checkpoints.latest
        self.data = TrainingData(len(self.source), self.source.fingerprint())
        self.earlier_data = []
        if self.start:
            before = self.checkpoints.check(self.step.state)
            self.examples_before = before.examples or len(self.source)
            resuming.check_config(self.workdir, config, before, self.data, change_config)
            is_copy = before == self.data
            self.earlier_data = leaks.trained_on(self.workdir, self.start, config, is_copy)
        self.pretrained = None if self.start else self.step.initializer.pretrained()
        self.loading = stack.enter_context(contextlib.ExitStack())
        self.inputs = Inputs(self.step, self.source, self.start, self.loading)
        self.evaluation = Evaluation(self.step, self.workdir)
        leaks.refuse(config, [*self.earlier_data, plain(config.input.data)])
        self.eval_periods = self.evaluation.periods(self.scale)
        _log.info("Workdir: %s%s", path, f", resuming from step {self.start}" if self.start else "")

    def _finish_saving(self, kind: Any, *_: Any) -> None:
        if kind is None or not self.step.mesh.is_multi_process:  # Else it may wait for the dead.
            self.checkpoints.wait()

    def load(self, force: bool) -> None:
        """Compiles the step, and puts the state on the devices."""
        self.compiled, self.metric_names, self.plan = memory.compile_if_it_fits(self.step, force)
        if self.start:
            start, stored = self.checkpoints.restore(self.step.state)
            self.state = self.step.chunks.split(stored)
            del stored
            if start != self.start:
                self.loading.close()
                self.start, self.inputs = start, Inputs(self.step, self.source, start, self.loading)
        else:
            self.state, self.pretrained = self.step.initializer.state(self.pretrained), None
        self._check_best()
        self.token = ""
        if self.start >= self.total:
            _log.warning("The run is at step %d already, so nothing is left to train.", self.start)
        elif hosts.leads():
            if self.start:
                self._retire_stored_config()
            with reported(f"write in {self.workdir}"):
                self.token = runs.write_config(self.workdir, self.config, self.earlier_data)
        self.staging = self._closing(Staging(self.workdir))
        self.writer = self._closing(MetricWriter(self.staging.folder, self.start))
        if self.best.name and hosts.leads():
            self.best.read(self.staging.folder)
        self.kept = self.best.among(saved_steps(self.workdir))
        self.stack.enter_context(self.tracker.recording(self.workdir, bool(self.start)))
        if self.start and not hosts.everyone(_EVALUATED in self.writer.last_line)[0][0]:
            if self._evaluate(self.start):  # The run was stopped between saving and evaluating.
                self.tracker.log(self.writer.last_line)
            self._is_best(self.start)

    def _retire_stored_config(self) -> None:
        """Makes sure that replacing config.json costs no checkpoint its place or its meaning."""
        steps = saved_steps(self.workdir)
        scale, period = resuming.earlier(self.workdir, self.examples_before)
        self.checkpoints.keep(step for step in steps if period and step % period == 0)
        endangered = sorted(resuming.endangered(self.workdir, self.config))
        self.checkpoints.keep(endangered)
        if endangered:
            _log.info(
                "The earlier settings kept the checkpoints %s, so each stays until you remove it.",
                ", ".join(map(str, endangered)),
            )
        with reported(f"write in {self.workdir}"):
            runs.keep_config(self.workdir, steps)
        resuming.report_new_length(self.step, scale, self.scale, self.start)

    def _check_best(self) -> None:
        """Refuses an unknown metric. Only a turn of an evaluator tells which ones it gives."""
        name = self.best.name
        if not name:
            return
        is_stored = self.config.keep_best == self.stored_keep_best
        names, untried = [*self.metric_names], [*self.eval_periods]
        while name not in names and untried:
            turn = self.state.variables, self.start, [untried.pop(0)], self.state.ema
            with tempfile.TemporaryDirectory() as scratch:
                names += self.evaluation.run(*turn, scratch)
        if name not in names:
            if not is_stored:
                raise unknown("metric for keep_best", name, names)
            _log.warning("No evaluator gives %s, so the best checkpoint so far stays.", name)
        if self.best.is_guess and not is_stored:
            raise UserError(
                f"The name {name} does not say whether higher or lower is better. "
                f"Set keep_best=max:{name} or keep_best=min:{name}."
            )
        _log.info("keep_best keeps the %s %s.", "highest" if self.best.sign > 0 else "lowest", name)

    def _is_best(self, done: int) -> bool:
        """Whether the last line has the best value so far. Only the leader knows the past."""
        if not self.best.name:
            return False
        self.best.note(self.writer.last_line)
        self.kept = self.best.among([self.kept, done])
        if is_best := bool(hosts.everyone(self.kept == done)[0][0]):
            self.staging.upload(now=True)  # The log says which checkpoint is the best.
        return is_best

    def steps(self, profiled: int) -> tuple[int, int]:
        """Returns the step that it reached, and the signal that stopped it there."""
        step, done, signal = self.step, self.start, 0
        skipped = self.writer.latest.get("skipped_steps", 0)
        watch = finite.Watch(self.config.skip_nonfinite, skipped, self.state, step.chunks)
        interrupts = Interrupts(step.mesh, self.config.ckpt_minutes)
        self.stack.enter_context(interrupts.listening())
        predicted, waited = self.plan.examples_per_second, lambda: self.inputs.seconds_waited
        progress = self._closing(Progress(step, done, self.total, predicted, waited))
        profile = self._closing(Profile(self.staging.folder, done, self.total, profiled))
        while done < self.total and not signal:
            profile.between_steps(done, self.state)
            controls = step.controls(done, self.total, self.rates(done))
            self.state, metrics = self.compiled(self.state, self.inputs.next(), controls)
            done += 1
            self.inputs.used_by(metrics)
            watch.note(done, metrics)
            progress.advance()

            signal, overdue = interrupts.poll()
            due = self._due(done, self.periods)
            save = signal or overdue or {"ckpt", "keep_ckpt"} & {*due}
            if not (save or due or done == 1 or self._due(done, self.eval_periods)):
                continue
            watch.check()
            if save or not runs.in_bucket(self.workdir):
                self._confirm_workdir()
            record = {name: float(x) for name, x in jax.device_get(metrics).items()}
            record["learning_rate"] = step.optimizer.learning_rate(controls.rates)
            record |= progress.report(done, record["training_loss"]) | memory.in_use(step)
            self.writer.write(
                done, record | self.inputs.report() | {"skipped_steps": watch.skipped}
            )
            self.staging.upload(now=bool(save))
            self.checkpoints.poll()
            # After the log line, which a resume from here would not write again, and before the
            # evaluators, whose failure must not cost any training.
            if save:
                self._save(done, watch, interrupts)
            if not signal:
                self._evaluate(done)
            if self._is_best(done) and not save:
                self._save(done, watch, interrupts)
            if not (signal and self._due(done, self.eval_periods)):  # Else the resume does it.
                self.tracker.log(self.writer.last_line)
            progress.restart(done)
        self.checkpoints.wait()  # While a signal still cannot cut it short.
        self._confirm_workdir()
        return done, signal

    def _confirm_workdir(self) -> None:
        if self.token:
            claim.confirm(self.workdir, self.token)

    def _save(self, done: int, watch: finite.Watch, interrupts: Interrupts) -> None:
        watch.check_before_saving(done, self.state)
        self.checkpoints.save(done, self.step.chunks.joined(self.state), self.data)
        interrupts.saved()

    def _evaluate(self, done: int) -> bool:
        """Runs the evaluators that are due, and returns whether there were any."""
        if names := self._due(done, self.eval_periods):
            began = time.perf_counter()
            metrics = self.evaluation.run(self.state.variables, done, names, self.state.ema)
            self.writer.amend(done, metrics | {_EVALUATED: time.perf_counter() - began})
            self.staging.upload(now=False)
        return bool(names)

    def _due(self, done: int, periods: dict[str, int]) -> list[str]:
        return [name for name, n in periods.items() if done == self.total or (n and not done % n)]

    def _closing(self, thing: Any) -> Any:
        return self.stack.enter_context(contextlib.closing(thing))
