"""A step's memory and time without compiling it: rough, but good for comparing its variants."""

from collections.abc import Collection
from typing import NamedTuple

import jax

from jaxmem import trees
from jaxmem.planner.breakdown import device_bytes, resident_parts
from jaxmem.planner.cards import Card
from jaxmem.planner.row import Row
from jaxmem.planner.timing import kernel_time, rates, schedule
from jaxmem.planner.traced.arithmetic import equations
from jaxmem.planner.traced.sketch import Sketch
from jaxmem.step.builder import Step
from jaxmem.step.chunks import ON_DEVICE, Chunks
from jaxmem.step.programs import Program


class Estimate(NamedTuple):
    """Bytes on one device, and the seconds of a step.

    Attributes:
        resident: The state and the input batches, which is exact.
        batches: The input batches alone.
        gradients: What the temporaries would about be with no examples at all.
        temporaries: All the rest of the peak.
        seconds: Of all kernels and collectives, one after another.
        equations: The length of the trace.
        moments: The optimizer's state alone.
        chunks: The most of that which the device would hold, if it were offloaded.
        moments_seconds: What fetching and returning all of it would take.
    """

    resident: int
    batches: int
    gradients: int
    temporaries: float
    seconds: float
    equations: int
    moments: int = 0
    chunks: int = 0
    moments_seconds: float = 0

    @classmethod
    def of(cls, step: Step, card: Card) -> "Estimate":
        """Traces the step's programs, and adds up their sketches."""
        programs = step.programs().values()
        temporaries = seconds = 0.0
        for program in programs:
            sizes = [device_bytes(x) for x in jax.tree.leaves(program.arguments)]
            donated = len(jax.tree.leaves(program.arguments[0]))
            sketch = Sketch.of(program.traced, sizes, donated, card.platform, step.mesh.size)
            seconds += program.calls * _call_seconds(sketch, step, program, card)
            temporaries = max(temporaries, device_bytes(program.carried) + sketch.temporaries)
        parts = resident_parts(step)
        return cls(
            resident=sum(parts.values()),
            batches=parts["input_batches"],
            gradients=parts["weights"],
            temporaries=temporaries,
            seconds=seconds,
            equations=sum(equations(program.traced) for program in programs),
            moments=parts["optimizer_state"],
            chunks=_largest_chunks(step),
            moments_seconds=rates.transfer_seconds(card, 2 * parts["optimizer_state"]),
        )

    def offloading(self, parts: Collection[str], passes: int, prefetch: int) -> "Estimate":
        """Returns the estimate of the same step with "inputs" or "optimizer" on the host.

        Args:
            parts: What is offloaded. Any other part is ignored.
            passes: The micro-batches in a step.
            prefetch: The config's `prefetch_to_device`.
        """
        if "inputs" not in parts and "optimizer" not in parts:
            return self
        batches = self.batches // (passes if "inputs" in parts else 1 + prefetch)
        new = self._replace(resident=self.resident - self.batches + batches, batches=batches)
        if passes == 1:  # The sums are there from the start, and not only as activations go.
            new = new._replace(temporaries=new.temporaries + self.gradients / 2)
        if "optimizer" not in parts:
            return new
        return new._replace(
            resident=new.resident - self.moments,
            temporaries=max(new.temporaries, self.gradients + self.chunks),
            seconds=new.seconds + self.moments_seconds,
        )

    @property
    def peak(self) -> int:
        return self.resident + round(self.temporaries)

    def corrected(self, other: "Estimate", compiled: Row) -> "Estimate":
        """Returns this estimate, scaled by the factors that turn `other` into its compiled row."""
        assert compiled.peak_bytes is not None
        memory = max(compiled.peak_bytes - other.resident, 1) / max(other.temporaries, 1)
        time = compiled.step_seconds / other.seconds if compiled.step_seconds else 1
        return self._replace(temporaries=self.temporaries * memory, seconds=self.seconds * time)


def _call_seconds(sketch: Sketch, step: Step, program: Program, card: Card) -> float:
    """Returns the time of one call, if no kernel overlaps with a collective."""
    computing = sum(
        count * kernel_time.seconds(card, kernel) for kernel, count in sketch.kernels.items()
    )
    sending = sum(
        count * rates.collective_seconds(card, kind, size, step.mesh.size)
        for (kind, size), count in sketch.collectives.items()
    )
    offloading = rates.transfer_seconds(card, sketch.transferred)
    call = schedule.new_tally(matmuls=computing + sending, host_transfer=offloading)
    schedule.add_waiting(call, step, program, card)
    return schedule.seconds(call)


def _largest_chunks(step: Step) -> int:
    """Returns the most of an offloaded optimizer's state that would be on a device at once."""
    params = trees.flatten(step.state.variables.params)
    chunks = Chunks(step.optimizer, params, step.state.optimizer, offloaded=True).abstract
    sizes = sorted(device_bytes(chunk) for chunk in chunks.values())
    return sum(sizes[-ON_DEVICE:])
