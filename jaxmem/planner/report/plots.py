"""Rows as SVG plots. The same rows always give the same text."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxmem.planner.report import figures, table
from jaxmem.planner.row import PARTS, Row, part_label
from jaxmem.runtime import units

_GREY = "#cbd2d9"
_RED = "#b42318"
_CAPACITY: dict[str, Any] = dict(color=_RED, linewidth=1.3, linestyle=(0, (4, 2)))
_MARGIN: dict[str, Any] = dict(facecolor=_RED, alpha=0.12, linewidth=0)
_RANGE: dict[str, Any] = dict(color=figures.INK, linewidth=1.2, marker="|", markersize=8)
_MEASURED: dict[str, Any] = dict(color=figures.INK, marker="D", markersize=4, linestyle="none")
_FRONT: dict[str, Any] = dict(
    color=figures.INK, linewidth=1, marker="o", markersize=13, markerfacecolor="none"
)
_FIELDS = {"peak_bytes": "whole step", "loss_bytes": "loss alone", "collective_bytes": "bytes sent"}
_OFF_SCALE = 10  # A capacity this many times the largest peak would flatten the plot.


class _Point(NamedTuple):
    """A row in the plot of memory against time."""

    size: int
    seconds: float

    def beats(self, other: "_Point") -> bool:
        return self != other and self.size <= other.size and self.seconds <= other.seconds


def variant(row: Row) -> str:
    """Names a row's settings."""
    return ", ".join(f"{key}={value}" for key, value in row.settings.items()) or "as configured"


def scaling(
    rows: Sequence[Row], title: str = "", name: Callable[[Row], str] = variant
) -> str | None:
    """Plots memory and traffic against the number of devices, or returns None if no row has a size.

    Args:
        rows: Each target gets panels for the whole step, the loss alone and the bytes sent.
        title: Shown above the panels.
        name: Rows of the same name form a line. Where it has several for one count, as a search
            for the largest batch leaves, the answer is shown, or else the smallest batch.
    """
    panels = _scaling_panels(rows, name)
    if not panels:
        return None
    drawn = {name(row) for known in panels.values() for row in known}
    names = [text for text in dict.fromkeys(map(name, rows)) if text in drawn]
    styles = {text: figures.line_style(index, len(names)) for index, text in enumerate(names)}
    fields = {field for _, field in panels}
    across = max(2, len(fields)) if len(panels) > 1 else 1
    down = math.ceil(len(panels) / across)
    title_height = 0.3 if title else 0
    with figures.style():
        keys = {text: Line2D([], [], **style) for text, style in styles.items()}
        figure = figures.with_legend(3.6 * down + title_height, keys)
        for index, ((target, field), known) in enumerate(panels.items()):
            axes = figure.add_subplot(down, across, index + 1)
            axes.set_title(f"{target}, {_FIELDS[field]} (compiled)")
            for text, style in styles.items():
                points = sorted((x.devices, _size(x, field)) for x in known if name(x) == text)
                if points:
                    axes.plot(*zip(*points, strict=True), clip_on=False, **style)
            _scaling_axes(axes, known, field)
        if title:
            figure.suptitle(title, fontsize=11.5)
        return figures.svg(figure)


def _scaling_panels(
    rows: Sequence[Row], name: Callable[[Row], str]
) -> dict[tuple[str, str], list[Row]]:
    """Returns the rows to draw for each target and each of `_FIELDS`, where there are any."""
    shown: dict[tuple[str, str, int], Row] = {}
    for row in sorted(rows, key=lambda row: (not row.answer, row.batch_size or 0)):
        shown.setdefault((row.target, name(row), row.devices), row)
    panels = {}
    for target in dict.fromkeys(row.target for row in rows):
        own = [row for row in shown.values() if row.target == target]
        for field in _FIELDS:
            known = [row for row in own if _size(row, field) is not None]
            if known:
                panels[target, field] = known
    return panels


def _size(row: Row, field: str) -> Any:
    """Returns the bytes in one of `_FIELDS`, or None."""
    return vars(row)[field]


