"""What the GPU compiler's program moves, and what it overlaps."""

import re

import pytest
from support import tiny_config

from jaxmem.config import load_config
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import parse
from jaxmem.step.builder import Step

pytestmark = pytest.mark.compiler


@pytest.mark.full
@pytest.mark.parametrize(
    ("memory", "megabytes"),
    [({"attention": "xla"}, 850), ({}, 650), ({"remat": "none"}, 550)],
    ids=str,
)
def test_the_bytes_that_siglip_moves_for_each_example(memory, megabytes):
    config = load_config("configs/siglip_b16.py", {"input.batch_size": 256, "memory": memory})
    row = Planner().step(config, parse("h100:1")[0])
    assert 400 < row.moved_bytes / 256e6 <= megabytes  # Its matmuls alone move about 400.
    assert any("same buffers" in note for note in row.notes) == ("attention" not in memory)


def schedules(sharding):
    """Returns each loop's and the whole step's matmuls and collectives, in the order they run."""
    tower = dict(width=512, depth=6, mlp_dim=2048, num_heads=8)
    keys = {"model.image": tower, "model.text": tower, "input.batch_size": 8 * 4096, "loss.tile": 0}
    keys |= {"dtype": "bfloat16", "memory": dict(remat="full", sharding=sharding)}
    step = Step(tiny_config(keys), parse("h100:8")[0].devices())
    text = compile_traced(step.single.trace(), step.mesh, long=True)[0].as_text()
    events = r"(?:[a-z-]+-(?:start|done)| while)(?=\()|__cublas"
    return [" ".join(re.findall(events, body)) for body in text.split("\n\n")]


def overlaps(collective, schedule):
    work = rf"{collective}-start(?:(?!{collective}-done).)*(__cublas|while)"
    return bool(re.search(work, schedule))


@pytest.mark.full
def test_fsdp_gathers_a_layer_while_another_runs():
    *loops, _ = [x for x in schedules("fsdp") if "all-gather-start" in x]
    assert len(loops) == 4  # Two towers, forwards and backwards.
    for loop in loops:
        assert overlaps("all-gather", loop)
        assert not loop.startswith("all-gather-start all-gather-done")
    assert all(overlaps("reduce-scatter", x) for x in loops if "reduce-scatter" in x)
    assert sum("reduce-scatter" in x for x in loops) == 2


@pytest.mark.full
def test_gradients_are_reduced_while_the_other_towers_backward_pass_runs():
    (whole,) = [x for x in schedules("replicate") if "all-reduce-start" in x]
    assert re.search(r"all-reduce-start(?:(?!all-reduce-done).)* while", whole)
