"""Where the memory of a step goes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxmem import trees
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.row import Row
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program
from jaxmem.step.sharding import device_bytes

_PIECES_ON_HOST = 4
"""Of a batch that is read again: two that are loaded ahead, one being filled, one on its way."""


class Built(NamedTuple):
    """A program of a step, with what `compile_traced` made of it. A refused one is not compiled."""

    program: Program
    compiled: jax.stages.Compiled | None
    footprint: Footprint


def resident_parts(step: Step) -> dict[str, int]:
    """Returns the parts that follow from shapes alone. Their sum is a floor for the peak."""
    state = step.state
    params = trees.flatten(state.variables.params)
    weights = device_bytes([params[name] for name in step.optimizer.trained])
    pieces = 1 + step.config.prefetch_to_device
    if step.batches.in_pieces and not step.batches.streamed:  # Nothing waits for the next step.
        pieces = step.differentiator.passes
    moments = () if "optimizer" in step.offloaded else state.optimizer
    return {
        "weights": weights,
        "optimizer_state": device_bytes((moments, state.loss_scale)),
        "ema_and_frozen": device_bytes((state.variables, state.ema)) - weights,
        "input_batches": device_bytes(step.batches.piece) * pieces,
    }


def host_parts(step: Step, per_host: int, activations: int = 0) -> dict[str, int]:
    """Returns what a host of `per_host` devices holds while it saves a checkpoint.

    `activations` are the bytes that each device's programs keep there.
    """
    if step.batches.rereads:
        batches = _PIECES_ON_HOST * device_bytes(step.batches.piece)
    else:  # The batch that is on its way, and the one being assembled.
        batches = 2 * device_bytes(step.batches.whole)
    offloaded = step.state.optimizer if "optimizer" in step.offloaded else {}
    moments = 2 * device_bytes(offloaded)  # A checkpoint is made from a joined copy.
    parts = {
        "batches": per_host * batches,
        "optimizer state": per_host * moments,
        "activations": per_host * activations,
    }
    platform = step.tracer.chip.platform
    if platform != "cpu":  # A save reads what is on the host in place, and copies the rest once.
        on_devices = step.state._replace(optimizer={}) if offloaded else step.state
        parts["a checkpoint"] = sum(
            min(x.size * x.dtype.itemsize, per_host * device_bytes(x))
            for x in jax.tree.leaves(on_devices)
        )
    pinned = parts["optimizer state"] + parts["activations"]
    if platform == "gpu" and pinned:  # XLA's pool grows by doubling, and never shrinks.
        parts["spare pinned memory"] = 2 ** math.ceil(math.log2(pinned)) - pinned
    return parts


def step_row(step: Step, built: Sequence[Built], target: str, per_host: int) -> Row:
    """Returns the plan of a compiled step, without a verdict. `per_host` devices share a host.

    Its peak is that of the largest program, with all that stays on the device beside it.
    The compiler gives one total for all temporaries, and reuses a buffer for gradients and
    activations in turn. So gradients are counted at their full size, and activations get the rest.
    """
    row = Row(target, step.mesh.size, step.config.input.batch_size)
    footprints = [x.footprint for x in built]
    row.error = next((x.refusal for x in footprints if x.refusal), None)
    row.notes += dict.fromkeys(note for x in footprints for note in x.notes)
    activations = max(x.host for x in footprints)
    row.host_bytes = sum(host_parts(step, min(row.devices, per_host), activations).values())

    temporaries = []
    for program, _, footprint in built:
        if footprint.peak is None:
            return row
        beyond_arguments = footprint.peak - device_bytes(program.arguments)
        temporaries.append(beyond_arguments + device_bytes(program.carried))
    resident = resident_parts(step)
    largest = max(temporaries)
    gradients = max(0, min(resident["weights"], largest))
    row.peak_bytes = sum(resident.values()) + largest
    row.parts = resident | {
        "gradients": gradients,
        "activations_and_temporaries": largest - gradients,
    }
    return row
