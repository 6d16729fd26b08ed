"""Finds the checkpoint that --step means."""

from etils import epath

from jaxmem.errors import UserError
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import saved_steps
from jaxmem.workdir.runs import stored_config


def chosen_step(workdir: epath.Path, which: str) -> int:
    """Returns the step of the checkpoint that `which` names: a number, or "best"."""
    steps = saved_steps(workdir)
    listing = f"The steps that it has are: {', '.join(map(str, steps)) or 'none'}."
    if which != "best":
        if not (which.isdecimal() and int(which) in steps):
            raise UserError(f"{workdir} has no checkpoint of --step {which}. {listing}")
        return int(which)
    keep_best = stored_config(workdir).get("keep_best")
    if not (keep_best and isinstance(keep_best, str)):
        raise UserError(f"--step best needs keep_best, which {workdir} did not set. {listing}")
    best = Best(keep_best)
    best.read(workdir)
    step = best.among(steps)
    if not step:
        raise UserError(f"No checkpoint in {workdir} has a value of {best.name} yet. {listing}")
    return step
