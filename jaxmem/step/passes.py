"""The programs of an offloaded step that go over its micro-batches, up to the summed gradients.

Each device has sums of its own. They cross from one program to the next as global arrays with a
leading axis of devices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxmem.step.batches import Batches
from jaxmem.step.gradients import Differentiator, Examples, Sums
from jaxmem.step.loss_scale import Scale
from jaxmem.step.optim import Flat
from jaxmem.step.programs import Program, Tracer, reads_arguments
from jaxmem.step.sharding import abstract
from jaxmem.step.state import Controls, TrainState
from jaxmem.trainer import AXIS, Batch, Variables


class Shared(NamedTuple):
    """What every call in a pass takes.

    Attributes:
        variables: The model's.
        scaling: The state of float16's loss scaling, or an empty dict.
        cotangents: In the second of two passes, the loss's gradient for all outputs.
    """

    variables: Variables
    scaling: Flat
    cotangents: Any


class _Microbatch(NamedTuple):
    """What one device works on in one call. `first` is its place in that device's batch."""

    examples: Examples
    first: jax.Array
    variables: Variables
    scale: Scale
    cotangents: Any


class Passes:
    """Traces `start` and `backward`, with `forward` and `score` between them if need be."""

    def __init__(
        self, tracer: Tracer, differentiator: Differentiator, state: TrainState, batches: Batches
    ) -> None:
        self._tracer = tracer
        self._differentiator = differentiator
        self._batches = batches
        self._variables, self._scaling = state.variables, state.loss_scale
        self._microbatch = differentiator.size // differentiator.passes

    def programs(self) -> dict[str, Program]:
        """Returns them by name, in the order of a step."""
        return self._two_passes() if self._differentiator.needs_two_passes else self._one_pass()

    def _one_pass(self) -> dict[str, Program]:
        """Each example has a loss of its own, so a micro-batch's gradient is known at once."""
        differentiator = self._differentiator

        def zeros(part: _Microbatch) -> Sums:
            return _with_device_axis(
                differentiator.zeros(part.variables, part.examples, part.scale)
            )

        def backward(sums: Sums, part: _Microbatch) -> Sums:
            own = without_device_axis(sums)
            own = differentiator.add(own, part.variables, part.examples, part.scale)
            return _with_device_axis(own)

        sums = self._result_shapes(zeros)
        return {"start": self._start(sums), "backward": self._pass(backward, sums)}

    def _two_passes(self) -> dict[str, Program]:
        """The loss needs all outputs, so they are made first, and each micro-batch is run again."""
        differentiator = self._differentiator

        def outputs_of(part: _Microbatch) -> Any:
            return differentiator.first_pass(part.variables)(part.examples)

        def for_all_passes(shape: Any) -> jax.ShapeDtypeStruct:
            return shape.update(shape=(len(shape) * differentiator.passes, *shape.shape[1:]))

        outputs = jax.tree.map(for_all_passes, self._result_shapes(outputs_of))
        kept = self._read_by_loss(outputs)
        score = self._score(outputs, kept)
        cotangents, sums = score.traced.out_info

        def forward(collected: Any, part: _Microbatch) -> Any:
            def write(whole: jax.Array, rows: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(whole, rows, part.first, 0)

            rows = outputs_of(part), {name: part.examples.batch[name] for name in kept}
            return jax.tree.map(write, collected, rows)

        def backward(sums: Sums, part: _Microbatch) -> Sums:
            own = without_device_axis(sums.gradients)
            own = differentiator.pull_back(own, part.variables, part.examples, part.cotangents)
            return sums._replace(gradients=_with_device_axis(own))

        return {
            "start": self._start((outputs, kept)),
            "forward": self._pass(forward, (outputs, kept)),
            "score": score,
            "backward": self._pass(backward, sums, cotangents),
        }

    def _start(self, shapes: Any) -> Program:
        def start(nothing_to_donate: tuple[()], controls: Controls) -> Any:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        return self._tracer.program(start, ((),), P(AXIS))

    def _pass(
        self, collect: Callable[[Any, _Microbatch], Any], collected: Any, cotangents: Any = ()
    ) -> Program:
        """Traces a program that adds one micro-batch to `collected`, and counts its own calls."""

        def one_microbatch(
            collected: Any, piece: Batch, index: jax.Array, shared: Shared, controls: Controls
        ) -> tuple[Any, jax.Array]:
            return collect(collected, self._part(piece, index, shared, controls)), index + 1

        specs = P(AXIS), P(AXIS), P(), self._shared_specs(), P()
        out = P(AXIS), P()
        index = abstract(self._tracer.mesh, (), jnp.int32)
        shared = Shared(self._variables, self._scaling, cotangents)
        is_first_pass = not cotangents
        return self._tracer.program(
            self._tracer.shard_map(one_microbatch, specs, out),
            (collected, self._batches.piece, index, shared),
            out,
            calls=self._differentiator.passes,
            carried=(collected, cotangents),
            inputs=self._batches.piece if is_first_pass or self._batches.streamed else (),
        )

    def _score(self, outputs: Any, kept: Batch) -> Program:
        """Traces the loss and its gradient. Of the batch, it gets only the entries in `kept`."""
        differentiator = self._differentiator

        def score(
            outputs: Any, kept: Batch, variables: Variables, scaling: Flat, controls: Controls
        ) -> tuple[list[jax.Array], Sums]:
            unread = {
                name: jnp.zeros((differentiator.size, *x.shape[1:]), x.dtype)
                for name, x in self._batches.whole.items()
            }
            examples = differentiator.examples(unread | kept, controls.key)
            scale = scaling.get("scale")
            sums, cotangents = differentiator.score(variables, outputs, examples, scale)
            return cotangents, _with_device_axis(sums)

        specs = P(AXIS), P(AXIS), differentiator.specs, P(), P()
        mapped = self._tracer.shard_map(score, specs, P(AXIS))
        arguments = outputs, kept, self._variables, self._scaling
        return self._tracer.program(mapped, arguments, P(AXIS), carried=(outputs, kept))

    def _read_by_loss(self, outputs: Any) -> Batch:
        """Returns the entries of the batch that must stay on the devices, such as identities."""
        batch = self._batches.whole
        is_read = reads_arguments(self._score(outputs, batch).traced)
        places = enumerate(sorted(batch), start=len(jax.tree.leaves(outputs)))
        return {name: batch[name] for place, name in places if is_read[place]}

    def _part(
        self, piece: Batch, index: jax.Array, shared: Shared, controls: Controls
    ) -> _Microbatch:
        size = self._microbatch
        keys = self._differentiator.keys(controls.key, index * size, size)
        examples = Examples(piece, keys, previous=None)
        if self._differentiator.trainer.sees_previous:  # That example is the piece's first row.
            examples = Examples(rows_of(piece, 1, size), keys, rows_of(piece, 0, 1))
        first = index * size
        cotangents = rows_of(shared.cotangents, first, size)
        scale = shared.scaling.get("scale")
        return _Microbatch(examples, first, shared.variables, scale, cotangents)

    def _shared_specs(self) -> Shared:
        return Shared._make((self._differentiator.specs, P(), P(AXIS)))

    def _result_shapes(self, function: Callable[[_Microbatch], Any]) -> Any:
        """Returns the shapes of all devices' results of `function`, joined on their first axis."""

        def on_first(piece: Batch, shared: Shared, controls: Controls) -> Any:
            return function(self._part(piece, jnp.int32(0), shared, controls))

        mapped = self._tracer.shard_map(on_first, (P(AXIS), self._shared_specs(), P()), P(AXIS))
        shared = Shared(self._variables, self._scaling, cotangents=())
        shapes = jax.eval_shape(mapped, self._batches.piece, shared, self._tracer.controls)
        mesh = self._tracer.mesh
        return jax.tree.map(lambda x: abstract(mesh, x.shape, x.dtype, P(AXIS)), shapes)


def rows_of(tree: Any, first: int | jax.Array, count: int) -> Any:
    """Returns `count` rows of each array."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, count), tree)


def without_device_axis(tree: Any) -> Any:
    """Returns a device's own sums, from its part of the arrays that cross between programs."""
    return jax.tree.map(lambda x: x[0], tree)


def _with_device_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)