def _scaling_axes(axes: Axes, rows: Sequence[Row], field: str) -> None:
    counts = sorted({row.devices for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set(xlim=(counts[0] / 1.25, counts[-1] * 1.25), xlabel="devices")
    axes.set_ylabel("sent per device" if field == "collective_bytes" else "memory per device")
    sizes = [_size(row, field) for row in rows]
    capacities = {row.devices: row.capacity_bytes for row in rows if row.capacity_bytes}
    if field == "peak_bytes" and capacities:
        on_most_devices = capacities[max(capacities)]
        if on_most_devices < _OFF_SCALE * max(sizes):
            _draw_capacity(axes, capacities, rows[0].margin)
            sizes += capacities.values()
    _size_axis(axes, min(sizes), max(sizes))


def _draw_capacity(axes: Axes, by_count: dict[int, int], margin: float) -> None:
    x, y = zip(*sorted(by_count.items()), strict=True)
    across = [x[0] / 1.25, *x, x[-1] * 1.25]
    capacities = np.array([y[0], *y, y[-1]])
    axes.plot(across, capacities, **_CAPACITY)
    axes.fill_between(across, (1 - margin) * capacities, capacities, **_MARGIN)
    above: dict[str, Any] = dict(xytext=(0, 4), textcoords="offset points", ha="right")
    axes.annotate("capacity and margin", (x[-1] * 1.2, y[-1]), color=_RED, **above)


def _size_axis(axes: Axes, low: int, high: int) -> None:
    """Labels the vertical axis in bytes. It is logarithmic if the sizes are far apart."""
    if 0 < 8 * low < high:
        axes.set_yscale("log", base=2)
        axes.set_ylim(low / 1.6, high * 1.6)
        powers = range(math.ceil(math.log2(low / 1.6)), math.floor(math.log2(high * 1.6)) + 1)
        axes.set_yticks([2.0**power for power in powers[:: math.ceil(len(powers) / 7)]])
    else:
        axes.set_yticks(_round_sizes(1.15 * high))
        axes.set_ylim(0, max(1.15 * high, 1))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(_tick))
    axes.minorticks_off()
    axes.grid(axis="y")


def tradeoff_rows(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that have a size and a time, in the order that `tradeoff` numbers them."""
    return [row for row in rows if row.step_seconds and (row.peak_bytes or row.loss_bytes)]


def tradeoff(rows: Sequence[Row]) -> str | None:
    """Plots memory against predicted time, or returns None if no row has both.

    The front joins the rows that fit and that no other such row beats in both. Steps of different
    batches do different work, so those are compared by their time for one example.
    """
    rows = tradeoff_rows(rows)
    if not rows:
        return None
    per_example = len({row.batch_size for row in rows}) > 1
    points = [_size_and_time(row, per_example) for row in rows]
    fitting = {point for point, row in zip(points, rows, strict=True) if row.fits is not False}
    front = sorted(point for point in fitting if not any(x.beats(point) for x in fitting))
    hardware = dict.fromkeys(row.hardware for row in rows)
    styles: dict[str, dict[str, Any]] = {
        text: dict(
            color=figures.COLOURS[i % len(figures.COLOURS)],
            marker=figures.MARKERS[i % len(figures.MARKERS)],
            ls="none",
        )
        for i, text in enumerate(hardware)
    }
    with figures.style():
        keys = {text: Line2D([], [], **style) for text, style in styles.items()}
        if any(row.fits is False for row in rows):
            keys["does not fit"] = Line2D(
                [], [], color=figures.INK, marker="o", mfc="none", ls="none"
            )
        keys["front of best choices"] = Line2D([], [], **_FRONT)
        figure = figures.with_legend(4.4, keys)
        axes = figure.add_subplot()
        if front:
            axes.plot(*zip(*front, strict=True), **_FRONT)
        for point, row in zip(points, rows, strict=True):
            fill = "none" if row.fits is False else None
            axes.plot(*point, markerfacecolor=fill, **styles[row.hardware])
        _number_points(axes, points)
        what = "whole step" if rows[0].peak_bytes else "loss alone"
        axes.set_title(f"{what}, memory (compiled) against time (predicted)")
        axes.set_ylabel("time per example" if per_example else "time per step")
        _tradeoff_axes(axes, points)
        return figures.svg(figure)


def _size_and_time(row: Row, per_example: bool) -> _Point:
    seconds = row.step_seconds or 0
    if per_example and row.batch_size:
        seconds /= row.batch_size
    return _Point(row.peak_bytes or row.loss_bytes or 0, seconds)


def _number_points(axes: Axes, points: Sequence[_Point]) -> None:
    """Writes each point's number beside it. Points that nearly coincide share a label."""
    labels: dict[_Point, list[str]] = {}
    for number, point in enumerate(points, 1):
        near = (other for other in labels if np.allclose(other, point, rtol=0.06, atol=0))
        labels.setdefault(next(near, point), []).append(str(number))
    for point, numbers in labels.items():
        axes.annotate(", ".join(numbers), point, xytext=(9, 2), textcoords="offset points")


def _tradeoff_axes(axes: Axes, points: Sequence[_Point]) -> None:
    sizes, times = zip(*points, strict=True)
    if 8 * min(sizes) < max(sizes):
        axes.set_xscale("log", base=2)
    else:
        axes.set(xticks=_round_sizes(1.15 * max(sizes)), xlim=(0, 1.15 * max(sizes)))
    if 8 * min(times) < max(times):
        axes.set(yscale="log", ylim=(min(times) / 1.5, max(times) * 1.5))
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_ylim(0, 1.15 * max(times))
    axes.set_xlabel("memory per device")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_tick))
    axes.yaxis.set_major_formatter(ticker.EngFormatter("s"))
    axes.minorticks_off()
    axes.grid()


