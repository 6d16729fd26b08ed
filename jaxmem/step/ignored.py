"""Finds the levers that a user's trainer is handed and does not honour.

A lever is ignored if the trainer's loss and gradient trace to the same program at its other values.
"""

import functools
import logging
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config import levers
from jaxmem.config.defaults import ENGINE_KEYS, trainer_levers
from jaxmem.config.keys import Choice, Lever, Situation
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.step import batches, settings
from jaxmem.step.builder import Step
from jaxmem.trainer import AXIS, Batch, Context, Variables

_OFFLOAD = "memory.offload"
_REMEDIES = {
    "dtype": "Cast its inputs and weights to config.dtype.",
    "memory.remat": "Wrap its layers in jax.checkpoint, or run them with jaxmem.models.run_stack.",
    "memory.attention": "Compute attention with jaxmem.models.attend.",
    _OFFLOAD: "Run its layers with jaxmem.models.run_stack.",
}
"""The shared levers that only a model can honour. The engine serves the others."""


def notes(step: Step) -> list[str]:
    """Returns a sentence for each lever that is pulled, but changes nothing that the trainer does.

    It traces the model once or more for each pulled lever, so the shipped trainers are spared.
    """
    config = step.config
    if config.trainer in plugins.shipped_trainers():
        return []
    own_program = functools.cache(lambda: _program(step, config))
    found = []
    for key, value, others in _pulled(step):
        try:
            programs = _other_programs(step, key, others)
            is_ignored = next(programs, None) == own_program()
            is_ignored = is_ignored and all(other == own_program() for other in programs)
        except Exception as error:  # A trainer that fails at another value has noticed the lever.
            logging.getLogger(__name__).debug("Cannot compare values of %s: %r", key, error)
            continue
        if is_ignored:
            remedy = _REMEDIES.get(key, f"Check that it reads config.{key}.")
            found.append(
                f"{key}={value} has no effect: the trainer ignores it, and computes the same as "
                f"with {key}={others[0]}. {remedy}"
            )
    return found


def _pulled(step: Step) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yields the key, the value and other values of each lever that is the trainer's to honour."""
    config, platform = step.config, step.mesh.devices[0].platform
    values, shared = trees.flatten(plain(config), "."), levers.among(ENGINE_KEYS)
    run = Situation(config, step.mesh.size, platform, step.trainer.batch_statistics)
    for key, lever in trainer_levers(config.trainer).items():
        if key in shared and key not in _REMEDIES:
            continue
        if key == _OFFLOAD:
            if "activations" in step.offloaded and platform != "cpu":
                yield key, "activations", ["none"]
            continue
        plainest = shared.get(key, lever).values.default
        has_no_use = lever.ladder and not lever.ladder(run)  # Like a collective on one device.
        if values[key] != plainest and not has_no_use:
            yield key, values[key], _others(lever, values[key], plainest)


def _others(lever: Lever, value: Any, plainest: Any) -> list[Any]:
    """One other value is not enough: `auto` may stand for the very one that was given."""
    choices = lever.values.values if isinstance(lever.values, Choice) else ()
    return [x for x in dict.fromkeys([plainest, *choices]) if x != value]


def _other_programs(step: Step, key: str, values: list[Any]) -> Iterator[str]:
    for value in values:
        try:
            yield _program(step, override(step.config, {key: value}))
        except UserError:  # That value cannot serve this run.
            continue


def _program(step: Step, config: ConfigDict) -> str:
    """Returns the text of the trainer's loss and gradient on one micro-batch."""
    trainer = settings.build_trainer(config)
    settings.check(config, trainer, step.mesh.size, step.mesh.devices[0].platform)
    rows = step.config.input.batch_size // step.differentiator.passes

    def gradient(variables: Variables, batch: Batch) -> Any:
        batch = step.pipeline.device(batch)
        keys = jax.random.split(jax.random.key(0), rows // step.mesh.size)
        previous = {name: x[:1] for name, x in batch.items()} if trainer.sees_previous else None
        ctx = Context(keys, AXIS, previous=previous)

        def objective(params: trees.Tree) -> jax.Array:
            seen = variables._replace(params=params)
            return trainer.loss(seen, trainer.forward(seen, batch, ctx), batch, ctx).value.total

        return jax.grad(objective, allow_int=True)(variables.params)

    variables = Variables(*jax.eval_shape(lambda: trainer.init(jax.random.key(0))))
    batch = batches.shapes(trainer.example, rows, step.pipeline, step.mesh)
    traced = jax.make_jaxpr(step.tracer.shard_map(gradient, (P(), P(AXIS)), P()))(variables, batch)
    return re.sub(r"0x[0-9a-f]+", "", str(traced))  # Functions print with their addresses.
