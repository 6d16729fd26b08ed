"""A user's own trainer and config: names a strip's first digit, weighted by its second token."""

import jax
import jax.numpy as jnp
import optax

from jaxmem.config import base_config
from jaxmem.config.defaults import Number
from jaxmem.models.layers import dropout
from jaxmem.trainer import Loss, Mean, Trainer, Variables

KEYS = {"model": {"classes": Number(16, low=1), "dropout": Number(0.0, high=1)}}


def get_config():
    config = base_config(trainer=__file__)
    config.input.batch_size = 16
    config.input.data.name = "digit_strips"
    config.input.pp = 'decode|value_range(-1,1)|tokenize(4,"digits")|keep("image","labels")'
    config.total_steps = 6
    config.log_training_steps = 1
    config.lr = 0.01
    config.schedule = dict(decay_type="cosine", warmup_steps=1)
    return config


def build(config):
    def init(key):
        kernel = 0.01 * jax.random.uniform(key, (8 * 24 * 3, config.model.classes))
        params = {"head": {"kernel": kernel, "bias": jnp.zeros(config.model.classes)}}
        return Variables(params, state={"pixel_mean": jnp.zeros(())}, frozen={"gain": jnp.ones(())})

    def forward(variables, batch, ctx):
        x = batch["image"].reshape(len(batch["image"]), -1) * variables.frozen["gain"]
        head = variables.params["head"]
        return dropout(x, config.model.dropout, ctx.keys) @ head["kernel"] + head["bias"]

    def loss(variables, logits, batch, ctx):
        target, weight = batch["labels"][:, 0], batch["labels"][:, 1]
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, target)
        return Loss(
            Mean((weight * errors).sum(), weight.sum()),
            metrics={"accuracy": Mean((logits.argmax(1) == target).sum(), len(target))},
            state={"pixel_mean": batch["image"].mean()},
        )

    example = {
        "image": jax.ShapeDtypeStruct((8, 24, 3), jnp.uint8),
        "labels": jax.ShapeDtypeStruct((4,), jnp.int32),
    }
    return Trainer(example=example, init=init, forward=forward, loss=loss)
