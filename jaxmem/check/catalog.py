"""The checks, in the order in which they run. It imports nothing heavy."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmem.errors import unknown
from jaxmem.runtime import plugins


class Check(NamedTuple):
    """One check.

    Attributes:
        function: `MODULE:NAME` in this package. It takes a `Bench` and returns an `Outcome`.
        remedy: What a user whose devices fail it can do.
        arguments: What the function takes after the `Bench`.
        is_timed: Whether it times a step, which fake devices would falsify.
    """

    function: str
    remedy: str
    arguments: tuple[str, ...] = ()
    is_timed: bool = False


def _collective(name: str, other: str) -> Check:
    remedy = (
        f"Use --config.loss.collective={other}. If every collective fails, use "
        "--config.loss.backward=autodiff, whose memory grows."
    )
    return Check("collectives:check", remedy, (name,))


def _plan(trainer: str) -> Check:
    remedy = (
        "If the peak is too high, give the planner a --budget that is lower by that factor, and "
        "train with the settings that --fit then prints. If the time is off, see that nothing else "
        "uses the devices, and take times from the planner's --measure."
    )
    return Check("plans:check", remedy, (trainer,), is_timed=True)


_NO_OFFLOAD = "Use --config.memory.offload=none, and save memory with memory.microbatch and remat."
CHECKS = {
    "ppermute": _collective("ppermute", other="psum"),
    "psum": _collective("psum", other="ppermute"),
    "all_gather": _collective("all_gather", other="ppermute"),
    "attention": Check("attention:check", "Use --config.memory.attention=xla."),
    "microbatch": Check(
        "steps:microbatch",
        "Use --config.memory.microbatch=0 --config.memory.remat=none "
        "--config.memory.sharding=replicate.",
    ),
    "offload": Check("steps:offload", _NO_OFFLOAD),
    "float16": Check(
        "steps:float16",
        "Use --config.dtype=bfloat16 or float32. If attention fails too, its remedy may do.",
    ),
    "resume": Check(
        "resume:check",
        "Try a --workdir on another file system, or --config.memory.sharding=replicate. Do not "
        "start a long run until this check passes.",
        ("none",),
    ),
    "resume_offloaded": Check("resume:check", _NO_OFFLOAD, ("optimizer",)),
    **{trainer: _plan(trainer) for trainer in plugins.shipped_trainers()},
}
HARDWARE = "hardware"
"""The name of the process that runs before all checks, and only describes the devices."""


def select(only: Sequence[str]) -> list[str]:
    """Returns the names of the checks that `--only` asks for, or of all."""
    for name in only:
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
    return [name for name in CHECKS if name in only or not only]
