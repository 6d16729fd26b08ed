"""Weights & Biases, with the real client in its offline mode."""

import json
import socket
import struct
import sys
import types

import jax
import pytest
from support import TOY, read_metrics

from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import training


def train(folder, **keys):
    return training.train(load_config(TOY, keys), jax.devices()[:1], str(folder))


@pytest.fixture
def offline(tmp_path_factory, monkeypatch):
    """Switches off all reporting, and points the client at a port that nothing may call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url, home = f"http://127.0.0.1:{server.getsockname()[1]}", tmp_path_factory.mktemp("wandb")
        for name, value in dict(
            MODE="offline",
            ERROR_REPORTING="false",
            BASE_URL=url,
            X_STATS_COREWEAVE_METADATA_BASE_URL=url,
            **{f"X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")},
            **{f"{name}_DIR": home for name in ("CONFIG", "CACHE", "DATA")},
            CONSOLE="off",
        ).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        monkeypatch.delenv("WANDB_DIR", raising=False)
        import wandb

        yield
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def records(file):
    """Reads LevelDB's log format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""
        if -at % 32768 < 7:
            at += -at % 32768


@pytest.mark.slow
def test_a_resumed_run_continues_its_record(tmp_path, offline):
    evals = dict(val=dict(type="loss", data=dict(split="test[:8]"), log_steps=2))
    train(tmp_path, total_steps=2, evals=evals, wandb=dict(project="toy"))
    train(tmp_path, total_steps=4, evals=evals, wandb=dict(project="toy", tags=["again"]))
    found = [x for file in sorted(tmp_path.glob("wandb/offline*/*.wandb")) for x in records(file)]
    starts = [(x.run.project, x.run.run_id) for x in found if x.HasField("run")]
    assert starts == 2 * [("toy", (tmp_path / "wandb_id").read_text())]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in x.history.item}
        for x in found
        if x.HasField("history")
    ]
    lines = read_metrics(tmp_path)
    assert [row["_step"] for row in rows] == [line.pop("step") for line in lines] == [1, 2, 3, 4]
    assert [{k: x for k, x in row.items() if k[0] != "_"} for row in rows] == lines
    assert "val/loss" in rows[1]


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failure_costs_no_training(tmp_path, monkeypatch, caplog, failing):
    def part(name):
        def call(*args, **kwargs):
            if name == failing:
                raise ConnectionError("no route")
            return types.SimpleNamespace(id="x", log=part("log"), finish=part("finish"))

        return call

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=part("init")))
    assert train(tmp_path, total_steps=2, wandb={}).steps == 2
    assert caplog.text.count("goes on without it: no route") == 1


def test_mistakes_are_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda project: None))
    with pytest.raises(UserError, match="Did you mean 'project'"):
        train(tmp_path, wandb=dict(projct="x"))
    with pytest.raises(UserError, match="None or a dict"):
        train(tmp_path, wandb="mine")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(tmp_path, wandb={})
    assert not [*tmp_path.iterdir()]