def stacks(rows: Sequence[Row]) -> str | None:
    """Plots the parts of each peak against the capacity, or returns None if no row has parts."""
    by_target: dict[str, list[Row]] = {}
    for row in rows:
        if row.parts:
            by_target.setdefault(row.target, []).append(row)
    if not by_target:
        return None
    used = dict.fromkeys(part for row in rows for part, size in (row.parts or {}).items() if size)
    order = dict.fromkeys([*PARTS, *used])
    colours = {
        part: figures.COLOURS[i % len(figures.COLOURS)]
        for i, part in enumerate(order)
        if part in used
    }
    lines = max(_bar_label(row).count("\n") + 1 for row in rows)
    heights = [0.9 + (0.14 + 0.16 * lines) * len(group) for group in by_target.values()]
    with figures.style():
        keys: dict[str, Any] = {part_label(p): Patch(color=c) for p, c in colours.items()}
        keys["margin, which must stay free"] = Patch(**_MARGIN)
        keys["capacity"] = Line2D([], [], **_CAPACITY)
        if any(row.measured_bytes for row in rows):
            keys["measured peak"] = Line2D([], [], **_MEASURED)
        figure = figures.with_legend(sum(heights), keys)
        grid = figure.add_gridspec(len(heights), height_ratios=[h - 0.8 for h in heights])
        for index, group in enumerate(by_target.values()):
            _stack_panel(figure.add_subplot(grid[index]), group, colours)
        return figures.svg(figure)


def _bar_label(row: Row) -> str:
    text = f"×{row.devices}"
    if row.batch_size:
        text += f", batch {row.batch_size:,}"
    if row.answer:
        text += " (answer)"
    settings = textwrap.wrap(variant(row), 48, max_lines=3) if row.settings else []
    return "\n".join([text, *settings])


def _bar_remark(row: Row) -> str:
    """Returns the text at the end of a row's bar."""
    text = units.memory(row.peak_bytes)
    if row.evaluators_overflow:
        text += f", evaluators {units.memory(row.eval_bytes)}"
    if row.fits is False:
        text += ", does not fit"
    if row.measured_bytes:
        text += f" (measured {units.memory(row.measured_bytes)})"
    return text


