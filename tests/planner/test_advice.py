"""The cores that must decode, and the dtype that would be faster."""

import jax
import pytest
from support import TOY, tiny_config

from jaxmem.config import load_config
from jaxmem.planner import Row, advice, cards
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target
from jaxmem.step.builder import Step

READ_TWICE = {"memory.offload": "inputs", "memory.microbatch": 2, "memory.hold_inputs_mib": 0}


@pytest.mark.parametrize(
    ("keys", "devices", "cores"),
    [
        ({}, 8, 10),
        ({}, 32, 3),  # Four hosts share the work.
        ({"model.image.res": 512}, 8, 40),
        (READ_TWICE, 8, 20),
        ({"input.pp": 'keep("image","labels")'}, 8, None),
    ],
)
def test_the_cores_that_keep_up_with_8000_examples_a_second(keys, devices, cores):
    step = Step(tiny_config(keys), jax.devices()[:1])
    row = Row("h100", devices, examples_per_second=8000)
    assert advice.decode_cores(row, step, cards.load("h100")) == cores


@pytest.mark.parametrize(
    ("card", "dtype", "faster"),
    [
        ("rtx4090", "float32", "bfloat16"),
        ("t4", "float32", "float16"),
        ("rtx4090", "bfloat16", None),
        ("tpu-v4", "float32", None),
    ],
)
def test_the_faster_dtype(card, dtype, faster):
    assert advice.faster_dtype(load_config(TOY, {"dtype": dtype}), cards.load(card)) == faster


@pytest.mark.compiler
@pytest.mark.parametrize(("width", "is_advised"), [(1024, True), (8, False)])
def test_16_bits_are_advised_only_where_they_save_much(width, is_advised):
    shape = dict(width=width, depth=2, mlp_dim=4 * width, num_heads=max(1, width // 64))
    keys = {"model": shape, "input.batch_size": 2 * width, "dtype": "float32"}
    config = load_config("configs/vit_digits.py", keys)
    row = Row("rtx4090", 1, step_seconds=1)
    Planner(cache=None).add_dtype_advice(row, config, Target("rtx4090", 1))
    assert ("--config.dtype=bfloat16" in " ".join(row.notes)) == is_advised
