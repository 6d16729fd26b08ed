"""Says in words how the variants of a plan compare."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxmem.planner.row import Row
from jaxmem.runtime import units

_FLAT = 1.02  # A figure that rises by less than this factor does not count as growing.
_MOST_TIMES = 4
_Variants = dict[str, Row]


class _Figure(NamedTuple):
    """Something to compare, and the words for it."""

    noun: str
    verb: str
    same: str
    better: str
    best: str
    of: Callable[[Row], int]
    show: Callable[[int], str] = units.memory
    pick: Callable[..., int] = min


def _size(row: Row) -> int:
    return row.peak_bytes or row.loss_peak_bytes or row.loss_bytes or 0


_MEMORY = _Figure("memory", "take", "the same memory", "less memory", "the least memory", _size)
_SENT = _Figure("traffic", "send", "the same", "less", "least", lambda r: r.collective_bytes or 0)
_BATCH = _Figure(
    "the batch",
    "fit",
    "the same batch",
    "a larger batch",
    "the largest batch",
    lambda row: row.batch_size or 0,
    "{:,}".format,
    max,
)


def conclusions(rows: Sequence[Row], keys: Collection[str], search: str | None = None) -> list[str]:
    """Returns a paragraph for each kind of hardware, or none if there is only one variant.

    Args:
        rows: The plan.
        keys: The settings that tell its variants apart.
        search: "max_batch" or "fit", if only the answers of that search are to be compared.
    """
    keys = [key for key in keys if len({str(row.settings[key]) for row in rows}) > 1]
    names = [" ".join(_name(key, row.settings[key]) for key in keys) for row in rows]
    targets: dict[str, dict[int, _Variants]] = {row.target: {} for row in rows if keys}
    for name, row in zip(names, rows, strict=True):
        sized = row.peak_bytes is not None or row.loss_bytes is not None
        if keys and sized and not row.error and (row.answer or not search):
            targets[row.target].setdefault(row.devices, {})[name] = row
    lead = _BATCH if search == "max_batch" else _MEMORY
    return [_paragraph(*target, dict.fromkeys(names), lead) for target in targets.items()]


def _name(key: str, value: object) -> str:
    """The loss's choices, such as psum, speak for themselves. Others, such as none or 0, do not."""
    return value if key.startswith("loss.") and isinstance(value, str) else f"{key}={value}"


def _paragraph(
    target: str, counts: dict[int, _Variants], names: Collection[str], lead: _Figure
) -> str:
    """Compares the variants on the most devices where there are two."""
    most = max((count for count, rows in counts.items() if len(rows) > 1), default=0)
    if not most:
        return f"On {target}, no two variants have a result to compare."
    rows = counts[most]
    counted = all(row.collective_bytes is not None for row in rows.values())
    sentences = [f"On {target}:{most}, {_ranking(rows, lead)}"]
    sentences += _traffic(rows, _winners(rows, lead)) if counted else ["The traffic is unknown"]
    if missing := [name for name in names if name not in rows]:
        sentences.append(f"There is no result for {_listed(missing)}")
    fewest = min(count for count in counts if counts[count].keys() >= rows.keys())
    if fewest < most:
        before = {name: counts[fewest][name] for name in rows}
        fixed = all(before[name].batch_size == row.batch_size for name, row in rows.items())
        span = f"From {fewest} to {most} devices" + " at the same global batch" * fixed
        sentences.append(f"{span}, {lead.noun} {_growth(before, rows, lead)}")
        if counted:
            sentences.append(f"Traffic {_growth(before, rows, _SENT)}")
    else:
        sentences.append("It takes a second device count to see what grows")
    if all(row.step_seconds for row in rows.values()):
        sentences.append(f"On {target}:{most}, the predicted time is {_times(rows)}")
    return ". ".join(sentences) + "."


def _times(rows: _Variants) -> str:
    """Lists the fastest variants, in order."""
    ranked = sorted((row.step_seconds or 0, name) for name, row in rows.items())
    times = [f"{units.seconds(time)} for {name}" for time, name in ranked[:_MOST_TIMES]]
    return _listed(times + ["no less for the others"] * (len(ranked) > _MOST_TIMES))


def _winners(rows: _Variants, figure: _Figure) -> _Variants:
    """Figures that the table shows alike are equal."""
    best = figure.show(figure.pick(map(figure.of, rows.values())))
    return {name: row for name, row in rows.items() if figure.show(figure.of(row)) == best}


def _ranking(rows: _Variants, figure: _Figure) -> str:
    winners = _winners(rows, figure)
    subject = f"{_listed(winners)} {figure.verb}" + "s" * (len(winners) == 1)
    best = figure.show(figure.pick(map(figure.of, winners.values())))
    others = [figure.of(row) for name, row in rows.items() if name not in winners]
    if not others:
        return f"{subject} {figure.same} ({best})"
    second = figure.show(figure.pick(others))
    if len(others) == 1:
        return f"{subject} {figure.better} ({best} against {second})"
    return f"{subject} {figure.best} ({best}; the next is {second})"


def _traffic(rows: _Variants, tied: _Variants) -> list[str]:
    """Where some variants share the lead, what they send decides between them."""
    if len(tied) in (1, len(rows)):
        return [f"Between devices, {_ranking(rows, _SENT)}"]
    sentences = [f"Of these, {_ranking(tied, _SENT)}"]
    if not (least := _winners(rows, _SENT)).keys() & tied.keys():
        sentences.append(f"The least of all is sent by {_listed(least)}")
    return sentences


def _growth(before: _Variants, after: _Variants, figure: _Figure) -> str:
    sizes = {name: (figure.of(before[name]), figure.of(row)) for name, row in after.items()}
    growing = [
        f"{name} ({new / old:,.{1 if new > 1.1 * old else 2}f} times)" if old else name
        for name, (old, new) in sizes.items()
        if new > _FLAT * old
    ]
    if len(growing) == len(sizes):
        return "grows with every variant"
    return f"grows only with {_listed(growing)}" if growing else "does not grow"


def _listed(names: Collection[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
