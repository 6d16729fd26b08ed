"""Rows as text."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxmem.planner.advice import DECODED_SIDE, IMAGES_A_CORE
from jaxmem.planner.report.layout import Table, folded, wrapped
from jaxmem.planner.row import PARTS, Row, part_label
from jaxmem.planner.timing.schedule import TIME_PARTS
from jaxmem.runtime import units

_WIDEST_IDENTITY = 72  # Wider columns of targets and settings give way to numbers, with a key.
_Column = tuple[str, Callable[[Row], str | None]]
"""A heading, and a function that gives a row's cell, or None if the row has no such figure."""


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


def span(ends: Sequence[float]) -> str:
    """Formats a range of hours or of costs."""
    return " to ".join(map(units.figure, ends))


def _pairs(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _shared(rows: Sequence[Row]) -> dict[str, Any]:
    """Returns the settings that are the same in all rows."""
    first, *others = (row.settings for row in rows)
    return {
        key: value
        for key, value in first.items()
        if all(key in other and other[key] == value for other in others)
    }


def shared_settings(rows: Sequence[Row]) -> str:
    """Returns a sentence with the settings that no table has a column for, if there are any."""
    pairs = _pairs(_shared(rows))
    return f"Planned with {', '.join(pairs)}." if pairs else ""


def name(row: Row, rows: Sequence[Row]) -> str:
    """Returns what tells a row from the others."""
    shared = _shared(rows)
    batch = [f"batch {row.batch_size:,}"] if row.batch_size else []
    own = {key: value for key, value in row.settings.items() if key not in shared}
    return ", ".join([row.hardware, *batch, *_pairs(own)])


def _identity(rows: Sequence[Row]) -> list[_Column]:
    """Returns the columns that tell the rows apart, with which every table begins."""

    def setting(key: str) -> _Column:
        return key, lambda row: str(row.settings[key]) if key in row.settings else None

    shared = _shared(rows)
    keys = dict.fromkeys(key for row in rows for key in row.settings if key not in shared)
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
    if all(row.devices == 1 for row in rows):
        figures = [(title, cell) for title, cell in figures if title not in ("sent", "collectives")]
    return _table(rows, [*_identity(rows), *figures])


def breakdown(rows: Sequence[Row]) -> Table:
    """Returns the table of parts."""

    def part(key: str) -> _Column:
        return _column(part_label(key), "parts", lambda parts: units.memory(parts[key]))

    slope = _column("fixed*", "fixed_bytes"), _column("per example*", "bytes_per_example")
    used = [key for key in PARTS if any(row.parts and row.parts[key] for row in rows)]
    return _table([row for row in rows if row.parts], [*_identity(rows), *map(part, used), *slope])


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
        _count_column("cores to decode", "decode_cores"),
    ]
    return _table(timed(rows), columns)


def whole_runs(rows: Sequence[Row]) -> Table:
    """Returns the table of hours and costs."""
    figures = [
        _count_column("steps", "run_steps"),
        _column("hours", "run_hours", units.figure),
        _column("range of hours", "run_hours_range", span),
        _column("cost", "run_cost", units.figure),
        _column("range of cost", "run_cost_range", span),
    ]
    return _table([row for row in rows if row.run_hours], [*_identity(rows), *figures])


def time_parts(rows: Sequence[Row]) -> Table:
    """Returns the table of where the time goes."""

    def share(key: str) -> _Column:
        def cell(row: Row) -> str | None:
            parts = row.time_parts or {}
            return f"{parts[key] / sum(parts.values()):.0%}" if parts.get(key) else None

        return key.replace("_", " "), cell

    predicted = [row for row in rows if row.step_seconds]
    return _table(predicted, [*_identity(rows), *map(share, TIME_PARTS)])


