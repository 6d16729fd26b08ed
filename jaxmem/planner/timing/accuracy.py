"""How far a predicted time may be from the real one. `docs/benchmarks.md` has the evidence."""

from jaxmem.planner.cards import Card
from jaxmem.planner.timing.calibration import Calibration

ERROR = 0.20
"""The model's error: two predicted times that differ by a smaller share cannot be told apart."""

RANGE = (0.9, 1.35)
"""The least and the most that a step may take, as multiples of its prediction."""

# These are guesses, for a device of which only two timed rates are known, such as a CPU.
_PLAIN_ERROR = 1.0
_PLAIN_RANGE = (0.5, 4.0)


def error(platform: str) -> float:
    """Returns `ERROR`, or the far larger error for a CPU."""
    return _PLAIN_ERROR if platform == "cpu" else ERROR


def is_faster(seconds: float, other: float, platform: str = "gpu") -> bool:
    """Whether one predicted time is below another by more than the model's error."""
    return seconds * (1 + error(platform)) < other


def bounds(seconds: float, card: Card, calibration: Calibration) -> list[float]:
    """Returns the range of a calibrated time. It is wide enough for each step that was measured."""
    usual = RANGE if card.chip else _PLAIN_RANGE
    factors = [*usual, *(ratio / calibration.factor for ratio in calibration.ratios)]
    return [min(factors) * seconds, max(factors) * seconds]
