"""The one training loop."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator, Sequence

import jax
from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.errors import RunFailed
from jaxmem.loop import finite, memory
from jaxmem.loop.evaluation import PeriodicEvaluation
from jaxmem.loop.interrupts import Interrupts
from jaxmem.loop.logbook import Logbook
from jaxmem.loop.opening import Run, open_run
from jaxmem.loop.progress import Profile, Progress
from jaxmem.loop.saving import BestSoFar, Saver, check_keep_best
from jaxmem.loop.start import Start
from jaxmem.loop.summary import Summary
from jaxmem.runtime.devices import start as start_devices
from jaxmem.step.state import Controls, Metrics
from jaxmem.workdir import claim, runs

_log = logging.getLogger(__name__)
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
        The `workdir`, the `steps` done, and the last value of each of the `metrics`. With
        a `model_init`, `before` has the evaluators' metrics before training.
    """
    config = override(config, {})
    path = os.fspath(workdir or claim.fresh_name(config.trainer))
    devices = start_devices(without_accelerator=config.fake_devices)
    return train(config, devices, path, change_config=change_config)


def train(
    config: ConfigDict,
    devices: Sequence[jax.Device],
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
    with _reporting_a_full_disk(path), contextlib.ExitStack() as stack:
        # All that can be refused without a compile comes first.
        run = open_run(config, devices, path, force, stack)
        start = Start(run, change_config, stack)
        evaluation = PeriodicEvaluation(run, start.earlier_data)
        start.announce()
        compiled = memory.compile_if_it_fits(run.step, force)
        return _Loop(run, start, compiled, evaluation, stack).train(profile)


class _Loop:
    """Holds the state, and the parts that the steps hand their results to."""

    def __init__(
        self,
        run: Run,
        start: Start,
        compiled: memory.CompiledStep,
        evaluation: PeriodicEvaluation,
        stack: contextlib.ExitStack,
    ) -> None:
        self._run = run
        self._compiled = compiled
        self._evaluation = evaluation
        self._stack = stack

        self._state = start.state()
        self._inputs = start.inputs
        self._first = start.done
        evaluates_first = not start.done and bool(evaluation.due(0))
        if not evaluates_first:
            names = evaluation.metric_names(start.done, self._state)
            check_keep_best(run, compiled.metric_names, names)
        token = start.write_config()
        self._logbook = Logbook(run, start.done, stack)
        self._logbook.record_setup(compiled.plan.peak_bytes or 0)
        if evaluates_first:
            self._evaluate_start()
        self._best = BestSoFar(run, self._logbook)
        if start.done and not self._logbook.has_evaluation():
            self._make_up_evaluation(start.done)

        skipped = self._logbook.latest.get("skipped_steps", 0)
        self._watch = finite.Watch(run.config.skip_nonfinite, skipped, self._state, run.step.chunks)
        self._interrupts = Interrupts(run.step.mesh, run.config.ckpt_minutes)
        self._saver = Saver(run, token, self._watch, self._interrupts)

    def train(self, profiled_steps: int) -> Summary:
        """Runs the steps up to the last, or up to a signal."""
        run = self._run
        rates = run.step.optimizer.rates(run.scale)
        self._stack.enter_context(self._interrupts.listening())
        progress, profile = self._displays(profiled_steps)

        done = self._first
        signal = 0
        while done < run.total_steps and not signal:
            profile.between_steps(done, self._state)
            controls = run.step.controls(done, run.total_steps, rates(done))
            self._state, metrics = self._compiled.run(self._state, self._inputs.next(), controls)
            done += 1
            self._inputs.used_by(metrics)
            self._watch.note(done, metrics)
            progress.advance()

            signal, is_overdue = self._interrupts.poll()
            saving = bool(signal) or is_overdue or run.saves_after(done)
            if saving or run.logs_after(done) or self._evaluation.due(done):
                self._log(done, metrics, controls, progress, saving)
                self._save_and_evaluate(done, saving, stopping=bool(signal))
                progress.restart(done)

        self._saver.finish()  # While a signal still cannot cut it short.
        peak_bytes = self._compiled.plan.peak_bytes or 0
        return Summary(
            run.path,
            done,
            self._logbook.latest,
            peak_bytes,
            signal,
            best=self._best.chosen,
            before=self._logbook.before,
            did_harm=self._best.did_harm,
        )

    def _evaluate_start(self) -> None:
        """Writes the line of step 0. Its device peak shows what the evaluators alone have taken."""
        _log.info("Evaluating model_init before the first step.")
        metrics = self._evaluation.run(0, self._state)
        self._logbook.write(0, metrics | memory.in_use(self._run.step), upload_now=False)
        self._logbook.publish_last_line()
        check_keep_best(self._run, self._compiled.metric_names, [metrics])

    def _log(
        self, done: int, metrics: Metrics, controls: Controls, progress: Progress, saving: bool
    ) -> None:
        """Waits for the steps so far, and writes the last one's line of metrics.jsonl."""
        step = self._run.step
        self._watch.check()
        if saving or not runs.in_bucket(self._run.workdir):
            self._saver.confirm_workdir()
        line = {name: float(value) for name, value in jax.device_get(metrics).items()}
        line["learning_rate"] = step.optimizer.learning_rate(controls.rates)
        line |= progress.report(done, line["training_loss"])
        line |= memory.in_use(step)
        line |= self._inputs.report()
        line["skipped_steps"] = self._watch.skipped
        self._logbook.write(done, line, upload_now=saving)

    def _save_and_evaluate(self, done: int, saving: bool, stopping: bool) -> None:
        self._run.checkpoints.poll()
        # After the log line, which a resume from here would not write again, and before the
        # evaluators, whose failure must not cost any training.
        if saving:
            self._saver.save(done, self._state)
        is_evaluation_due = bool(self._evaluation.due(done))
        if is_evaluation_due and not stopping:
            self._logbook.amend(done, self._evaluation.run(done, self._state))
        is_best = self._best.note(done)
        if is_best and not saving:
            self._saver.save(done, self._state)
        if not (is_evaluation_due and stopping):  # Else the resume completes the line.
            self._logbook.publish_last_line()

    def _make_up_evaluation(self, done: int) -> None:
        """Runs any evaluators that a stop between saving and evaluating has left out."""
        if self._evaluation.due(done):
            self._logbook.amend(done, self._evaluation.run(done, self._state))
            self._logbook.publish_last_line()
        self._best.note(done)

    def _displays(self, profiled_steps: int) -> tuple[Progress, Profile]:
        total = self._run.total_steps
        predicted = self._compiled.plan.examples_per_second
        progress = Progress(
            self._run.step, self._first, total, predicted, lambda: self._inputs.seconds_waited
        )
        self._stack.callback(progress.close)
        profile = Profile(self._logbook.folder, self._first, total, profiled_steps)
        self._stack.callback(profile.close)
        return progress, profile


@contextlib.contextmanager
def _reporting_a_full_disk(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise RunFailed(
            f"Cannot write in {path}: {error.strerror}. The checkpoints there are whole. Make "
            "room, and the same command goes on from the newest."
        ) from error
