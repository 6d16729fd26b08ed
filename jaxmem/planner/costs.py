"""The price of a program: FLOPs, collectives and predicted time."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from jaxmem.config.durations import Timescale
from jaxmem.planner.breakdown import Built, device_bytes
from jaxmem.planner.cards import Card
from jaxmem.planner.compiled import hlo
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.compiled.traffic import UnknownTraffic, collectives
from jaxmem.planner.row import Row
from jaxmem.planner.timing import rates, schedule
from jaxmem.planner.traced.arithmetic import UnknownFlops, flops
from jaxmem.runtime.compiling import STAND_IN
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program

__all__ = ["add_step", "add_to", "add_waiting", "flops"]

_NOTABLE = 0.01  # The share of a step from which a loop of unknown length deserves a note.


def add_to(row: Row, traced: Any, compiled: Any, card: Card) -> None:
    """Fills in the FLOPs and, if there is a program, its collectives and its predicted time.

    A figure that cannot be known stays None, and a note says why.

    Args:
        row: The plan.
        traced: The result of `jax.jit(f).trace(...)`.
        compiled: Its program, or None if the compiler refused it.
        card: Each of the devices.
    """
    _add(row, [Built(Program(traced, ()), compiled, Footprint())], card, None)


def add_step(row: Row, built: Sequence[Built], card: Card, step: Step) -> None:
    """Is `add_to` for a training step, which also has arrays to fetch and a run's length."""
    _add(row, built, card, step)
    if row.step_seconds and (steps := _total_steps(step.config)):
        row.run_hours = steps * row.step_seconds / 3600


def _add(row: Row, built: Sequence[Built], card: Card, step: Step | None) -> None:
    split = row.devices if any(_is_split(x.compiled) for x in built) else 1

    def total(split: int, *, recomputed: bool = True) -> int:
        return sum(x.calls * flops(x.traced, split, recomputed=recomputed) for x, _, _ in built)

    try:
        row.flops = total(split)
        if row.flops != total(1):
            row.notes.append("FLOPs outside shard_map are taken to be split evenly over devices.")
    except UnknownFlops as reason:
        row.notes.append(f"FLOPs are not counted: {reason}.")
    if any(x.compiled is None for x in built):
        return
    texts = [x.compiled.as_text() for x in built]
    modules = [(x.program, hlo.Module(text)) for x, text in zip(built, texts, strict=True)]
    if any(STAND_IN in text for text in texts):
        row.notes.append(
            "cuDNN's attention compiles only with a GPU attached, "
            "so a call with the same buffers was planned in its place."
        )
    try:
        each = [[program.calls * n for n in collectives(module)] for program, module in modules]
        row.collective_count, row.collective_bytes = map(sum, zip(*each, strict=True))
    except UnknownTraffic as reason:
        row.notes.append(f"Collectives are not counted, so time is not predicted: {reason}.")
        return
    if card.platform == "tpu":
        row.notes.append("Time is not predicted for TPUs, only for GPUs and CPUs.")
        return
    tally: schedule.Tally = collections.defaultdict(float)
    for program, module in modules:
        call = schedule.play(module, card)
        if step:
            add_waiting(call, step, program, card)
        schedule.add(tally, call, program.calls)
    if seconds := _add_time(row, tally, card):
        with contextlib.suppress(UnknownFlops):
            peak = schedule.peak_flops(tally, card)
            row.mfu = total(split, recomputed=False) / (seconds * peak)


def add_waiting(call: schedule.Tally, step: Step, program: Program, card: Card) -> None:
    """Adds how long one call of a program waits for the host.

    A chunk's two ways are charged one after the other, although a link may carry both at once.
    """
    ahead = step.config.prefetch_to_device > 0
    schedule.feed(call, card, device_bytes(program.inputs), ahead=ahead)
    schedule.feed(call, card, 2 * device_bytes(program.moments), ahead=True)


def _add_time(row: Row, tally: schedule.Tally, card: Card) -> float:
    row.time_parts = {part: tally[part] for part in schedule.TIME_PARTS}
    row.step_seconds = seconds = sum(row.time_parts.values())
    row.step_seconds_range = [factor * seconds for factor in rates.RANGE[card.platform]]
    row.moved_bytes = round(tally["moved"])
    if row.batch_size and seconds:
        row.examples_per_second = row.batch_size / seconds
    if tally["unsure"] > _NOTABLE * seconds:
        row.notes.append("The time is for one turn of a loop whose length depends on the data.")
    return seconds


def _total_steps(config: Any) -> int:
    """Returns 0 for a length in epochs, since a plan does not open the data."""
    if config.get("total_epochs") or config.get("total_percent"):
        return 0
    return Timescale(config.input.batch_size, 0).steps(config, "total")


def _is_split(compiled: Any) -> bool:
    """With whole arguments and results, every device does all the work."""
    if compiled is None:
        return True
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return not all(sharding.is_fully_replicated for sharding in shardings)
