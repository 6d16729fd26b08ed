"""ViT classification, with big_vision's keys, losses and mixup."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, choice, limits, size
from jaxmem.errors import UserError
from jaxmem.models import STACKED
from jaxmem.trainer import Batch, Context, Loss, Mean, Trainer, Variables

from . import classes, hf_export, model_init, ported, released, vit
from .objectives import LOSSES

# isort: split
from . import evaluator  # noqa: F401  It registers.
from .peft_links import hf_links  # noqa: F401  It is a hook.

KEYS = {
    "model": vit.MODEL_KEYS,
    "num_classes": size(None, limits.VOCABULARY),
    "class_names": (),
    "loss": choice(*LOSSES),
    "init_head_bias": Number(0.0, low=-1e6),
    "mixup": {"p": Number(0.0)},
    "model_load": {"dont_load": ()},
}
MODEL_NAMES = ["vit"]
DESCRIBERS = dict.fromkeys(released.KNOWN, released.describe)

export_hf = hf_export.write
overrides_from_data = classes.from_data
translate_big_vision = ported.translate
check_big_vision = ported.unsupported


def build(config: ConfigDict) -> Trainer:
    model = vit.model_of(config)
    count = classes.count(config)
    if len(config.class_names) not in (0, count):
        raise UserError(f"class_names has {len(config.class_names)} names for {count} classes.")
    network = vit.classifier(config, model, count)
    label = classes.label_key(config.input.pp)
    labels_are_numbers = label == "label"  # Else each is a row, with an entry for each class.
    example = {"image": jax.ShapeDtypeStruct((*model_keys.resolution(model), 3), jnp.uint8)}
    if labels_are_numbers:
        example[label] = jax.ShapeDtypeStruct((), jnp.int32)
    else:
        example[label] = jax.ShapeDtypeStruct((count,), jnp.float32)
    if config.mixup.p:
        example["own_share"] = jax.ShapeDtypeStruct((), jnp.float32)

    def init(key: jax.Array) -> Variables:
        image = jnp.zeros((1, *example["image"].shape))
        return Variables(network.init(key, image)["params"], state={}, frozen={})

    def draw_share(seed: int, step: int, rows: np.ndarray) -> Batch:
        """All examples of a step keep the same share of themselves, which is at least half."""
        share = np.random.RandomState([seed, step]).beta(config.mixup.p, config.mixup.p)
        return {"own_share": np.full(len(rows), max(share, 1 - share), np.float32)}

    def mixed(read: Callable[[Batch], jax.Array], batch: Batch, ctx: Context) -> jax.Array:
        """Blends each example with the one before it in the global batch."""
        if ctx.previous is None:
            return read(batch)
        x = read(batch)
        share = batch["own_share"][0]
        return share * x + (1 - share) * jnp.concatenate([read(ctx.previous), x[:-1]])

    def targets(batch: Batch) -> jax.Array:
        return jax.nn.one_hot(batch[label], count) if labels_are_numbers else batch[label]

    def apply(network: vit.Classifier, variables: Variables, batch: Batch, ctx: Context) -> Any:
        image = mixed(lambda some: some["image"], batch, ctx).astype(config.dtype)
        return network.apply({"params": variables.params}, image, keys=ctx.keys, gather=ctx.gather)

    def forward(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        logits, _ = apply(network, variables, batch, ctx)
        return logits

    def features(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        """Returns what the head sees. It needs no head, which released weights may lack."""
        _, pre_logits = apply(network.clone(num_classes=0), variables, batch, ctx)
        return pre_logits

    def loss(variables: Variables, logits: jax.Array, batch: Batch, ctx: Context) -> Loss:
        losses = LOSSES[config.loss](logits, mixed(targets, batch, ctx))
        return Loss(Mean(losses.sum(), len(logits)))

    def check_labels(batch: Batch) -> None:
        labels = batch[label]
        wrong = labels[(labels < 0) | (labels >= count)]
        if len(wrong):
            raise UserError(
                f"An example has the label {wrong[0]}, but num_classes={count} takes 0 to "
                f"{count - 1}. A table's row without a label has -1."
            )

    return Trainer(
        example=example,
        init=init,
        forward=forward,
        loss=loss,
        sees_previous=bool(config.mixup.p),
        stacked=STACKED,
        layered=STACKED,
        uses_run_stack=True,
        heads="head/.*",
        load_pretrained=functools.partial(model_init.load, config, model),
        extend_batch=draw_share if config.mixup.p else None,
        check_batch=check_labels if labels_are_numbers else None,
        predict={"logits": forward, "image": features},
    )
