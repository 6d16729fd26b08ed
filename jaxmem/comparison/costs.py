"""The memory and the speed of a run, since it last changed its hardware, batch or levers."""

import dataclasses
import statistics
from collections.abc import Iterable

from jaxmem.comparison.history import History, Line
from jaxmem.workdir.starts import Setup

SPEED = "img/sec/core"
DEVICE_PEAK = "memory/device_peak_bytes"
HOST_BYTES = "memory/host_bytes"
_WAITED = "input/share_waited"
_EVALUATED = "eval/seconds"


@dataclasses.dataclass(frozen=True)
class Speed:
    """Examples a second on each device, over the `count` intervals between lines of the log.

    A tenth of the intervals were slower than `low`, and a tenth faster than `high`.
    """

    median: float
    low: float
    high: float
    count: int

    def times(self, factor: float) -> "Speed":
        return Speed(factor * self.median, factor * self.low, factor * self.high, self.count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """What a run has taken. A figure that it did not record is None.

    Attributes:
        setup: The hardware, and the step's compiled memory.
        since: The steps done before that setup.
        training_peak: The measured bytes on the fullest device, unless an evaluation hides them.
        device_peak: The same, with the evaluators.
        host_bytes: The most that the training process held when it logged, after its warm-up.
        share_waited: The median share of the time that went in waiting for data.
    """

    setup: Setup | None
    since: int
    training_peak: float | None
    device_peak: float | None
    host_bytes: float | None
    speed: Speed | None
    share_waited: float | None


def costs_of(run: History) -> Costs:
    """Returns the figures of the run's latest setup."""
    setup = None
    since = 0
    for done, started in run.starts.items():
        if started != setup:
            setup = started
            since = done
    lines = [line for step, line in run.lines.items() if step > since]
    timed = [line for step, line in steady_lines(run).items() if step > since]
    waits = [line[_WAITED] for line in timed if line.get(_WAITED, -1) >= 0]
    training_peak = _most(_until_evaluation(lines), DEVICE_PEAK)
    if not since and training_peak == run.lines.get(0, {}).get(DEVICE_PEAK):
        training_peak = None  # The evaluation before the first step took more, and hides it.
    return Costs(
        setup=setup,
        since=since,
        training_peak=training_peak,
        device_peak=_most(lines, DEVICE_PEAK),
        host_bytes=_most(timed or lines, HOST_BYTES),
        speed=_speed([line[SPEED] for line in timed]),
        share_waited=statistics.median(waits) if waits else None,
    )


def steady_lines(run: History) -> dict[int, Line]:
    """Returns the lines with a speed, without the first of each start, which holds the warm-up.

    The loop itself stops the clock while it compiles, evaluates and saves.
    """
    warm_ups = set()
    for done in {0, *run.starts}:
        warm_ups.add(min((step for step in run.lines if step > done), default=0))
    timed = {step: line for step, line in run.lines.items() if line.get(SPEED, 0) > 0}
    return {step: line for step, line in timed.items() if step not in warm_ups}


def _until_evaluation(lines: list[Line]) -> list[Line]:
    """A device's peak never falls, and a line's was read before that line's evaluation."""
    for index, line in enumerate(lines):
        if _EVALUATED in line:
            return lines[: index + 1]
    return lines


def _most(lines: Iterable[Line], metric: str) -> float | None:
    return max((line[metric] for line in lines if line.get(metric, 0) > 0), default=None)


def _speed(speeds: list[float]) -> Speed | None:
    if not speeds:
        return None
    if len(speeds) == 1:
        return Speed(speeds[0], speeds[0], speeds[0], 1)
    low, *_, high = statistics.quantiles(speeds, n=10, method="inclusive")
    return Speed(statistics.median(speeds), low, high, len(speeds))
