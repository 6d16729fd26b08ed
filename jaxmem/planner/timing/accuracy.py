"""How far a predicted time may be from the real one. `docs/benchmarks.md` has the evidence."""

from jaxmem.planner.timing.calibration import Calibration

RANGE = {"gpu": (0.9, 2.75), "cpu": (0.5, 4.0)}
"""The least and the most that a step may take, as multiples of its prediction."""

ERROR = 0.10
"""The model's error: two predicted times that differ by a smaller share cannot be told apart."""

_CPU_ERROR = 1.0


def error(platform: str) -> float:
    """Returns `ERROR`, or the far larger error for a CPU."""
    return _CPU_ERROR if platform == "cpu" else ERROR


def is_faster(seconds: float, other: float, platform: str = "gpu") -> bool:
    """Whether one predicted time is below another by more than the model's error."""
    return seconds * (1 + error(platform)) < other


def bounds(seconds: float, platform: str, calibration: Calibration) -> list[float]:
    """Returns the range of a calibrated time. It is wide enough for each step that was measured."""
    factors = [*RANGE[platform], *(ratio / calibration.factor for ratio in calibration.ratios)]
    return [min(factors) * seconds, max(factors) * seconds]
