"""`dtype=auto`: what it is on each device, and that a run keeps what it first was."""

import json

import jax
import pytest
from support import TOY, only_in_full

from jaxmem.config import load_config
from jaxmem.loop import training
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target
from jaxmem.runtime.compiling import Chip
from jaxmem.step import dtypes


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        (Chip("cpu"), "float32"),
        (Chip("gpu", (6, 1)), "float32"),
        (Chip("gpu", (7, 0)), "float16"),
        (Chip("gpu", (7, 5)), "float16"),
        (Chip("gpu", (8, 0)), "bfloat16"),
        (Chip("gpu", (12, 0)), "bfloat16"),
        (Chip("tpu"), "bfloat16"),
    ],
)
def test_the_fastest_dtype(chip, dtype):
    assert dtypes.fastest(chip) == dtype


@pytest.mark.compiler
@pytest.mark.parametrize(("card", "dtype"), [("t4", "float16"), ("h100", "bfloat16")])
def test_a_plan_resolves_it_for_its_target(card, dtype):
    row = Planner(cache=None).step(load_config(TOY, {"dtype": "auto"}), Target(card, 1))
    assert row.dtype == dtype
    assert f"dtype=auto is {dtype} on {card}." in row.notes


@pytest.mark.parametrize(
    ("first", "stored"), [only_in_full("auto", "float16"), ("float32", "float32")]
)
def test_a_resume_on_other_hardware_keeps_the_dtype(tmp_path, monkeypatch, first, stored):
    def train(dtype, steps, fastest):
        monkeypatch.setattr(dtypes, "fastest", lambda chip: fastest)
        config = load_config(TOY, {"dtype": dtype, "total_steps": steps})
        assert training.train(config, jax.devices()[:1], str(tmp_path)).steps == steps
        return json.loads((tmp_path / "config.json").read_text())["dtype"]

    assert train(first, 2, fastest="float16") == stored
    assert train("auto", 3, fastest="bfloat16") == stored
