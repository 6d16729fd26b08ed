"""The step as a series of short programs, between which the host sends and takes back arrays.

    start      zeros to add to
    forward    each micro-batch's outputs             } only for a loss that couples examples,
    score      the loss, and its gradient for those   } on several micro-batches
    backward   adds each micro-batch's gradient
    reduce     sums over the devices, and takes the norm
    update     one chunk of the optimizer's state at a time
    finish     the trainer's state, the averages and the metrics

Inside one program, XLA would fetch all of an offloaded array at once. `passes.py` traces the first
four programs, and this file traces the others and runs them all.
"""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled

from jaxmem import trees
from jaxmem.step.batches import Batches
from jaxmem.step.chunks import ON_DEVICE, Chunk, Chunks
from jaxmem.step.gradients import Differentiator, Gradients, Sums
from jaxmem.step.optim import Flat, Moments
from jaxmem.step.passes import Passes, Shared, rows_of, without_device_axis
from jaxmem.step.programs import Program, Tracer
from jaxmem.step.sharding import abstract
from jaxmem.step.state import Controls, Metrics, TrainState, if_finite, shardings
from jaxmem.step.update import Updater
from jaxmem.trainer import AXIS, Batch, Variables


class OffloadedStep:
    """Takes the batch a micro-batch at a time, and the optimizer's state a chunk at a time."""

    def __init__(
        self,
        tracer: Tracer,
        differentiator: Differentiator,
        updater: Updater,
        state: TrainState,
        batches: Batches,
        chunks: Chunks,
    ) -> None:
        self._tracer = tracer
        self._differentiator = differentiator
        self._updater = updater
        self._state = state
        self._batches = batches
        self._chunks = chunks

    def run(
        self,
        compiled: Mapping[str, Compiled],
        state: TrainState,
        pieces: Iterable[Batch],
        controls: Controls,
    ) -> tuple[TrainState, Metrics]:
        """Takes one step, and uses up `state`. `pieces` gives the micro-batches for each pass.

        Each kind of program waits for the one before, whose memory it needs.
        """
        variables, scaling = jax.block_until_ready((state.variables, state.loss_scale))
        controls = jax.tree.map(_replicated, controls, self._tracer.controls)
        shared = Shared(variables, scaling, cotangents=())
        # In two passes, what is collected first is the outputs. Otherwise it is the gradients.
        collected = compiled["start"]((), controls)
        if self._differentiator.needs_two_passes:
            collected = self._each(compiled["forward"], collected, pieces, shared, controls)
            cotangents, collected = jax.block_until_ready(
                compiled["score"](*collected, variables, scaling, controls)
            )
            shared = shared._replace(cotangents=cotangents)
            del cotangents
        collected = self._each(compiled["backward"], collected, pieces, shared, controls)
        del shared
        gradients, norm = compiled["reduce"](collected, variables, scaling, controls)
        del collected
        params, moments = self._update_all(compiled, state, gradients, norm, controls)
        state = state._replace(variables=variables._replace(params=params), optimizer={})
        state, metrics = compiled["finish"](state, gradients._replace(params={}), norm, controls)
        return state._replace(optimizer=moments), metrics

    def _each(
        self,
        program: Compiled,
        collected: Any,
        pieces: Iterable[Batch],
        shared: Shared,
        controls: Controls,
    ) -> Any:
        """Runs a program on each micro-batch, with `prefetch_to_device` more on their way."""
        index: Any = np.int32(0)
        running: collections.deque[jax.Array] = collections.deque()
        for piece in pieces:
            collected, index = program(collected, piece, index, shared, controls)
            del piece
            running.append(index)
            while len(running) > self._batches.prefetch:
                running.popleft().block_until_ready()
        return jax.block_until_ready(collected)

    def _update_all(
        self,
        compiled: Mapping[str, Compiled],
        state: TrainState,
        gradients: Gradients,
        norm: jax.Array,
        controls: Controls,
    ) -> tuple[trees.Tree, Moments]:
        """Returns the new parameters and the optimizer's new state."""
        params = trees.flatten(state.variables.params)
        loss_and_norm = gradients.metrics["training_loss"], norm.block_until_ready()
        updated: Moments = {}
        leaving: collections.deque[Any] = collections.deque()
        for key, chunk in self._chunks.items():
            if len(leaving) == ON_DEVICE:
                jax.block_until_ready(leaving.popleft())
            # With `pop`, the host never holds both the old chunk and the new.
            moments = self._chunks.fetch(state.optimizer.pop(key))
            new_params, moments = compiled[_update_name(key, chunk)](
                (chunk.select(params), moments),
                chunk.select(gradients.params),
                loss_and_norm,
                np.int32(chunk.layer or 0),
                controls,
            )
            params |= new_params
            updated[key] = self._chunks.put_away(moments)
            leaving.append(updated[key])
        return trees.unflatten(params), jax.block_until_ready(updated)

    @functools.cached_property
    def programs(self) -> dict[str, Program]:
        """The programs by name, in the order of a step."""
        programs = Passes(self._tracer, self._differentiator, self._state, self._batches).programs()
        programs["reduce"] = self._trace_reduce(sums=programs["backward"].arguments[0])
        gradients, norm = programs["reduce"].traced.out_info
        programs |= self._trace_updates(gradients, norm)
        programs["finish"] = self._trace_finish(gradients, norm)
        return programs

    def _trace_reduce(self, sums: Sums) -> Program:
        def only_changed_state(gradients: Gradients) -> Gradients:
            """Leaves out the state that the loss does not change, which a result would copy."""
            changed = {name: gradients.state[name] for name in sums.loss.state}
            return gradients._replace(state=changed)

        def on_one_device(sums: Sums, variables: Variables, scaling: Flat, _: Controls) -> Any:
            own = without_device_axis(sums)
            reduced = self._differentiator.reduce(variables, own, scaling.get("scale"))
            return only_changed_state(reduced)

        out = only_changed_state(self._differentiator.result_specs)
        specs = P(AXIS), self._differentiator.specs, P(), P()
        mapped = self._tracer.shard_map(on_one_device, specs, out)

        def reduce(*arguments: Any) -> tuple[Gradients, jax.Array]:
            gradients = mapped(*arguments)
            return gradients, self._updater.optimizer.norm(gradients.params)

        arguments = sums, self._state.variables, self._state.loss_scale
        return self._tracer.program(reduce, arguments, (out, P()), carried=sums)

    def _trace_updates(
        self, gradients: Gradients, norm: jax.ShapeDtypeStruct
    ) -> dict[str, Program]:
        params = trees.flatten(self._state.variables.params)
        names = [_update_name(key, chunk) for key, chunk in self._chunks.items()]
        layer = abstract(self._tracer.mesh, (), jnp.int32)
        programs = {}
        for place, (key, chunk) in enumerate(self._chunks.items()):
            name = names[place]
            if name in programs:
                continue
            calls = names.count(name)
            old = chunk.select(params), self._chunks.abstract[key]
            programs[name] = self._tracer.program(
                functools.partial(self._update, chunk),
                (old, chunk.select(gradients.params), (norm, norm), layer),
                shardings(old),
                calls=calls,
                carried=(gradients, self._most_on_device(place, calls)),
                moments=self._chunks.abstract[key] if self._chunks.offloaded else (),
            )
        return programs

    def _most_on_device(self, first: int, count: int) -> Any:
        """Returns the largest set of offloaded chunks on a device while these are updated."""
        if not self._chunks.offloaded:
            return ()
        moments = [self._chunks.abstract[key] for key in self._chunks]
        starts = range(max(0, first - ON_DEVICE + 1), first + count)
        return max((moments[start : start + ON_DEVICE] for start in starts), key=_size)

    def _update(
        self,
        chunk: Chunk,
        old: tuple[Flat, Any],
        gradients: Flat,
        loss_and_norm: tuple[jax.Array, jax.Array],
        layer: jax.Array,
        controls: Controls,
    ) -> tuple[Flat, Any]:
        """Returns a chunk's new parameters and moments. Of a stack, only `layer` changes."""
        whole, moments = old
        loss, norm = loss_and_norm
        is_layer = chunk.layer is not None
        params = whole
        if is_layer:
            params, gradients = rows_of((whole, gradients), layer, 1)
        only = layer if is_layer else None
        new, new_moments = self._updater.optimizer.update_group(
            chunk.group, gradients, moments, params, controls.rates, norm, only
        )
        new = self._updater.keep_split(new)
        new, moments = if_finite(loss, norm, (new, new_moments), (params, moments))
        if is_layer:
            new = {
                k: lax.dynamic_update_slice_in_dim(whole[k], x, layer, 0) for k, x in new.items()
            }
        return new, moments

    def _trace_finish(self, gradients: Gradients, norm: jax.ShapeDtypeStruct) -> Program:
        def finish(
            state: TrainState, gradients: Gradients, norm: jax.Array, controls: Controls
        ) -> tuple[TrainState, Metrics]:
            return self._updater.conclude(state, {}, {}, gradients, norm, controls)

        state = self._state._replace(optimizer={})
        arguments = state, gradients._replace(params={}), norm
        return self._tracer.program(finish, arguments, (shardings(state), P()), carried=gradients)


def _replicated(x: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Sends `x` to this host's devices. `device_put` would first compare it with all hosts'."""
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: x)


def _update_name(key: str, chunk: Chunk) -> str:
    """Returns the name of the program that updates a chunk. The layers of a group share one."""
    return f"update {key if chunk.layer is None else chunk.group}"


def _size(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
