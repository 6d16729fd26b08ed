"""A trainer and its config in one file: a residual ConvNet that names handwritten digits.

    python -m jaxmem.train --config examples/convnet_trainer.py
    python -m jaxmem.plan --config examples/convnet_trainer.py --vary memory.microbatch=0,16

The file says what the model and the loss are. The engine adds the data, the optimizer,
micro-batches, sharding, offloading, checkpoints and plans.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from jaxmem.config import base_config
from jaxmem.trainer import Batch, Context, Loss, Mean, Trainer, Variables

KEYS = {"model": {"width": 32, "depth": 2, "classes": 10}}
"""This trainer's own config keys, with their defaults."""


def get_config() -> ConfigDict:
    config = base_config(trainer=__file__)
    config.input.batch_size = 64
    config.input.data.name = "digit_strips"
    config.input.pp = (
        'decode|central_crop(8)|copy("middle_digit","label")'
        '|value_range(-1,1)|keep("image","label")'
    )
    config.total_steps = 300
    config.lr = 3e-3
    config.schedule = dict(decay_type="cosine", warmup_percent=0.1)
    config.evals.test = dict(type="loss", data=dict(split="test"))
    return config


class Block(nn.Module):
    """Its norm sees one example at a time, so any split of the batch gives the same result."""

    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        y = nn.gelu(nn.Conv(width, (3, 3), dtype=self.dtype)(y))
        return x + nn.Conv(width, (3, 3), dtype=self.dtype)(y)


class ConvNet(nn.Module):
    width: int
    depth: int
    classes: int
    dtype: str
    remat: bool

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        block = nn.remat(Block) if self.remat else Block
        x = nn.Conv(self.width, (3, 3), strides=2, dtype=self.dtype, name="stem")(image)
        for number in range(self.depth):
            # With a name of its own, a block has the same parameters with remat and without.
            x = block(self.dtype, name=f"block_{number}")(x)
        return nn.Dense(self.classes, dtype=jnp.float32, name="head")(x.mean(axis=(1, 2)))


def build(config: ConfigDict) -> Trainer:
    # The engine cannot see inside a model, so these two levers are the trainer's to honour.
    model = ConvNet(**config.model, dtype=config.dtype, remat=config.memory.remat != "none")
    example = {
        "image": jax.ShapeDtypeStruct((8, 8, 3), jnp.uint8),
        "label": jax.ShapeDtypeStruct((), jnp.int32),
    }

    def init(key: jax.Array) -> Variables:
        image = jnp.zeros((1, *example["image"].shape))
        return Variables(params=model.init(key, image)["params"], state={}, frozen={})

    def forward(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        return jnp.asarray(model.apply({"params": variables.params}, batch["image"]))

    def loss(variables: Variables, logits: jax.Array, batch: Batch, ctx: Context) -> Loss:
        """Returns sums with their counts, which the engine adds up over the global batch."""
        labels = batch["label"]
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        right = logits.argmax(axis=1) == labels
        return Loss(Mean(errors.sum(), len(labels)), {"accuracy": Mean(right.sum(), len(labels))})

    return Trainer(example=example, init=init, forward=forward, loss=loss)
