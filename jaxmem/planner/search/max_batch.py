"""Finds the largest batch that fits. Memory is nearly affine in the batch, so few compiles do."""

import math
from collections.abc import Callable

from ml_collections import ConfigDict

from jaxmem.config import limits
from jaxmem.evaluators.base import LARGEST_DEFAULT_DEVICE_BATCH
from jaxmem.planner.planning import Planner, batch_unit, set_slope, with_device_batch
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target

COMPILES = 5
_CLOSE = 0.02
"""The search ends when the largest batch is known to this share."""


def search(planner: Planner, config: ConfigDict, target: Target) -> list[Row]:
    """Returns a row for each batch that was compiled. The largest that fits is the `answer`."""
    unit = batch_unit(config)  # A size is a device's batch, as a multiple of this.

    def config_of(size: int) -> ConfigDict:
        return with_device_batch(config, target, size * unit)

    start = max(1, config.input.batch_size // target.count // unit)
    most = (limits.BATCH - 1) // target.count // unit
    rows = probe(lambda size: planner.step(config_of(size), target), start, most)
    best, _ = _bracket(rows)
    if best:
        answer = rows[best]
        answer.answer = True
        others = [size for size in rows if size != best and rows[size].peak_bytes]
        if others:
            set_slope(answer, rows[min(others)])
        if len(rows) < COMPILES:
            planner.add_loss(answer, config_of(best), target)
        if best == most:
            answer.notes.append(f"A batch must be below {limits.BATCH:,}, though more may fit.")
        elif not _is_settled(rows):
            answer.notes.append(f"{COMPILES} compiles left the limit open: a larger batch may fit.")
    return [rows[size] for size in sorted(rows)]


def probe(plan: Callable[[int], Row], start: int, most: int = limits.BATCH) -> dict[int, Row]:
    """Tries sizes until the largest that fits is known to 2%, or the compiles are spent."""
    rows = {start: plan(start)}
    while len(rows) < COMPILES and not _is_settled(rows):
        low, high = _bracket(rows)
        if low >= most:
            break
        # It aims just below the limit, and further below with the last compile, which should fit.
        is_last = len(rows) == COMPILES - 1
        shortfall = _CLOSE if is_last else 0.4 * _CLOSE
        size = int(_crossing(rows) * (1 - shortfall))
        if len(rows) == 1 and low:  # A batch that is too large shows the slope; a tiny one may not.
            size = max(2 * size, 64)
        size = int(min(max(size, low + 1), high - 1, most))
        rows[size] = plan(size)
    return rows


def _bracket(rows: dict[int, Row]) -> tuple[int, float]:
    """Returns the largest size that fits, or 0, and the next one up that does not, or infinity."""
    low = max((size for size, row in rows.items() if row.fits), default=0)
    high = min((size for size in rows if size > low), default=math.inf)
    return low, high


def _is_settled(rows: dict[int, Row]) -> bool:
    """Whether no size is likely to fit that is notably larger than the best so far."""
    low, high = _bracket(rows)
    notably_larger = max(low + 1, low * (1 + _CLOSE))
    if high <= notably_larger:
        return True
    return low > 0 and len(rows) > 1 and _crossing(rows) < notably_larger


def _crossing(rows: dict[int, Row]) -> float:
    """Estimates the size at which the step or an evaluator first reaches the limit."""
    peaks = {size: row.peak_bytes for size, row in rows.items() if row.peak_bytes}
    low, high = _bracket(rows)
    too_large = rows.get(int(high)) if high < math.inf else None
    if too_large is None or not too_large.evaluators_overflow:
        return _along_line(rows, peaks)
    step_overflows = (too_large.peak_bytes or 0) > too_large.limit
    by_step = _along_line(rows, peaks) if step_overflows else math.inf
    # An evaluator's pass grows with the batch only up to a point, so its line has a bend.
    bend = LARGEST_DEFAULT_DEVICE_BATCH
    near_bend = bend * (1 - 2 * _CLOSE)
    if low < near_bend and bend < high:
        return min(by_step, bend)
    evaluators = {size: row.eval_bytes for size, row in rows.items() if row.eval_bytes}
    if high <= bend:
        same_side = {size: peak for size, peak in evaluators.items() if size <= bend}
    else:
        same_side = {size: peak for size, peak in evaluators.items() if size >= near_bend}
    return min(by_step, _along_line(rows, same_side))


def _along_line(rows: dict[int, Row], peaks: dict[int, int]) -> float:
    """Estimates the size whose peak is the limit, along a line through two of the known `peaks`."""
    low, high = _bracket(rows)
    limit = next(iter(rows.values())).limit
    if peaks:
        (x0, y0), (x1, y1) = _two_points(rows, peaks, limit)
        slope = (y1 - y0) / (x1 - x0)
        crossing = x0 + (limit - y0) / slope if slope > 0 else math.inf
        if crossing < high:
            return min(crossing, 1000 * max(rows))
    # The line does not rise, or the compiler gave no size.
    if high == math.inf:
        return 32 * low
    return (low * high) ** 0.5 if low else high / 8


def _two_points(rows: dict[int, Row], peaks: dict[int, int], limit: int) -> list[tuple[int, int]]:
    """Returns the two sizes, with their peaks, that best show the slope near the limit."""
    if len(peaks) == 1:  # With no examples, about the state and its gradients would remain.
        [(size, peak)] = peaks.items()
        parts = rows[size].parts or {}
        varying = parts.get("input_batches", 0) + parts.get("activations_and_temporaries", 0)
        return [(size, peak), (0, peak - max(varying, 1))]
    sizes = sorted(peaks, key=lambda size: abs(peaks[size] - limit))[:2]
    if any(abs(peaks[size] - limit) > 0.05 * limit for size in sizes):
        # The optimizer sets the peak of small batches, so the largest show the slope best.
        sizes = sorted(peaks)[-2:]
    return [(size, peaks[size]) for size in sizes]
