"""An export loses no file, leaves no draft, and can be read by whoever may read new files."""

import json
import os
import signal
import subprocess
import sys

import pytest
from etils import epath
from weights_support import random_run

from jaxmem.errors import UserError
from jaxmem.weights import drafts, publishing
from jaxmem.weights.exporting import export


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return random_run(tmp_path_factory.mktemp("publishing") / "run")[0]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


SIGLIP = json.dumps(dict(tokenizer_class="SiglipTokenizer", added_tokens_decoder={}))


@pytest.mark.parametrize(
    "new", [{"model.safetensors": "classifier"}, {"tokenizer_config.json": SIGLIP}]
)
def test_a_tokenizer_that_would_not_be_read_stays_where_it_is(new, tmp_path):
    old = {"tokenizer.json": "mine", "added_tokens.json": "mine"}
    publishing.publish(write(tmp_path / "draft", new), epath.Path(write(tmp_path / "out", old)))
    assert contents(tmp_path / "out") == old | new


def test_files_that_would_be_read_are_renamed_over_nothing(tmp_path):
    old = {"part/added_tokens.json": "second", "part/added_tokens.json.old": "first"}
    new = {"part/tokenizer_config.json": "{}"}
    publishing.publish(write(tmp_path / "draft", new), epath.Path(write(tmp_path / "out", old)))
    kept = {"part/added_tokens.json.old": "first", "part/added_tokens.json.old2": "second"}
    assert contents(tmp_path / "out") == kept | new


def test_every_file_follows_the_umask(run, tmp_path):
    before = os.umask(0o027)
    try:
        export(run, "hf", str(tmp_path / "hf"))
        export(run, "npz", str(tmp_path / "x.npz"))
    finally:
        os.umask(before)
    assert (tmp_path / "hf" / "model.safetensors").exists()
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o750 if path.is_dir() else 0o640), path


@pytest.mark.parametrize(("form", "name"), [("hf", "."), ("hf", "new"), ("npz", "x.npz")])
def test_sigterm_leaves_no_draft(run, form, name, tmp_path, monkeypatch):
    def terminated(*args, **kwargs):
        assert any(tmp_path.iterdir())
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("numpy.savez", terminated)
    monkeypatch.setattr("safetensors.numpy.save_file", terminated)
    with pytest.raises(SystemExit, match="143"):
        export(run, form, str(tmp_path / name))
    assert not any(tmp_path.iterdir())


def test_a_signal_does_not_leave_half_of_each_model(run, tmp_path, monkeypatch):
    def interrupted(draft, target, publish=publishing.publish):
        signal.raise_signal(signal.SIGINT)
        publish(draft, target)

    monkeypatch.setattr(publishing, "publish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(run, "hf", str(tmp_path))
    assert {"config.json", "model.safetensors", "tokenizer.json"} < set(os.listdir(tmp_path))


def test_the_draft_of_a_killed_process_is_removed_and_a_live_one_is_not(tmp_path):
    ended = subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    with drafts.scratch(tmp_path) as live:
        dead = live.with_name(live.name.replace(f"-{os.getpid()}.", f"-{ended.pid}."))
        write(dead, {"draft": "weights"})
        with drafts.scratch(tmp_path):
            assert live.exists()
            assert not dead.exists()


@pytest.mark.parametrize(("form", "name"), [("hf", "3"), ("hf", "900/hf"), ("npz", "3/x.npz")])
def test_an_export_is_not_put_where_training_removes_it(run, form, name, tmp_path):
    write(tmp_path, {"metrics.jsonl": ""})
    with pytest.raises(UserError, match="which training may remove"):
        export(run, form, str(tmp_path / "checkpoints" / name))
    assert not (tmp_path / "checkpoints").exists()
