"""Where the memory of a step goes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxmem import trees
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.row import Row
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program

_PIECES_ON_HOST = 4
"""Of a batch that is read again: two that are loaded ahead, one being filled, one on its way."""


class Built(NamedTuple):
    """A program of a step, with what `compile_traced` made of it. A refused one is not compiled."""

    program: Program
    compiled: jax.stages.Compiled | None
    footprint: Footprint


def device_bytes(tree: Any) -> int:
    """Returns what one device holds of these abstract, sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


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


def host_parts(step: Step) -> dict[str, int]:
    """Returns what a host holds for each of its devices, as far as shapes tell."""
    if step.batches.rereads:
        batches = _PIECES_ON_HOST * device_bytes(step.batches.piece)
    else:  # The batch that is on its way, and the one being assembled.
        batches = 2 * device_bytes(step.batches.whole)
    moments = device_bytes(step.state.optimizer) if "optimizer" in step.offloaded else 0
    return {
        "batches": batches,
        "optimizer state": 2 * moments,  # A checkpoint is made from a copy.
    }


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
    on_host = sum(host_parts(step).values()) + max(x.host for x in footprints)
    row.host_bytes = min(row.devices, per_host) * on_host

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
