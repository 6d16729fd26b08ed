"""A user's own trainers, evaluators, data and levers, and the tutorial."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import environment
from support import (
    ROOT,
    TOY,
    only_in_full,
    read_metrics,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
)
from weights_support import SQUARE

import jaxmem
from jaxmem import eval as eval_command
from jaxmem import export, plan, train
from jaxmem.config import base_config, load_config, plain
from jaxmem.data import open_source
from jaxmem.errors import UserError
from jaxmem.planner.search.candidates import ladders
from jaxmem.planner.targets import Target
from jaxmem.runtime import plugins

FILES = {
    "config.py": """
import numpy as np
import toy_trainer
from jaxmem.config import base_config
from jaxmem.data import register_source

@register_source("ramps")
def ramps(data):
    count = {"train": 40, "test": 13}[data["split"]]
    return [dict(image=np.full((8, 24, 3), i, np.uint8), caption="one two") for i in range(count)]

def get_config():
    config = base_config(trainer="method")
    config.update({k: x for k, x in toy_trainer.get_config().items() if k != "trainer"})
    config.fake_devices, config.input.data.name = 2, "ramps"
    config.input.pp = 'value_range(-1,1)|tokenize(4,"digits")|keep("image","labels")'
    test = dict(data=dict(split="test"), pp='keep("image")')
    config.evals = dict(a=dict(type="brightness", **test), b=dict(type="count.py", unit=2))
    return config
""",
    "method/trainer.py": """
import dataclasses
import toy_trainer
from jaxmem.config import Lever, choice
from jaxmem.errors import UserError

import brightness_of_the_test
from .words import WORDS

def check(run):
    if run.config.pace == "slow" and run.devices > 2:
        raise UserError("pace=slow needs two devices at most.")

KEYS = toy_trainer.KEYS | {
    "pace": Lever(choice(*WORDS), check=check, ladder=lambda run: WORDS),
    "mood": Lever(choice("good", "bad"), resumable=False),
}

def build(config):
    predict = {"mean": lambda variables, batch, ctx: batch["image"].mean((1, 2, 3))}
    return dataclasses.replace(toy_trainer.build(config), predict=predict)
""",
    "method/words.py": 'WORDS = ("fast", "slow")',
    "method/brightness_of_the_test.py": """
from jaxmem.data import open_source, parse_pp
from jaxmem.evaluators import Feed, register_evaluator, to_host

@register_evaluator("brightness", needs=["mean"])
def build(name, options, config, mesh):
    feed = Feed(open_source(options.data), parse_pp(options.pp), ["image"], 8, mesh)
    return lambda model: {name: float(to_host(feed.embed(model, "mean"), mesh)[:13].mean())}
""",
    "count.py": """
import dataclasses

@dataclasses.dataclass
class Options:
    unit: int

def build(name, options, config, mesh):
    return lambda model: {name: options.unit * model.step}
