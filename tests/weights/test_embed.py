"""`python -m jaxmem.embed`."""

import signal
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from support import ROOT, random_variables, tiny_ijepa
from weights_support import random_run, save_run, write_images

import jaxmem
from jaxmem import embed
from jaxmem.data import encode_png
from jaxmem.data.source import as_source
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.weights import embedding

PIXEL = encode_png(np.zeros((1, 1)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return random_run(tmp_path_factory.mktemp("run"), {"model.out_dim": (512, 512)})[0]


@pytest.fixture(scope="module")
def model(run):
    return jaxmem.load(run)


def command(*words):
    return embed.main([str(word) for word in words])


def test_rows_equal_the_models_and_bad_records_are_named(run, model, tmp_path, capsys):
    wide, tall = write_images(tmp_path)
    (tmp_path / "cut.png").write_bytes(tall.read_bytes()[:200])
    names = "wide.jpg", "cut.png", "gone.png", "gone.png", "tall.png", "wide.jpg"
    lines = "".join(f"{name},кот {i}\n" for i, name in enumerate(names))
    (table := tmp_path / "pairs.csv").write_text("a,b\n" + lines, "cp1251")
    flags = "--image_key=a", "--caption_key=b", "--encoding=cp1251", "--batch_size=2"
    command("--model", run, table, "--out", tmp_path / "new" / "z.npz", *flags)

    z, shown = dict(np.load(tmp_path / "new" / "z.npz")), capsys.readouterr()
    np.testing.assert_allclose(z["image"], model.embed_images([wide, tall, wide], 2), atol=1e-6)
    np.testing.assert_allclose(
        z["text"], model.embed_texts(["кот 0", "кот 4", "кот 5"], 2), atol=1e-6
    )
    assert z["key"].tolist() == [f"{table}, line {i + 2} ({names[i]})" for i in (0, 4, 5)]
    assert "Wrote 3 rows" in shown.out
    assert "skipped 3 bad records" in shown.out
    assert shown.err.count("Skipped") == 3
    assert "line 3 (cut.png): damaged image" in shown.err
    assert "6/6" in shown.err
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["z.npz"]


def test_examples_with_no_caption_or_several(model, tmp_path):
    captions = [None, None, None, ["a", "b"], b"c", "d", None]
    source = [{"image": PIXEL} | ({"caption": x} if x else {}) for x in captions]
    embedding.write(model, as_source(source), out := tmp_path / "z.npz", 2)
    text = dict(np.load(out))["text"]
    np.testing.assert_allclose(text[3:6], model.embed_texts(["a", "c", "d"], 2), atol=1e-6)
    np.testing.assert_array_equal(text.any(axis=1), [bool(x) for x in captions])

    embedding.write(model, as_source(source[:2]), out, 2)
    assert dict(np.load(out)).keys() == {"image", "key"}


@pytest.mark.slow
def test_a_model_without_a_text_tower(tmp_path):
    step = Step(tiny_ijepa(), jax.devices()[:1])
    run = save_run(tmp_path / "run", step.config, random_variables(step))
    (folder := tmp_path / "data").mkdir()
    paths = sorted(write_images(folder))
    for path in paths:
        path.with_suffix(".txt").write_text("a caption")
    command("--model", run, folder, "--out", tmp_path / "z.npz")
    z = dict(np.load(tmp_path / "z.npz"))
    assert z.keys() == {"image", "key"}
    assert z["key"].tolist() == [str(path) for path in paths]
    np.testing.assert_allclose(z["image"], jaxmem.load(run).embed_images(paths), atol=1e-6)


def test_memory_does_not_grow_with_the_data(model, tmp_path):
    def peak(count):
        source = [{"image": PIXEL, "caption": "a"}] * count
        tracemalloc.start()
        try:
            assert embedding.write(model, as_source(source), tmp_path / "z.npz", 32) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model.embed_images(write_images(tmp_path)[1:] * 32), model.embed_texts(["a"] * 32)  # Compiles.
    few, many = peak(128), peak(1024)
    assert many - few < 0.1 * (tmp_path / "z.npz").stat().st_size


def test_a_failure_leaves_the_old_file(model, tmp_path):
    class Interrupted(list):
        def __getitem__(self, index):
            if index == 3:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    (out := tmp_path / "z.npz").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        embedding.write(model, as_source(Interrupted([{"image": PIXEL}] * 4)), out, 2)
    with pytest.raises(UserError, match="No example can be used"):
        embedding.write(model, as_source([{"image": b"text"}, {"caption": "a"}]), out, 2)
    with pytest.raises(UserError, match="Cannot write"):
        embedding.write(model, as_source([{"image": PIXEL}]), out / "z.npz", 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("out", "message"),
    [("z.npy", "ends in .npz"), ("weights.npz", "replace the model"), ("z.npz", "absent.csv")],
)
def test_mistakes(out, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        command("--model", "weights.npz", "absent.csv", "--out", out)


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--model=a", 2)])
def test_flags_are_answered_without_jax(flag, status):
    argv = sys.executable, "-X", "importtime", "-m", "jaxmem.embed", flag
    done = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "argparse" in imported
    assert "jax" not in imported


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_earlier_file_and_no_draft(model, number, tmp_path, monkeypatch):
    def stopped(*args):
        assert len(list(tmp_path.iterdir())) == 2
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)

    out = tmp_path / "z.npz"
    out.write_text("earlier")
    monkeypatch.setattr("shutil.copyfileobj", stopped)
    before = signal.signal(number, signal.SIG_DFL)  # Under nohup, SIGHUP is ignored.
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            embedding.write(model, as_source([{"image": PIXEL}]), out, 2)
    finally:
        signal.signal(number, before)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_text() == "earlier"
