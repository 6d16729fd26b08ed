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
    """A program of a step, with what `compile_traced` made of it."""

    program: Program
    compiled: Any
    footprint: Footprint


def device_bytes(tree: Any) -> int:
    """Returns what one device holds of these abstract, sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def resident_parts(step: Step) -> dict[str, int]:
    """Returns the parts that follow from shapes alone. Their sum is a floor for the peak."""
    params, state = trees.flatten(step.state.variables.params), step.state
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
    # The batch that is on its way, and the one being assembled.
    inputs = 2 * device_bytes(step.batches.whole)
    moments = device_bytes(step.state.optimizer) * ("optimizer" in step.offloaded)
    return {
        "batches": _PIECES_ON_HOST * device_bytes(step.batches.piece)
        if step.batches.rereads
        else inputs,
        "optimizer state": 2 * moments,  # A checkpoint is made from a copy.
    }


def step_row(step: Step, built: Sequence[Built], target: str, per_host: int) -> Row:
    """Returns the plan of a compiled step, without a verdict.

    Its peak is that of the largest program, with all that stays on the device beside it.
    The compiler gives one total for all temporaries, and reuses a buffer for gradients and
    activations in turn. So gradients are counted at their full size, and activations get the rest.
    """
    row, parts = Row(target, step.mesh.size, step.config.input.batch_size), resident_parts(step)
    row.error = next((x.footprint.refusal for x in built if x.footprint.refusal), None)
    row.notes += dict.fromkeys(note for x in built for note in x.footprint.notes)
    offloaded = max(x.footprint.host for x in built)
    row.host_bytes = min(row.devices, per_host) * (sum(host_parts(step).values()) + offloaded)
    beyond = [
        footprint.peak - device_bytes(program.arguments) + device_bytes(program.carried)
        for program, _, footprint in built
        if footprint.peak is not None
    ]
    if len(beyond) == len(built):
        rest = max(beyond)
        row.peak_bytes = sum(parts.values()) + rest
        gradients = max(0, min(parts["weights"], rest))
        row.parts = parts | {
            "gradients": gradients,
            "activations_and_temporaries": rest - gradients,
        }
    return row
