"""Kills, full disks, damaged checkpoints, non-finite steps and long runs."""

import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest
from etils import epath
from processes import Process, environment, wait_for
from support import (
    ROOT,
    TOY,
    controls,
    flags,
    only_in_full,
    random_batch,
    random_state,
    read_metrics,
)

import jaxmem
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.data.source import as_source
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop import opening, training
from jaxmem.loop.evaluation import Evaluation
from jaxmem.loop.inputs import Inputs
from jaxmem.step.builder import Step
from jaxmem.weights.exporting import export
from jaxmem.workdir.checkpoint import read_variables
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.runs import read_config


def train(folder, keys=None, **options):
    config = load_config(TOY, {"ckpt_steps": 2} | (keys or {}))
    return training.train(config, jax.devices()[:2], str(folder), **options)


def weights(folder):
    return read_variables(epath.Path(folder))[1].params["head"]["kernel"].tobytes()


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"))
    return folder


def largest_file(folder):
    return max((x for x in folder.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)


def flip_a_bit(folder):
    data = bytearray(largest_file(folder).read_bytes())
    data[len(data) // 2] ^= 4
    largest_file(folder).write_bytes(data)


DAMAGE = {
    "flipped bit": flip_a_bit,
    "cut short": lambda folder: os.truncate(largest_file(folder), 1000),
    "no metadata": lambda folder: (folder / "_METADATA").write_text(""),
    "short JSON": lambda folder: os.truncate(folder / "_sharding", 10),
    "no data": lambda folder: largest_file(folder).unlink(),
    "no index": lambda folder: (folder / "manifest.ocdbt").unlink(),
    "emptied": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(finished, tmp_path, caplog, damage):
    folder = shutil.copytree(finished, tmp_path / "run")
    DAMAGE[damage](folder / "checkpoints" / "6")
    with caplog.at_level(logging.WARNING, "jaxmem"):
        train(folder)
    assert "checkpoints/6 is damaged" in caplog.text
    assert saved(folder) == ["4", "6", "6.damaged"]
    assert weights(folder) == weights(finished)
    assert [line["step"] for line in read_metrics(folder)] == [1, 2, 3, 4, 5, 6]


def test_without_a_whole_checkpoint_nothing_is_touched(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for step in "46":
        flip_a_bit(folder / "checkpoints" / step)
    with pytest.raises(UserError, match="No checkpoint"):
        train(folder)
    assert (saved(folder), read_metrics(folder)) == (["4", "6"], read_metrics(finished))


@pytest.mark.parametrize("part", ["_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "data"])
def test_a_passing_fault_is_not_taken_for_damage(finished, tmp_path, part):
    folder = shutil.copytree(finished, tmp_path / "run")
    newest = folder / "checkpoints" / "6"
    file = largest_file(newest) if part == "data" else newest / part
    file.rename(tmp_path / "away")
    file.symlink_to(file)  # The system now refuses to open it, even for root.
    for read in train, weights:
        with pytest.raises(RunFailed, match="checkpoints/6: Too many levels"):
            read(folder)
    assert (saved(folder), read_metrics(folder)) == (["4", "6"], read_metrics(finished))
    (tmp_path / "away").replace(file)
    assert weights(folder) == weights(finished)


def test_a_checkpoint_is_cast_to_a_new_dtype(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    keys = {"optax.mu_dtype": "bfloat16", "total_steps": 7}
    states = [Step(load_config(TOY, x), jax.devices()[:2]).state for x in ({}, keys)]
    before, after = (Checkpoints(epath.Path(folder)).restore(x)[1] for x in states)
    assert "bfloat16" in {x.dtype.name for x in jax.tree.leaves(after)}
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a.astype(b.dtype), b), before, after)
    train(folder, keys, change_config=True)
    assert saved(folder) == ["6", "7"]


def test_saving_runs_no_program_on_the_state(tmp_path, monkeypatch):
    """By default Orbax slices replicated arrays, which may be offloaded, on their devices."""
    state = random_state(Step(load_config(TOY), jax.devices()[:2]))
    monkeypatch.delattr(jax.lax, "slice_in_dim")
    checkpoints = Checkpoints(epath.Path(tmp_path))
    checkpoints.save(1, state)
    checkpoints.wait()
    assert weights(tmp_path) == np.asarray(state.variables.params["head"]["kernel"]).tobytes()


FOREIGN = {
    "metrics.jsonl": '{"step": 1, "loss": 3}\n',
    "checkpoints/3/model.pt": "weights",
    "checkpoints/3.tmp/model.pt": "weights",
    "pictures/masks-0000006.png": "pixels",
    "config.json": '{"trainer": "lightning"}',
}


@pytest.mark.parametrize("name", FOREIGN)
def test_the_files_of_something_else_are_left_alone(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(FOREIGN[name])
    with pytest.raises(UserError, match="not from a jaxmem run"):
        train(tmp_path)
    assert {x: x.read_text() for x in tmp_path.rglob("*") if x.is_file()} == {file: FOREIGN[name]}


def test_a_run_starts_among_unrelated_files_and_the_remains_of_a_killed_start(tmp_path):
    for name in "checkpoints", "pictures":
        (tmp_path / name).mkdir()
    for name in ".lock", ".probe-5", ".config.json.tmp", "notes.txt", "pictures/cat.png":
        (tmp_path / name).write_text("x")
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")  # As if killed before its first save.
    train(tmp_path)
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "pictures" / "cat.png").read_text() == "x"


@pytest.mark.parametrize("path", ["s3://bucket/run", "hdfs://host/run"])
def test_a_workdir_that_orbax_cannot_use_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for use in train, jaxmem.load, lambda x: export(x, "npz", "out.npz"):
        with pytest.raises(UserError, match="Give a local or mounted folder, or gs://"):
            use(path)
    assert not list(tmp_path.iterdir())


def test_data_of_another_size_is_another_run(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "open_for_training", lambda data: as_source([{}] * 7))
    with pytest.raises(UserError, match="were 30,000, are 7"):
        train(shutil.copytree(finished, tmp_path / "run"))


def test_a_newer_format_is_refused(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    notes = folder / "checkpoints" / "6" / "_CHECKPOINT_METADATA"
    notes.write_text(notes.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(UserError, match="format 99, from a newer jaxmem"):
        train(folder)


def test_retention_keeps_the_newest_and_the_multiples(tmp_path):
    train(tmp_path, {"total_steps": 8, "ckpt_steps": 1, "ckpt_keep_last": 1, "keep_ckpt_steps": 3})
    assert saved(tmp_path) == ["3", "6", "8"]


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "from before the marks"])
def test_what_was_kept_for_good_outlasts_other_configs(tmp_path, marked):
    keys = {"ckpt_steps": 1, "ckpt_keep_last": 1}
    train(tmp_path, keys | {"total_steps": 4, "keep_ckpt_percent": 0.5})
    for mark in () if marked else list(tmp_path.glob("checkpoints/*/KEEP")):
        mark.unlink()
    train(tmp_path, keys | {"total_steps": 6, "keep_ckpt_percent": 0.5})
    train(tmp_path, keys | {"total_steps": 8})
    assert saved(tmp_path) == ["2", "4", "6", "8"]


def test_a_longer_run_reports_its_jump_in_learning_rate_and_can_be_profiled(
    finished, tmp_path, caplog
):
    folder = shutil.copytree(finished, tmp_path / "run")
    with caplog.at_level(logging.WARNING, "jaxmem"):
        train(folder, {"total_steps": 11}, profile=2)
    assert "11 steps, not 6. After step 6 the learning rate is 0.005, not 0." in caplog.text
    assert list(folder.glob("plugins/profile/*/*.xplane.pb"))


def test_an_evaluation_that_was_cut_short_is_made_up_for(tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluation, "periods", lambda *_: {"x": 0})
    monkeypatch.setattr(Evaluation, "run", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train(tmp_path)
    for score in 1, 2:
        monkeypatch.setattr(Evaluation, "run", lambda *_, score=score: {"z/x": score})
        train(tmp_path)
    assert [(x["step"], x.get("z/x")) for x in read_metrics(tmp_path)[-2:]] == [(5, None), (6, 1)]


FLOATS = {"input.pp": 'decode|value_range(-1,1)|reshape((8,24,3))|tokenize(4,"digits")'}


def test_a_step_that_is_not_finite_changes_nothing():
    step = Step(load_config(TOY, FLOATS), jax.devices()[:2])
    batch, before = random_batch(step), jax.device_get(random_state(step))
    batch["image"][3, 0, 0, 0] = np.inf
    after, metrics = (
        step.single.trace()
        .lower()
        .compile()(random_state(step), step.batches.put(batch), controls(step))
    )
    assert not np.isfinite(metrics["training_loss"])
    jax.tree.map(np.testing.assert_array_equal, after, before)


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_steps_that_are_not_finite_are_named_then_skipped_or_fatal(
    tmp_path, monkeypatch, caplog, allowed
):
    def complete(self, index, batch):
        return {
            "image": batch["image"] * np.float32(np.nan if index in (2, 3) else 1),
            "labels": batch["labels"],
        }

    monkeypatch.setattr(Inputs, "_complete", complete)
    keys = FLOATS | {"skip_nonfinite": allowed, "log_training_steps": 100}
    if allowed < 2:
        with pytest.raises(RunFailed, match=f"loss is not finite at step {3 + allowed}"):
            train(tmp_path, keys)
        assert saved(tmp_path) == ["2"]
        return
    with caplog.at_level(logging.WARNING, "jaxmem"):
        metrics = train(tmp_path, keys).metrics
    assert "at step 3, so" in caplog.text
    assert (metrics["skipped_steps"], np.isfinite(metrics["training_loss"])) == (2, True)


@pytest.mark.slow
def test_a_full_disk_loses_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "6")
    argv = f"--config={TOY}", "--config.ckpt_steps=2", "--fake_devices=2", f"--workdir={folder}"
    with Process(*argv) as run:
        resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        output = run.ends_with(1)
    assert f"error: Cannot save step 6 in {folder}/checkpoints: File too large" in output
    assert "goes on from step 4" in output
    assert "Traceback" not in output
    assert saved(folder) == ["4"]
    train(folder)
    assert weights(folder) == weights(finished)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_a_workdir_in_use_is_refused_and_a_signal_saves(tmp_path, number, workers):
    keys = {"total_steps": 10**6, "ckpt_steps": 0, "input.workers": workers}
    with Process(f"--config={TOY}", *flags(keys), f"--workdir={tmp_path}") as run:
        wait_for(lambda: (x := tmp_path / "metrics.jsonl").exists() and x.stat().st_size, run)
        with pytest.raises(UserError, match="in use by another run"):
            train(tmp_path, keys)
        children = psutil.Process(run.pid).children()
        for child in children:  # Terminals and schedulers signal the workers too.
            child.send_signal(number)
        lines = len(read_metrics(tmp_path))
        wait_for(lambda: (tmp_path / "metrics.jsonl").read_text().count("\n") > lines + 1, run)
        run.send_signal(number)
        assert "Traceback" not in run.ends_with(128 + number)
        assert not psutil.wait_procs(children, timeout=20)[1]
    assert saved(tmp_path) == [str(read_metrics(tmp_path)[-1]["step"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [{}, only_in_full(dict(offload="inputs+optimizer", microbatch=4))], ids=str
)
def test_killed_runs_end_as_an_undisturbed_one(memory):
    argv = sys.executable, ROOT / "benchmarks" / "kill_soak.py", TOY, "--kills=2", "--steps=20"
    argv += (f"--set=memory={memory}",)
    done = subprocess.run(argv, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 kills" in done.stdout


@pytest.mark.full
@pytest.mark.slow
def test_ten_thousand_steps_need_no_more_memory_and_no_more_compiles(tmp_path):
    keys = {
        "total_steps": 10_000,
        "log_training_steps": 100,
        "ckpt_steps": 1000,
        "input.batch_size": 4,
    }
    keys["input.data.split"] = "train[:400]"
    argv = f"--config={TOY}", *flags(keys), "--fake_devices=2", f"--workdir={tmp_path}"
    with Process(*argv, env={"JAX_LOG_COMPILES": "1"}) as run:
        starting, training = run.ends_with(0).split("step 0/10000", 1)
    assert starting.count("Finished XLA compilation of jit(step)") == 1
    assert "jit(step)" not in training
    assert training.count("XLA compilation") < 10
    sizes = {line["step"]: line["memory/host_bytes"] for line in read_metrics(tmp_path)}
    assert sizes[10_000] - sizes[3000] < 10 * 2**20


@pytest.mark.full
@pytest.mark.slow
def test_programs_are_cached_except_for_several_cpu_devices(tmp_path):
    env = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }

    def run(devices, steps):
        argv = f"--config={TOY}", f"--config.total_steps={steps}", f"--fake_devices={devices}"
        with Process(*argv, f"--workdir={tmp_path / 'run'}", env=env) as process:
            hit = "cache hit for 'jit_step'" in process.ends_with(0)
        return hit, len(list(tmp_path.glob("jaxmem/programs/jit_step-*-cache")))

    assert [run(1, 2), run(1, 3), run(2, 4)] == [(False, 1), (True, 1), (False, 1)]


def test_a_workdir_of_format_1_loads_exports_and_resumes(tmp_path):
    """The fixture is never to be written again. expected.json is what its own code made of it."""
    folder = shutil.copytree(ROOT / "tests" / "workdirs" / "format1", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    found = jaxmem.load(folder).embed_texts(["one two three"])[0]
    np.testing.assert_allclose(found, expected["embedding"], atol=1e-5)
    assert export(str(folder), "npz", str(tmp_path / "out.npz")) == 2
    config = override(read_config(epath.Path(folder)), {"total_steps": 4})
    training.train(config, jax.devices()[:1], str(folder))
    losses = [line["training_loss"] for line in read_metrics(folder)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)
