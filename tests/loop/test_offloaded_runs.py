"""Whole runs whose inputs are streamed, and whose optimizer is on the host."""

import itertools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from processes import environment
from support import ROOT, TOY, read_metrics, tiny_config

from jaxmem.config import load_config
from jaxmem.data import register_op
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop import memory, room, training
from jaxmem.planner import planning
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target

STREAMED = dict(offload="optimizer+inputs", microbatch=2, hold_inputs_mib=0)


def losses(folder, config, devices=2):
    training.train(config, jax.devices()[:devices], str(folder))
    return [line["training_loss"] for line in read_metrics(folder)]


@pytest.mark.slow
def test_offloading_may_begin_and_end_on_resume(tmp_path):
    keys = {"schedule": {"decay_type": "linear", "end": 1}, "model.dropout": 0.3}
    expected = losses(tmp_path / "plain", load_config(TOY, keys))
    for steps, levers in (2, {}), (4, STREAMED), (6, {}):
        config = load_config(TOY, keys | {"total_steps": steps, "memory": levers})
        found = losses(tmp_path / "changing", config)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_batch_that_is_read_again_gives_the_run_of_a_held_one(tmp_path):
    """float16's first step is repeated, which reads it more than twice."""
    found = [
        losses(tmp_path / str(mib), tiny_config({"dtype": "float16", "memory": levers}))
        for mib in (0, 128)
        for levers in [STREAMED | dict(hold_inputs_mib=mib)]
    ]
    assert read_metrics(tmp_path / "0")[0]["loss_scale"] < 2**16
    assert found[0] == found[1]


_CALLS = itertools.count()


@register_op("drifting", inkey="image")
def drifting():
    return lambda image, rng: np.full_like(image, next(_CALLS) % 251)


@pytest.mark.slow
def test_data_that_differs_in_the_second_pass_stops_the_run(tmp_path):
    pp = tiny_config().input.pp.replace("decode|", "decode|drifting|")
    with pytest.raises(RunFailed, match="batch of step 1 again gave other examples"):
        losses(tmp_path, tiny_config({"memory": STREAMED, "input.pp": pp, "input.workers": 0}))


def test_a_host_that_is_too_small_is_refused_before_any_compile(tmp_path, monkeypatch):
    for module in room, planning:
        monkeypatch.setattr(module, "host_memory", lambda: 200_000)
    config = load_config(TOY, {"memory.offload": "optimizer"})
    row = Planner().step(config, Target("cpu", 2))
    moments, batch = 2 * 4 * (8 * 24 * 3 + 1) * 16 + 4, 8 * (8 * 24 * 3 + 16)
    assert row.host_bytes == 2 * (2 * moments + 2 * batch)
    assert row.parts["optimizer_state"] == 0
    assert row.fits is False
    assert "of the host's memory" in row.notes[-1]
    monkeypatch.delattr(memory, "compile_traced")
    with pytest.raises(UserError, match=r"This host has 195.* for optimizer state.*LoRA"):
        losses(tmp_path, config)


@pytest.mark.full
@pytest.mark.slow
def test_resident_memory_stays_level_while_a_streamed_batch_grows_tenfold():
    argv = sys.executable, ROOT / "benchmarks" / "streaming.py", "--batches=400,4000", "--streamed"
    done = subprocess.run(argv, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    small, large = map(json.loads, done.stdout.splitlines())
    assert large["batch_mib"] > 500
    assert large["peak_mib"] - small["peak_mib"] < 0.1 * large["batch_mib"]