def runners_up(answer: Row) -> Table:
    """Returns the table of the settings that came next in a search, by what they change."""
    cells = []
    for other in answer.runners_up or ():
        changes = {key: x for key, x in other["settings"].items() if x != answer.settings[key]}
        slowdown = f"{other['slowdown']:+.1%}"
        origin = "compiled" if other["compiled"] else "estimated"
        text = textwrap.fill(" ".join(_pairs(changes)), _WIDEST_IDENTITY)
        cells.append([text, slowdown, units.memory(other["peak_bytes"]), origin])
    heading = textwrap.fill(f"runners-up on {answer.hardware}", _WIDEST_IDENTITY)
    return Table([heading, "predicted time", "peak", ""], cells)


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
    judged = [row for row in rows if row.fits is not None]
    margins = {_kind_of_device(row): row.margin for row in judged}
    for device, margin in margins.items():
        lines.append(
            f"On {device}, a step fits if its peak leaves {margin:.0%} of the capacity free."
        )
    if any(row.platform == "gpu" and row.target != "local" for row in judged):
        lines.append(
            "GPU plans see neither NCCL's buffers nor the workspace that autotuning picks."
        )
    if any(row.step_seconds for row in rows):
        lines.append(
            "Times are predicted from the compiled program, and assume that input keeps up."
        )
    if any(row.runners_up for row in rows):
        lines.append("A runner-up is compiled only if it is expected to be clearly faster.")
    if any(row.decode_cores for row in rows):
        lines.append(
            f"'cores to decode' is for each host, at the {IMAGES_A_CORE} JPEGs of {DECODED_SIDE} "
            "px a second that one core loaded in jaxmem's benchmarks. Images that are stored "
            "larger, and augmentation, take more."
        )
    for examples in dict.fromkeys(row.epoch_examples for row in rows if row.epoch_examples):
        lines.append(f"An epoch is taken to have {examples:,} examples.")
    if any(row.loss_peak_bytes for row in rows):
        lines.append(
            "On TPUs, 'loss alone' omits on-chip memory; 'loss peak' is the compiler's own peak."
        )
    return lines + _notes(rows)


def _notes(rows: Sequence[Row]) -> list[str]:
    """Returns the rows' errors and notes. One that all of several rows have is given once."""
    said = [[text for text in (row.error, *row.notes) if text] for row in rows]
    common = [text for text in said[0] if len(rows) > 1 and all(text in texts for texts in said)]
    lines = list(common)
    for row, texts in zip(rows, said, strict=True):
        lines += [f"{name(row, rows)}: {text}" for text in texts if text not in common]
    return lines


def render(rows: Sequence[Row]) -> str:
    """Returns the tables and the remarks. No table is wider than `layout.WIDTH`."""
    identity = _table(rows, _identity(rows))
    is_numbered = identity.width > _WIDEST_IDENTITY
    key = [shared_settings(rows)]
    if is_numbered:
        key += [f"Row {number}: {name(row, rows)}" for number, row in enumerate(rows, 1)]
    key_lines = [wrapped(text) for text in key if text]
    blocks = ["\n".join([_text(summary(rows), identity, is_numbered), *key_lines])]

    titled = [
        ("", breakdown(rows)),
        ("Predicted time:\n", times(rows)),
        ("The whole run, predicted:\n", whole_runs(rows)),
        ("Where the predicted time goes:\n", time_parts(rows)),
    ]
    for title, table in titled:
        if table.cells:
            blocks.append(title + _text(table, identity, is_numbered))
    blocks += [runners_up(row).text for row in rows if row.runners_up]
    blocks.append("\n".join(map(wrapped, remarks(rows))))
    return "\n\n".join(blocks)


def _text(table: Table, identity: Table, is_numbered: bool) -> str:
    """Lays out a table whose first columns are among those of `identity`, which has all rows."""
    places = [identity.headings.index(x) for x in table.headings if x in identity.headings]
    leading = len(places)
    if not is_numbered:
        return folded(table, leading)
    numbered = enumerate(identity.columns(places).cells, 1)
    cells = []
    for line in table.cells:  # They are in the order of all rows, with some left out.
        number = next(number for number, names in numbered if names == line[:leading])
        cells.append([str(number), *line[leading:]])
    return folded(Table(["row", *table.headings[leading:]], cells), 1)


def _kind_of_device(row: Row) -> str:
    if row.platform == "gpu" and row.target == "local":
        return "this machine's GPU"
    return f"a {row.platform.upper()}"
