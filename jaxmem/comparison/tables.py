"""The tables of a comparison, with a column for each run, and their layout as text."""

import json
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import tabulate

from jaxmem.comparison.costs import Costs, costs_of
from jaxmem.comparison.history import History, differing_keys, metric_names, printable
from jaxmem.runtime import units

_WIDTH = 120
_WIDEST_LABEL = 44
_NARROWEST_CELL = 24
_PADDING = 4  # The most that tabulate adds to a column.
_ABSENT = "-"


class Section(NamedTuple):
    """A table. Each of its `rows` has a label, and then a cell for each run."""

    title: str
    rows: list[list[str]]


def sections(runs: Sequence[History]) -> list[Section]:
    """Returns the tables that have any rows."""
    tables = [
        Section("Keys that differ", _key_rows(runs)),
        Section("Last and best metrics", _metric_rows(runs)),
        Section("Memory and speed", _cost_rows(runs)),
    ]
    return [table for table in tables if table.rows]


def _key_rows(runs: Sequence[History]) -> list[list[str]]:
    if len(runs) == 1:
        return []
    rows = []
    for key in differing_keys(runs):
        rows.append([printable(key), *(_setting(run.config.get(key)) for run in runs)])
    return rows or [["none", *("" for _ in runs)]]


def _setting(value: object) -> str:
    if value is None:
        return _ABSENT
    is_text = isinstance(value, str) and value and value == value.strip()
    return printable(str(value) if is_text else json.dumps(value, ensure_ascii=False))


def _metric_rows(runs: Sequence[History]) -> list[list[str]]:
    rows = [["last step", *(f"{run.last_step:,}" if run.lines else "none yet" for run in runs)]]
    for metric in metric_names(runs):
        curves = [run.curve(metric) for run in runs]
        is_count = metric in ("skipped_steps", "input/skipped")
        if is_count and not any(value for curve in curves for value in curve.values()):
            continue
        rows.append([printable(metric), *(_last(run, metric) for run in runs)])
        bests = [run.best(metric) for run in runs]
        if any(bests) and any(len(curve) > 1 for curve in curves):
            rows.append(["  best", *(_at_step(*best) if best else _ABSENT for best in bests)])
    return rows


def _last(run: History, metric: str) -> str:
    """Returns a metric's last value, with its step if the run has gone on since."""
    curve = run.curve(metric)
    if not curve:
        return _ABSENT
    step = max(curve)
    return _number(curve[step]) if step == run.last_step else _at_step(step, curve[step])


def _at_step(step: int, value: float) -> str:
    return f"{_number(value)} (step {step:,})"


def _number(value: float) -> str:
    return "not finite" if math.isnan(value) else f"{value:.5g}"


def _cost_rows(runs: Sequence[History]) -> list[list[str]]:
    columns = [_cost_cells(costs_of(run)) for run in runs]
    labels = [label for label in columns[0] if any(column[label] for column in columns)]
    return [[label, *(column[label] or _ABSENT for column in columns)] for label in labels]


def _cost_cells(costs: Costs) -> dict[str, str | None]:
    """Returns a run's cells by their labels, with None for what it has not recorded."""

    def memory(size: float | None) -> str | None:
        return units.memory(size) if size else None

    setup = costs.setup
    speed = costs.speed
    total = speed.times(setup.devices) if speed and setup else None
    waited = costs.share_waited
    raised_peak = costs.device_peak if costs.device_peak != costs.training_peak else None
    return {
        "hardware": printable(f"{setup.devices} x {setup.device_kind}") if setup else None,
        "these figures begin after step": f"{costs.since:,}" if costs.since else None,
        "step memory per device (compiled)": memory(setup.step_bytes) if setup else None,
        "device peak (measured)": memory(costs.training_peak),
        "  once evaluators have run": memory(raised_peak),
        "host memory (measured)": memory(costs.host_bytes),
        "examples/s (measured)": units.figure(total.median) if total else None,
        "examples/s per device (measured)": units.figure(speed.median) if speed else None,
        "  10th to 90th percentile": (
            f"{units.figure(speed.low)} to {units.figure(speed.high)}" if speed else None
        ),
        "time waiting for data (measured)": None if waited is None else f"{waited:.0%}",
    }


def as_text(runs: Sequence[History], tables: Sequence[Section], verdict: Sequence[str]) -> str:
    """Returns the tables, and then the verdict."""
    names = [run.name for run in runs]
    blocks = [block for table in tables for block in _blocks([[table.title, *names], *table.rows])]
    if verdict:
        lines = (textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in verdict)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _blocks(rows: list[list[str]]) -> list[str]:
    """Returns a table, whose first row is its headings, in as many parts as the width needs."""
    labels, *columns = zip(*rows, strict=True)
    first = _wrapped(labels, _WIDEST_LABEL)
    label_width = min(max(map(len, labels)), _WIDEST_LABEL)
    cell_width = max(_NARROWEST_CELL, (_WIDTH - label_width - _PADDING) // len(columns) - _PADDING)
    parts = [[first]]
    for cells in columns:
        name_width = min(len(cells[0]), _WIDEST_LABEL)
        column = _wrapped(cells, max(cell_width, name_width))
        widened = _tabulated([*parts[-1], column])
        rule = next(line for line in widened.splitlines() if set(line) == {"-", " "})
        if len(rule) > _WIDTH and len(parts[-1]) > 1:
            parts.append([first])
        parts[-1].append(column)
    return [_tabulated(part) for part in parts]


def _wrapped(cells: Sequence[str], width: int) -> list[str]:
    return [textwrap.fill(cell, width, break_on_hyphens=False) for cell in cells]


def _tabulated(columns: Sequence[Sequence[str]]) -> str:
    headings, *rows = zip(*columns, strict=True)
    return tabulate.tabulate(rows, headings, disable_numparse=True, preserve_whitespace=True)
