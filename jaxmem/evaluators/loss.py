"""The trainer's own loss and metrics, on other data."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators.base import Evaluator, Model, Options, pass_size
from jaxmem.evaluators.feed import Feed
from jaxmem.evaluators.labels import open_labelled
from jaxmem.evaluators.passes import LossPass
from jaxmem.evaluators.registry import register
from jaxmem.step.scoring import Piece, add_up
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import Batch, Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """`pp` defaults to `input.pp`. A loss that couples examples depends on `batch_size`."""

    pp: str = ""


def _loss_pass(
    options: LossOptions, config: Mapping[str, Any], mesh: Mesh, trainer: Trainer
) -> LossPass:
    """Returns the sizes to score at. A coupled loss sees a whole batch, made a piece at a time."""
    rows = batch_size = options.pass_size(config, mesh)
    if trainer.couples_examples:
        batch_size = options.batch_size or config["input"]["batch_size"]
        rows = min(batch_size, pass_size(0, config, mesh))
    return LossPass(batch_size, trainer.example, rows, options.pp or config["input"]["pp"])


@register("loss", options=LossOptions, passes=lambda *given: [_loss_pass(*given)])
def build(name: str, options: LossOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of the mean loss, and of the metrics that training logs with it."""
    own_config = ConfigDict(config)
    if options.data.get("negative_key"):  # The trainer reads these examples as it does its own.
        own_config = override(own_config, {"input.data.negative_key": options.data["negative_key"]})
    trainer = build_trainer(own_config)
    prefix = options.metric_prefix("", name) or f"{name}/"
    sizes = _loss_pass(options, config, mesh, trainer)

    def extras(places: list[int]) -> Batch:
        """Returns what `extend_batch` adds. Example i gets what the first one of step i would."""
        if not trainer.extend_batch:
            return {}
        drawn = [trainer.extend_batch(config["seed"], i, np.array([0])) for i in places]
        return jax.tree.map(lambda *x: np.concatenate(x), *drawn)

    def complete(batch: Batch, places: list[int]) -> Batch:
        batch = batch | extras(places)
        for key, wanted in trainer.example.items():
            shape = batch[key].shape[1:]
            if shape != wanted.shape:
                raise UserError(f"pp gives {key!r} the shape {shape}, not {wanted.shape}.")
        if trainer.check_batch:
            _quietly(trainer.check_batch, batch)
        return {key: batch[key] for key in trainer.example}

    keys = sorted(trainer.example.keys() - extras([0]).keys())
    source = open_labelled(options.data, sizes.pp, config)
    pipeline = parse_pp(sizes.pp, trainer.extend_example)
    feed = Feed(source, pipeline, keys, sizes.rows, mesh, screen_pp=True)
    feed.batch_at(0, complete)  # A mistake shows now.

    def pieces(start: int) -> Iterator[Piece]:
        """Yields the pieces of the batch that starts at that example."""
        end = min(start + sizes.batch_size, feed.count)
        for first in range(start, end, feed.batch_size):
            yield Piece(feed.batch_at(first, complete), first, min(feed.batch_size, end - first))

    def evaluate(model: Model) -> dict[str, float]:
        assert model.score
        starts = range(0, feed.count, sizes.batch_size)
        sums = add_up([model.score(pieces(start), feed.finish) for start in starts])
        means = {key: x.total / np.where(x.weight > 0, x.weight, 1) for key, x in sums.items()}
        metrics = trainer.finish_metrics(jax.tree.map(jnp.float32, means))
        metrics["loss"] = metrics.pop("training_loss")
        return {prefix + key: float(x) for key, x in metrics.items()}

    return evaluate


def _quietly(check: Callable[[Batch], None], batch: Batch) -> None:
    """Runs the check without its warnings, which are about training and which padding sets off."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        check(batch)
    finally:
        logging.disable(before)
