"""A trainer's loss on other data, without gradients and without a change of state."""

import dataclasses
import functools
import logging
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.runtime import compiling
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program, reads_arguments
from jaxmem.step.sharding import abstract
from jaxmem.trainer import AXIS, Batch, Context, Loss, Mean, Variables
from jaxmem.trees import Tree

_Finish = Callable[[Batch], Batch]
_OWN_AXIS = "example"
_ABOUT_KEYS = re.compile(r"\bNone|(?i:\bkeys?\b|rng)|at least one argument containing an array")
"""What Python, JAX and Flax say when None is used as random keys. The last is `jax.vmap`'s."""


class Piece(NamedTuple):
    """What one pass takes. The leading `count` rows of `batch` are the examples from `first` on."""

    batch: Batch
    first: int
    count: int  # type: ignore[assignment]


class Scorer:
    """Gives each example to the trainer alone, so that neither padding nor the split can matter.

    Only a loss that couples examples sees several. Their outputs wait on the host until all are
    made, and the loss then gets them at once, as if on a single device. Of the examples themselves,
    only the entries that it reads are kept.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._trainer = step, step.trainer
        jit = functools.partial(
            jax.jit, out_shardings=NamedSharding(step.mesh, P()), keep_unused=True
        )
        self._totals = jit(self._add_examples, static_argnames="finish")
        self._outputs = jit(self._each_example, static_argnames="finish")
        self._coupled = jit(self._score_together, static_argnames=("count", "finish"))
        self._whole = jit(lambda entries: entries)

    def __call__(
        self, variables: Variables, pieces: Iterable[Piece], finish: _Finish
    ) -> dict[str, Mean]:
        """Returns the sums over consecutive pieces, in NumPy. A device holds one at a time."""
        if self._trainer.couples_examples:
            return self._together(variables, pieces, finish)
        totals = [jax.device_get(self._totals(variables, *piece, finish)) for piece in pieces]
        return add_up(totals)

    def programs(
        self, variables: Variables, piece: Batch, count: int, finish: _Finish
    ) -> list[Program]:
        """Traces all that a call runs for `count` examples, from the shapes of one piece."""
        if not self._trainer.couples_examples:
            traced = self._totals.trace(variables, piece, 0, 0, finish)
            return [Program(traced, (variables, piece), inputs=piece)]
        traced = self._outputs.trace(variables, piece, 0, finish)
        kept = self._read_by_loss(variables, piece, traced.out_info, finish)
        rows = self._described((kept, traced.out_info), count)
        together = self._coupled.trace(*rows, variables, 0, count, finish)
        return [
            Program(traced, (variables, piece), inputs=piece),
            Program(together, (rows, variables)),
        ]

    def _together(
        self, variables: Variables, pieces: Iterable[Piece], finish: _Finish
    ) -> dict[str, Mean]:
        parts: list[tuple[Batch, Any]] = []
        start, total = 0, 0
        for batch, first, count in pieces:
            outputs = self._outputs(variables, batch, first, finish)
            if not parts:
                start = first
                names = list(self._read_by_loss(variables, batch, outputs, finish))
            kept = self._whole({name: batch[name] for name in names})
            parts.append(_leading(jax.device_get((kept, outputs)), count))
            total += count
        rows = jax.tree.map(self._joined, *parts)
        return jax.device_get(self._coupled(*rows, variables, start, total, finish))

    def _joined(self, *parts: np.ndarray) -> jax.Array:
        """Puts the rows of all passes on the devices, with the padding that splits them evenly."""
        missing = -sum(map(len, parts)) % self._step.mesh.size
        rows = np.concatenate([*parts, parts[-1][-1:].repeat(missing, axis=0)])
        split = NamedSharding(self._step.mesh, P(AXIS))
        return jax.make_array_from_callback(rows.shape, split, rows.__getitem__)

    def _described(self, rows: Any, count: int) -> Any:
        """Returns the shapes of `count` such rows, as `_joined` would give them."""
        padded = count + -count % self._step.mesh.size
        return jax.tree.map(
            lambda x: abstract(self._step.mesh, (padded, *x.shape[1:]), x.dtype, P(AXIS)), rows
        )

    def _read_by_loss(
        self, variables: Variables, piece: Batch, outputs: Any, finish: _Finish
    ) -> Batch:
        """Returns the entries of a piece that a coupled loss depends on, such as identities."""
        count = self._step.config.input.batch_size
        rows = self._described((piece, outputs), count)
        is_read = reads_arguments(self._coupled.trace(*rows, variables, 0, count, finish))
        return {name: piece[name] for place, name in enumerate(sorted(piece)) if is_read[place]}

    def _keys(self, first: int, count: int) -> jax.Array:
        stream = jax.random.fold_in(jax.random.key(self._step.config.seed), 2)
        return jax.vmap(jax.random.fold_in, (None, 0))(stream, first + jnp.arange(count))

    def _each_example(self, variables: Variables, batch: Batch, first: int, finish: _Finish) -> Any:
        """Returns each example's means, or its outputs if the loss couples examples."""
        trainer, differentiator = self._trainer, self._step.differentiator

        def local(variables: Variables, batch: Batch, keys: jax.Array) -> Any:
            seen, shared = differentiator.for_trainer(variables)

            def one(example: Batch, keys: jax.Array | None) -> Any:
                ctx = dataclasses.replace(shared, keys=keys, axis_name=_OWN_AXIS)
                outputs = trainer.forward(seen, example, ctx)
                if trainer.couples_examples:
                    return jax.tree.map(lambda x: x[0], outputs)
                return _means(trainer.loss(seen, outputs, example, ctx))

            examples = jax.tree.map(lambda x: x[:, None], (finish(batch), keys))
            # JAX cannot vmap cuDNN's attention unless every operand is mapped, as learned queries
            # are not.
            with compiling.tracing_for(self._step.tracer.chip._replace(capability=())):
                return jax.vmap(functools.partial(_alone, one, _OWN_AXIS))(*examples)

        mapped = self._step.tracer.shard_map(
            local, (differentiator.specs, P(AXIS), P(AXIS)), P(AXIS)
        )
        return mapped(variables, batch, self._keys(first, len(jax.tree.leaves(batch)[0])))

    def _add_examples(
        self, variables: Variables, batch: Batch, first: int, count: int, finish: _Finish
    ) -> dict[str, Mean]:
        def total(rows: jax.Array) -> jax.Array:
            is_example = jnp.arange(len(rows)) < count
            return jnp.moveaxis(rows, 0, -1).sum(axis=-1, where=is_example)

        return jax.tree.map(total, self._each_example(variables, batch, first, finish))

    def _score_together(
        self,
        kept: Batch,
        outputs: Any,
        variables: Variables,
        first: int,
        count: int,
        finish: _Finish,
    ) -> dict[str, Mean]:
        kept, outputs = _leading((kept, outputs), count)
        unread = {
            name: jnp.zeros((count, *x.shape[1:]), x.dtype)
            for name, x in self._step.batches.whole.items()
        }

        def whole(batch: Batch, keys: jax.Array | None) -> dict[str, Mean]:
            return _means(self._trainer.loss(variables, outputs, batch, Context(keys, AXIS)))

        means = _alone(whole, AXIS, finish(unread | kept), self._keys(first, count))
        return jax.tree.map(lambda x: x * count, means)


