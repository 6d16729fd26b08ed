"""big_vision's `classification` evaluator: top-1 precision, and the loss."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.data import parse_pp
from jaxmem.errors import UserError, unknown
from jaxmem.evaluators import (
    Evaluator,
    Feed,
    Model,
    Options,
    open_labelled,
    register_evaluator,
    to_host,
)
from jaxmem.trainer import Batch

from . import classes
from .objectives import LOSSES


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassificationOptions(Options):
    """Options of classification.

    Attributes:
        loss_name: By default, the run's.
        label_key: The entry with the labels: by default "labels" if `pp` makes it, else "label".
    """

    loss_name: str = ""
    label_key: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_name not in (*LOSSES, ""):
            raise unknown("loss_name", self.loss_name, LOSSES)


@register_evaluator("classification", options=ClassificationOptions, needs=["logits"])
def build(
    name: str, options: ClassificationOptions, config: Mapping[str, Any], mesh: Mesh
) -> Evaluator:
    """Returns the evaluator. An example without labels does not count. Of several, any is right."""
    source = open_labelled(options.data, options.pp, config)
    count = classes.count(config)
    pipeline = parse_pp(options.pp)
    size = options.pass_size(config, mesh)
    key = options.label_key or classes.label_key(options.pp)
    images = Feed(source, pipeline, ["image"], size, mesh)
    labels = Feed(source, pipeline.only(key), [key], size, mesh)
    loss_name = options.loss_name or str(config.get("loss"))
    loss = jax.jit(LOSSES.get(loss_name, LOSSES["softmax_xent"]))

    def rows(batch: Batch, number: int) -> np.ndarray:
        """Returns a row for each label of a batch, and none for its padding."""
        given = to_host(batch[key], mesh)[: labels.count - number * labels.batch_size]
        if given.ndim == 1 and np.isin(given, range(count)).all():
            return (given[:, None] == np.arange(count)).astype(np.float32)
        if given.shape[1:] != (count,):
            raise UserError(
                f"Each label must be a number from 0 to {count - 1}, or a row of {count}. "
                f"These have the shape {given.shape[1:]}, and run from {given.min()} to "
                f"{given.max()}. Check the split and num_classes."
            )
        return given

    # Reading them all now also shows a wrong label before the first step.
    has_label = [rows(batch, number).any() for number, batch in enumerate(labels)]
    if not any(has_label):
        raise UserError("No example has a label. Check the split.")

    def evaluate(model: Model) -> dict[str, float]:
        totals = np.zeros(3)
        for number, (image, batch) in enumerate(zip(images, labels, strict=True)):
            y = rows(batch, number)
            logits = to_host(model.predict("logits", image, images.finish), mesh)[: len(y)]
            logits = logits.astype(np.float32)
            right = y[np.arange(len(y)), logits.argmax(axis=1)]
            right = np.where(np.isnan(logits).any(axis=1), 0, right)  # Their argmax is no answer.
            totals += np.stack([right, loss(logits, y), np.ones(len(y))]) @ y.max(axis=1)
        total_right, total_loss, counted = totals
        prefix = options.prefix or f"{name}/"
        return {f"{prefix}prec@1": total_right / counted, f"{prefix}loss": total_loss / counted}

    return evaluate
