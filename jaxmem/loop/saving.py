"""Saves checkpoints during training, and follows which of them is the best."""

import logging
from collections.abc import Iterable, Sequence

from jaxmem.errors import UserError, unknown
from jaxmem.loop.finite import Watch
from jaxmem.loop.interrupts import Interrupts
from jaxmem.loop.logbook import Logbook
from jaxmem.loop.opening import Run
from jaxmem.loop.summary import Chosen
from jaxmem.runtime import hosts
from jaxmem.step.state import TrainState
from jaxmem.workdir import claim
from jaxmem.workdir.checkpoint import saved_steps

_log = logging.getLogger(__name__)


class Saver:
    """Saves only finite states. `token` is that of `Start.write_config`."""

    def __init__(self, run: Run, token: str, watch: Watch, interrupts: Interrupts) -> None:
        self._run = run
        self._token = token
        self._watch = watch
        self._interrupts = interrupts

    def confirm_workdir(self) -> None:
        """Raises if the workdir has vanished, or if another run has started in it."""
        if self._token:
            claim.confirm(self._run.workdir, self._token)

    def save(self, done: int, state: TrainState) -> None:
        """Starts to write a checkpoint, which goes on in the background."""
        self._watch.check_before_saving(done, state)
        self._run.checkpoints.save(done, self._run.step.chunks.joined(state), self._run.data)
        self._interrupts.saved()

    def finish(self) -> None:
        """Waits until the last checkpoint is whole."""
        self._run.checkpoints.wait()
        self.confirm_workdir()


class BestSoFar:
    """The step that `keep_best` prefers. Only the leading process knows the earlier values."""

    def __init__(self, run: Run, logbook: Logbook) -> None:
        self._best = run.best
        self._logbook = logbook
        if self._best.name and hosts.leads():
            self._best.read(logbook.folder)
        self._step = self._best.among(saved_steps(run.workdir))

    @property
    def chosen(self) -> Chosen | None:
        if not self._step:
            return None
        return Chosen(self._step, self._best.name, self._best.values[self._step])

    @property
    def did_harm(self) -> bool:
        """Whether even the chosen step is worse than the weights before training."""
        return self._best.is_start_better(self._step)

    def note(self, done: int) -> bool:
        """Takes in the log's last line, and tells all hosts whether step `done` is the best."""
        if not self._best.name:
            return False
        self._best.note(self._logbook.last_line)
        self._step = self._best.among({self._step, done} - {0})  # Step 0 has no checkpoint.
        is_best = bool(hosts.leaders_value(self._step == done))
        if is_best:
            self._logbook.upload()  # The log says which checkpoint is the best.
        return is_best


def check_keep_best(
    run: Run, step_metrics: Sequence[str], evaluators_metrics: Iterable[Iterable[str]]
) -> None:
    """Refuses a `keep_best` that names no metric, or that leaves open which way is better.

    `evaluators_metrics` is read only as far as needed, since each item may run an evaluator.
    """
    best = run.best
    if not best.name:
        return
    known = list(step_metrics)
    if best.name not in known:
        for names in evaluators_metrics:
            known += names
            if best.name in known:
                break
    if best.name not in known:
        if not run.is_best_inherited:
            raise unknown("metric for keep_best", best.name, known)
        _log.warning("No evaluator gives %s, so the best checkpoint so far stays.", best.name)
    if best.is_guess and not run.is_best_inherited:
        raise UserError(
            f"The name {best.name} does not say whether higher or lower is better. "
            f"Set keep_best=max:{best.name} or keep_best=min:{best.name}."
        )
    _log.info("keep_best keeps the %s %s.", "highest" if best.sign > 0 else "lowest", best.name)
