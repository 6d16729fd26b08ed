"""Adds to a row what its programs cost besides memory: FLOPs, collectives and predicted time."""

import contextlib
from collections.abc import Sequence

import jax
from jax.stages import Compiled, Traced

from jaxmem.planner.breakdown import Built
from jaxmem.planner.cards import Card
from jaxmem.planner.compiled import hlo
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.compiled.traffic import UnknownTraffic, collectives
from jaxmem.planner.row import Row
from jaxmem.planner.timing import accuracy, calibration, schedule
from jaxmem.planner.traced.arithmetic import UnknownFlops, flops
from jaxmem.runtime.compiling import STAND_IN
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program

_NOTABLE = 0.01  # The share of a step from which a loop of unknown length deserves a note.
_Modules = Sequence[tuple[Program, hlo.Module]]


def add_to(row: Row, traced: Traced, compiled: Compiled | None, card: Card) -> None:
    """Fills in the FLOPs and, if there is a program, its collectives and its predicted time.

    A figure that cannot be known stays None, and a note says why.

    Args:
        row: The plan.
        traced: The result of `jax.jit(f).trace(...)`.
        compiled: Its program, or None if the compiler refused it.
        card: Each of the devices.
    """
    _add(row, [Built(Program(traced, ()), compiled, Footprint())], card, step=None)


def add_step(row: Row, built: Sequence[Built], card: Card, step: Step) -> None:
    """Does the same for a training step, and adds its waits for the host."""
    _add(row, built, card, step)


def _add(row: Row, built: Sequence[Built], card: Card, step: Step | None) -> None:
    programs = [x.program for x in built]
    split = row.devices if any(_is_split(x.compiled) for x in built) else 1
    _add_flops(row, programs, split)

    compiled = [x.compiled for x in built if x.compiled is not None]
    if len(compiled) < len(built):
        return
    texts = [x.as_text() or "" for x in compiled]
    modules = list(zip(programs, map(hlo.Module, texts), strict=True))
    if any(STAND_IN in text for text in texts):
        row.notes.append(
            "cuDNN's attention compiles only with a GPU attached, "
            "so a call with the same buffers was planned in its place."
        )
    try:
        row.collective_count, row.collective_bytes = _total_collectives(modules)
    except UnknownTraffic as reason:
        row.notes.append(f"Collectives are not counted, so time is not predicted: {reason}.")
        return
    if card.platform == "tpu":
        row.notes.append("Time is not predicted for TPUs, only for GPUs and CPUs.")
        return

    tally = _play(modules, card, step)
    _add_time(row, tally, card)
    if row.step_seconds:
        with contextlib.suppress(UnknownFlops):
            useful = _total_flops(programs, split, recomputed=False)
            row.mfu = useful / (row.step_seconds * schedule.peak_flops(tally, card))


def _add_flops(row: Row, programs: Sequence[Program], split: int) -> None:
    try:
        row.flops = _total_flops(programs, split)
        if row.flops != _total_flops(programs, split=1):
            row.notes.append("FLOPs outside shard_map are taken to be split evenly over devices.")
    except UnknownFlops as reason:
        row.notes.append(f"FLOPs are not counted: {reason}.")


def _total_flops(programs: Sequence[Program], split: int, *, recomputed: bool = True) -> int:
    return sum(x.calls * flops(x.traced, split, recomputed=recomputed) for x in programs)


def _total_collectives(modules: _Modules) -> tuple[int, int]:
    """Returns how many one device runs in all calls, and the bytes that it sends."""
    total_count = total_sent = 0
    for program, module in modules:
        count, sent = collectives(module)
        total_count += program.calls * count
        total_sent += program.calls * sent
    return total_count, total_sent


def _play(modules: _Modules, card: Card, step: Step | None) -> schedule.Tally:
    total = schedule.new_tally()
    for program, module in modules:
        call = schedule.play(module, card)
        if step:
            schedule.add_waiting(call, step, program, card)
        schedule.add(total, call, program.calls)
    return total


def _add_time(row: Row, tally: schedule.Tally, card: Card) -> None:
    measured = calibration.load(card.kind)
    if measured.note:
        row.notes.append(measured.note)
    seconds = measured.factor * schedule.seconds(tally)
    row.time_parts = {part: measured.factor * tally[part] for part in schedule.TIME_PARTS}
    row.step_seconds = seconds
    row.step_seconds_range = accuracy.bounds(seconds, card, measured)
    row.moved_bytes = round(tally["moved"])
    if row.batch_size and seconds:
        row.examples_per_second = row.batch_size / seconds
    if tally["unsure"] > _NOTABLE * schedule.seconds(tally):
        row.notes.append("The time is for one turn of a loop whose length depends on the data.")


def _is_split(compiled: Compiled | None) -> bool:
    """Whether the devices share the work. If no argument or result is sharded, each does it all."""
    if compiled is None:
        return True
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return not all(sharding.is_fully_replicated for sharding in shardings)
