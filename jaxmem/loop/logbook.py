"""Sends a run's metrics to all that records them: the workdir's logs, and Weights & Biases."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxmem import trees
from jaxmem.config.defaults import trainer_levers
from jaxmem.loop.evaluation import SECONDS
from jaxmem.loop.opening import Run
from jaxmem.runtime import hosts
from jaxmem.workdir.exact_values import as_json
from jaxmem.workdir.metrics import MetricWriter
from jaxmem.workdir.staging import Staging
from jaxmem.workdir.starts import Setup, record_start
from jaxmem.workdir.storage_faults import reported


class Logbook:
    """The metrics of the steps after `start`. It is open until `stack` closes.

    Attributes:
        folder: The local folder of the logs. For a workdir in a bucket, they are uploaded from it.
    """

    def __init__(self, run: Run, start: int, stack: contextlib.ExitStack) -> None:
        self._run = run
        self._start = start
        self._staging = stack.enter_context(contextlib.closing(Staging(run.workdir)))
        self.folder = self._staging.folder
        self._writer = stack.enter_context(contextlib.closing(MetricWriter(self.folder, start)))
        self._tracker = run.tracker
        stack.enter_context(run.tracker.recording(run.workdir, resumed=start > 0))

    @property
    def latest(self) -> dict[str, Any]:
        """The last value of every metric so far."""
        return self._writer.latest

    @property
    def last_line(self) -> dict[str, Any]:
        return self._writer.last_line

    @property
    def before(self) -> dict[str, Any]:
        """The line of step 0, if there is one."""
        return self._writer.before

    def record_setup(self, step_bytes: int) -> None:
        """Notes the hardware, the levers and the step's compiled peak, if steps are left."""
        run = self._run
        if self._start >= run.total_steps or not hosts.leads():
            return
        values = trees.flatten(as_json(run.config), ".")
        setup = Setup(
            device_kind=run.step.mesh.devices[0].device_kind,
            devices=run.step.mesh.size,
            batch_size=run.config.input.batch_size,
            step_bytes=step_bytes,
            levers={key: values.get(key) for key in trainer_levers(run.config.trainer)},
        )
        with reported(f"write in {run.workdir}"):
            record_start(run.workdir, self._start, setup)

    def has_evaluation(self) -> bool:
        """Whether the last line has the evaluators' metrics. All hosts ask together."""
        return bool(hosts.leaders_value(SECONDS in self.last_line))

    def write(self, done: int, metrics: Mapping[str, float], upload_now: bool) -> None:
        """Starts the line of step `done`."""
        self._writer.write(done, metrics)
        self._staging.upload(now=upload_now)

    def amend(self, done: int, metrics: Mapping[str, float]) -> None:
        """Adds to the line of step `done`."""
        self._writer.amend(done, metrics)
        self._staging.upload(now=False)

    def upload(self) -> None:
        self._staging.upload(now=True)

    def publish_last_line(self) -> None:
        """Gives the line to Weights & Biases, which cannot add to it later."""
        self._tracker.log(self.last_line)
