"""A plan's answer in a few sentences: whether the run fits, and what it takes."""

from collections.abc import Sequence

from jaxmem.planner.report import table
from jaxmem.planner.row import Row
from jaxmem.runtime import units


def sentences(rows: Sequence[Row]) -> list[str]:
    """Returns the verdict, and then the figures behind it. A search is judged by its answers."""
    judged = [row for row in rows if row.answer] or [row for row in rows if row.fits is not None]
    if not judged:
        return _unjudged(rows)
    fitting = [row for row in judged if row.fits]
    if not fitting:
        nearest = min(judged, key=lambda row: (not row.peak_bytes, row.needed_bytes / row.limit))
        headline = "Nothing fits." if len(judged) > 1 else "It does not fit."
        return [headline, _described(nearest, rows), *nearest.notes]
    if len(judged) == 1:
        return [f"It fits on {fitting[0].hardware}.", _described(fitting[0], rows)]

    found = [f"{len(fitting)} of {len(judged)} plans fit."]
    if any(row.answer for row in rows):
        found = [f"There are {len(fitting)} answers that fit."]
    timed = [row for row in fitting if row.examples_per_second]
    if timed:
        fastest = max(timed, key=lambda row: row.examples_per_second or 0)
        found.append(f"The fastest, by prediction, is {_described(fastest, rows)}")
    else:
        smallest = min(fitting, key=lambda row: row.needed_bytes)
        found.append(f"The smallest is {_described(smallest, rows)}")
    priced = [row for row in fitting if row.run_cost is not None]
    if len(priced) > 1:
        cheapest = min(priced, key=lambda row: row.run_cost or 0)
        found.append(f"The cheapest, by prediction, is {_described(cheapest, rows)}")
    return found


def _unjudged(rows: Sequence[Row]) -> list[str]:
    losses = [row.loss_bytes for row in rows if row.loss_bytes is not None]
    if losses:
        sizes = dict.fromkeys(map(units.memory, (min(losses), max(losses))))
        return [f"The loss alone takes {' to '.join(sizes)} of each device."]
    if any(row.peak_bytes for row in rows):
        return ["These devices report no capacity, so the run may or may not fit."]
    return ["Nothing could be planned. The remarks say why."]


def _described(row: Row, rows: Sequence[Row]) -> str:
    """Names the row, and says what it needs and what its run takes."""
    text = f"{table.name(row, rows)}: "
    if not row.peak_bytes:
        return f"{text}{row.error}"
    text += (
        f"it needs {units.memory(row.needed_bytes)} of each device. Of the capacity of "
        f"{units.memory(row.capacity_bytes)}, a margin of {row.margin:.0%} leaves "
        f"{units.memory(row.limit)}."
    )
    if not row.fits:
        return text
    if row.run_hours and row.run_hours_range:
        hours = f"{units.figure(row.run_hours)} hours ({table.span(row.run_hours_range)})"
        text += f" The run is predicted to take {hours}."
    elif row.step_seconds:
        text += f" A step is predicted to take {units.seconds(row.step_seconds)}."
    if row.run_cost is not None and row.run_cost_range:
        text += f" That costs {units.figure(row.run_cost)} ({table.span(row.run_cost_range)})."
    return text
