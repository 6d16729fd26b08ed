"""What a run may change when it resumes."""

import logging
import re
import shlex

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config import levers
from jaxmem.config.defaults import engine_value, schema
from jaxmem.config.durations import Timescale
from jaxmem.config.rescale import rescale
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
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
            migrations.warn_of_first_order(runs.read_origin(workdir).token)
    return migrations.with_stored_settings(stored_data, config)


def stored_keep_best(workdir: epath.Path) -> str:
    """Returns the `keep_best` of a run that can be resumed, or else nothing."""
    value = runs.stored_config(workdir).get("keep_best") if saved_steps(workdir) else ""
    return value if isinstance(value, str) else ""


def check_config(
    workdir: epath.Path, config: ConfigDict, old: TrainingData, new: TrainingData, confirmed: bool
) -> None:
    """Shows the changes that would alter the run, and refuses them unless they are confirmed."""
    free = [key for key, x in levers.among(schema(config.trainer)[0]).items() if x.resumable]
    changes = runs.changes(workdir, config, "|".join([_FREE, *free]))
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
    config = rescale(runs.read_config(workdir))[0]
    scale = Timescale.of(config, examples)
    return scale, scale.steps(config, "keep_ckpt")


def endangered(workdir: epath.Path, config: ConfigDict) -> set[int]:
    """Returns the newest and best checkpoints that only the stored config would keep."""
    stored, steps = runs.stored_config(workdir), saved_steps(workdir)
    found: set[int] = set()
    if config.ckpt_keep_last < stored["ckpt_keep_last"]:
        found.update(steps[-stored["ckpt_keep_last"] :])
    old, new = Best(stored_keep_best(workdir)), Best(engine_value(config, "keep_best") or "")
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
    kept = "|".join(re.escape(name) for name, x in config.evals.items() if x and stored.get(name))
    return bool(runs.differences(workdir, config, rf"(?!evals\.({kept})\.(?!log_)).*"))


def report_new_length(step: Step, old: Timescale, new: Timescale, start: int) -> None:
    """Schedules follow the length of the run, so a new length moves the learning rate."""
    if old.total_steps != new.total_steps:
        before, after = (
            step.optimizer.learning_rate(step.optimizer.rates(x)(start)) for x in (old, new)
        )
        _log.warning(
            "The run now has %d steps, not %d. After step %d the learning rate is %.3g, not %.3g.",
            *(new.total_steps, old.total_steps, start, after, before),
        )