""",
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The path of a user's config, whose folder is not the working directory."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "method").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return str(folder / "config.py")


def test_an_edited_config_trains_with_a_users_folder_data_and_evaluators(own, tmp_path):
    config = load_config(own)
    config.total_steps, config.total_examples, config.ckpt_steps = None, 48, 2
    config.schedule = [("head/bias", None), (".*", {})]
    summary = jaxmem.run(config, tmp_path)
    assert (summary.steps, summary.metrics["a"], summary.metrics["b"]) == (3, 6, 6)

    config.pace, config.total_examples = "slow", 64
    assert jaxmem.run(config, tmp_path).steps == 4
    config.mood = "bad"
    with pytest.raises(UserError, match="mood: was 'good'"):
        jaxmem.run(config, tmp_path)


def test_a_misspelt_edit_is_refused(tmp_path):
    config = load_config(TOY)
    config.memory.rematt = "full"
    with pytest.raises(UserError, match=r"Did you mean 'memory\.remat'"):
        jaxmem.run(config, tmp_path)


def test_a_users_lever_is_checked_and_searched(own):
    assert ladders(load_config(own), Target("h100", 2))["pace"] == ["fast", "slow"]
    with pytest.raises(UserError, match="two devices at most"):
        plan.main([f"--config={own}", "--config.pace=slow", "--target=cpu:4"])


def test_a_lever_with_another_default_stays_a_lever(tmp_path):
    keys = "toy_trainer.KEYS | {'memory': {'microbatch': 4}}"
    (file := tmp_path / "x.py").write_text(
        f"import toy_trainer\nbuild = toy_trainer.build\nKEYS = {keys}"
    )
    assert base_config(str(file)).memory.microbatch == 4
    config = load_config(TOY, {"trainer": str(file), "memory.microbatch": 5})
    assert ladders(config, Target("h100", 2))["memory.microbatch"] == [0, 4, 2, 1]
    with pytest.raises(UserError, match="5 does not divide"):
        jaxmem.run(config, tmp_path / "run")


def test_folders_named_like_a_trainer_or_an_evaluator_are_not_mistaken(tmp_path, caplog):
    for name in "segment", "segmentation":
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer.py").write_text("1 / 0")
    config = load_config(str(shutil.copy(ROOT / "configs" / "segment_small.py", tmp_path)))
    assert (config.trainer, config.evals.digits.type) == ("segment", "segmentation")
    assert "write ./segment." in caplog.text


@pytest.mark.parametrize("command", [train, plan])
def test_help_lists_the_levers(command, capsys):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    assert "memory.remat=none|dots|attention|full" in capsys.readouterr().out


def test_a_mistake_in_a_sibling_file_is_named_with_its_line(tmp_path):
    (tmp_path / "trainer.py").write_text("from . import part")
    (tmp_path / "part.py").write_text("\n1 / 0")
    with pytest.raises(UserError, match=r"part\.py, line 2: ZeroDivisionError"):
        plugins.trainer_module(str(tmp_path))


@pytest.mark.slow
def test_any_trainer_may_use_what_a_shipped_method_registers():
    code = "from jaxmem.data import parse_pp; parse_pp('decode|decode_mask(3)|paired_flip')"
    subprocess.run([sys.executable, "-c", code], check=True, env=environment())


def test_a_registered_source_takes_a_holdout(own):
    load_config(own)
    parts = [open_source(dict(name="ramps", holdout=0.3, split=x)) for x in ("train", "heldout")]
    assert sorted(x["image"][0, 0, 0] for part in parts for x in part) == list(range(40))
    assert all(map(len, parts))


DIGIT = (
    'decode|central_crop(8)|value_range(-1,1)|copy("middle_word","caption")|tokenize(2,"digits")'
)
SMALL = 'decode|resize({0})|value_range(-1,1)|copy("middle_digit","label")'
TEST = dict(split="test[:8]")
METHODS = {
    "classify": lambda: tiny_classify(
        {
            "model": dict(width=8, mlp_dim=8, num_heads=2, pool_type="tok", posemb="learn"),
            "evals": dict(x=dict(type="classification", data=TEST, pp=SMALL.format(8))),
        }
    ),
    "contrastive": lambda: tiny_config(
        SQUARE | {"evals": dict(x=dict(type="retrieval", data=TEST, pp=SMALL.format(16)))}
    ),
    "ijepa": lambda: tiny_ijepa(
        {"evals": dict(x=dict(type="probe", data=TEST, fit_data=TEST, pp=SMALL.format(28)))}
    ),
    "distill": lambda: tiny_distill({"evals": dict(x=dict(type="denoising", data=TEST, pp=DIGIT))}),
    "segment": lambda: tiny_segment(
        {"evals": {"x": plain(load_config("configs/segment_small.py").evals.digits)}}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", [x if x == "classify" else only_in_full(x) for x in METHODS])
def test_a_copy_of_a_method_trains_plans_evaluates_and_exports_the_same(method, tmp_path, capsys):
    values = plain(METHODS[method]()) | dict(total_steps=2, fake_devices=1)
    copy = shutil.copytree(ROOT / "trainers" / method, tmp_path / "my-method")
    form = "hf" if hasattr(plugins.trainer_module(method), "export_hf") else "npz"

    def outcome(trainer, folder):
        folder.mkdir()
        (folder / "config.py").write_text(f"get_config = lambda: {values | {'trainer': trainer}}")
        config, run = f"--config={folder}/config.py", f"--workdir={folder}/run"
        train.main([config, run])
        plan.main([config, "--target=cpu:1", "--only=loss", f"--json={folder}/plan.json"])
        capsys.readouterr()
        eval_command.main([config, run])
        scores = json.loads(capsys.readouterr().out)
        export.main([run, f"--format={form}", f"--out={folder}/out/model.npz"])
        files = [x for x in sorted((folder / "out").rglob("*.*")) if x.is_file()]
        exported = [x.read_bytes() for x in files] if form == "hf" else len(files)
        losses = [line["training_loss"] for line in read_metrics(folder / "run")]
        return losses, (folder / "plan.json").read_text(), scores, exported

    assert outcome(method, tmp_path / "a") == outcome(str(copy), tmp_path / "b")


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    """Its blocks are run as they stand: `diff` through git, and `sh` and `python` as programs."""
    for name in "trainers", "configs":
        shutil.copytree(ROOT / name, tmp_path / name)
    page = (ROOT / "docs" / "tutorial.md").read_text()
    programs = dict(sh=["bash", "-e"], diff=["git", "apply", "-p0"], python=[sys.executable])
    env = environment({"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"})
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S)
    assert {kind for kind, _ in blocks} == set(programs)
    for kind, text in blocks:
        done = subprocess.run(
            programs[kind], input=text, cwd=tmp_path, env=env, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
    first, *_, last = read_metrics(tmp_path / "runs" / "aligned")
    assert last["distance"] < first["distance"] / 2
    assert last["z/0shot/digits_accuracy"] > 0.1  # Chance is 0.001.
    assert done.stdout == "(2, 64)\n"
