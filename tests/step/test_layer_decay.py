"""`lr_layer_decay`, against BEiT's rule on layers that are not stacked."""

import re

import jax
import numpy as np
import pytest
from support import TOY, assert_trees_close, tiny_classify, tiny_config, tiny_ijepa, train_steps

from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.weights import names

BELOW = {"embedding", "pos_embedding", "Embed_0", "cls", "cls_pos_embedding", "pre_norm"}
BELOW |= {"registers", "mask_token"}
SGD = {"optax_name": "identity", "optax": {}, "lr": 0.1, "grad_clip_norm": 0, "wd": 0}
TWO_DEPTHS = {"model.form": "clip", "model.image.depth": 3, "model.text.depth": 2}
TWO_DEPTHS |= {"model.image.pool_type": "tok", "model.image.registers": 1}


def beit(name, all_names, decay):
    """BEiT gives the embeddings the id 0, block i the id i + 1, and the rest the last id."""
    tower = re.match(r"(img/|txt/|encoder/|predictor/)?", name)[0]
    blocks = (re.search(r"encoderblock_(\d+)", x) for x in all_names if x.startswith(tower))
    last = max((int(x[1]) + 2 for x in blocks if x), default=0)
    block = re.search(r"encoderblock_(\d+)", name)
    if block:
        return decay ** (last - int(block[1]) - 1)
    return decay**last if BELOW & set(name.split("/")) else 1


def moves(config):
    """Returns how far each layer's parameters fall from 1, for gradients of 1."""
    step = Step(config, jax.devices()[:1])
    optimizer = step.optimizer
    shapes = trees.flatten(step.state.variables.params)
    ones = {name: np.ones(shapes[name].shape, np.float32) for name in optimizer.trained}
    rates = np.ones(optimizer.rate_count, np.float32)
    new, _, _ = jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x, rates))(ones)
    return names.unstack({name: 1 - np.asarray(x) for name, x in new.items()})


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (tiny_config, TWO_DEPTHS),
        pytest.param(tiny_config, TWO_DEPTHS | {"lora.rank": 2}, marks=pytest.mark.full),
        pytest.param(tiny_classify, {"model.depth": 3}, marks=pytest.mark.full),
        pytest.param(tiny_ijepa, {"reference_batch_size": 0}, marks=pytest.mark.full),
    ],
)
def test_each_tower_follows_beits_rule(make, keys):
    found = moves(make(SGD | keys | {"lr_layer_decay": 0.5, "lr_mults": [(".*/kernel", 3)]}))
    for name, x in found.items():
        lr = 0.3 if name.endswith("/kernel") else 0.1
        np.testing.assert_allclose(x, lr * beit(name, found, 0.5), rtol=1e-4, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize(("mode", "decayed"), [("big_vision", 0.01), ("adamw", 0.01 * 0.025)])
def test_the_weight_decay_follows_the_rate_only_as_in_adamw(mode, decayed):
    found = moves(tiny_config(SGD | {"lr_layer_decay": 0.5, "wd": 0.01, "wd_mode": mode}))
    np.testing.assert_allclose(found["img/embedding/kernel"], 0.025 + decayed, rtol=1e-4)


@pytest.mark.full
def test_sharding_and_offloading_change_nothing():
    keys = SGD | TWO_DEPTHS | {"lr_layer_decay": 0.5, "optax_name": "trace", "optax.decay": 0.9}
    levers = {"memory.sharding": "fsdp", "memory.offload": "optimizer"}
    plain, _ = train_steps(Step(tiny_config(keys), jax.devices()[:1]))
    lean, _ = train_steps(Step(tiny_config(keys | levers), jax.devices()[:2]))
    assert_trees_close(lean.variables.params, plain.variables.params, 1e-4)


@pytest.mark.parametrize(
    ("decay", "message"), [(0, "above 0"), (1.5, "at most 1"), (0.9, "a stack of layers")]
)
def test_a_decay_that_cannot_serve_is_refused(decay, message):
    with pytest.raises(UserError, match=message):
        Step(load_config(TOY, {"lr_layer_decay": decay}), jax.devices()[:1])
