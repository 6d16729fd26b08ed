"""Where training starts: from new or pretrained weights, or from the newest checkpoint."""

import contextlib
import logging
from typing import Any

from jaxmem.loop.inputs import Inputs
from jaxmem.loop.opening import Run
from jaxmem.runtime import hosts
from jaxmem.step import teachers
from jaxmem.step.state import TrainState
from jaxmem.trainer import Variables
from jaxmem.workdir import leaks, resuming, runs, signature
from jaxmem.workdir.checkpoint import saved_steps
from jaxmem.workdir.storage_faults import reported

_log = logging.getLogger(__name__)


class Start:
    """Building one checks the checkpoint or reads `model_init`, and loads the first examples.

    Attributes:
        done: The number of steps that earlier attempts have done.
        inputs: The batches from there on.
        earlier_data: Each `input.data` that those attempts trained on.
    """

    def __init__(self, run: Run, change_config: bool, stack: contextlib.ExitStack) -> None:
        self._run = run
        self.done = run.checkpoints.latest
        self.earlier_data: list[dict[str, Any]] = []
        self._earlier_examples = 0
        self._pretrained: Variables | None = None
        self._signature: signature.Signature = {}
        if self.done:
            self._check_resume(change_config)
        else:
            self._pretrained = run.step.initializer.pretrained()
            if hosts.leads():
                self._signature = signature.of(teachers.without(self._pretrained, run.config))
        self._loading = stack.enter_context(contextlib.ExitStack())
        self.inputs = Inputs(run.step, run.source, self.done, self._loading)

    def _check_resume(self, change_config: bool) -> None:
        run = self._run
        saved = run.checkpoints.check(run.step.state)
        self._earlier_examples = saved.examples or run.data.examples
        resuming.check_config(run.workdir, run.config, saved, run.data, change_config)
        is_copy = saved == run.data
        self.earlier_data = leaks.trained_on(run.workdir, self.done, run.config, is_copy)

    def announce(self) -> None:
        resumed = f", resuming from step {self.done}" if self.done else ""
        _log.info("Workdir: %s%s", self._run.path, resumed)
        if not self.done and hosts.leads():
            self._warn_of_few_examples()
            self.inputs.report_cut_captions()

    def _warn_of_few_examples(self) -> None:
        run = self._run
        batch_size = run.config.input.batch_size
        if run.data.examples < batch_size:
            _log.warning(
                "The data has only %s examples, so each batch of %s repeats them, and an epoch is "
                "less than a step. Lower input.batch_size.",
                f"{run.data.examples:,}",
                f"{batch_size:,}",
            )

    def state(self) -> TrainState:
        """Puts the state on the devices. Call it once.

        If the newest checkpoint proves damaged, `done` and `inputs` go back to an older one.
        """
        run = self._run
        if not self.done:
            pretrained = self._pretrained
            self._pretrained = None  # Or the host would hold these weights for the whole run.
            return run.step.initializer.state(pretrained)
        restored_step, stored = run.checkpoints.restore(run.step.state)
        state = run.step.chunks.split(stored)
        del stored
        if restored_step != self.done:
            self._loading.close()
            self.done = restored_step
            self.inputs = Inputs(run.step, run.source, self.done, self._loading)
        return state

    def write_config(self) -> str:
        """Stores the config, and returns the token that marks the workdir as this run's.

        Only the leading process writes, and only if steps are left. Otherwise the token is empty.
        """
        run = self._run
        if self.done >= run.total_steps:
            _log.warning("The run is at step %d already, so nothing is left to train.", self.done)
            return ""
        if not hosts.leads():
            return ""
        if self.done:
            self._retire_stored_config()
        with reported(f"write in {run.workdir}"):
            token = runs.write_config(run.workdir, run.config, self.earlier_data)
            if self._signature:
                signature.write(run.workdir, self._signature)
        return token

    def _retire_stored_config(self) -> None:
        """Protects the checkpoints that the stored config kept, and copies it into each."""
        run = self._run
        steps = saved_steps(run.workdir)
        earlier_scale, keep_period = resuming.earlier(run.workdir, self._earlier_examples)
        if keep_period:
            run.checkpoints.keep(step for step in steps if step % keep_period == 0)
        endangered = sorted(resuming.endangered(run.workdir, run.config))
        run.checkpoints.keep(endangered)
        if endangered:
            _log.info(
                "The earlier settings kept the checkpoints %s, so each stays until you remove it.",
                ", ".join(map(str, endangered)),
            )
        with reported(f"write in {run.workdir}"):
            runs.keep_config(run.workdir, steps)
        resuming.report_new_length(run.step, earlier_scale, run.scale, self.done)
