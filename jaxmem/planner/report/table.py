"""Rows as text."""

from collections.abc import Callable, Sequence
from typing import Any

import tabulate

from jaxmem.planner.row import PARTS, Row, part_label
from jaxmem.planner.timing.schedule import TIME_PARTS
from jaxmem.runtime import units

_Column = tuple[str, Callable[[Row], object]]


def _column(title: str, field: str, show: Callable[[Any], str] = units.memory) -> _Column:
    return title, lambda row: None if (x := getattr(row, field)) is None else show(x)


def _verdict(row: Row) -> str | None:
    return None if row.fits is None else ("yes" if row.fits else "NO") + " <- answer" * row.answer


def _identity(rows: Sequence[Row]) -> list[_Column]:
    def setting(key: str) -> _Column:
        return key, lambda row: str(row.settings[key]) if key in row.settings else None

    return [
        ("target", lambda row: f"{row.target}:{row.devices}"),
        ("batch", lambda row: row.batch_size and f"{row.batch_size:,}"),
        *map(setting, dict.fromkeys(key for row in rows for key in row.settings)),
    ]


def _cells(rows: Sequence[Row], columns: Sequence[_Column]) -> tuple[list[str], list[list[str]]]:
    used = [(title, get) for title, get in columns if any(get(row) is not None for row in rows)]
    return [title for title, _ in used], [[str(get(row) or "-") for _, get in used] for row in rows]


def summary(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and cells of the main table, without columns that no row fills."""
    figures: list[_Column] = [
        _column("peak", "peak_bytes"),
        _column("evaluators", "eval_bytes"),
        ("capacity", lambda row: None if row.fits is None else units.memory(row.capacity_bytes)),
        ("fits", _verdict),
        _column("host", "host_bytes"),
        _column("loss alone", "loss_bytes"),
        _column("loss peak", "loss_peak_bytes"),
        _column("sent", "collective_bytes"),
        ("FLOPs", lambda row: row.flops and units.count(row.flops)),
        ("collectives", lambda row: row.collective_count and f"{row.collective_count:,}"),
        _column("measured peak", "measured_bytes"),
    ]
    return _cells(rows, [*_identity(rows), *figures])


def breakdown(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and cells of the table of parts."""

    def part(name: str) -> _Column:
        return part_label(name), lambda row: row.parts and units.memory(row.parts[name])

    slope = _column("fixed*", "fixed_bytes"), _column("per example*", "bytes_per_example")
    return _cells([row for row in rows if row.parts], [*_identity(rows), *map(part, PARTS), *slope])


def timed(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows of the table of times."""
    return [row for row in rows if row.step_seconds or row.measured_step_seconds]


def times(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and cells of the table of times."""
    figures: list[_Column] = [
        ("fits", _verdict if any(row.answer for row in rows) else lambda row: None),
        _column("step", "step_seconds", units.seconds),
        _column("range", "step_seconds_range", lambda ends: " to ".join(map(units.seconds, ends))),
        _column("measured step", "measured_step_seconds", units.seconds),
        _column("examples/s", "examples_per_second", units.figure),
        _column("MFU", "mfu", "{:.0%}".format),
        _column("hours", "run_hours", units.figure),
        _column("cost", "run_cost", units.figure),
    ]
    return _cells(timed(rows), [*_identity(rows), *figures])


def time_parts(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and cells of the table of where the time goes."""

    def share(name: str) -> _Column:
        def cell(row: Row) -> str | None:
            parts = row.time_parts or {}
            return f"{parts[name] / sum(parts.values()):.0%}" if parts.get(name) else None

        return name.replace("_", " "), cell

    predicted = [row for row in rows if row.step_seconds]
    return _cells(predicted, [*_identity(rows), *map(share, TIME_PARTS)])


def runners_up(answer: Row) -> str:
    """Returns a table of the settings that came next in a search, by what they change."""
    cells = [
        [
            " ".join(f"{k}={x}" for k, x in other["settings"].items() if x != answer.settings[k]),
            f"{other['slowdown']:+.1%}",
            units.memory(other["peak_bytes"]),
            "compiled" if other["compiled"] else "estimated",
        ]
        for other in answer.runners_up or ()
    ]
    headings = f"runners-up on {answer.target}:{answer.devices}", "predicted time", "peak", ""
    return tabulate.tabulate(cells, headings, disable_numparse=True)


def remarks(rows: Sequence[Row]) -> list[str]:
    """Returns what a reader must know of these rows: how they were made, and what went wrong."""
    lines = ["Sizes are per device, or per host. They are compiled, unless called measured."]
    if any(row.parts and row.batch_size and row.step_seconds and not row.run_hours for row in rows):
        lines.append("For hours and cost, give the run's length as total_steps or total_examples.")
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
        name = f"{row.target}:{row.devices}" + (
            f", batch {row.batch_size:,}" if row.batch_size else ""
        )
        name += "".join(f", {key}={value}" for key, value in row.settings.items())
        lines += [f"{name}: {text}" for text in (row.error, *row.notes) if text]
    return lines


def render(rows: Sequence[Row]) -> str:
    """Returns the tables and the remarks."""
    tables = [
        title + tabulate.tabulate(cells, headings, disable_numparse=True, stralign="right")
        for title, (headings, cells) in (
            ("", summary(rows)),
            ("", breakdown(rows)),
            ("Predicted time:\n", times(rows)),
            ("Where the predicted time goes:\n", time_parts(rows)),
        )
        if cells
    ]
    tables += [runners_up(row) for row in rows if row.runners_up]
    return "\n\n".join([*tables, "\n".join(remarks(rows))])
