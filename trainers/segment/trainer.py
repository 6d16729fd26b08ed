"""DeepLabv3: cross-entropy over the labelled pixels of the global batch, with BatchNorm."""

import itertools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, checked, choice, limits, size
from jaxmem.data import Source, open_source, register_source
from jaxmem.errors import UserError
from jaxmem.models import init_at_once, recomputed
from jaxmem.trainer import Batch, Context, Loss, Mean, Trainer, Variables

from . import resnet
from .deeplab import NORMS, DeepLab, Head, Mode, ResNet, upsampled
from .ops import IGNORED

# isort: split
from . import evaluator  # noqa: F401  It registers.

KEYS = {
    "model": {
        "num_classes": Number(21, low=2, high=IGNORED + 1),
        "norm": choice(*NORMS),
        "image": {"res": None},
        "backbone": {
            "depths": (3, 4, 23, 3),
            "width": size(64, limits.WIDTH),
            "output_stride": Number(8, low=4),
        },
        "head": {
            "width": size(256, limits.WIDTH),
            "rates": (12, 24, 36),
            "dropout": Number(0.5, high=1),
        },
    }
}


@register_source("digit_scenes")
def _digit_scenes(data: dict[str, Any]) -> Source:
    import tensorflow_datasets as tfds  # It takes seconds, which other data need not wait for.

    if "digit_scenes" not in tfds.list_builders(with_community_datasets=False):
        from . import digit_scenes  # noqa: F401  It tells TFDS of its data set.
    return open_source(data | {"name": "digit_scenes:1.0.0"})


def _network(config: ConfigDict, ctx: Context) -> DeepLab:
    model = config.model
    training = ctx.keys is not None
    mode = Mode(model_keys.compute(config), model.norm, ctx.axis_name, training)
    return DeepLab(ResNet(mode, **model.backbone), Head(mode, model.num_classes, **model.head))


def build(config: ConfigDict) -> Trainer:
    model = config.model
    sides = model_keys.resolution(model, 513)
    for depth in model.backbone.depths:
        checked("model.backbone.depths", depth, size(1, limits.DEPTH))
    for rate in model.head.rates:
        checked("model.head.rates", rate, size(1, limits.DEPTH))
    stride = model.backbone.output_stride
    if stride not in (4, 8, 16, 32):
        raise UserError(f"model.backbone.output_stride is 4, 8, 16 or 32, not {stride}.")

    def init(key: jax.Array) -> Variables:
        image = jnp.zeros((1, *sides, 3))
        variables = init_at_once(_network(config, Context()), key, image, variance=1.0)
        return Variables(variables["params"], variables["batch_stats"], frozen={})

    def forward(variables: Variables, batch: Batch, ctx: Context) -> Any:
        """Returns the logits, and the new running statistics."""
        return _network(config, ctx).apply(
            {"params": variables.params, "batch_stats": variables.state},
            batch["image"].astype(config.dtype),
            ctx.keys,
            mutable="batch_stats",
        )

    @recomputed
    def scores(logits: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the summed cross-entropy, and the number of right pixels."""
        logits = upsampled(logits, sides)
        # An ignored pixel is of no class.
        one_hot = mask[:, None] == jnp.arange(model.num_classes)[:, None, None]
        entropy = -jnp.where(one_hot, jax.nn.log_softmax(logits, axis=1), 0).sum()
        return entropy, (logits.argmax(1) == mask).sum()

    def loss(variables: Variables, outputs: Any, batch: Batch, ctx: Context) -> Loss:
        logits, updates = outputs
        entropy, right = scores(logits, batch["mask"])
        valid = (batch["mask"] != IGNORED).sum()
        metrics = {"pixel_accuracy": Mean(right, valid)}
        return Loss(Mean(entropy, valid), metrics, state=updates["batch_stats"])

    batches_checked = itertools.count()

    def check_batch(batch: Batch) -> None:
        highest = batch["mask"].max(where=batch["mask"] != IGNORED, initial=0)
        is_first = next(batches_checked) == 0
        if is_first and highest == 0:
            logging.getLogger("jaxmem").warning(
                "The first batch has no label but 0 and 255, which is ignored. If 255 is the "
                "foreground, give decode_mask remap={255: 1}, as segment_deeplabv3.py:binary does."
            )
        if highest >= model.num_classes:
            raise UserError(
                f"A mask has the label {highest}, but model.num_classes is {model.num_classes}. "
                f"With decode_mask({model.num_classes}) in input.pp, its file is named."
            )

    def classes(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        logits, _ = forward(variables, batch, ctx)
        return upsampled(logits, batch["image"].shape[1:3]).argmax(1).astype(jnp.uint8)

    return Trainer(
        example={
            "image": jax.ShapeDtypeStruct((*sides, 3), jnp.uint8),
            "mask": jax.ShapeDtypeStruct(sides, jnp.uint8),
        },
        init=init,
        forward=forward,
        loss=loss,
        batch_statistics=True,
        heads="head/.*",
        load_pretrained=resnet.load,
        check_batch=check_batch,
        predict={"mask": classes},
    )
