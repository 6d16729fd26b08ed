"""What a run returns, and what `train` prints at its end."""

import dataclasses
import re
from typing import NamedTuple

from jaxmem.runtime import units

_SHOWN = r"training_loss|[az]/.*|.*/(prec@1|loss)"


class Chosen(NamedTuple):
    """The checkpoint that `keep_best` chose, and why."""

    step: int
    metric: str
    value: float


@dataclasses.dataclass(frozen=True)
class Summary:
    """How a run ended. `signal` is the one that stopped it early, or 0.

    `before` has the metrics of step 0, if it was evaluated. `did_harm` says that they are better
    than the `best` step's.
    """

    workdir: str
    steps: int
    metrics: dict[str, float]
    peak_bytes: int
    signal: int = 0
    best: Chosen | None = None
    before: dict[str, float] = dataclasses.field(default_factory=dict)
    did_harm: bool = False

    def __str__(self) -> str:
        if self.signal:
            return f"Saved step {self.steps:,} and stopped. To go on, give --workdir {self.workdir}"
        lines = [f"Trained {self.steps:,} steps in {self.workdir}"]
        for name, value in self.metrics.items():
            if re.fullmatch(_SHOWN, name) and value is not None:
                lines.append(f"  {name} = {value:.4f}{self._earlier(name)}")
        if self.best:
            step, metric, value = self.best
            lines.append(
                f"  best: step {step:,}, with {metric} = {value:.4f}{self._earlier(metric)}"
            )
        if self.did_harm:
            lines.append("  Training did harm: model_init is better than every checkpoint.")
        lines.append(f"  step memory = {units.memory(self.peak_bytes)} per device (compiled)")
        return "\n".join(lines)

    def _earlier(self, metric: str) -> str:
        value = self.before.get(metric)
        return "" if value is None else f" ({value:.4f} before training)"
