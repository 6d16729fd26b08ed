"""The programs in examples/, whole and as their docstrings run them."""

import re
import subprocess
import sys

import jax
import pytest
from processes import environment
from support import ROOT, assert_trees_close, read_metrics, train_steps

from jaxmem import train
from jaxmem.config import load_config
from jaxmem.step import ignored
from jaxmem.step.builder import Step

pytestmark = [pytest.mark.slow, pytest.mark.newest]
CONVNET = str(ROOT / "examples" / "convnet_trainer.py")


def test_the_nnx_model_gets_the_whole_batchs_gradient_and_learns():
    argv = sys.executable, ROOT / "examples" / "nnx_flat_loss.py"
    variables = environment({"JAX_PLATFORMS": "cpu"})
    done = subprocess.run(argv, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"plain batch by (\S+)\.\n", done.stdout)[1]) < 1e-4
    first, *_, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first / 3


def test_the_convnet_learns_unseen_handwriting(tmp_path):
    assert train.main([f"--config={CONVNET}", f"--workdir={tmp_path}", "--fake_devices=1"]) == 0
    assert read_metrics(tmp_path)[-1]["test/accuracy"] >= 0.9


def test_the_convnet_honours_the_levers_and_they_change_nothing():
    def step_with(devices, **keys):
        sgd = {"input.batch_size": 8, "optax_name": "identity"}
        return Step(load_config(CONVNET, sgd | keys), jax.devices()[:devices])

    lean = step_with(2, memory=dict(microbatch=2, remat="full", sharding="fsdp"))
    (found, _), (expected, _) = train_steps(lean), train_steps(step_with(1))
    assert_trees_close(found.variables.params, expected.variables.params, 1e-5)
    assert not ignored.notes(step_with(1, dtype="bfloat16", memory=dict(remat="full")))
