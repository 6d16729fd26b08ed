"""Says in words whether runs agree, and which of them is leaner and which faster."""

import math
import re
from collections.abc import Mapping, Sequence

from jaxmem.comparison.costs import Costs, costs_of
from jaxmem.comparison.history import LOSS, History, differing_keys
from jaxmem.config import levers
from jaxmem.runtime import units

_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2
_MOST_DRIFT = 0.1  # A wider gap is a different result, even if rounding began it.
_FEWEST_INTERVALS = 5  # The spread of fewer is too often small by chance.
_MUCH_WAITING = 0.1
_LEVERS = levers.among(levers.ENGINE_LEVERS | {"loss": levers.LOSS_LEVERS})
_EXACT_KEYS = "|".join(
    [
        *(key for key, lever in _LEVERS.items() if lever.resumable),
        r"fake_devices|keep_best|(evals|wandb)(\..*)?|(ckpt|keep_ckpt|log_training)_.*",
    ]
)
"""The keys that change what a run costs or reports, but not what it computes."""


def sentences(runs: Sequence[History]) -> list[str]:
    """Returns the verdict, in paragraphs. The results of each run are held against the first's."""
    if len(runs) == 1:
        return []
    said = [f"{run.name} has logged no step yet." for run in runs if not run.lines]
    logged = [run for run in runs if run.lines]
    if len(logged) < 2:
        return said
    first, *others = logged
    said += [_agreement(first, other) for other in others]
    costs = {run.name: costs_of(run) for run in logged}
    return [*said, f"Memory: {_memory(costs)}", f"Speed: {_speed(costs)}{_waiting(costs)}"]


def _agreement(first: History, other: History) -> str:
    both = f"{first.name} and {other.name}"
    keys = differing_keys([first, other])
    if "trainer" in keys:
        return f"Results: {both} have different trainers, so their losses are not compared."
    gaps = _gaps(first.curve(LOSS), other.curve(LOSS))
    if not gaps:
        return f"Results: {both} have logged their losses at no step in common."
    for run in first, other:
        losses = run.curve(LOSS)
        broken = [step for step in gaps if math.isnan(losses[step])]
        if broken:
            fault = f"The loss of {run.name} is not finite at step {broken[0]:,}."
            return f"Results: {both} are not compared. {fault}"
    should_agree = all(re.fullmatch(_EXACT_KEYS, key) for key in keys)
    if len(gaps) == 1 and max(gaps.values()) <= _TOLERANCE and not should_agree:
        return f"Results: {both} have logged only one step in common, which tells too little."
    return f"Results: {both} {_closeness(first, other, gaps, should_agree)}"


def _closeness(first: History, other: History, gaps: dict[int, float], should_agree: bool) -> str:
    """Says whether two runs agree, drift apart or differ, given the `gaps` of their losses."""
    is_rounded = should_agree and first.config.get("dtype") != "float32"
    tolerance = _HALF_PRECISION_TOLERANCE if is_rounded else _TOLERANCE
    steps = list(gaps)
    worst = max(gaps.values())
    if worst <= tolerance:
        span = f"at every step that both logged, up to step {steps[-1]:,}"
        return f"agree. Their training losses are {_within(worst)} {span}."

    parted = next(step for step in steps if gaps[step] > tolerance)
    agreed = [step for step in steps if step < parted]
    # The first loss comes before any update, so it cannot show a wrong gradient.
    gradient_gaps = _gaps(first.curve("l2_grads"), other.curve("l2_grads"))
    began_alike = bool(agreed) and gradient_gaps.get(steps[0], 0) <= tolerance
    if should_agree and began_alike and worst <= _MOST_DRIFT:
        early = _within(max(gaps[step] for step in agreed))
        return (
            f"agree up to step {agreed[-1]:,}. Their training losses are {early} until then, and "
            f"later up to {_share(worst)} apart. No key that changes the result differs, and "
            "training can amplify rounding."
        )
    text = (
        f"differ. Their training losses part at step {parted:,}, and are up to {_share(worst)} "
        "apart."
    )
    if not should_agree:
        return text
    if began_alike:
        return f"{text} They began alike and no key explains it, but training can amplify rounding."
    return f"{text} No key explains that, so see whether the data or the code has changed."


