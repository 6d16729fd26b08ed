"""A gs:// workdir. The clients read the environment once, so each command is a process."""

import json

import jax
import numpy as np
import pytest
from gcs_server import Bucket
from processes import Process, two_hosts
from support import ROOT, TOY, flags, read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_survival import saved, weights

from jaxmem.config import load_config
from jaxmem.loop import training
from jaxmem.weights.exporting import export

pytestmark = pytest.mark.slow
WORKDIR = "--workdir=gs://bucket/run"


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    with Bucket() as server:
        for name, value in server.environment(tmp_path_factory.mktemp("empty")).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))
        yield server
        server.shutdown()


def run(*argv, status=0, **options):
    with Process(*argv, WORKDIR, **options) as process:
        output = process.ends_with(status)
    assert "Traceback" not in output
    return output


def download(bucket, folder):
    for name, data in bucket.objects.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / "run"


def test_a_run_outlasts_a_kill_a_fault_and_damage(bucket, tmp_path):
    keys = {"total_steps": 60, "ckpt_steps": 10, "keep_ckpt_steps": 20, "ckpt_keep_last": 1}
    training.train(load_config(TOY, keys), jax.devices()[:2], str(local := tmp_path / "local"))
    argv = f"--config={TOY}", *flags(keys), "--fake_devices=2"

    with Process(*argv, WORKDIR) as process:

        def kill_before_a_save_ends(method, name):
            if (method, name) == ("POST", "run/checkpoints/40/commit_success.txt"):
                process.kill()
                return 503

        bucket.before = kill_before_a_save_ends
        process.ends_with(-9)
    assert saved(download(bucket, tmp_path / "killed")) == ["20", "30", "40"]

    data = [x for x in bucket.objects if x.startswith("run/checkpoints/30/ocdbt")]
    bucket.before = lambda _, name: 403 * (name in data)
    assert "Cannot read gs://bucket/run/checkpoints/30" in run(*argv, status=1)
    assert saved(download(bucket, tmp_path / "refused")) == ["20", "30"]

    bucket.before = lambda *_: None
    del bucket.objects[max(data, key=lambda x: len(bucket.objects[x]))]
    assert "Going back to step 20" in run(*argv, "--profile=1")
    folder = download(bucket, tmp_path / "finished")
    assert saved(folder) == ["20", "30.damaged", "40", "60"]
    assert weights(folder) == weights(local)
    losses = [(x["step"], x["training_loss"]) for x in read_metrics(local)]
    assert [(x["step"], x["training_loss"]) for x in read_metrics(folder)] == losses
    events = EventAccumulator(str(folder)).Reload().Scalars("training_loss")
    assert [(x.step, x.value) for x in events] == losses
    assert list(folder.glob("plugins/profile/*/*.xplane.pb"))
    for log in "metrics.jsonl", "tfevents":  # 80 lines were logged, and 8 saves begun.
        assert sum(log in name for name in bucket.uploads) < 20


@pytest.mark.full
def test_two_hosts_train_and_then_eval_and_export_read_it(bucket, tmp_path):
    keys = {
        "total_steps": 2,
        "model.backbone": dict(depths=(1,), width=4),
        "model.head": dict(width=8, rates=()),
        "evals.digits.data.split": "test[:8]",
    }
    argv = f"--config={ROOT / 'configs' / 'segment_small.py'}", *flags(keys)
    with two_hosts(*argv, WORKDIR) as hosts:
        for host in hosts:
            host.ends_with(0)
    folder = download(bucket, tmp_path)
    assert (folder / "pictures" / "digits-0000002.png").read_bytes().startswith(b"\x89PNG")

    output = run(*argv, "--fake_devices=1", command="eval")
    scores = json.JSONDecoder().raw_decode(output[output.index('{\n  "step"') :])[0]
    assert len(scores) > 1
    assert scores == pytest.approx({k: read_metrics(folder)[-1][k] for k in scores}, abs=1e-3)

    run("--format=npz", f"--out={tmp_path / 'from_bucket.npz'}", command="export")
    export(str(folder), "npz", str(tmp_path / "from_copy.npz"))
    np.testing.assert_equal(*(dict(np.load(x)) for x in tmp_path.glob("from_*.npz")))


def test_the_extra_is_named_where_it_is_missing(bucket, tmp_path):
    (tmp_path / "gcsfs.py").write_text("raise ImportError")
    assert "pip install gcsfs" in run(
        f"--config={TOY}", status=2, env={"PYTHONPATH": str(tmp_path)}
    )


@pytest.mark.full
def test_two_hosts_keep_the_best_average(bucket, tmp_path):
    entry = dict(type="loss", data=dict(split="test[:21]"), ema=True, log_steps=1)
    keys = {"evals.val": entry, "ema_decay": 0.5, "keep_best": "max:val/loss", "ckpt_keep_last": 1}
    keys |= {"memory.sharding": "fsdp", "lr": 1e-3}
    with two_hosts(f"--config={TOY}", *flags(keys), WORKDIR) as hosts:
        for host in hosts:
            host.ends_with(0)
    alone = training.train(load_config(TOY, keys), jax.devices()[:1], str(tmp_path / "alone"))
    folder, best = download(bucket, tmp_path), alone.best[0]
    assert saved(folder) == [str(best), "6"]
    assert read_metrics(folder)[best - 1]["val/loss"] == pytest.approx(alone.best[2], rel=1e-5)
    argv = "--format=npz", f"--out={tmp_path / 'x.npz'}", "--step=best", "--ema"
    assert f"the average at step {best} " in run(*argv, command="export")


@pytest.mark.full
def test_frozen_weights_outlast_a_kill_and_serve_two_hosts(bucket, tmp_path):
    keys = {"lora.rank": 2, "ckpt_steps": 2, "memory.sharding": "fsdp"}
    argv = f"--config={TOY}", *flags(keys)
    with Process(*argv, "--fake_devices=2", WORKDIR) as process:

        def kill_before_they_are_whole(method, name):
            if method == "POST" and "/frozen-" in name and name.endswith("commit_success.txt"):
                process.kill()
                return 503

        bucket.before = kill_before_they_are_whole
        process.ends_with(-9)
    bucket.before = lambda *_: None
    (unfinished,) = saved(download(bucket, tmp_path / "killed"))

    listings = []
    for steps in 4, 6:
        with two_hosts(*argv, f"--config.total_steps={steps}", WORKDIR) as pair:
            for process in pair:
                assert "saved again" not in process.ends_with(0)
        folder = download(bucket, tmp_path / str(steps))
        listings.append(saved(folder))
    frozen = listings[0][-1]
    assert frozen != unfinished
    assert listings == [["2", "4", frozen], ["4", "6", frozen]]
    assert weights(folder) == weights(tmp_path / "4" / "run")
