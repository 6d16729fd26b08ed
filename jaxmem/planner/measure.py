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
from jax.sharding import SingleDeviceSharding

from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target, memory_stat
from jaxmem.runtime import cli, devices, resident
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.step.state import TrainState

_NOISE = 10_007
"""How many random numbers made-up arrays repeat. It is prime, so that their rows differ."""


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


def _made_up_state(step: Step) -> TrainState:
    """Returns a state of any values. The real `init` would leave its compiler's memory behind.

    Weights are random, because a GPU multiplies constants with less power, and so faster.
    """
    noise = np.random.default_rng(0).normal(0, 0.02, _NOISE).astype(np.float32)
    constant = np.full(_NOISE, 0.01, np.float32)

    def made_up(path: jax.tree_util.KeyPath[Any], like: jax.ShapeDtypeStruct) -> jax.Array:
        is_weight = path[0] == jax.tree_util.GetAttrKey("variables") and like.ndim > 1
        return _repeated(noise if is_weight else constant, like)

    return step.chunks.split(jax.tree.map_with_path(made_up, step.state))


def _repeated(values: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array whose every shard repeats `values`. Each host makes only its own."""
    sharding = like.sharding
    shard = np.resize(values.astype(like.dtype), sharding.shard_shape(like.shape))
    places = [
        SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        for device in sharding.addressable_devices
    ]
    shards = [jax.device_put(shard, place, may_alias=False) for place in places]
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards)


def _made_up_batch(step: Step) -> Any:
    """Returns random pixels, and ones for all else, which are valid as labels and as tokens."""
    count = len(step.batches.pieces[0])
    rows = {name: np.ones((count, *x.shape[1:]), x.dtype) for name, x in step.batches.piece.items()}
    if "image" in rows:
        pixels = np.random.default_rng(0).integers(256, size=_NOISE).astype(rows["image"].dtype)
        rows["image"] = np.resize(pixels, rows["image"].shape)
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


def run_steps(step: Step, run: Callable[..., Any], count: int = 3) -> tuple[int, float]:
    """Runs `count` steps, and returns the peak bytes of this host's devices and a step's seconds.

    It needs a fresh process. All hosts call it together.
    """
    local = [x for x in step.mesh.devices if x.process_index == jax.process_index()]
    on_cpu = local[0].platform == "cpu"
    # The compilers and their output stay in a CPU's memory, and are no part of the step.
    baseline = resident.restart() if on_cpu else 0
    state = jax.block_until_ready(_made_up_state(step))
    waiting = 0 if step.batches.in_pieces else step.config.prefetch_to_device
    batches = [_made_up_batch(step) for _ in range(1 + waiting)]
    if on_cpu:
        resident.restart()

    rates = np.zeros(step.optimizer.rate_count, np.float32)
    seconds = []
    for index in range(count):
        began = time.perf_counter()
        controls = step.controls(index, count, rates)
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
