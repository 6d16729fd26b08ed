"""The record of pure functions that a trainer file's `build(config)` returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem.trees import Tree

__all__ = ["AXIS", "Batch", "Clock", "Context", "Loss", "Mean", "Sum", "Trainer", "Variables"]

Batch = dict[str, Any]
AXIS = "data"
"""The one mesh axis. It splits the batch."""


class Variables(NamedTuple):
    """A model's arrays, each a nested dict. All are step arguments, so plans count them.

    Attributes:
        params: Trained, unless `config.schedule` freezes them.
        state: Changed without gradients: batch statistics, EMA copies.
        frozen: Never changed: a teacher.
    """

    params: Tree
    state: Tree
    frozen: Tree


class Mean(NamedTuple):
    """A sum and its weight. The engine adds up both over the global batch, then divides."""

    total: jax.Array
    weight: jax.Array | float = 1.0


class Sum(NamedTuple):
    """An amount that the engine adds up over the global batch, and then to an entry of state."""

    total: jax.Array | float


class Loss(NamedTuple):
    """What `Trainer.loss` returns.

    Attributes:
        value: The objective. A loss that is already the global batch's has weight 1.
        metrics: Logged beside it.
        state: Changes to some entries of `Variables.state`. A `Mean` replaces its entry, unless
            its weight is 0, and a `Sum` is added to it. A bare array is a `Mean` of weight 1: right
            for a plain average over the examples, or a value that all pieces of the batch share.
    """

    value: Mean
    metrics: Mapping[str, Mean] = {}
    state: Mapping[str, Any] = {}


class Clock(NamedTuple):
    """How far the run is: updates done before this one, and their share of all updates."""

    step: jax.Array
    progress: jax.Array


@dataclasses.dataclass(frozen=True)
class Context:
    """What the engine hands to a trainer's functions.

    Attributes:
        keys: One random key for each example, or None outside training. Draw all randomness
            from these, example by example, and it will not depend on how the batch is split.
        axis_name: The mesh axis, for collectives.
        gather: Makes one layer's variables whole. None unless they are sharded.
        previous: With `Trainer.sees_previous`, in training: the one example that comes before
            these in the global batch, whose last comes before its first.
    """

    keys: jax.Array | None = None
    axis_name: str | None = None
    gather: Callable[[Tree], Tree] | None = None
    previous: Batch | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """A method. Its functions see one device's examples, or one micro-batch of them.

    Attributes:
        example: Shape and dtype of each entry of one example, as the host delivers it.
        init: Makes the variables from a random key.
        forward: Returns any tree of arrays. With `couples_examples`, each array has one row
            for each example.
        loss: Scores the outputs of `forward`.
        couples_examples: Whether `loss` needs the outputs of the whole device batch at once.
        sees_previous: Whether it needs `Context.previous`, as mixup does.
        batch_statistics: Whether `forward` mixes examples, which rules out micro-batching.
        stacked: Regex for the variables that hold all layers along a leading depth axis.
        layered: Regex for the variables that the model passes through `Context.gather` itself,
            a layer at a time. All others arrive whole.
        uses_run_stack: Whether only `jaxmem.models.run_stack` reads the stacked parameters. Their
            gradients are then added up in place, and frozen lower layers get no backward pass.
        heads: Regex for the parameters that pretrained weights do not give, so that LoRA trains
            them whole.
        after_update: Runs after the optimizer, on global arrays: clamps, EMA updates.
        finish_metrics: Turns the global batch's means into the scalars to log.
        load_pretrained: Runs on the host. It gets the variables' shapes and `config.model_init`,
            and puts NumPy arrays in the place of those that should not start from `init`.
        load_teacher: Does the same for the shapes of `frozen["teacher"]`, whenever a run starts.
        without_init: What is amiss if there is no `model_init`, for a warning.
        extend_batch: Runs on the host. From (seed, step, places in the global batch), it makes
            the entries of `example` that do not come from the data.
        extend_example: Runs in the loader, and is pickled for its workers. From an example as it
            is stored and as `input.pp` left it, it makes further entries, such as an identity.
            A third parameter named `rng` gets the example's NumPy generator.
        check_batch: Runs on the host, and raises `UserError` for data that the model cannot take.
        predict: Functions for evaluators, by name. Each returns one row for each example.
    """

    example: Mapping[str, jax.ShapeDtypeStruct]
    init: Callable[[jax.Array], Variables]
    forward: Callable[[Variables, Batch, Context], Any]
    loss: Callable[[Variables, Any, Batch, Context], Loss]
    couples_examples: bool = False
    sees_previous: bool = False
    batch_statistics: bool = False
    stacked: str = ""
    layered: str = ""
    uses_run_stack: bool = False
    heads: str = ""
    after_update: Callable[[Variables, Clock], Variables] | None = None
    finish_metrics: Callable[[Mapping[str, jax.Array]], dict[str, jax.Array]] = dict
    load_pretrained: Callable[[Variables, Any], Variables] | None = None
    load_teacher: Callable[[Tree], Tree] | None = None
    without_init: str = ""
    extend_batch: Callable[[int, int, np.ndarray], Batch] | None = None
    extend_example: Callable[..., Batch] | None = None
    check_batch: Callable[[Batch], None] | None = None
    predict: Mapping[str, Callable[[Variables, Batch, Context], Any]] = dataclasses.field(
        default_factory=dict
    )
