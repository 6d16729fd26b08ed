"""What a check is given, and what it finds."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple


class Bench(NamedTuple):
    """What a check works with.

    Attributes:
        devices: Those of all hosts.
        folder: An empty folder that process 0 has made, and later removes.
    """

    devices: list[Any]
    folder: Path

    @property
    def on_cpu(self) -> bool:
        """Whether the check must keep to small sizes."""
        return self.devices[0].platform == "cpu"


class Figure(NamedTuple):
    """A number, with the most that it may be. Without a `bound` it is only told."""

    what: str
    value: float
    bound: float | None

    @property
    def holds(self) -> bool:
        """Whether the value is within the bound. NaN never is."""
        return self.bound is None or self.value <= self.bound


@dataclasses.dataclass
class Outcome:
    """The result of one check.

    Attributes:
        figures: What it measured.
        notes: What it did not show, and whatever else a reader must know.
        skipped: Why it could not be tried here, if so.
        error: Why it did not finish, if so.
        details: Further results, for the JSON and the calibration.
        seconds: How long its process ran.
    """

    figures: list[Figure] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    skipped: str = ""
    error: str = ""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Outcome":
        """Undoes `dataclasses.asdict`, after a trip through JSON."""
        figures = [Figure(*figure) for figure in fields["figures"]]
        return dataclasses.replace(cls(**fields), figures=figures)

    @property
    def status(self) -> str:
        """One of "passed", "failed" and "skipped"."""
        if self.error or not all(figure.holds for figure in self.figures):
            return "failed"
        return "skipped" if self.skipped else "passed"

    @property
    def reason(self) -> str:
        """Why the check failed or was skipped. It is empty if it passed."""
        beyond = [
            f"{figure.what}: {figure.value:.4g}, where {figure.bound:.4g} is allowed."
            for figure in self.figures
            if not figure.holds
        ]
        return self.error or " ".join(beyond) or self.skipped

    def as_json(self) -> dict[str, Any]:
        """Returns the entry of `--json`. JSON has no NaN, so such a value is null."""
        figures = []
        for figure in self.figures:
            value = figure.value if math.isfinite(figure.value) else None
            figures.append(figure._asdict() | {"value": value})
        verdict = {"status": self.status, "reason": self.reason, "seconds": round(self.seconds, 1)}
        return verdict | {"figures": figures, "notes": self.notes} | self.details
