"""The results as text, to paste into a bug report."""

import collections
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from jaxmem.check import catalog
from jaxmem.check.outcome import Outcome
from jaxmem.runtime import units

_COLUMNS = 120
_HEADINGS = ("check", "status", "what", "found", "at most")


def devices_of(hardware: Mapping[str, Any]) -> str:
    """Returns words such as "8 x NVIDIA L4 in 2 processes"."""
    text = f"{hardware['devices']} x {hardware['kind']}"
    if hardware["fake"]:
        text += " (fake)"
    if hardware["processes"] > 1:
        text += f" in {hardware['processes']} processes"
    return text


def render(
    hardware: Mapping[str, Any],
    outcomes: Mapping[str, Outcome],
    notes: Sequence[str],
    seconds: float,
) -> str:
    """Returns the hardware, a row for each figure, the notes, and each failure with its remedy."""
    rows = [row for name, outcome in outcomes.items() for row in _rows(name, outcome)]
    counts = collections.Counter(outcome.status for outcome in outcomes.values())
    totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    blocks = [
        _wrapped(_header(hardware)),
        tabulate(rows, _HEADINGS, disable_numparse=True),
        _wrapped([*_notes(outcomes), *notes]),
        _wrapped(_failures(outcomes)),
        f"{totals}, in {seconds:.0f} s.",
    ]
    return "\n\n".join(block for block in blocks if block)


def _header(hardware: Mapping[str, Any]) -> list[str]:
    machine = devices_of(hardware)
    if hardware["pool_bytes"]:
        machine += f", of which JAX may use {units.memory(hardware['pool_bytes'])} each"
    machine += f"; {hardware['cores']} cores and {units.memory(hardware['host_bytes'])} on the host"
    versions = ", ".join(f"{name} {version}" for name, version in hardware["versions"].items())
    variables = " ".join(f"{name}={x}" for name, x in hardware["environment"].items())
    return [f"Hardware: {machine}", f"Versions: {versions}", f"Variables: {variables or 'none'}"]


def _rows(name: str, outcome: Outcome) -> list[list[str]]:
    cells = []
    for figure in outcome.figures:
        bound = "-" if figure.bound is None else _number(figure.bound)
        mark = "" if figure.holds else " !"
        cells.append([figure.what, _number(figure.value) + mark, bound])
    first, *others = cells or [["see below", "", ""]]
    return [[name, outcome.status, *first], *(["", "", *row] for row in others)]


def _number(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 1000 else f"{value:.1e}"


def _notes(outcomes: Mapping[str, Outcome]) -> list[str]:
    """Returns each note once, after the names of all checks that made it."""
    names = collections.defaultdict(list)
    for name, outcome in outcomes.items():
        for note in filter(None, [outcome.skipped, *outcome.notes]):
            names[note].append(name)
    return [f"{', '.join(names[note])}: {note}" for note in names]


def _failures(outcomes: Mapping[str, Outcome]) -> list[str]:
    lines = []
    for name, outcome in outcomes.items():
        if outcome.status == "failed":
            lines.append(f"{name} FAILED. {outcome.reason}")
            lines.append(f"  To avoid it: {catalog.CHECKS[name].remedy}")
    return lines


def _wrapped(lines: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(_COLUMNS, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, lines))
