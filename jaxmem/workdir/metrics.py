"""metrics.jsonl and TensorBoard events. The leading process writes them in a local folder."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

from jaxmem.errors import UserError
from jaxmem.runtime import hosts
from jaxmem.workdir.runs import write_atomically
from jaxmem.workdir.storage_faults import names_in


class MetricWriter:
    """Logs the steps after `start`, forgetting what an earlier attempt logged beyond it.

    Attributes:
        latest: The last value of every metric so far.
        before: The line of step 0, if the weights were evaluated before training.
        last_line: The metrics of the last step that was logged.
    """

    def __init__(self, workdir: epath.Path, start: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self.latest: dict[str, Any] = {}
        self.last_line: dict[str, Any] = {}
        self.before: dict[str, Any] = {}
        self._events: EventsWriter | None = None  # Only the leading process has one.
        if not hosts.leads():
            return
        self._forget_after(start)
        # Not the SummaryWriter, whose thread dies on a full disk and then blocks its caller.
        self._events = EventsWriter(str(workdir / "events"), f".{time.time_ns()}")
        first = start + 1 if start else 0
        self._event(first, file_version="brain.Event:2")
        self._event(first, session_log=event_pb2.SessionLog(status="START"))

    def _forget_after(self, start: int) -> None:
        """Rewrites the file with only the lines up to step `start`, and takes those in."""
        workdir = self._path.parent
        text = self._path.read_text() if self._path.name in names_in(workdir) else ""
        kept = []
        for line in text.splitlines():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # Cut short when the process was killed.
                continue
            if not isinstance(record, dict) or "step" not in record:
                raise UserError(f"{workdir} has the metrics.jsonl of something else. Move it away.")
            if start and record["step"] <= start:  # With no checkpoint, it is a new run.
                kept.append(line + "\n")
                self.latest |= record
                self._take(record)
        write_atomically(self._path, "".join(kept))

    def _take(self, line: dict[str, Any]) -> None:
        self.last_line = line
        if line["step"] == 0:
            self.before = line

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends one line."""
        self._take({"step": step, **self._note(step, metrics)})
        if self._events:
            with self._path.open("a") as file:
                file.write(json.dumps(self.last_line) + "\n")

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds to the last line if it is this step's, so that each step has only one."""
        if self.last_line.get("step") != step:
            self.write(step, metrics)
            return
        self.last_line |= self._note(step, metrics)
        if self._events:
            lines = [*self._path.read_text().splitlines()[:-1], json.dumps(self.last_line)]
            write_atomically(self._path, "\n".join(lines) + "\n")

    def _note(self, step: int, metrics: Mapping[str, float]) -> dict[str, float | None]:
        """Tells TensorBoard, and returns the values for JSON, which has no NaN."""
        self.latest |= metrics
        if self._events:
            for name, value in metrics.items():
                self._event(step, summary=scalar(name, value))
            self._events.flush()
        return {name: x if math.isfinite(x) else None for name, x in metrics.items()}

    def _event(self, step: int, **content: Any) -> None:
        if self._events:
            self._events.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))

    def close(self) -> None:
        if self._events:
            self._events.close()
