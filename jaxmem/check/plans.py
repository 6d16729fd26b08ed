"""A trainer's measured peak and time against its plan. Its `check.py` has the config."""

import sys

from jaxmem.check.outcome import Bench, Figure, Outcome
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.loop.kernels import try_fused_attention
from jaxmem.loop.memory import DoesNotFit, compile_if_it_fits
from jaxmem.planner.measure import run_steps
from jaxmem.planner.row import Row
from jaxmem.planner.targets import memory_stat
from jaxmem.planner.timing import calibration
from jaxmem.runtime import plugins, units
from jaxmem.step.builder import Step

_SLOWEST = 3.0
"""A smaller error of the predicted time is the model's, and calibration corrects it.

A step that takes longer still points to a card that is shared or throttled, or to a slow link.
"""


def check(bench: Bench, trainer: str) -> Outcome:
    """Compiles the step as training does, and runs it on made-up data."""
    if bench.on_cpu and sys.platform != "linux":
        return Outcome(skipped="Measuring memory on a CPU needs Linux.")
    step = _step(bench, trainer)
    try:
        run, _, plan = compile_if_it_fits(step, force=False)
    except DoesNotFit as refusal:
        if refusal.row.error:
            raise
        return Outcome(skipped=f"Its {units.memory(refusal.row.peak_bytes)} do not fit a device.")
    compilers_peak = memory_stat(step.mesh.local_devices, "peak_bytes_in_use")
    peak, seconds = run_steps(step, run, count=2 if bench.on_cpu else 10)

    outcome = Outcome()
    _add_peak(outcome, plan, peak, compilers_peak)
    _add_time(outcome, plan, seconds, bench)
    return outcome


def _step(bench: Bench, trainer: str) -> Step:
    file = plugins.shipped_trainers()[trainer].with_name("check.py")
    config = load_config(f"{file}:cpu={bench.on_cpu}")
    settings = {"input.batch_size": config.input.batch_size * len(bench.devices)}
    if config.dtype == "bfloat16" and not bench.on_cpu:
        settings["dtype"] = "auto"  # An older card lacks it.
    config = override(config, settings)
    try_fused_attention(config, bench.devices)  # A broken kernel is for another check to report.
    return Step(config, bench.devices)


def _add_peak(outcome: Outcome, plan: Row, peak: int, compilers_peak: int | None) -> None:
    """The peak may exceed the plan by as much as `fits` leaves free."""
    assert plan.peak_bytes is not None
    outcome.details |= {"peak_bytes": plan.peak_bytes, "measured_bytes": peak}
    what = f"peak: {units.memory(peak)} measured over {units.memory(plan.peak_bytes)} compiled"
    figure = Figure(what, peak / plan.peak_bytes, 1 / (1 - plan.margin))
    if peak == compilers_peak:
        outcome.notes.append("That peak was reached in tuning kernels. The step's own is lower.")
        if not figure.holds:
            outcome.skipped = "The step's own peak could not be measured."
            figure = figure._replace(bound=None)
    outcome.figures.append(figure)


def _add_time(outcome: Outcome, plan: Row, seconds: float, bench: Bench) -> None:
    outcome.details["measured_step_seconds"] = seconds
    if not plan.step_seconds:
        outcome.notes.append(f"A step took {units.seconds(seconds)}. Its time is not predicted.")
        return
    predicted = calibration.uncalibrated(bench.devices[0].device_kind, plan.step_seconds)
    outcome.details["predicted_step_seconds"] = predicted
    what = f"time: {units.seconds(seconds)} measured over {units.seconds(predicted)} predicted"
    outcome.figures.append(Figure(what, seconds / predicted, None if bench.on_cpu else _SLOWEST))
    if bench.on_cpu:
        outcome.notes.append("Time is not judged on a CPU, which other programs share.")
