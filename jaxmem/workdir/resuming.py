"""What a run may change when it resumes."""

import contextlib
import logging
import re
import shlex

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.defaults import engine_value, trainer_levers
from jaxmem.config.durations import Timescale
from jaxmem.config.levers import DTYPES
from jaxmem.config.load import override
from jaxmem.config.rescale import rescale
from jaxmem.errors import UserError
from jaxmem.runtime import hosts
from jaxmem.step import teachers
from jaxmem.step.builder import Step
from jaxmem.step.dtypes import AUTO
from jaxmem.workdir import migrations, runs
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import TrainingData, saved_steps
from jaxmem.workdir.storage_faults import names_in, reported

_log = logging.getLogger(__name__)
_FREE = (
    r"evals\..*|input\.max_skipped|fake_devices|skip_nonfinite|keep_best|wandb(\..*)?"
    r"|(total|ckpt|keep_ckpt|log_training)_.*"
)
"""Beside the levers, the keys that change only a run's reports or its length."""


def with_stored_data_settings(workdir: epath.Path, config: ConfigDict, step: int = 0) -> ConfigDict:
    """Returns the config that reads the data as the run in `workdir` has, if it is the same."""
    with reported(f"read {workdir}"):
        if not saved_steps(workdir):
            return config
        stored_data = runs.stored_data(workdir, step)
        if not step:  # It is going to train.
            migrations.warn_of_first_order((workdir / "config.json").read_text())
    return migrations.with_stored_settings(stored_data, config)


def with_stored_dtype(path: str, config: ConfigDict, step: int = 0) -> ConfigDict:
    """Returns the config with the dtype of the run at `path`, if any, in the place of `auto`.

    All hosts call it together. Only the leader looks, or NFS would remember a missing workdir.
    """
    if config.dtype != AUTO:
        return config
    stored = _stored_dtype(runs.locate(path), step) if hosts.leads() else AUTO
    stored = DTYPES[hosts.leaders_value(DTYPES.index(stored))]
    if stored != AUTO:
        _log.info("dtype=auto is %s, which the run has had so far.", stored)
    return override(config, {"dtype": stored})


def _stored_dtype(workdir: epath.Path, step: int) -> str:
    with contextlib.suppress(UserError):  # All hosts report that, when they open the workdir.
        stored = runs.stored_config(workdir, step).get("dtype")
        if stored in DTYPES and saved_steps(workdir):
            return str(stored)
    return AUTO


def stored_keep_best(workdir: epath.Path) -> str:
    """Returns the `keep_best` of a run that can be resumed, or else nothing."""
    value = runs.stored_config(workdir).get("keep_best") if saved_steps(workdir) else ""
    return value if isinstance(value, str) else ""


def check_config(
    workdir: epath.Path, config: ConfigDict, old: TrainingData, new: TrainingData, confirmed: bool
) -> None:
    """Shows the changes that would alter the run, and refuses them unless they are confirmed."""
    free = [key for key, lever in trainer_levers(config.trainer).items() if lever.resumable]
    if not runs.stored_config(workdir).get("class_names"):
        free.append("class_names")  # Labels that were only numbers keep their meaning.
    changes = runs.changes(workdir, config, "|".join([_FREE, *free]))
    _refuse_another_teacher(workdir, config, changes)
    changed = "".join(map(str, changes))
    if old.examples not in (0, new.examples):
        changed += f"\n  examples in input.data: were {old.examples:,}, are {new.examples:,}"
    elif old.fingerprint not in ("", new.fingerprint):
        changed += "\n  examples in input.data: as many as before, but other ones or reordered"
    if changed and not confirmed:
        raise UserError(
            f"The run in {workdir} has another config. {_way_back(workdir, changes)}Give a new "
            f"--workdir to start again, or --change_config to go on with these changes:{changed}"
        )
    if changed:
        _log.warning("The config changes from here on:%s", changed)


def _refuse_another_teacher(
    workdir: epath.Path, config: ConfigDict, changes: list[runs.Change]
) -> None:
    """The checkpoints hold the teacher's weights, so a resume would go on with those."""
    has_teacher = teachers.is_in(config) or teachers.is_in(runs.stored_config(workdir))
    other = [change for change in changes if change.key == "teacher"]
    if has_teacher and other:
        raise UserError(
            f"A run keeps its teacher. {_way_back(workdir, other)}To go on with another or with "
            f"none, give a new --workdir and --config.model_init={workdir}.{other[0]}"
        )


def _way_back(workdir: epath.Path, changes: list[runs.Change]) -> str:
    """Says what to type to resume the run as it was, if other values of keys are in the way."""
    if not changes:
        return ""
    if all(isinstance(x.earlier, str | int | float) for x in changes):
        flags = shlex.join(f"--config.{x.key}={x.earlier}" for x in changes)
        return f"To resume it as it was, add this to the command:\n  {flags}\n"
    command = shlex.join(["python", "-m", "jaxmem.train", "--workdir", str(workdir)])
    return f"To resume it as it was, use its stored config:\n  {command}\n"


def earlier(workdir: epath.Path, examples: int) -> tuple[Timescale, int]:
    """Returns the timescale of the run so far, and the steps between its checkpoints for good."""
    config, _ = rescale(runs.read_config(workdir))
    scale = Timescale.of(config, examples)
    return scale, scale.steps(config, "keep_ckpt")


def endangered(workdir: epath.Path, config: ConfigDict) -> set[int]:
    """Returns the newest and best checkpoints that only the stored config would keep."""
    stored = runs.stored_config(workdir)
    steps = saved_steps(workdir)
    found: set[int] = set()
    if config.ckpt_keep_last < stored["ckpt_keep_last"]:
        found.update(steps[-stored["ckpt_keep_last"] :])
    old = Best(stored_keep_best(workdir))
    new = Best(engine_value(config, "keep_best") or "")
    if old.name and "metrics.jsonl" not in names_in(workdir):
        return set(steps)  # Any of them may be the best.
    if (old.name, old.sign) != (new.name, new.sign) or _scores_otherwise(workdir, config):
        old.read(workdir)
        found.add(old.among(steps))
    token = runs.read_origin(workdir).token
    applied = Best(migrations.keep_best_as_applied(stored_keep_best(workdir), token))
    if applied.sign != old.sign:
        applied.read(workdir)
        found.add(applied.among(steps))
    return found - {0}


def _scores_otherwise(workdir: epath.Path, config: ConfigDict) -> bool:
    """Whether an evaluator has changed, so that its new values cannot be held against its old."""
    stored = runs.stored_config(workdir)["evals"]
    in_both = [name for name, entry in config.evals.items() if entry and stored.get(name)]
    compared = rf"evals\.({'|'.join(map(re.escape, in_both))})\.(?!log_)"
    return bool(runs.changes(workdir, config, ignored=rf"(?!{compared}).*"))


def report_new_length(step: Step, old: Timescale, new: Timescale, start: int) -> None:
    """Warns if the run's length has changed, because the schedules follow it."""
    if old.total_steps == new.total_steps:
        return
    optimizer = step.optimizer
    _log.warning(
        "The run now has %d steps, not %d. After step %d the learning rate is %.3g, not %.3g.",
        new.total_steps,
        old.total_steps,
        start,
        optimizer.learning_rate(optimizer.rates(new)(start)),
        optimizer.learning_rate(optimizer.rates(old)(start)),
    )
