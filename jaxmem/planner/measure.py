"""Runs a few real steps on made-up data, in a process of its own, and reports the peak."""

import dataclasses
import json
import logging
import re
import statistics
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np

from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target, memory_stat
from jaxmem.runtime import cli, devices, resident
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data

_STEPS = 3


def measure(row: Row, spec: str, overrides: dict[str, Any], environment: dict[str, str]) -> None:
    """Fills in the row's measured figures, or adds a note that says why it has none.

    Args:
        row: The plan.
        spec: The value of `--config`.
        overrides: Those of the command line. The row's settings and batch are added.
        environment: The variables for the run.
    """
    target = Target(row.target, row.devices)
    unbudgeted = dataclasses.replace(row, capacity_bytes=target.capacity())
    if target.kind == "cpu" and (row.peak_bytes or 0) > unbudgeted.limit:
        row.notes.append("Not measured, because it would exhaust this machine's memory.")
        return
    if target.present and target.kind.startswith("TPU"):  # Only one process may hold a TPU.
        row.notes.append("To measure on a TPU, name it in --target, as in tpu-v5e:8.")
        return
    logging.getLogger(__name__).info("Measuring %s, batch %s ...", target, f"{row.batch_size:,}")
    overrides = overrides | row.settings | {"input.batch_size": row.batch_size}
    request = json.dumps([spec, overrides, row.devices, target.kind])
    child = subprocess.run(
        [sys.executable, "-m", __name__, request], capture_output=True, text=True, env=environment
    )
    if child.returncode:
        reasons = [x for x in child.stderr.splitlines() if re.match(r"\S*(error|Error):", x)]
        reason = reasons[-1][:300] if reasons else f"the run ended with status {child.returncode}"
        row.notes.append(f"Not measured: {reason.removeprefix('error: ')}")
    else:
        row.measured_bytes, row.measured_step_seconds = json.loads(child.stdout.splitlines()[-1])


def _made_up(like: Any) -> jax.Array:
    """Stands in for `init`, whose compiler would leave memory behind."""
    return jax.device_put(
        np.full(like.shape, 0.01).astype(like.dtype), like.sharding, may_alias=False
    )


def _made_up_batch(step: Step) -> Any:
    rows = {name: np.ones(x.shape, x.dtype) for name, x in step.batches.piece.items()}
    if extend := step.trainer.extend_batch:
        rows |= extend(step.config.seed, 0, np.array(step.batches.pieces[0]))
    return jax.block_until_ready(step.batches.send([rows] * step.batches.pieces.passes))


def _main() -> int:
    spec, overrides, count, kind = json.loads(sys.argv[1])
    local = devices.start(count if kind == "cpu" else None)[:count]
    if (len(local), local[0].device_kind) != (count, kind):
        raise UserError(f"this machine does not have {count} x {kind}.")
    if kind == "cpu" and sys.platform != "linux":
        raise UserError("measuring on a CPU needs Linux.")
    step = Step(with_data(load_config(spec, overrides)), local)
    compiled = {k: compile_traced(x.traced, step.mesh)[0] for k, x in step.programs().items()}
    print(json.dumps(run_steps(step, step.runner(compiled))))
    return 0


def run_steps(step: Step, run: Any) -> tuple[int, float]:
    """Returns the peak bytes of a device, and a step's seconds. It needs a fresh process."""
    local, baseline = list(step.mesh.devices), 0
    on_cpu = local[0].platform == "cpu"
    if on_cpu:  # The compilers and their output stay in memory, and are no part of the step.
        baseline = resident.restart()
    state = jax.block_until_ready(step.chunks.split(jax.tree.map(_made_up, step.state)))
    waiting = 0 if step.batches.in_pieces else step.config.prefetch_to_device
    batches = [_made_up_batch(step) for _ in range(1 + waiting)]
    if on_cpu:
        resident.restart()
    rates, seconds = np.zeros(step.optimizer.rate_count, np.float32), []
    for index in range(_STEPS):
        began = time.perf_counter()
        state, _ = jax.block_until_ready(
            run(state, batches[0], step.controls(index, _STEPS, rates))
        )
        seconds.append(time.perf_counter() - began)
    peak = (
        (resident.peak() - baseline) // len(local)
        if on_cpu
        else memory_stat(local, "peak_bytes_in_use")
    )
    if peak is None:
        raise UserError("this allocator reports no peak; unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    return peak, statistics.median(seconds[1:])


if __name__ == "__main__":
    cli.run(_main)