def _gaps(first: Mapping[int, float], other: Mapping[int, float]) -> dict[int, float]:
    """Returns the relative gap at each step that both curves have.

    It is relative to the larger value, or to 1% of the largest at any step if that is more.
    """
    steps = [step for step in first if step in other]
    sizes = {step: max(abs(first[step]), abs(other[step])) for step in steps}
    floor = 0.01 * max(filter(math.isfinite, sizes.values()), default=0)
    return {step: abs(first[step] - other[step]) / (max(sizes[step], floor) or 1) for step in steps}


def _within(gap: float) -> str:
    return f"within {_share(gap)}" if gap else "equal"


def _share(share: float) -> str:
    return f"{share:.1%}" if share >= 1e-3 else f"{share:.1e}"


def _memory(costs: Mapping[str, Costs]) -> str:
    """Ranks the runs by measured peaks if all have them, and else by their compiled steps."""
    measured = {name: x.training_peak for name, x in costs.items() if x.training_peak}
    compiled = {name: x.setup.step_bytes for name, x in costs.items() if x.setup}
    if len(measured) == len(costs):
        return _leanest(measured, "measured")
    if len(compiled) == len(costs) and all(x.device_peak for x in costs.values()):
        return f"{_leanest(compiled, 'compiled')} The evaluation at step 0 hides a measured peak."
    if len(compiled) == len(costs):
        return f"{_leanest(compiled, 'compiled')} A CPU has no device peak to measure."
    lacking = ", ".join(name for name in costs if name not in compiled)
    return (
        "not compared, as not all runs have a measured device peak, which a CPU lacks, and no "
        f"compiled figure was recorded for {lacking}."
    )


def _leanest(sizes: Mapping[str, float], kind: str) -> str:
    """Sizes that the table shows alike are equal."""
    least = units.memory(min(sizes.values()))
    winners = [name for name, size in sizes.items() if units.memory(size) == least]
    others = [size for name, size in sizes.items() if name not in winners]
    if not others:
        return f"the runs take the same, {least} on each device ({kind})."
    subject = f"{winners[0]} takes" if len(winners) == 1 else f"{', '.join(winners)} take"
    rank = "less" if len(others) == 1 else "the least"
    return f"{subject} {rank}, {least} on each device against {units.memory(min(others))} ({kind})."


def _speed(costs: Mapping[str, Costs]) -> str:
    """Names the fastest run only if it leads the next by more than the spread of either."""
    devices = {name: x.setup.devices for name, x in costs.items() if x.setup}
    unit = "examples/s"
    if len(devices) < len(costs):
        devices = dict.fromkeys(costs, 1)
        unit = "examples/s on each device"
    speeds = {
        name: x.speed.times(devices[name])
        for name, x in costs.items()
        if x.speed and x.speed.count >= _FEWEST_INTERVALS
    }
    remark = ""
    if len(speeds) < len(costs):
        lacking = ", ".join(name for name in costs if name not in speeds)
        remark = (
            f"Too few steps are logged for {lacking}: it takes {_FEWEST_INTERVALS} after the "
            "first. Train for longer, or lower log_training_steps."
        )
    if len(speeds) < 2:
        return f"not compared. {remark}"

    leader, second, *rest = sorted(speeds, key=lambda name: -speeds[name].median)
    fast = speeds[leader]
    slow = speeds[second]
    gap = fast.median / slow.median - 1
    spread = max(fast.high - fast.low, slow.high - slow.low) / slow.median
    figures = f"{units.figure(fast.median)} against {units.figure(slow.median)} {unit} (measured)"
    if gap > spread:
        rank = f"the fastest, ahead of {second}" if rest else f"faster than {second}"
        text = f"{leader} is {rank}, at {figures}. The gap of {gap:.1%} exceeds"
    else:
        subject = f"the two that lead, {leader} and {second}," if rest else f"{leader} and {second}"
        text = f"{subject} cannot be told apart, at {figures}. The gap of {gap:.1%} is within"
    return f"{text} the runs' own spread of {spread:.1%}. {remark}".rstrip()


def _waiting(costs: Mapping[str, Costs]) -> str:
    """Names the runs whose speed is that of their input rather than of their step."""
    starved = [name for name, x in costs.items() if (x.share_waited or 0) > _MUCH_WAITING]
    if not starved:
        return ""
    names = " and ".join(starved)
    return f" Waiting for data has slowed {names}, so this does not show whose step is faster."
