"""A comparison as one HTML page that needs no network and no scripts."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxmem.comparison import REPORT_TITLE, costs
from jaxmem.comparison.history import History, metric_names, printable
from jaxmem.comparison.tables import Section
from jaxmem.planner.report import figures, markup

_MORE_CSS = """
th, td { text-align: left; }
td { white-space: pre-wrap; overflow-wrap: break-word; max-width: 420px; }
td:first-child { white-space: pre; max-width: none; }
"""
_ACROSS = 3
_MOST_MARKERS = 12  # On one curve.
_LOGARITHMIC = 100  # The ratio of a panel's extremes from which its axis is logarithmic.

_Curves = Mapping[str, Mapping[int, float]]
"""The values by step, for each run's name."""


def render(runs: Sequence[History], tables: Sequence[Section], verdict: Sequence[str]) -> str:
    """Returns a page with the verdict, the tables and the curves."""
    names = [run.name for run in runs]
    parts = {}
    if verdict:
        parts["Verdict"] = markup.paragraphs(verdict)
    for table in tables:
        parts[table.title] = _table(names, table.rows)
    results = {x: {run.name: run.curve(x) for run in runs} for x in metric_names(runs)}
    for title, panels in ("Metrics by step", results), ("Costs by step", _cost_panels(runs)):
        drawn = {name: curves for name, curves in panels.items() if _has_curve(curves)}
        if drawn:
            parts[title] = markup.wide(_plot(names, drawn))
    return markup.page(REPORT_TITLE, f"<h1>{REPORT_TITLE}</h1>", parts, _MORE_CSS)


def _table(names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    headings = "".join(f"<th>{escape(name)}</th>" for name in ["", *names])
    lines = [f"<tr>{headings}</tr>"]
    for row in rows:
        cells = "".join(f"<td>{escape(text)}</td>" for text in row)
        lines.append(f"<tr>{cells}</tr>")
    return markup.wide("<table>\n" + "\n".join(lines) + "\n</table>")


def _cost_panels(runs: Sequence[History]) -> dict[str, _Curves]:
    def speeds(run: History) -> dict[int, float]:
        return {step: line[costs.SPEED] for step, line in costs.steady_lines(run).items()}

    def gibibytes(run: History, metric: str) -> dict[int, float]:
        return {step: size / 2**30 for step, size in run.curve(metric).items()}

    return {
        "examples/s per device": {run.name: speeds(run) for run in runs},
        "device peak, GiB": {run.name: gibibytes(run, costs.DEVICE_PEAK) for run in runs},
        "host memory, GiB": {run.name: gibibytes(run, costs.HOST_BYTES) for run in runs},
    }


def _finite_values(curves: _Curves) -> list[float]:
    return [x for curve in curves.values() for x in curve.values() if math.isfinite(x)]


def _has_curve(curves: _Curves) -> bool:
    """Whether there is more to see than the tables show: a value at a second step, and not 0."""
    return any(len(curve) > 1 for curve in curves.values()) and any(_finite_values(curves))


def _plot(names: Sequence[str], panels: Mapping[str, _Curves]) -> str:
    """Returns an SVG with a panel for each title."""
    styles = {name: figures.line_style(index, len(names)) for index, name in enumerate(names)}
    for style in styles.values():
        style["markersize"] *= 0.7  # These panels are smaller than the planner's.
    across = min(_ACROSS, len(panels))
    down = math.ceil(len(panels) / across)
    with figures.style():
        keys = {name: Line2D([], [], **style) for name, style in styles.items()}
        figure = figures.with_legend(2.5 * down, keys)
        for index, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, index)
            axes.set_title(textwrap.fill(printable(title), 32, max_lines=3), fontsize=9.5)
            _draw(axes, curves, styles)
        return figures.svg(figure)


def _draw(axes: Axes, curves: _Curves, styles: Mapping[str, dict[str, Any]]) -> None:
    """A value that is not finite leaves a gap in its curve."""
    for name, curve in curves.items():
        marked = math.ceil(len(curve) / _MOST_MARKERS) or 1
        axes.plot(list(curve), list(curve.values()), markevery=marked, **styles[name])
    values = _finite_values(curves)
    if 0 < _LOGARITHMIC * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # The style switches off the default's formulas.
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    axes.grid()
