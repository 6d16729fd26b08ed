import json
import logging
import shutil
import subprocess
import sys

import jax
import pytest
from support import DIGITS, ROOT, TINY, TOY, flags, read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxmem import train
from jaxmem.config import load_config
from jaxmem.loop import training
from jaxmem.loop.evaluation import Evaluation
from jaxmem.runtime import cli
from jaxmem.step.initial import Initializer
from jaxmem.workdir import claim

RESUMABLE = {"ckpt_steps": 2, "model.dropout": 0.2}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command as `python -m` would. Returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("jaxmem")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def command(*argv):
        with pytest.raises(SystemExit) as caught:
            cli.run(lambda: train.main(argv))
        return caught.value.code, *capsys.readouterr()

    yield command
    logger.setLevel(level)


@pytest.fixture
def no_compiles(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("The mistake was not noticed before the model was compiled.")

    monkeypatch.setattr(Initializer, "state", refuse)
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The workdir of six uninterrupted steps on four devices."""
    folder = tmp_path_factory.mktemp("finished")
    training.train(load_config(TOY, RESUMABLE), jax.devices()[:4], str(folder))
    return folder


def logged_losses(folder):
    events = EventAccumulator(str(folder)).Reload()
    return [(event.step, event.value) for event in events.Scalars("training_loss")]


def test_workdir_holds_config_metrics_events_and_checkpoints(finished):
    records = read_metrics(finished)
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert {"training_loss", "l2_grads", "img/sec/core", "accuracy"} <= records[0].keys()
    assert [record["learning_rate"] for record in records[:2]] == pytest.approx([0, 0.01])
    assert logged_losses(finished) == [(r["step"], r["training_loss"]) for r in records]
    assert json.loads((finished / "config.json").read_text())["model"]["dropout"] == 0.2
    start = json.loads((finished / "starts.jsonl").read_text())
    assert (start["step"], start["devices"], start["device_kind"]) == (0, 4, "cpu")
    assert start["step_bytes"] > 0
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["4", "6"]


def test_resuming_on_other_devices_gives_the_same_run(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "killed")
    shutil.rmtree(folder / "checkpoints" / "6")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "training_l')
    training.train(load_config(TOY, RESUMABLE | {"spmd": "pmap"}), jax.devices()[:2], str(folder))
    expected, actual = read_metrics(finished), read_metrics(folder)
    assert actual[:4] == expected[:4]  # With their speeds: these steps were not run again.
    for name in ("step", "training_loss", "l2_grads", "learning_rate"):
        assert [r[name] for r in actual] == pytest.approx([r[name] for r in expected], rel=1e-5)
    assert [step for step, _ in logged_losses(folder)] == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_is_only_summarised(finished, tmp_path, command):
    folder = shutil.copytree(finished, tmp_path / "copy")
    status, out, _ = command("--config", TOY, *flags(RESUMABLE), "--workdir", str(folder))
    assert status == 0
    assert read_metrics(folder) == read_metrics(finished)
    assert f"training_loss = {read_metrics(finished)[-1]['training_loss']:.4f}" in out


@pytest.mark.usefixtures("no_compiles")
def test_another_models_checkpoint_is_refused(finished, tmp_path, command):
    folder = shutil.copytree(finished, tmp_path / "copy")
    status, _, err = command("--config", TOY, "--config.model.classes=20", "--workdir", str(folder))
    assert status == 2
    assert "params/head/bias: has (16,), the model needs (20,)" in err
    assert (folder / "config.json").read_text() == (finished / "config.json").read_text()


def test_divergence_stops_the_run_and_saves_nothing(tmp_path, command):
    overrides = {"lr": 1e38, "schedule": {}}
    status, _, err = command("--config", TOY, *flags(overrides), "--workdir", "run")
    assert status == 1
    assert "not finite at step 2" in err
    assert not list((tmp_path / "run" / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_contrastive_run_evaluates_and_sums_up_in_a_new_folder(tmp_path, command):
    overrides = {key: value for key, value in TINY.items() if key != "evals"} | {
        "evals.pairs": None,
        "evals.digits.data.split": "test[:20]",
        "evals.digits.batch_size": 1000,
        "evals.digits.log_steps": 3,
    }
    status, out, err = command("--config", DIGITS, *flags(overrides))
    (folder,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert "4 fake CPU devices" in err
    assert "examples/s" in err
    for part in (f"4 steps in runs/{folder.name}", "z/0shot/digits_accuracy", "step memory"):
        assert part in out
    assert [r["step"] for r in read_metrics(folder) if "z/0shot/digits_accuracy" in r] == [3, 4]


def test_a_resume_refuses_another_seed_unless_confirmed(finished, tmp_path, command):
    folder = shutil.copytree(finished, tmp_path / "run")
    argv = "--config", TOY, *flags(RESUMABLE | {"seed": 1, "total_steps": 7}), f"--workdir={folder}"
    status, _, err = command(*argv)
    assert (status, err.splitlines()[-1]) == (2, "  seed: was 0, is 1")
    assert json.loads((folder / "config.json").read_text())["seed"] == 0
    assert command(*argv, "--change_config")[0] == 0
    assert read_metrics(folder)[-1]["step"] == 7


def test_the_config_json_of_a_model_folder_is_not_overwritten(tmp_path, command):
    (tmp_path / "config.json").write_text('{"model_type": "siglip"}')
    assert command("--config", TOY, f"--workdir={tmp_path}")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    assert "siglip" in (tmp_path / "config.json").read_text()


def test_a_failed_evaluation_costs_no_training(tmp_path, monkeypatch):
    def run(self, variables, step, *_):
        if step == 3:
            raise MemoryError
        return {}

    monkeypatch.setattr(Evaluation, "periods", lambda *_: {"x": 3})
    monkeypatch.setattr(Evaluation, "run", run)
    with pytest.raises(MemoryError):
        training.train(load_config(TOY, {"ckpt_steps": 3}), jax.devices()[:1], str(tmp_path))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]


def test_fresh_names_differ_and_name_the_config():
    first, second = (claim.fresh_name("/a/.pyenv/b16.py:variant=L/14") for _ in range(2))
    assert first != second
    assert first.startswith("runs/b16-")


@pytest.mark.usefixtures("no_compiles")
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--config", "missing.py"], "Unknown config file 'missing.py'"),
        (["--workdri", "x"], "Did you mean '--workdir'"),
        (["--lr=1"], "--config.KEY=VALUE"),
        (["--config.lr"], "needs a value"),
        (["--fake_devices", "0"], "above 0"),
        (["--config.spmd", "pmp"], "Did you mean 'pmap'"),
        (["--fake_devices", "3"], "Use 15 or 18"),
        (["--workdir", "file/run"], "Cannot write to the workdir file/run"),
        (["--config.total_steps=0"], "Set total_steps"),
        (["--config.schedule.warmup_step=1"], "Did you mean 'warmup_steps'"),
        (["--config.optax.b2=high"], "optax.b2 must be a number"),
        (["--config.input.data.split=tran"], "Did you mean 'train'"),
        (["--config.input.pp=decod"], "Did you mean 'decode'"),
        (["--config.input.pp=decode|resize(4)"], "input.pp gives 'image' as uint8[4, 4, 3]"),
        (["--config.evals.x.type=zero_shot"], "Did you mean 'zeroshot'"),
    ],
)
def test_mistakes_exit_with_2_and_a_short_message(tmp_path, command, argv, message):
    (tmp_path / "file").write_text("")
    status, out, err = command("--config", TOY, *argv)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert len(err) < 500


def test_help_answers_without_importing_jax():
    argv = [sys.executable, "-X", "importtime", "-m", "jaxmem.train", "--help"]
    result = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--workdir" in result.stdout
    assert "argparse" in imported
    assert not imported & {"jax", "numpy"}


@pytest.fixture
def optimized(default_generator):
    """Compiles as a user's run does."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def first_run_accuracy(command, folder, overrides):
    argv = "--config", "configs/siglip_digits.py", *flags(overrides), "--workdir", str(folder)
    assert command(*argv)[0] == 0
    last = read_metrics(folder)[-1]
    return min(last["z/0shot/digits_accuracy"], last["z/retr/pairs_img2txt_recall@1"])


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_first_run_reads_unseen_handwriting(tmp_path, command):
    assert first_run_accuracy(command, tmp_path / "run", {}) >= 0.9


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_first_run_reads_as_well_with_psum_and_bfloat16(tmp_path, command):
    plain = first_run_accuracy(command, tmp_path / "plain", {})
    other = first_run_accuracy(
        command, tmp_path / "other", {"loss.collective": "psum", "dtype": "bfloat16"}
    )
    assert other >= max(0.9, plain - 0.02)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_clip_learns_the_task_too(tmp_path, command):
    clip = {"model.form": "clip", "loss.kind": "softmax", "total_steps": 500}
    assert first_run_accuracy(command, tmp_path / "run", clip) >= 0.8
