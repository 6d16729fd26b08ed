"""metrics.jsonl and TensorBoard events."""

import json
import math
from collections.abc import Mapping

import tensorboardX
from etils import epath

from jaxmem.engine.workdir import write_atomically


class MetricWriter:
    """Logs the steps after `start`, forgetting what an earlier attempt logged beyond it.

    Attributes:
        latest: The last value of every metric so far.
    """

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self.latest: dict[str, float] = {}
        kept = []
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # Cut short when the process was killed.
                continue
            if record["step"] <= start:
                kept.append(line + "\n")
                self.latest |= record
        write_atomically(self._path, "".join(kept))
        self._events = tensorboardX.SummaryWriter(str(workdir), purge_step=start + 1, flush_secs=10)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends one line."""
        line = json.dumps({"step": step, **self._note(step, metrics)}) + "\n"
        if "://" in str(self._path):  # An object store cannot append.
            self._path.write_text(self._path.read_text() + line)
        else:
            with self._path.open("a") as file:
                file.write(line)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds to the last line, so that each step has only one."""
        if metrics:
            *lines, last = self._path.read_text().splitlines()
            lines.append(json.dumps(json.loads(last) | self._note(step, metrics)))
            write_atomically(self._path, "\n".join(lines) + "\n")

    def _note(self, step: int, metrics: Mapping[str, float]) -> dict[str, float | None]:
        """Tells TensorBoard, and returns the values for JSON, which has no NaN."""
        self.latest |= metrics
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)
        return {name: x if math.isfinite(x) else None for name, x in metrics.items()}

    def close(self) -> None:
        self._events.close()
