"""Evaluates weights outside training: a checkpoint of a run, or `model_init`."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.load import override
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop.evaluation import Evaluation
from jaxmem.runtime import hosts
from jaxmem.step import lora
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.workdir.checkpoint import read_variables
from jaxmem.workdir.resuming import with_edition
from jaxmem.workdir.runs import differences, locate, stored_config


def evaluate(config: ConfigDict, devices: Sequence[Any], path: str | None) -> dict[str, float]:
    """Returns `step` and the metrics of the workdir's newest checkpoint, or of `model_init`."""
    if not any(config.evals.values()):
        raise UserError("The config has no evals, so there is nothing to run.")
    if not path and not config.model_init:
        raise UserError("There are no weights to evaluate. Give --workdir, or set model_init.")
    # The training batch matters here only as a limit, so it need not suit these devices.
    unit = len(devices) * (config.memory.microbatch or 1)
    batch = -(-config.input.batch_size // unit) * unit
    workdir = locate(path) if path else None
    done, variables = read_variables(workdir) if workdir else (0, None)
    config = with_edition(workdir, config) if workdir else config
    config = with_data(config, earlier=stored_config(workdir, done) if workdir else None)
    step = Step(override(config, {"input.batch_size": batch}), devices)
    evaluation = Evaluation(step, workdir, config.input.batch_size)
    if workdir is None or variables is None:
        variables = step.pretrained()
    else:
        if any(other != [done] for other in hosts.everyone(done)):
            raise RunFailed(f"The hosts found different checkpoints in {path}. Try again.")
        found, wanted = (trees.flatten(x._asdict()) for x in (variables, step.state.variables))
        if mismatch := trees.describe_mismatch(found, wanted):
            raise UserError(f"The checkpoint in {path} is not of this config's model:{mismatch}")
        compared = r"model\.|input\.pp$" + (r"|lora\.alpha$" if lora.is_wanted(config) else "")
        ignored = rf"(?!{compared}).*|.*(dropout|_init|_std)"
        if changed := differences(workdir, config, ignored, done):
            raise UserError(f"The run in {path} had other settings. Repeat its overrides:{changed}")
    averaged = evaluation.on_ema if workdir else []
    others = [name for name, x in config.evals.items() if x is not None and name not in averaged]
    metrics = evaluation.run(step.init_variables(variables), done, others)
    if workdir and averaged:
        variables = read_variables(workdir, done, averaged=True)[1]
        metrics |= evaluation.run(step.init_variables(variables), done, averaged)
    return {"step": done, **metrics}
