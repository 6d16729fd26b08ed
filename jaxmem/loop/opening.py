"""Opens a run's workdir and data, and completes its config from both. Nothing is compiled."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import jax
from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.defaults import engine_value
from jaxmem.config.durations import Timescale
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data.opening import open_for_training
from jaxmem.data.source import Source
from jaxmem.loop import kernels, room
from jaxmem.loop.tracking import Tracker
from jaxmem.step import dtypes
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.workdir import claim, resuming
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import TrainingData
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.exact_values import as_json
from jaxmem.workdir.frozen import unchanging

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What all parts of the loop share.

    Attributes:
        config: As the workdir will store it. `step.config` is this, rescaled to its batch.
        path: The workdir as the user wrote it, for messages.
        data: What checkpoints record of the `source`.
        best: The metric of `keep_best`, and its values.
        is_best_inherited: Whether `keep_best` is that of the run being resumed.
        log_period: The steps between lines of metrics.jsonl.
        save_periods: The steps between checkpoints, and between those that are kept for good.
    """

    config: ConfigDict
    step: Step
    path: str
    workdir: epath.Path
    source: Source
    data: TrainingData
    scale: Timescale
    checkpoints: Checkpoints
    tracker: Tracker
    best: Best
    is_best_inherited: bool
    log_period: int
    save_periods: tuple[int, int]

    @property
    def total_steps(self) -> int:
        return self.scale.total_steps

    def is_due(self, done: int, period: int) -> bool:
        """Whether something with this period follows step `done`. All follow the last step."""
        return done == self.total_steps or (period > 0 and done % period == 0)

    def logs_after(self, done: int) -> bool:
        return done == 1 or self.is_due(done, self.log_period)

    def saves_after(self, done: int) -> bool:
        return any(self.is_due(done, period) for period in self.save_periods)


def _with_real_dtype(config: ConfigDict, device: jax.Device, path: str) -> ConfigDict:
    """Replaces `auto`, so that the workdir stores the choice and the run keeps it anywhere."""
    config = resuming.with_stored_dtype(path, config)
    chosen = dtypes.resolved(config, device)
    if chosen.dtype != config.dtype:
        _log.info("dtype=auto is %s on this device, %s.", chosen.dtype, device.device_kind)
    return chosen


def open_run(
    config: ConfigDict,
    devices: Sequence[jax.Device],
    path: str,
    force: bool,
    stack: contextlib.ExitStack,
) -> Run:
    """Returns the run, whose workdir stays claimed until `stack` closes."""
    config = _with_real_dtype(config, devices[0], path)
    kernels.try_fused_attention(config, devices)
    step = Step(config, devices)
    room.check(step, force)
    tracker = Tracker(config)
    workdir = stack.enter_context(claim.prepare(path))

    completed = resuming.with_stored_data_settings(workdir, config)
    stored_keep_best = resuming.stored_keep_best(workdir)
    if engine_value(completed, "keep_best") == "":
        completed = override(completed, {"keep_best": stored_keep_best})
    source = open_for_training(plain(completed.input.data))
    completed = with_data(completed, source)  # The data may give the number of classes.
    if as_json(completed) != as_json(config):
        config = completed
        step = Step(config, devices)
    if step.rescaled:
        changes = "\n  ".join(step.rescaled)
        _log.info("Rescaled from a batch of %d:\n  %s", config.reference_batch_size, changes)

    scale = Timescale.of(step.config, len(source))
    keep_period = scale.steps(config, "keep_ckpt")
    best = Best(engine_value(config, "keep_best") or "")
    checkpoints = Checkpoints(workdir, config.ckpt_keep_last, keep_period, best, unchanging(step))

    def finish_saving(error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or not step.mesh.is_multi_process:  # Else it may wait for the dead.
            checkpoints.wait()

    stack.push(finish_saving)
    return Run(
        config=config,
        step=step,
        path=path,
        workdir=workdir,
        source=source,
        data=TrainingData(len(source), source.fingerprint()),
        scale=scale,
        checkpoints=checkpoints,
        tracker=tracker,
        best=best,
        is_best_inherited=config.keep_best == stored_keep_best,
        log_period=scale.steps(config, "log_training", default=50),
        save_periods=(scale.steps(config, "ckpt", default=1000), keep_period),
    )
