"""`train` and `eval` with only a --workdir, and what they refuse of a run's data."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from PIL import Image
from support import ROOT, TOY, flags, read_metrics

import jaxmem.eval
import jaxmem.train
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data import open_source
from jaxmem.errors import UserError
from jaxmem.loop import training
from jaxmem.runtime import registry
from jaxmem.step.initial import Initializer
from jaxmem.workdir import runs
from jaxmem.workdir.anchoring import anchored
from jaxmem.workdir.reopening import reopen
from jaxmem.workdir.resuming import with_stored_data_settings

WORDS = "one", "two", "three"
KEYS = {
    "input.data": dict(name="", path="data/pairs.csv", holdout=0.25),
    "input.batch_size": 8,
    "evals.val": dict(type="loss", data=dict(split="heldout"), log_steps=1),
    "total_steps": 2,
    "ckpt_steps": 1,
    "keep_best": "max:val/loss",
    "lora": dict(rank=2, alpha=4.0),
}


@pytest.fixture(autouse=True)
def _one_device(monkeypatch):
    monkeypatch.setattr(jaxmem.train.devices, "start", lambda *_: jax.devices()[:1])
    monkeypatch.setattr(jaxmem.train.devices, "cache_compiles", lambda _: None)


def write_pairs(folder, seed=0):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for i, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(40, 8, 24, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "data" / f"{i}.png")
    rows = (f"{i}.png,{WORDS[i % 3]} two\n" for i in range(40))
    (folder / "data" / "pairs.csv").write_text("image,caption\n" + "".join(rows))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with data, and a run in `run` that was started there with a relative path."""
    folder = tmp_path_factory.mktemp("project")
    write_pairs(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        training.train(load_config(TOY, KEYS), jax.devices()[:1], "run")
    return folder


def evaluate(capsys, workdir, *more):
    capsys.readouterr()
    jaxmem.eval.main([f"--workdir={workdir}", *more])
    return json.loads(capsys.readouterr().out)


def test_a_workdir_alone_resumes_and_evaluates_from_another_folder(
    project, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(project / "run", tmp_path / "run")
    write_pairs(tmp_path, seed=1)  # The same relative path here is other data.
    monkeypatch.chdir(tmp_path)
    jaxmem.train.main(["--workdir=run", "--config.total_steps=3"])
    monkeypatch.chdir(project)
    keys = KEYS | {"total_steps": 4, "lora": dict(rank=2, alpha=9.0)}
    with pytest.raises(UserError, match=r"changes:\n  lora.alpha: was 4.0, is 9.0$") as refusal:
        training.train(load_config(TOY, keys), jax.devices()[:1], str(run))
    assert "\n  --config.lora.alpha=4.0\n" in str(refusal.value)
    training.train(load_config(TOY, keys), jax.devices()[:1], str(run), change_config=True)

    monkeypatch.chdir(tmp_path)
    logged = {line["step"]: line["val/loss"] for line in read_metrics(run)}
    for more, step in ([], 4), (["--step=3"], 3), (["--step=best"], max(logged, key=logged.get)):
        found = evaluate(capsys, "run", *more)
        assert (found["step"], found["val/loss"]) == (step, pytest.approx(logged[step], rel=1e-6))


def test_eval_scores_what_the_run_held_out(project, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(project)
    config = tmp_path / "config.py"
    config.write_text(
        "from jaxmem.config import load_config\n"
        f"def get_config(): return load_config({TOY!r}, {KEYS | {'input.data.holdout': 0.9}})"
    )
    found = evaluate(capsys, "run", f"--config={config}")
    assert found["val/loss"] == pytest.approx(read_metrics("run")[-1]["val/loss"], rel=1e-6)
    with pytest.raises(UserError, match=r"evals.val: The run held out a share of 0.25"):
        evaluate(capsys, "run", "--config.input.data.holdout=0.9")


def test_what_was_trained_on_cannot_be_held_out_later(project, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(project / "run", tmp_path / "run")
    more = [f"--workdir={run}", "--change_config", "--config.input.data.holdout=0.5"]
    with pytest.raises(UserError, match=r"held out a share of 0\.25"):
        jaxmem.train.main(more)
    jaxmem.train.main([*more, "--config.evals.val=None", "--config.total_steps=3"])
    with pytest.raises(UserError, match=r"held out a share of 0\.25"):
        evaluate(capsys, run, *flags({"evals.val": KEYS["evals.val"]}))


def test_a_run_as_model_init_is_not_scored_on_its_training_data(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(Initializer, "pretrained", lambda _: None)  # This trainer loads no weights.
    keys = KEYS | {"model_init": "run", "input.data.holdout": 0.5}
    with pytest.raises(UserError, match=r"held out a share of 0\.25"):
        jaxmem.eval.main([f"--config={TOY}", *flags(keys)])


@pytest.mark.parametrize("source", [dict(path="data/pairs.csv"), dict(name="digit_strips")])
def test_an_older_run_keeps_its_holdout_wherever_its_data_is_named(project, tmp_path, source):
    run = epath.Path(shutil.copytree(project / "run", tmp_path / "run"))
    data = dict(name="", path="", holdout=0.25) | source
    evals = {"own": dict(data=data | {"split": "heldout"}), "other": dict(data=dict(name="x"))}
    stored = json.loads((run / "config.json").read_text())
    stored["input"]["data"] = data | {"edition": 2}
    (run / "config.json").write_text(json.dumps(stored | {"evals": evals}))
    assert runs.stored_config(run)["evals"]["own"]["data"]["simple_holdout"]
    config = with_stored_data_settings(run, load_config(TOY, {"input.data": data, "evals": evals}))
    entries = config.input, config.evals.own, config.evals.other
    assert [entry["data"].get("simple_holdout") for entry in entries] == [True, True, None]


def test_an_edition_is_said_to_be_needless():
    with pytest.raises(UserError, match=r"input\.data\.edition is needless"):
        load_config(TOY, {"input.data.edition": 2})
    with pytest.raises(UserError, match="Unknown data option 'edition'"):
        open_source(dict(name="digit_strips", edition=2))


def test_a_new_run_refuses_to_score_what_it_trains_on(tmp_path):
    keys = {"input.data.split": "train+test", "evals.x": dict(type="loss", data=dict(split="test"))}
    with pytest.raises(UserError, match=r"evals.x: The run trained on the split 'train\+test'"):
        training.train(load_config(TOY, keys), jax.devices()[:1], str(tmp_path / "run"))


def test_a_copied_project_resumes_unless_its_data_is_replaced(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    config = load_config(TOY, KEYS | {"total_steps": 3})
    assert training.train(config, jax.devices()[:1], "run").steps == 3
    write_pairs(Path(), seed=1)
    with pytest.raises(UserError, match="as many as before, but other ones"):
        training.train(config, jax.devices()[:1], "run")


def test_a_run_without_an_origin_finds_its_data_above_the_workdir(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "run" / runs.ORIGIN).unlink()
    assert reopen(epath.Path(copy / "run"), {}).input.data.path == str(copy / "data/pairs.csv")


def stored(folder, config):
    runs.write_config(epath.Path(folder), config)
    return epath.Path(folder)


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("[!_]*.py")), ids=lambda x: x.stem)
def test_each_shipped_config_comes_back_as_it_was(tmp_path, file):
    config = load_config(str(file))
    assert plain(reopen(stored(tmp_path, config), {})) == plain(config)


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/*/*/config.json")), ids=lambda x: x.parent.name
)
def test_each_released_config_comes_back_with_no_change(file):
    workdir = epath.Path(file.parent)
    assert not runs.differences(workdir, reopen(workdir, {}), "")


def test_values_that_json_alters_come_back_exactly_or_are_refused(tmp_path):
    odd = dict(names={0: "a", 1: "b"}, range=(0, np.inf), file=Path("/a"), weights=np.ones(2, "f2"))
    workdir = stored(tmp_path, override(load_config(TOY), {"optax": odd}))
    text = (workdir / "config.json").read_text()
    (workdir / "config.json").write_text(text.replace('"lr": 0.01', '"lr": 0.5'))
    config = reopen(workdir, {})
    assert (repr(plain(config.optax)), config.lr) == (repr(dict(sorted(odd.items()))), 0.5)

    stored(tmp_path, load_config(TOY, {"optax.mu_dtype": jnp.bfloat16}))
    with pytest.raises(UserError, match=r"only a description of optax\.mu_dtype"):
        reopen(workdir, {})
    assert reopen(workdir, {"optax.mu_dtype": "bfloat16"}).optax.mu_dtype == "bfloat16"


def test_only_paths_are_anchored(tmp_path):
    for name in "train/0.tar", "image/a.png", "words/tokenizer.json", "x.npz", "names.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def values(start):
        return dict(
            data=dict(
                path=f"{start}{{train,more}}/{{0..3}}.tar::owner/set::{start}*.txt", split="train"
            ),
            model_init=dict(image=f"{start}x.npz:img", text="owner/model"),
            pp_txt=f"""tokenize(4,'{start}words')|keep("image")""",
            class_names=f"{start}names.txt",
            prefix="train/",
        )

    assert anchored(values(""), [tmp_path / "image", tmp_path]) == values(f"{tmp_path}/")


MARK = "import pathlib; pathlib.Path(__file__ + '.ran').touch()\n"


def test_the_users_files_run_only_when_a_flag_names_them(tmp_path):
    trainer, evaluator = tmp_path / "own.py", tmp_path / "scorer.py"
    trainer.write_text(MARK + Path(TOY).read_text())
    evaluator.write_text(MARK + "def build(*_): pass")
    config = plain(load_config(TOY, {"evals.x": dict(type=str(evaluator))}))
    workdir = stored(tmp_path, config | {"trainer": str(trainer)})
    for command in jaxmem.train, jaxmem.eval:
        with pytest.raises(UserError, match=f"add --trainer {trainer}"):
            command.main([f"--workdir={workdir}"])
    assert not list(tmp_path.glob("*.ran"))
    with pytest.raises(UserError, match=f"add --config.evals.x.type={evaluator}"):
        jaxmem.eval.main([f"--workdir={workdir}", f"--trainer={trainer}"])
    assert reopen(workdir, {"evals.x": "None"}).evals.x is None
    assert [file.name for file in tmp_path.glob("*.ran")] == ["own.py.ran"]
    assert reopen(workdir, {"evals.x.type": str(evaluator)}).evals.x.type == str(evaluator)


def test_an_op_that_the_config_file_replaced_is_not_swapped_for_the_shipped_one(
    tmp_path, monkeypatch
):
    config = load_config(TOY)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "by_users", {})
        registry.Registry().add("value_range", None, write_pairs)
        workdir = stored(tmp_path, config)
    with pytest.raises(UserError, match=f"'value_range' from {__file__}.* the run's --config"):
        reopen(workdir, {})


def test_mistakes(tmp_path):
    for command in jaxmem.train, jaxmem.eval:
        with pytest.raises(UserError, match="Give a --config, or the --workdir"):
            command.main([])
        with pytest.raises(UserError, match="holds no run"):
            command.main([f"--workdir={tmp_path / 'none'}"])
    with pytest.raises(UserError, match="--step needs the --workdir"):
        jaxmem.eval.main([f"--config={TOY}", "--step=3"])
    assert not list(tmp_path.iterdir())
