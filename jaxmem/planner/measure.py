"""Runs a few real steps on made-up data, in a process of its own, and reports the peak."""

import dataclasses
import json
import logging
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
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
        row.notes.append(f"Not measured: {_why_failed(child)}")
    else:
        row.measured_bytes, row.measured_step_seconds = json.loads(child.stdout.splitlines()[-1])


def _why_failed(child: subprocess.CompletedProcess[str]) -> str:
    errors = [line for line in child.stderr.splitlines() if re.match(r"\S*(error|Error):", line)]
    if not errors:
        return f"the run ended with status {child.returncode}"
    return errors[-1][:300].removeprefix("error: ")


def _made_up(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array of the state. The real `init` would leave its compiler's memory behind."""
    values = np.full(like.shape, 0.01).astype(like.dtype)
    return jax.device_put(values, like.sharding, may_alias=False)


def _made_up_batch(step: Step) -> Any:
    rows = {name: np.ones(x.shape, x.dtype) for name, x in step.batches.piece.items()}
    if step.trainer.extend_batch:
        rows |= step.trainer.extend_batch(step.config.seed, 0, np.array(step.batches.pieces[0]))
    return jax.block_until_ready(step.batches.send([rows] * step.batches.pieces.passes))


def _main() -> int:
    spec, overrides, count, kind = json.loads(sys.argv[1])
    local = devices.start(count if kind == "cpu" else None)[:count]
    if len(local) != count or local[0].device_kind != kind:
        raise UserError(f"this machine does not have {count} x {kind}.")
    if kind == "cpu" and sys.platform != "linux":
        raise UserError("measuring on a CPU needs Linux.")
    step = Step(with_data(load_config(spec, overrides)), local)
    compiled: dict[str, Any] = {}
    for name, program in step.programs().items():
        compiled[name], _ = compile_traced(program.traced, step.mesh)
    print(json.dumps(run_steps(step, step.runner(compiled))))
    return 0


def run_steps(step: Step, run: Callable[..., Any]) -> tuple[int, float]:
    """Returns the peak bytes of a device, and a step's seconds. It needs a fresh process."""
    local = list(step.mesh.devices)
    on_cpu = local[0].platform == "cpu"
    # The compilers and their output stay in a CPU's memory, and are no part of the step.
    baseline = resident.restart() if on_cpu else 0
    state = jax.block_until_ready(step.chunks.split(jax.tree.map(_made_up, step.state)))
    waiting = 0 if step.batches.in_pieces else step.config.prefetch_to_device
    batches = [_made_up_batch(step) for _ in range(1 + waiting)]
    if on_cpu:
        resident.restart()

    rates = np.zeros(step.optimizer.rate_count, np.float32)
    seconds = []
    for index in range(_STEPS):
        began = time.perf_counter()
        controls = step.controls(index, _STEPS, rates)
        state, _ = jax.block_until_ready(run(state, batches[0], controls))
        seconds.append(time.perf_counter() - began)
    step_seconds = statistics.median(seconds[1:])  # The first step warms up.

    if on_cpu:
        return (resident.peak() - baseline) // len(local), step_seconds
    peak = memory_stat(local, "peak_bytes_in_use")
    if peak is None:
        raise UserError("this allocator reports no peak; unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    return peak, step_seconds


if __name__ == "__main__":
    cli.run(_main)
