"""Registers, SwiGLU and the other places of norms train alike under every memory setting."""

import jax
import pytest
from support import assert_trees_close, tiny_classify, train_steps

from jaxmem.step.builder import Step

pytestmark = pytest.mark.full
MODEL = dict(width=32, depth=2, mlp_dim=24, num_heads=2, activation="swiglu", registers=3)
NORMS = dict(pre_norm=True, final_norm="after_pool", layer_scale=0.1)
LEVERS = [
    dict(microbatch=1, sharding="fsdp", remat="dots", attention="blockwise"),
    dict(microbatch=1, sharding="optimizer", offload="inputs+activations+optimizer"),
]


@pytest.mark.parametrize("rank", [0, 2])
def test_memory_settings_change_nothing(rank):
    def trained(memory, devices):
        keys = {"model": MODEL | NORMS, "memory": memory, "lora.rank": rank, "num_classes": 10}
        config = tiny_classify(keys | {"optax_name": "identity", "lr": 0.1})
        state, _ = train_steps(Step(config, jax.devices()[:devices]), count=2)
        return jax.device_get(state.variables.params)

    plain = trained({}, devices=1)
    for memory in LEVERS:
        assert_trees_close(trained(memory, devices=4), plain, 1e-5)
