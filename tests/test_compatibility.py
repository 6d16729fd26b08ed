"""What was written for the first release, or by it.

`released/` holds its configs, and a workdir of each method that it trained for four steps and whose
last checkpoint was then removed. None of that is ever to be written again.
"""

import importlib
import json
import shutil

import jax
import numpy as np
import pytest
from support import ROOT, TOY, read_metrics
from weights_support import random_run

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config, plain
from jaxmem.config.load import override
from jaxmem.step.settings import build_trainer
from jaxmem.weights import read_run
from jaxmem.weights.exporting import export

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
    "jaxmem.data.tokenizers": "DIGIT_WORDS",
    "jaxmem.weights.pipelines": "describe",
    "jaxmem.weights.preprocessing": "resized",
    "jaxmem.weights.sources": "describe",
}


@pytest.mark.parametrize("module", NAMES)
def test_released_names_keep_their_import_path(module):
    for name in NAMES[module].split():
        assert hasattr(importlib.import_module(module), name)


def test_a_trainer_without_declared_keys_keeps_those_that_are_now_shared(tmp_path):
    (tmp_path / "x.py").write_text("from toy_trainer import build")
    own = dict(keep_best=True, wandb=False, ema_decay=(0.99, 1.0))
    config = load_config(TOY, {"total_steps": 1, "fake_devices": 1})
    values = plain(config) | own | {"trainer": str(tmp_path / "x.py")}
    assert jaxmem.run(values, tmp_path / "run").best is None
    assert json.loads((tmp_path / "run" / "config.json").read_text())["ema_decay"] == [0.99, 1.0]


@pytest.mark.parametrize(
    ("declared", "seen"),
    [
        ("", ["xla", "dots"]),
        ("KEYS = toy_trainer.KEYS", ["xla", "dots"]),
        ("API_VERSION = 2", ["auto", "attention"]),
    ],
)
def test_a_trainer_sees_only_the_levers_values_that_it_knows(declared, seen, tmp_path):
    (tmp_path / "x.py").write_text(
        f"import dataclasses, toy_trainer\n{declared}\n"
        "def build(config):\n"
        "    seen = {config.memory.attention: 0, config.memory.remat: 1}\n"
        "    return dataclasses.replace(toy_trainer.build(config), predict=seen)\n"
    )
    values = plain(load_config(TOY, {"memory.remat": "attention"}))
    config = override(values | {"trainer": str(tmp_path / "x.py")}, {})
    assert list(build_trainer(config).predict) == seen


def differing(name, argument=""):
    old, new = (
        trees.flatten(plain(load_config(f"{folder}/configs/{name}{argument}")), ".")
        for folder in (RELEASED, ROOT)
    )
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


@pytest.mark.parametrize("name", sorted(x.name for x in (RELEASED / "configs").glob("*.py")))
def test_a_copy_of_a_released_config_gives_what_todays_gives(name):
    changed = {"clip_b32.py": {"wd_mults"}, "distill_sd14.py": {"memory.attention"}}
    changed["siglip_finetune.py"] = {"loss.duplicates"}
    assert differing(name) == changed.get(name, set())


def test_a_copy_of_the_fine_tuning_config_reads_other_weights(tmp_path):
    run, _ = random_run(tmp_path / "run")
    assert differing("siglip_finetune.py", f":model={run},res=32") == {"loss.duplicates"}


def test_a_copy_of_the_distillation_config_reads_another_teacher(tmp_path):
    files = {
        "model_index.json": dict(_class_name="StableDiffusionPipeline"),
        "unet/config.json": dict(block_out_channels=[32, 64, 64, 64]),
        "vae/config.json": {},
        "text_encoder/config.json": {},
        "scheduler/scheduler_config.json": dict(beta_schedule="scaled_linear"),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    config = load_config(f"{RELEASED}/configs/distill_sd14.py:teacher={tmp_path}")
    assert config.model.unet.widths == (32, 64, 64, 64)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_released_workdir_resumes_to_the_same_losses(method, tmp_path):
    folder = shutil.copytree(RELEASED / method, tmp_path / "run")
    command = json.loads((folder / "command.json").read_text())
    config = load_config(f"{RELEASED}/configs/{command['config']}", command["overrides"])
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