def add_up(parts: list[dict[str, Mean]]) -> dict[str, Mean]:
    """Adds the sums and the weights of several results, on the host and in float64."""
    return jax.tree.map(lambda *x: np.sum(x, axis=0, dtype=np.float64), *parts)


def _leading(rows: Tree | tuple[Any, ...], count: int) -> Any:
    return jax.tree.map(lambda x: x[:count], rows)


def _means(loss: Loss) -> dict[str, Mean]:
    return jax.tree.map(jnp.float32, {"training_loss": loss.value, **loss.metrics})


def _alone(function: Callable[..., Any], axis_name: str, batch: Batch, keys: jax.Array) -> Any:
    """Calls `function` under an axis of size one, and without keys if it can do without.

    Having none switches off dropout and batch statistics. An objective that is random needs them.
    """

    def call(keys: jax.Array | None) -> Any:
        bound = functools.partial(function, batch, keys)
        return jax.tree.map(lambda x: x[0], jax.vmap(bound, axis_name=axis_name, axis_size=1)())

    try:
        return call(None)
    except Exception as error:
        if not _is_for_want_of_keys(error):
            raise
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    result = call(keys)
    _say_keys_are_given(reason)
    return result


def _is_for_want_of_keys(error: Exception) -> bool:
    """Whether the trainer used `ctx.keys` although it was None, as opposed to having a bug."""
    if isinstance(error, NameError | LookupError):
        return False
    text = str(error)
    if isinstance(error, AssertionError):  # It may have no message.
        text += f" {traceback.extract_tb(error.__traceback__)[-1].line}"
    return bool(_ABOUT_KEYS.search(text))


@functools.cache
def _say_keys_are_given(reason: str) -> None:
    logging.getLogger(__name__).info(
        "Evaluating the loss with a fixed key for each example, since the trainer needs ctx.keys "
        "(%.120s).",
        reason,
    )
