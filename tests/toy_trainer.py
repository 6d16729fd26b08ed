"""A user's own trainer and config: names a strip's first digit, weighted by its second token."""

import jax
import jax.numpy as jnp
import optax

from jaxmem.config import base_config
from jaxmem.trainer import Loss, Mean, Trainer, Variables

KEYS = {"model": {"classes": 16, "dropout": 0.0}}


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
        head, kept = variables.params["head"], 1 - config.model.dropout
        if kept < 1 and ctx.keys is not None:  # Each example's mask comes from its own key.
            x *= jax.vmap(lambda key: jax.random.bernoulli(key, kept, x.shape[1:]))(ctx.keys) / kept
        return x @ head["kernel"] + head["bias"]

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
