"""A user's trainer is told of the levers that it does not honour."""

import jax
import pytest
from support import ROOT, TOY, tiny_config

from jaxmem.config import load_config
from jaxmem.loop import memory
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target
from jaxmem.step import ignored
from jaxmem.step.builder import Step

HONOURS_SOME = """
import dataclasses
import jax
import toy_trainer
from jaxmem.config import Lever, Number

KEYS = toy_trainer.KEYS | {"memory": {"chunk": Lever(Number(0))}}

def build(config):
    assert config.dtype == "bfloat16"
    toy, unused = toy_trainer.build(config), config.memory.chunk

    def forward(variables, batch, ctx):
        def layer(variables):
            return toy.forward(variables, batch, ctx)

        return (layer if config.memory.remat == "none" else jax.checkpoint(layer))(variables)

    return dataclasses.replace(toy, forward=forward)
"""
PULLED = {"dtype": "bfloat16", "memory.remat": "full"}


def named(config):
    return {note.split()[0] for note in ignored.notes(Step(config, jax.devices()[:1]))}


def test_plan_and_train_both_say_it(caplog):
    config = load_config(TOY, PULLED)
    notes = Planner().step(config, Target("cpu", 1)).notes
    memory.compile_if_it_fits(Step(config, jax.devices()[:1]), force=False)
    for text in " ".join(notes), caplog.text:
        assert "dtype=bfloat16 has no effect" in text
        assert "memory.remat=full has no effect" in text


def test_what_the_engine_serves_is_never_named():
    keys = {"memory.microbatch": 2, "memory.offload": "inputs", "frozen_dtype": "bfloat16"}
    assert named(load_config(TOY, keys)) == set()


def test_only_the_ignored_levers_are_named(tmp_path):
    (tmp_path / "mine.py").write_text(HONOURS_SOME)
    keys = {"trainer": str(tmp_path / "mine.py"), "memory.chunk": 4, "memory.attention": "xla"}
    assert named(load_config(TOY, PULLED | keys)) == {"memory.chunk=4", "memory.attention=xla"}


@pytest.mark.slow
def test_a_copy_of_a_shipped_trainer_honours_all():
    keys = {"memory.attention": "xla", "loss.collective": "psum", "loss.backward": "fused"}
    config = tiny_config(PULLED | keys | {"trainer": str(ROOT / "trainers" / "contrastive")})
    assert named(config) == set()
