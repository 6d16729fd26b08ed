"""starts.jsonl, which says on what hardware, and at what cost, each start of a run has trained."""

import dataclasses
import json
from typing import Any

from etils import epath

from jaxmem.errors import UserError
from jaxmem.workdir.runs import write_atomically
from jaxmem.workdir.storage_faults import names_in

STARTS = "starts.jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What decides a run's memory and speed. A resume may change it.

    Attributes:
        device_kind: As JAX names it.
        devices: Those of all hosts.
        batch_size: The global batch.
        step_bytes: The step's compiled peak on each device.
        levers: Their values, by dotted name.
    """

    device_kind: str
    devices: int
    batch_size: int
    step_bytes: int
    levers: dict[str, Any]


def read_starts(workdir: epath.Path) -> dict[int, Setup]:
    """Returns the setup of each start, by the steps done before it. Earlier releases kept none."""
    if STARTS not in names_in(workdir):
        return {}
    path = workdir / STARTS
    starts = {}
    try:
        for line in path.read_text().splitlines():
            record = json.loads(line)
            starts[int(record["step"])] = Setup(
                device_kind=str(record["device_kind"]),
                devices=int(record["devices"]),
                batch_size=int(record["batch_size"]),
                step_bytes=int(record["step_bytes"]),
                levers=record["levers"],
            )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it: no checkpoint depends on it.") from error
    return starts


def record_start(workdir: epath.Path, done: int, setup: Setup) -> None:
    """Adds the start after step `done`, and forgets those whose steps it will train again."""
    try:
        earlier = read_starts(workdir)
    except UserError:  # Its damage must not keep a run from resuming.
        earlier = {}
    starts = {step: old for step, old in earlier.items() if step < done}
    starts[done] = setup
    records = [{"step": step, **dataclasses.asdict(x)} for step, x in starts.items()]
    write_atomically(workdir / STARTS, "".join(json.dumps(record) + "\n" for record in records))
