"""Evaluates weights outside training: a checkpoint of a run, or `model_init`."""

import math
from collections.abc import Collection, Sequence

import jax
from etils import epath
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.load import override
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop import kernels, memory
from jaxmem.loop.evaluation import Evaluation
from jaxmem.runtime import hosts
from jaxmem.step import lora
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.trainer import Variables
from jaxmem.workdir import claim, leaks, runs
from jaxmem.workdir.checkpoint import read_variables
from jaxmem.workdir.resuming import with_stored_data_settings, with_stored_dtype


def evaluate(
    config: ConfigDict,
    devices: Sequence[jax.Device],
    path: str | None,
    checkpoint: int = 0,
    overridden: Collection[str] = (),
    force: bool = False,
) -> dict[str, float]:
    """Returns `step` and the metrics of a workdir's checkpoint, or of `model_init`.

    Args:
        config: Has the evaluators.
        devices: Those of all hosts, which call this together.
        path: The workdir, or None for `model_init`.
        checkpoint: Its step, or 0 for the newest.
        overridden: The dotted keys that the user has set, which the run's values do not replace.
        force: Whether to try evaluators that are planned not to fit.
    """
    if not any(config.evals.values()):
        raise UserError("The config has no evals, so there is nothing to run.")
    if path:
        workdir = runs.locate(path)
        with claim.watching(workdir):
            return _of_checkpoint(config, devices, workdir, checkpoint, overridden, force)
    if not config.model_init:
        raise UserError("There are no weights to evaluate. Give --workdir, or set model_init.")
    step = _step(with_data(config), devices)
    evaluation = Evaluation(step, None, config.input.batch_size)
    variables = step.initializer.pretrained()
    leaks.refuse(config, leaks.behind_model_init(config))
    if not force:
        memory.check_evaluators(step)
    return {"step": 0, **evaluation.run(step.initializer.variables(variables), 0)}


def _of_checkpoint(
    config: ConfigDict,
    devices: Sequence[jax.Device],
    workdir: epath.Path,
    checkpoint: int,
    overridden: Collection[str],
    force: bool,
) -> dict[str, float]:
    done, variables = read_variables(workdir, checkpoint)
    if any(other != [done] for other in hosts.everyone(done)):
        raise RunFailed(f"The hosts found different checkpoints in {workdir}. Try again.")
    config = leaks.with_runs_holdout(workdir, config, done, overridden)
    config = with_stored_dtype(str(workdir), config, done)
    config = with_stored_data_settings(workdir, config, done)
    config = with_data(config, earlier=runs.stored_config(workdir, done))
    step = _step(config, devices)
    evaluation = Evaluation(step, workdir, config.input.batch_size)
    _check_model(step, variables, workdir, done)
    leaks.refuse(config, leaks.trained_on(workdir, done, config))
    if not force:
        memory.check_evaluators(step)

    averaged = evaluation.on_ema
    others = [name for name, x in config.evals.items() if x is not None and name not in averaged]
    metrics = evaluation.run(step.initializer.variables(variables), done, others)
    if averaged:
        _, variables = read_variables(workdir, done, averaged=True)
        variables = step.initializer.variables(variables)
        # These parameters are their own averages.
        metrics |= evaluation.run(variables, done, averaged, trees.flatten(variables.params))
    return {"step": done, **metrics}


def _step(config: ConfigDict, devices: Sequence[jax.Device]) -> Step:
    """Builds the step with a batch that suits these devices. Here that is only a limit."""
    kernels.try_fused_attention(config, devices)
    unit = len(devices) * (config.memory.microbatch or 1)
    batch = math.ceil(config.input.batch_size / unit) * unit
    return Step(override(config, {"input.batch_size": batch}), devices)


def _check_model(step: Step, variables: Variables, workdir: epath.Path, done: int) -> None:
    """Refuses a config under which the checkpoint's weights would mean something else."""
    found = trees.flatten(variables._asdict())
    wanted = trees.flatten(step.state.variables._asdict())
    mismatch = trees.describe_mismatch(found, wanted)
    if mismatch:
        raise UserError(
            f"The checkpoint in {workdir} is not of this config's model. Repeat the run's "
            f"overrides, or leave out --config to use its own:{mismatch}"
        )
    compared = r"model\.|input\.pp$"
    if lora.is_wanted(step.config):
        compared += r"|lora\.alpha$"
    ignored = rf"(?!{compared}).*|.*(dropout|_init|_std)"
    changed = runs.differences(workdir, step.config, ignored, done)
    if changed:
        raise UserError(
            f"The run in {workdir} had other settings at step {done}. Repeat its overrides, or "
            f"leave out --config to use its own:{changed}"
        )
