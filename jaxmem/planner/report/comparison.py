"""Says in words how the variants of a plan compare."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxmem.planner.row import Row
from jaxmem.planner.timing import accuracy
from jaxmem.runtime import units

_FLAT = 1.02  # A figure that rises by less than this factor does not count as growing.
_MOST_TIMES = 4  # How many variants have their time listed.
_Variants = dict[str, Row]
"""The rows of one target and device count, by the name of their settings."""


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


_MEMORY = _Figure(
    noun="memory",
    verb="take",
    same="the same memory",
    better="less memory",
    best="the least memory",
    of=_size,
)
_SENT = _Figure(
    noun="traffic",
    verb="send",
    same="the same",
    better="less",
    best="least",
    of=lambda row: row.collective_bytes or 0,
)
_BATCH = _Figure(
    noun="the batch",
    verb="fit",
    same="the same batch",
    better="a larger batch",
    best="the largest batch",
    of=lambda row: row.batch_size or 0,
    show="{:,}".format,
    pick=max,
)


def conclusions(rows: Sequence[Row], keys: Collection[str], search: str | None = None) -> list[str]:
    """Returns a paragraph for each kind of hardware, or none if there is only one variant.

    Args:
        rows: The plan.
        keys: The settings that tell its variants apart.
        search: "max_batch" or "fit", if only the answers of that search are to be compared.
    """
    keys = [key for key in keys if len({str(row.settings[key]) for row in rows}) > 1]
    if not keys:
        return []
    names = [" ".join(_name(key, row.settings[key]) for key in keys) for row in rows]
    targets: dict[str, dict[int, _Variants]] = {row.target: {} for row in rows}
    for name, row in zip(names, rows, strict=True):
        sized = row.peak_bytes is not None or row.loss_bytes is not None
        if sized and not row.error and (row.answer or not search):
            targets[row.target].setdefault(row.devices, {})[name] = row
    lead = _BATCH if search == "max_batch" else _MEMORY
    distinct_names = list(dict.fromkeys(names))
    return [_paragraph(target, counts, distinct_names, lead) for target, counts in targets.items()]


def _name(key: str, value: object) -> str:
    """Returns `key=value`, or only the value if it speaks for itself, as a loss's psum does."""
    return value if key.startswith("loss.") and isinstance(value, str) else f"{key}={value}"


def _paragraph(
    target: str, counts: dict[int, _Variants], names: Collection[str], lead: _Figure
) -> str:
    """Compares the variants at the largest device count that has two, by `lead` first."""
    most = max((count for count, rows in counts.items() if len(rows) > 1), default=0)
    if not most:
        return f"On {target}, no two variants have a result to compare."
    rows = counts[most]
    counted = all(row.collective_bytes is not None for row in rows.values())
    sentences = [f"On {target}:{most}, {_ranking(rows, lead)}"]
    if counted:
        sentences += _traffic(rows, _winners(rows, lead))
    else:
        sentences.append("The traffic is unknown")
    missing = [name for name in names if name not in rows]
    if missing:
        sentences.append(f"There is no result for {_listed(missing)}")
    fewest = min(count for count in counts if counts[count].keys() >= rows.keys())
    if fewest < most:
        before = {name: counts[fewest][name] for name in rows}
        span = f"From {fewest} to {most} devices"
        if all(before[name].batch_size == row.batch_size for name, row in rows.items()):
            span += " at the same global batch"
        sentences.append(f"{span}, {lead.noun} {_growth(before, rows, lead)}")
        if counted:
            sentences.append(f"Traffic {_growth(before, rows, _SENT)}")
    else:
        sentences.append("It takes a second device count to see what grows")
    if all(row.step_seconds for row in rows.values()):
        sentences.append(f"On {target}:{most}, the predicted time is {_times(rows)}")
        sentences += _speed(rows)
    return ". ".join(sentences) + "."


def _times(rows: _Variants) -> str:
    """Lists the fastest variants, in order."""
    ranked = sorted((row.step_seconds or 0, name) for name, row in rows.items())
    times = [f"{units.seconds(time)} for {name}" for time, name in ranked[:_MOST_TIMES]]
    if len(ranked) > _MOST_TIMES:
        times.append("no less for the others")
    return _listed(times)


def _speed(rows: _Variants) -> list[str]:
    """Names the fastest variant only if no other is within the time model's error of it."""
    seconds = {name: row.step_seconds or 0 for name, row in rows.items()}
    platform = next(iter(rows.values())).platform
    groups: list[list[str]] = []  # Each holds those that are no slower than its first.
    for name in sorted(seconds, key=seconds.__getitem__):
        if groups and not accuracy.is_faster(seconds[groups[-1][0]], seconds[name], platform):
            groups[-1].append(name)
        else:
            groups.append([name])
    error = f"the model's error of {accuracy.error(platform):.0%}"
    sentences = []
    if len(groups[0]) == 1:
        sentences.append(f"By more than {error}, the fastest is {groups[0][0]}")
    ties = [f"among {_listed(group)}" for group in groups if len(group) > 1]
    if ties:
        sentences.append(f"Within {error}, none is faster {', nor '.join(ties)}")
    return sentences


def _winners(rows: _Variants, figure: _Figure) -> _Variants:
    """Returns the variants with the best figure. Figures that the table shows alike are equal."""
    best = figure.show(figure.pick(map(figure.of, rows.values())))
    return {name: row for name, row in rows.items() if figure.show(figure.of(row)) == best}


def _ranking(rows: _Variants, figure: _Figure) -> str:
    winners = _winners(rows, figure)
    verb = f"{figure.verb}s" if len(winners) == 1 else figure.verb
    subject = f"{_listed(winners)} {verb}"
    best = figure.show(figure.pick(map(figure.of, winners.values())))
    others = [figure.of(row) for name, row in rows.items() if name not in winners]
    if not others:
        return f"{subject} {figure.same} ({best})"
    second = figure.show(figure.pick(others))
    if len(others) == 1:
        return f"{subject} {figure.better} ({best} against {second})"
    return f"{subject} {figure.best} ({best}; the next is {second})"


def _traffic(rows: _Variants, tied: _Variants) -> list[str]:
    """Ranks the variants by what they send, or only those that are `tied` for the lead."""
    if len(tied) in (1, len(rows)):
        return [f"Between devices, {_ranking(rows, _SENT)}"]
    sentences = [f"Of these, {_ranking(tied, _SENT)}"]
    least = _winners(rows, _SENT)
    if least.keys().isdisjoint(tied):
        sentences.append(f"The least of all is sent by {_listed(least)}")
    return sentences


def _growth(before: _Variants, after: _Variants, figure: _Figure) -> str:
    """Says for which variants the figure is larger `after` than `before`."""
    growing = []
    for name, row in after.items():
        old, new = figure.of(before[name]), figure.of(row)
        if new <= _FLAT * old:
            continue
        decimals = 1 if new > 1.1 * old else 2
        growing.append(f"{name} ({new / old:,.{decimals}f} times)" if old else name)
    if len(growing) == len(after):
        return "grows with every variant"
    return f"grows only with {_listed(growing)}" if growing else "does not grow"


def _listed(names: Collection[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
