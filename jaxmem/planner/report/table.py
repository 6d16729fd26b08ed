"""Rows as text."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tabulate

from jaxmem.planner.row import PARTS, Row, part_label
from jaxmem.planner.timing.schedule import TIME_PARTS
from jaxmem.runtime import units

_Column = tuple[str, Callable[[Row], str | None]]
"""A heading, and a function that gives a row's cell, or None if the row has no such figure."""


class Table(NamedTuple):
    """Texts to show. `cells` has a list for each line."""

    headings: list[str]
    cells: list[list[str]]


def _column(title: str, field: str, show: Callable[[Any], str] = units.memory) -> _Column:
    """Returns the column of a field of `Row`."""

    def cell(row: Row) -> str | None:
        value = vars(row)[field]
        return None if value is None else show(value)

    return title, cell


def _count_column(title: str, field: str, show: Callable[[int], str] = "{:,}".format) -> _Column:
    """Returns a column in which a count of 0 is a dash."""
    return _column(title, field, lambda count: show(count) if count else "-")


def _verdict(row: Row) -> str | None:
    if row.fits is None:
        return None
    verdict = "yes" if row.fits else "NO"
    return f"{verdict} <- answer" if row.answer else verdict


def _identity(rows: Sequence[Row]) -> list[_Column]:
    """Returns the columns that tell the rows apart, with which every table begins."""

    def setting(key: str) -> _Column:
        return key, lambda row: str(row.settings[key]) if key in row.settings else None

    keys = dict.fromkeys(key for row in rows for key in row.settings)
    return [
        ("target", lambda row: row.hardware),
        _count_column("batch", "batch_size"),
        *map(setting, keys),
    ]


def _table(rows: Sequence[Row], columns: Sequence[_Column]) -> Table:
    """Fills in the columns, and leaves out those that no row has a cell for."""
    used = [(title, cell) for title, cell in columns if any(cell(row) is not None for row in rows)]
    return Table(
        headings=[title for title, _ in used],
        cells=[[cell(row) or "-" for _, cell in used] for row in rows],
    )


def summary(rows: Sequence[Row]) -> Table:
    """Returns the main table."""
    figures: list[_Column] = [
        _column("peak", "peak_bytes"),
        _column("evaluators", "eval_bytes"),
        ("capacity", lambda row: None if row.fits is None else units.memory(row.capacity_bytes)),
        ("fits", _verdict),
        _column("host", "host_bytes"),
        _column("loss alone", "loss_bytes"),
        _column("loss peak", "loss_peak_bytes"),
        _column("sent", "collective_bytes"),
        _count_column("FLOPs", "flops", units.count),
        _count_column("collectives", "collective_count"),
        _column("measured peak", "measured_bytes"),
    ]
    return _table(rows, [*_identity(rows), *figures])


def breakdown(rows: Sequence[Row]) -> Table:
    """Returns the table of parts."""

    def part(name: str) -> _Column:
        return _column(part_label(name), "parts", lambda parts: units.memory(parts[name]))

    slope = _column("fixed*", "fixed_bytes"), _column("per example*", "bytes_per_example")
    return _table([row for row in rows if row.parts], [*_identity(rows), *map(part, PARTS), *slope])


def timed(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows of the table of times."""
    return [row for row in rows if row.step_seconds or row.measured_step_seconds]


def times(rows: Sequence[Row]) -> Table:
    """Returns the table of times."""
    columns = _identity(rows)
    if any(row.answer for row in rows):
        columns.append(("fits", _verdict))
    columns += [
        _column("step", "step_seconds", units.seconds),
        _column("range", "step_seconds_range", lambda ends: " to ".join(map(units.seconds, ends))),
        _column("measured step", "measured_step_seconds", units.seconds),
        _column("examples/s", "examples_per_second", units.figure),
        _column("MFU", "mfu", "{:.0%}".format),
        _column("hours", "run_hours", units.figure),
        _column("cost", "run_cost", units.figure),
    ]
    return _table(timed(rows), columns)


def time_parts(rows: Sequence[Row]) -> Table:
    """Returns the table of where the time goes."""

    def share(name: str) -> _Column:
        def cell(row: Row) -> str | None:
            parts = row.time_parts or {}
            return f"{parts[name] / sum(parts.values()):.0%}" if parts.get(name) else None

        return name.replace("_", " "), cell

    predicted = [row for row in rows if row.step_seconds]
    return _table(predicted, [*_identity(rows), *map(share, TIME_PARTS)])


def runners_up(answer: Row) -> str:
    """Returns a table of the settings that came next in a search, by what they change."""
    cells = []
    for other in answer.runners_up or ():
        changes = [
            f"{key}={x}" for key, x in other["settings"].items() if x != answer.settings[key]
        ]
        slowdown = f"{other['slowdown']:+.1%}"
        origin = "compiled" if other["compiled"] else "estimated"
        cells.append([" ".join(changes), slowdown, units.memory(other["peak_bytes"]), origin])
    headings = f"runners-up on {answer.hardware}", "predicted time", "peak", ""
    return tabulate.tabulate(cells, headings, disable_numparse=True)


def remarks(rows: Sequence[Row]) -> list[str]:
    """Returns what a reader must know of these rows: how they were made, and what went wrong."""
    lines = ["Sizes are per device, or per host. They are compiled, unless called measured."]
    if any(row.parts for row in rows):
        lines.append(
            "* Derived from the compiler's totals; 'fixed' and 'per example' are estimated. "
            "The other parts are exact, from shapes."
        )
    if any(row.eval_bytes for row in rows):
        lines.append(
            "'evaluators' is the peak of the largest one, with the state. It must fit as well."
        )
    margins = {row.platform: row.margin for row in rows if row.fits is not None}
    for platform, margin in margins.items():
        lines.append(
            f"On a {platform.upper()}, a step fits if its peak leaves {margin:.0%} of the "
            "capacity free."
        )
    if "gpu" in margins:
        lines.append(
            "GPU plans see neither NCCL's buffers nor the workspace that autotuning picks."
        )
    if any(row.step_seconds for row in rows):
        lines.append(
            "Times are predicted from the compiled program, and assume that input keeps up."
        )
    if any(row.loss_peak_bytes for row in rows):
        lines.append(
            "On TPUs, 'loss alone' omits on-chip memory; 'loss peak' is the compiler's own peak."
        )
    for row in rows:
        name = row.hardware
        if row.batch_size:
            name += f", batch {row.batch_size:,}"
        name += "".join(f", {key}={value}" for key, value in row.settings.items())
        lines += [f"{name}: {text}" for text in (row.error, *row.notes) if text]
    return lines


def render(rows: Sequence[Row]) -> str:
    """Returns the tables and the remarks."""
    titled = [
        ("", summary(rows)),
        ("", breakdown(rows)),
        ("Predicted time:\n", times(rows)),
        ("Where the predicted time goes:\n", time_parts(rows)),
    ]
    blocks = [
        title + tabulate.tabulate(cells, headings, disable_numparse=True, stralign="right")
        for title, (headings, cells) in titled
        if cells
    ]
    blocks += [runners_up(row) for row in rows if row.runners_up]
    blocks.append("\n".join(remarks(rows)))
    return "\n\n".join(blocks)
