"""One answer of the planner."""

import dataclasses
from typing import Any

from jaxmem.planner.targets import Target
from jaxmem.runtime import units

FORMAT = 1
MARGINS = {"cpu": 0.35, "gpu": 0.08, "tpu": 0.05}
"""The share of the capacity that `fits` leaves free, for what the compiler does not see.

Measured peaks have reached 1.52 times the plan on a CPU, with convolutions. On a GPU that ran the
towers in the planned order, they have reached 1.03 times. No TPU has been measured.
`docs/benchmarks.md` has the cases.
"""
PRESENT_GPU_MARGIN = 0.05
"""A GPU's own compile includes the kernels that it chose. A named one may choose 3% worse."""

PARTS = {  # Whether a part is exact, from array shapes, or derived from the compiler's total.
    "weights": "exact",
    "optimizer_state": "exact",
    "ema_and_frozen": "exact",
    "input_batches": "exact",
    "gradients": "derived",
    "activations_and_temporaries": "derived",
}


def part_label(part: str) -> str:
    """Returns the heading of a part. A star marks a derived one."""
    label = part.replace("_and_", ", ").replace("_", " ")
    return f"{label}*" if PARTS.get(part) == "derived" else label


@dataclasses.dataclass
class Row:
    """A plan for one target and one choice of settings. Sizes are per device, and None if unknown.

    Figures are compiled, except that those whose names begin with `measured` are measured, and
    times, costs and `decode_cores` are predicted. `docs/planning.md` has the fields.
    """

    target: str
    devices: int
    batch_size: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    peak_bytes: int | None = None
    parts: dict[str, int] | None = None
    fixed_bytes: int | None = None
    bytes_per_example: int | None = None
    loss_bytes: int | None = None
    loss_peak_bytes: int | None = None
    capacity_bytes: int | None = None
    fits: bool | None = None
    flops: int | None = None
    collective_count: int | None = None
    collective_bytes: int | None = None
    measured_bytes: int | None = None
    measured_step_seconds: float | None = None
    answer: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None
    step_seconds: float | None = None
    step_seconds_range: list[float] | None = None
    time_parts: dict[str, float] | None = None
    examples_per_second: float | None = None
    mfu: float | None = None
    moved_bytes: int | None = None
    host_bytes: int | None = None
    run_hours: float | None = None
    run_cost: float | None = None
    runners_up: list[dict[str, Any]] | None = None
    eval_bytes: int | None = None
    eval_name: str | None = None
    run_hours_range: list[float] | None = None
    run_cost_range: list[float] | None = None
    run_steps: int | None = None
    epoch_examples: int | None = None
    decode_cores: int | None = None
    dtype: str | None = None

    @property
    def platform(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return Target(self.target, self.devices).platform

    @property
    def hardware(self) -> str:
        """The target as it is written after `--target`, such as "h100:8"."""
        return f"{self.target}:{self.devices}"

    @property
    def margin(self) -> float:
        """The share of the capacity that must stay free."""
        if self.platform == "gpu" and self.target == "local":
            return PRESENT_GPU_MARGIN
        return MARGINS[self.platform]

    @property
    def limit(self) -> int:
        """The largest peak that fits."""
        assert self.capacity_bytes is not None
        return int(self.capacity_bytes * (1 - self.margin))

    @property
    def needed_bytes(self) -> int:
        """The peak of the step or of the evaluators, whichever is larger."""
        return max(self.peak_bytes or 0, self.eval_bytes or 0)

    @property
    def evaluators_overflow(self) -> bool:
        """Whether an evaluator is known not to fit."""
        return bool(self.capacity_bytes and self.eval_bytes and self.eval_bytes > self.limit)

    def judge(self, capacity: int | None) -> None:
        """Sets the capacity and the verdict. A refusal for other reasons than size has none."""
        self.capacity_bytes = capacity
        if capacity is None:
            self.notes.append("These devices report no capacity, so the step may or may not fit.")
        elif self.peak_bytes is not None:
            self.fits = not self.error and self.needed_bytes <= self.limit
            if self.evaluators_overflow and self.peak_bytes <= self.limit:
                self.notes.append(
                    f"The step fits, but evals.{self.eval_name} needs "
                    f"{units.memory(self.eval_bytes)}. Give it a smaller batch_size if it takes "
                    f"one, or switch it off with --config.evals.{self.eval_name}=None."
                )
        elif "RESOURCE_EXHAUSTED" in (self.error or ""):
            self.fits = False

    def judge_host(self, capacity: int, local_devices: int) -> None:
        """Refuses a step that fits its devices, if their host's memory is too small."""
        needed = self.host_bytes or 0
        if self.platform == "cpu":  # Those devices' memory is the host's too.
            needed += local_devices * self.needed_bytes
        if self.fits is not False and needed > capacity:
            self.fits = False
            self.notes.append(
                f"The step needs {units.memory(needed)} of the host's memory, "
                f"which has {units.memory(capacity)}."
            )
