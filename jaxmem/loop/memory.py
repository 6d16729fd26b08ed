"""The plan before training or evaluating, and the use of memory along the way."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import psutil

from jaxmem.config.values import plain
from jaxmem.data.opening import open_source
from jaxmem.data.splits import for_evaluator
from jaxmem.errors import UserError
from jaxmem.planner import costs
from jaxmem.planner.breakdown import Built, device_bytes, step_row
from jaxmem.planner.compiled.footprint import Footprint, compile_traced
from jaxmem.planner.detect import card_of
from jaxmem.planner.evaluation import EvaluatorPlan
from jaxmem.planner.row import PARTS, Row
from jaxmem.planner.targets import capacity_of, host_memory, memory_stat
from jaxmem.runtime import hosts, units
from jaxmem.step import ignored
from jaxmem.step.builder import Step
from jaxmem.step.loss_scale import AGAIN
from jaxmem.step.state import RunStep

_log = logging.getLogger(__name__)


class DoesNotFit(UserError):
    """The step or an evaluator needs more memory than its devices have. `row` is its plan."""

    def __init__(self, message: str, row: Row) -> None:
        super().__init__(message)
        self.row = row


class CompiledStep(NamedTuple):
    """The step as a function, the names of the metrics that it returns, and what it costs."""

    run: RunStep
    metric_names: list[str]
    plan: Row


def compile_if_it_fits(step: Step, force: bool) -> CompiledStep:
    """Compiles the step and logs its plan. Unless forced, it refuses a step that is too large."""
    devices = list(step.mesh.devices)
    _log.info("Compiling the step for %d x %s.", len(devices), devices[0].device_kind)
    built = {
        name: Built(program, *compile_traced(program.traced, step.mesh, quiet=False))
        for name, program in step.programs().items()
    }
    programs = list(built.values())
    row = _judged_row(step, programs, force)
    _log_memory(step, row)
    if row.fits is False and not force:
        raise DoesNotFit(f"{_why_too_large(row)}. --force tries it all the same.", row)
    _predict_time(step, programs, row)

    compiled = {}
    for name, program in built.items():
        assert program.compiled is not None  # `_judged_row` raises on a refusal.
        compiled[name] = program.compiled
    run = step.runner(compiled)
    *_, last = compiled.values()
    metrics = last.out_info[1]  # After the state.
    return CompiledStep(run, [name for name in metrics if name != AGAIN], row)


def _judged_row(step: Step, built: list[Built], force: bool) -> Row:
    """Returns the plan of the step and the evaluators. It refuses a host that is too small."""
    local = len(step.mesh.local_devices)
    row = step_row(step, built, "local", local)
    capacity = capacity_of(list(step.mesh.devices))
    if row.error:
        row.judge(capacity)
        raise DoesNotFit(f"The compiler refused the step: {row.error}", row)
    row.notes += ignored.notes(step)
    if capacity is not None and any(step.config.evals.values()):
        _add_evaluators(row, step, capacity, EvaluatorPlan(step))
    row.judge(capacity)
    fits_devices = row.fits is not False
    row.judge_host(host_memory(), local)
    if fits_devices and row.fits is False and not force:
        raise UserError(f"{row.notes[-1]} Offload less, or lower memory.microbatch.")
    return row


def _log_memory(step: Step, row: Row) -> None:
    assert row.parts is not None
    for note in row.notes:
        _log.warning(note)
    peak = units.memory(row.peak_bytes)
    _log.info("The step takes %s of each device's %s (compiled):", peak, _capacity_text(row))
    for name, kind in PARTS.items():
        _log.info("  %-28s%12s  %s", name.replace("_", " "), units.memory(row.parts[name]), kind)
    if step.offloaded:
        _log.info("It also takes %s of the host's memory.", units.memory(row.host_bytes))
    if row.eval_bytes:
        _log.info("evals.%s takes %s (compiled).", row.eval_name, units.memory(row.eval_bytes))


def _capacity_text(row: Row) -> str:
    return units.memory(row.capacity_bytes) if row.capacity_bytes else "memory"


def _why_too_large(row: Row) -> str:
    assert row.peak_bytes is not None
    largest = f"evals.{row.eval_name}" if row.needed_bytes > row.peak_bytes else "The step"
    return row.error or _shortage(largest, row.needed_bytes, row)


def _shortage(subject: str, needed: int, row: Row) -> str:
    return (
        f"{subject} needs {units.memory(needed)} on each device, which does not leave "
        f"{row.margin:.0%} of {_capacity_text(row)} free"
    )


def _predict_time(step: Step, built: list[Built], row: Row) -> None:
    """Adds the step's time to `row`, and logs it with what must be said of it."""
    logged = len(row.notes)
    try:
        costs.add_step(row, built, card_of(step.mesh.devices[0], step.mesh.size), step)
    except Exception as error:  # Training needs no prediction.
        _log.info("The step's time is not predicted: %r", error)
    if row.step_seconds and row.step_seconds_range:
        times = map(units.seconds, (row.step_seconds, *row.step_seconds_range))
        _log.info("A step is predicted to take %s (%s to %s).", *times)
    for note in row.notes[logged:]:
        _log.info(note)


def check_evaluators(step: Step) -> None:
    """Refuses evaluators that do not fit beside the weights, with no training state there."""
    capacity = capacity_of(list(step.mesh.devices))
    if capacity is None:
        return
    weights = device_bytes(step.state.variables)
    row = Row("local", step.mesh.size, capacity_bytes=capacity, peak_bytes=weights)

    def count(entry: Mapping[str, Any]) -> int:
        return len(open_source(for_evaluator(plain(step.config.input.data), entry["data"])))

    _add_evaluators(row, step, capacity, EvaluatorPlan(step, training=False, count=count))
    for note in row.notes:
        _log.warning(note)
    if not row.error and row.needed_bytes <= row.limit:
        return
    if weights > row.limit:
        shortage = _shortage("The model", weights, row)
        remedy = "Use devices with more memory."
    else:
        shortage = _shortage(f"evals.{row.eval_name}", row.needed_bytes, row)
        remedy = "Lower --config.memory.microbatch, or the evaluator's batch_size."
    raise DoesNotFit(f"{row.error or shortage}. {remedy} --force tries it all the same.", row)


def _add_evaluators(row: Row, step: Step, capacity: int, plan: EvaluatorPlan) -> None:
    """Compiles the evaluators that come anywhere near the capacity."""

    def compile_(name: str, traced: jax.stages.Traced) -> Footprint:
        _log.info("Compiling evals.%s, to see whether it fits.", name)
        _, footprint = compile_traced(traced, step.mesh, quiet=False)
        return footprint

    limit = dataclasses.replace(row, capacity_bytes=capacity).limit
    # Hosts tune their kernels together, so all must compile the same programs.
    least_mib = min(mib for (mib,) in hosts.everyone(limit >> 20))
    plan.add_to(row, compile_, harmless=least_mib << 20)
    if plan.estimate and not row.eval_bytes:
        size = units.memory(plan.estimate)
        _log.info("The evaluators take about %s beside the state (estimated).", size)


def in_use(step: Step) -> dict[str, float]:
    """Returns measured bytes: this process's, and its fullest accelerator's if it says."""
    metrics = {
        "memory/host_bytes": psutil.Process().memory_info().rss,
        "memory/device_bytes": memory_stat(step.mesh.local_devices, "bytes_in_use"),
        "memory/device_peak_bytes": memory_stat(step.mesh.local_devices, "peak_bytes_in_use"),
    }
    return {name: size for name, size in metrics.items() if size}