def _stack_panel(axes: Axes, rows: Sequence[Row], colours: dict[str, str]) -> None:
    ends = [0] * len(rows)
    for part, colour in colours.items():
        sizes = [max(0, (row.parts or {}).get(part, 0)) for row in rows]
        axes.barh(range(len(rows)), sizes, 0.62, left=ends, color=colour)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    ends = [max(end, row.measured_bytes or 0) for end, row in zip(ends, rows, strict=True)]
    for y, (row, end) in enumerate(zip(rows, ends, strict=True)):
        if row.measured_bytes:
            axes.plot(row.measured_bytes, y, **_MEASURED)
        axes.annotate(
            _bar_remark(row),
            (end, y),
            xytext=(6, 0),
            textcoords="offset points",
            va="center",
            color=_RED if row.fits is False else figures.INK,
            bbox=dict(facecolor="white", edgecolor="none", pad=1),
        )
    title = f"{rows[0].target}, peak per device (compiled)"
    capacities = {y: row.capacity_bytes for y, row in enumerate(rows) if row.capacity_bytes}
    near = {y: size for y, size in capacities.items() if size < _OFF_SCALE * max(ends)}
    if near:
        edges = [(size, y + side) for y, size in near.items() for side in (-0.5, 0.5)]
        axes.plot(*zip(*edges, strict=True), **_CAPACITY)
        for y, capacity in near.items():
            axes.fill_between([rows[y].limit, capacity], y - 0.5, y + 0.5, zorder=2, **_MARGIN)
    elif capacities:
        title += f"; capacity {units.memory(min(capacities.values()))} is off the scale"
    right = max(1, 1.3 * max(ends), 1.05 * max(near.values(), default=0))
    axes.set_title(title)
    axes.set_yticks(range(len(rows)), [_bar_label(row) for row in rows], fontsize=8.5)
    axes.set_xticks(_round_sizes(right))
    axes.set(xlim=(0, right), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_tick))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def costs(rows: Sequence[Row]) -> str | None:
    """Plots each run's hours and cost with their ranges, or returns None if no row has hours."""
    runs = [row for row in rows if row.run_hours and row.run_hours_range]
    if not runs:
        return None
    labels = [textwrap.fill(table.name(row, rows), 48, max_lines=3) for row in runs]
    lines = max(label.count("\n") + 1 for label in labels)
    panels = {"hours": [(row.run_hours, row.run_hours_range) for row in runs]}
    if any(row.run_cost_range for row in runs):
        panels["cost"] = [(row.run_cost, row.run_cost_range) for row in runs]
    with figures.style():
        keys: dict[str, Any] = {"prediction": Patch(color=figures.COLOURS[0])}
        if any(row.fits is False for row in runs):
            keys["does not fit"] = Patch(color=_GREY)
        keys["range"] = Line2D([], [], **_RANGE)
        figure = figures.with_legend(0.9 + (0.2 + 0.16 * lines) * len(runs), keys)
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, bars) in zip(all_axes, panels.items(), strict=True):
            axes.set_title(f"{title} (predicted)")
            _cost_panel(axes, runs, bars)
        all_axes[0].set_yticks(range(len(runs)), labels, fontsize=8.5)
        return figures.svg(figure)


def _cost_panel(
    axes: Axes, rows: Sequence[Row], bars: Sequence[tuple[float | None, list[float] | None]]
) -> None:
    """Draws for each row a bar of its figure, and a line through its range."""
    for y, (row, (value, ends)) in enumerate(zip(rows, bars, strict=True)):
        if value is None or ends is None:
            continue
        axes.barh(y, value, 0.62, color=_GREY if row.fits is False else figures.COLOURS[0])
        axes.plot(ends, [y, y], **_RANGE)
        beside: dict[str, Any] = dict(xytext=(6, 0), textcoords="offset points", va="center")
        axes.annotate(f"{units.figure(value)} ({table.span(ends)})", (ends[-1], y), **beside)
    highest = max(ends[-1] for _, ends in bars if ends)
    axes.set(xlim=(0, 1.8 * highest or 1), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _round_sizes(top: float) -> range:
    """Returns up to seven ticks from zero, a power of two apart."""
    return range(0, int(top) + 1, 2 ** math.ceil(math.log2(max(top / 6, 1))))


def _tick(size: float, _: object) -> str:
    number, unit = units.memory(size).split()
    if "." in number:
        number = number.rstrip("0").rstrip(".")
    return f"{number} {unit}"
