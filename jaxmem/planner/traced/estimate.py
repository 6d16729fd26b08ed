"""A step's memory and time without compiling it: rough, but good for comparing its variants."""

import collections
from collections.abc import Collection
from typing import NamedTuple

import jax

from jaxmem import trees
from jaxmem.planner.breakdown import device_bytes, resident_parts
from jaxmem.planner.cards import Card
from jaxmem.planner.costs import add_waiting
from jaxmem.planner.row import Row
from jaxmem.planner.timing import rates, schedule
from jaxmem.planner.traced.arithmetic import equations
from jaxmem.planner.traced.sketch import Sketch
from jaxmem.step.builder import Step
from jaxmem.step.chunks import ON_DEVICE, Chunks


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
        programs, devices, parts = step.programs().values(), step.mesh.size, resident_parts(step)
        temporaries, seconds = 0.0, 0.0
        for program in programs:
            sizes = [device_bytes(x) for x in jax.tree.leaves(program.arguments)]
            donated = len(jax.tree.leaves(program.arguments[0]))
            sketch = Sketch.of(program.traced, sizes, donated, card.platform, devices)
            busy = sum(n * rates.kernel_seconds(card, *x) for x, n in sketch.kernels.items())
            busy += sum(
                count * rates.collective_seconds(card, kind, size, devices)
                for (kind, size), count in sketch.collectives.items()
            )
            offloading = rates.transfer_seconds(card, sketch.transferred)
            call = collections.defaultdict(float, matmuls=busy, host_transfer=offloading)
            add_waiting(call, step, program, card)
            seconds += program.calls * schedule.seconds(call)
            temporaries = max(temporaries, device_bytes(program.carried) + sketch.temporaries)
        params, moments = trees.flatten(step.state.variables.params), parts["optimizer_state"]
        chunks = Chunks(step.optimizer, params, step.state.optimizer, offloaded=True).abstract
        return cls(
            *(sum(parts.values()), parts["input_batches"], parts["weights"], temporaries, seconds),
            sum(equations(x.traced) for x in programs),
            moments,
            sum(sorted(map(device_bytes, chunks.values()))[-ON_DEVICE:]),
            rates.transfer_seconds(card, 2 * moments),
        )

    def offloading(self, parts: Collection[str], passes: int, prefetch: int) -> "Estimate":
        """Returns that of the same step with its inputs or its optimizer on the host, if asked."""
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
        """Takes this estimate to be off by the same factors as `other` turned out to be."""
        assert compiled.peak_bytes is not None
        memory = max(compiled.peak_bytes - other.resident, 1) / max(other.temporaries, 1)
        time = compiled.step_seconds / other.seconds if compiled.step_seconds else 1
        return self._replace(temporaries=self.temporaries * memory, seconds=self.seconds * time)
