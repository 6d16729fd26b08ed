"""The plan before training or evaluating, and the use of memory along the way."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from jaxmem.config.load import plain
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

_log = logging.getLogger(__name__)


class DoesNotFit(UserError):
    """The step or an evaluator needs more memory than its devices have. `row` is its plan."""

    def __init__(self, message: str, row: Row) -> None:
        super().__init__(message)
        self.row = row


def compile_if_it_fits(step: Step, force: bool) -> tuple[Callable[..., Any], list[str], Row]:
    """Compiles the step and logs its plan. Returns it, the names of its metrics, and the plan."""
    devices, local = list(step.mesh.devices), len(step.mesh.local_devices)
    _log.info("Compiling the step for %d x %s.", len(devices), devices[0].device_kind)
    programs = step.programs()
    built = [Built(x, *compile_traced(x.traced, step.mesh, quiet=False)) for x in programs.values()]
    row = step_row(step, built, "local", local)
    capacity_bytes = capacity_of(devices)
    if row.error:
        row.judge(capacity_bytes)
        raise DoesNotFit(f"The compiler refused the step: {row.error}", row)
    row.notes += ignored.notes(step)
    if capacity_bytes is not None and any(step.config.evals.values()):
        _add_evaluators(row, step, capacity_bytes, EvaluatorPlan(step))
    row.judge(capacity_bytes)
    fits_devices = row.fits is not False
    row.judge_host(host_memory(), local)
    if fits_devices and row.fits is False and not force:
        raise UserError(f"{row.notes[-1]} Offload less, or lower memory.microbatch.")
    for note in row.notes:
        _log.warning(note)
    assert row.peak_bytes is not None
    assert row.parts is not None
    peak = units.memory(row.peak_bytes)
    capacity = units.memory(row.capacity_bytes) if row.capacity_bytes else "memory"
    _log.info("The step takes %s of each device's %s (compiled):", peak, capacity)
    for name, kind in PARTS.items():
        _log.info("  %-28s%12s  %s", name.replace("_", " "), units.memory(row.parts[name]), kind)
    if step.offloaded:
        _log.info("It also takes %s of the host's memory.", units.memory(row.host_bytes))
    if row.eval_bytes:
        _log.info("evals.%s takes %s (compiled).", row.eval_name, units.memory(row.eval_bytes))
    if row.fits is False and not force:
        largest = f"evals.{row.eval_name}" if row.needed_bytes > row.peak_bytes else "The step"
        reason = row.error or (
            f"{largest} needs {units.memory(row.needed_bytes)} on each device, which does not "
            f"leave {row.margin:.0%} of {capacity} free"
        )
        raise DoesNotFit(f"{reason}. --force tries it all the same.", row)
    try:
        costs.add_step(row, built, card_of(devices[0], len(devices)), step)
    except Exception as error:  # Training needs no prediction.
        _log.info("The step's time is not predicted: %r", error)
    if row.step_seconds and row.step_seconds_range:
        times = map(units.seconds, (row.step_seconds, *row.step_seconds_range))
        _log.info("A step is predicted to take %s (%s to %s).", *times)
    run = step.runner({name: x.compiled for name, x in zip(programs, built, strict=True)})
    return run, [name for name in built[-1].compiled.out_info[1] if name != AGAIN], row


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
        subject, needed = "The model", weights
        remedy = "Use devices with more memory."
    else:
        subject, needed = f"evals.{row.eval_name}", row.needed_bytes
        remedy = "Lower --config.memory.microbatch, or the evaluator's batch_size."
    reason = row.error or (
        f"{subject} needs {units.memory(needed)} on each device, which does not leave "
        f"{row.margin:.0%} of {units.memory(capacity)} free"
    )
    raise DoesNotFit(f"{reason}. {remedy} --force tries it all the same.", row)


def _add_evaluators(row: Row, step: Step, capacity: int, plan: EvaluatorPlan) -> None:
    """Compiles the evaluators that come anywhere near the capacity."""

    def compile_(name: str, traced: Any) -> Footprint:
        _log.info("Compiling evals.%s, to see whether it fits.", name)
        return compile_traced(traced, step.mesh, quiet=False)[1]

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
