"""A workdir that is removed, moved or taken over while a command uses it."""

import shutil

import jax
import pytest
from etils import epath
from support import TOY

from jaxmem.config import load_config
from jaxmem.errors import RunFailed
from jaxmem.loop import offline, training
from jaxmem.workdir import checkpoint, runs
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.metrics import MetricWriter

KEYS = {
    "total_steps": 2,
    "ckpt_steps": 1,
    "evals.x": dict(type="loss", data=dict(split="test[:2]")),
}


def train(folder, **keys):
    return training.train(load_config(TOY, KEYS | keys), jax.devices()[:1], str(folder))


def before(monkeypatch, owner, name, action):
    original = vars(owner)[name]

    def wrapped(*arguments, **keys):
        action()
        return original(*arguments, **keys)

    monkeypatch.setattr(owner, name, wrapped)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"))
    return folder


MOMENTS = [
    (Checkpoints, "__init__"),
    (Checkpoints, "check"),
    (Checkpoints, "restore"),
    (runs, "write_config"),
    (MetricWriter, "__init__"),
    (MetricWriter, "write"),
    (Checkpoints, "save"),
    (MetricWriter, "amend"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), MOMENTS, ids=lambda x: getattr(x, "__name__", x))
def test_training_says_that_its_workdir_has_vanished(finished, tmp_path, monkeypatch, owner, name):
    folder = shutil.copytree(finished, tmp_path / "run")
    before(monkeypatch, owner, name, lambda: shutil.rmtree(folder, ignore_errors=True))
    with pytest.raises(RunFailed, match=f"^The workdir {folder} has vanished"):
        train(folder, total_steps=3)


def test_so_does_reading_its_weights(finished, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    before(monkeypatch, checkpoint, "read_notes", lambda: shutil.rmtree(folder))
    for read in (
        lambda: checkpoint.read_variables(epath.Path(folder)),
        lambda: offline.evaluate(load_config(TOY, KEYS), jax.devices()[:1], str(folder)),
    ):
        shutil.copytree(finished, folder)
        with pytest.raises(RunFailed, match=f"^The workdir {folder} has vanished"):
            read()


def test_a_run_leaves_alone_the_one_that_has_taken_its_place(finished, tmp_path, monkeypatch):
    folder = tmp_path / "run"

    def replace():
        shutil.rmtree(folder)
        shutil.copytree(finished, folder)

    before(monkeypatch, training._Loop, "train", replace)
    with pytest.raises(RunFailed, match="Another run has started"):
        train(folder, ckpt_keep_last=1)
    assert checkpoint.saved_steps(epath.Path(folder)) == [1, 2]
    assert (folder / "metrics.jsonl").read_text() == (finished / "metrics.jsonl").read_text()


def test_losing_the_config_costs_no_checkpoint(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    before(monkeypatch, MetricWriter, "amend", (folder / "config.json").unlink)
    with pytest.raises(RunFailed):
        train(folder)
    assert checkpoint.saved_steps(epath.Path(folder)) == [1, 2]
