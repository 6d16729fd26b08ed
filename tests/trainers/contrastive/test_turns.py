"""The order in which a GPU's compiler schedules the towers."""

import re

import jax
import numpy as np
import pytest
from support import tiny_config

from jaxmem.planner import targets
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.step.builder import Step
from trainers.contrastive import turns

LOOPS = {"memory.remat": "full", "model.image.depth": 3, "model.text.depth": 3}


def scheduled_loops(overrides):
    """Returns each loop over a tower's layers as it is scheduled, such as "backward Image"."""
    [target] = targets.parse("h100:1")
    step = Step(tiny_config(LOOPS | overrides), target.devices())
    compiled, _ = compile_traced(step.single.trace(), step.mesh, long=True)
    loops = re.findall(r' while\(.*op_name="([^"]*?jvp\((Image|Text)Tower)', compiled.as_text())
    return [f"{'backward' if 'transpose' in path else 'forward'} {tower}" for path, tower in loops]


@pytest.mark.full
@pytest.mark.compiler
@pytest.mark.parametrize(("larger", "smaller"), [("Image", "Text"), ("Text", "Image")])
@pytest.mark.parametrize("overrides", [{}, {"memory.microbatch": 4}, {"lora.rank": 2}], ids=str)
def test_the_larger_tower_goes_forward_first_and_backward_last(larger, smaller, overrides):
    loops = scheduled_loops({f"model.{larger.lower()}.mlp_dim": 512} | overrides)
    backward = [loop for loop in loops if loop.startswith("backward")]
    assert backward == [f"backward {smaller}", f"backward {larger}"]
    if "memory.microbatch" not in overrides:  # A second pass has no use for the towers' results.
        assert loops[:2] == [f"forward {larger}", f"forward {smaller}"]


@pytest.mark.parametrize(
    ("trained", "tied"),
    [
        (["pos_embedding", "encoderblock/kernel", "head"], [(2,), (3,)]),
        (["encoderblock/kernel", "head"], [(2,), (4,)]),
    ],
)
def test_the_other_towers_gradient_waits_for_the_lowest_trained_parameters(trained, tied):
    sizes = {"pos_embedding": 3, "encoderblock/kernel": 4, "encoderblock/bias": 5, "head": 6}
    params = {name: np.ones(size, np.float32) for name, size in sizes.items()}

    def total(z, some):
        z, all_params = turns.after(z, params | some)
        return sum(x.sum() for x in (z, *all_params.values()))

    some = {name: params[name] for name in trained}
    program = jax.make_jaxpr(jax.grad(total, (0, 1)))(np.ones(2, np.float32), some)
    barriers = [x for x in program.eqns if x.primitive.name == "optimization_barrier"]
    forward, backward = ([x.aval.shape for x in barrier.invars] for barrier in barriers)
    assert forward == backward == tied
