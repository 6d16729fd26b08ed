"""What users have from earlier releases: public names, trainers and workdirs.

`released/` holds a workdir of each method that the first release trained for four steps and
whose last checkpoint was then removed. None of that is ever to be written again.
"""

import importlib
import json
import shutil

import jax
import numpy as np
import pytest
from support import ROOT, TOY, only_in_full, read_metrics

import jaxmem
from jaxmem.config import load_config, plain
from jaxmem.config.load import override
from jaxmem.errors import UserError
from jaxmem.step.settings import build_trainer
from jaxmem.weights import read_run
from jaxmem.weights.exporting import export
from jaxmem.workdir import runs
from jaxmem.workdir.reopening import reopen

RELEASED = ROOT / "tests" / "released"
METHODS = ["contrastive", "ijepa", "distill", "segment"]
NAMES = {
    "jaxmem": "load",
    "jaxmem.losses": "sigmoid_loss softmax_loss",
    "jaxmem.batch_norm": "SyncBatchNorm convert_model",
    "jaxmem.config": "base_config parse_arg load_config",
    "jaxmem.planner": "plan_function target_mesh Row",
    "jaxmem.trainer": "Trainer Variables Context Clock Loss Mean",
    "jaxmem.data": "register_op BadRecord",
    "jaxmem.errors": "UserError unknown",
}


@pytest.mark.parametrize("module", NAMES)
def test_released_names_keep_their_import_path(module):
    for name in NAMES[module].split():
        assert hasattr(importlib.import_module(module), name)


def test_a_stored_run_keeps_the_keys_that_its_trainer_had_before_the_engine(tmp_path):
    trainer = tmp_path / "x.py"
    trainer.write_text("from toy_trainer import build")
    own = dict(keep_best=True, wandb=False, ema_decay=[0.99, 1.0], frozen_dtype="int8")
    config = load_config(TOY, {"total_steps": 1, "fake_devices": 1})
    values = plain(config) | own | {"trainer": str(trainer)}
    with pytest.raises(UserError, match="keep_best"):
        override(values, {})

    (tmp_path / "config.json").write_text(json.dumps(values))
    stored = reopen(runs.locate(str(tmp_path)), {"trainer": str(trainer)})
    assert not runs.changes(runs.locate(str(tmp_path)), stored, ignored="")
    assert jaxmem.run(stored, tmp_path / "run").best is None
    assert json.loads((tmp_path / "run" / "config.json").read_text()).items() >= own.items()


@pytest.mark.parametrize("declared", ["", "KEYS = toy_trainer.KEYS", "API_VERSION = 2"])
def test_a_trainer_sees_the_levers_as_they_are_set(declared, tmp_path):
    (tmp_path / "x.py").write_text(
        f"import dataclasses, toy_trainer\n{declared}\n"
        "def build(config):\n"
        "    seen = {config.memory.attention: 0, config.memory.remat: 1}\n"
        "    return dataclasses.replace(toy_trainer.build(config), predict=seen)\n"
    )
    values = plain(load_config(TOY, {"memory.remat": "attention"}))
    config = override(values | {"trainer": str(tmp_path / "x.py")}, {})
    assert list(build_trainer(config).predict) == ["auto", "attention"]


@pytest.mark.slow
@pytest.mark.parametrize("method", [only_in_full(x) if x == "distill" else x for x in METHODS])
def test_a_released_workdir_resumes_to_the_same_losses(method, tmp_path):
    folder = shutil.copytree(RELEASED / method, tmp_path / "run")
    config = runs.read_config(runs.locate(str(folder)))
    config.fake_devices = 1
    (folder / "metrics.jsonl").write_text("")
    jaxmem.run(config, folder)
    found, expected = read_metrics(folder), read_metrics(RELEASED / method)[2:]
    assert [line["step"] for line in found if "training_loss" in line] == [3, 4]
    for name in "training_loss", "l2_grads", "learning_rate":
        assert [x[name] for x in found[-2:]] == pytest.approx([x[name] for x in expected], 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_released_workdir_exports_whole(method, tmp_path):
    assert export(str(RELEASED / method), "npz", str(tmp_path / "x.npz")) == 2
    found, expected = read_run(str(tmp_path / "x.npz")), read_run(str(RELEASED / method))
    jax.tree.map(np.testing.assert_array_equal, found, expected)
