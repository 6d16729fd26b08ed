"""Absurd sizes are refused at once, and large ones are not."""

import json
import resource
import zipfile

import braceexpand
import jax
import pytest
from etils import epath
from processes import Process
from support import DIGITS, TOY, tiny_config, tiny_distill, tiny_ijepa, tiny_segment

from jaxmem import model_keys, plan
from jaxmem.config import limits, load_config
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data import open_source, patterns, pp
from jaxmem.errors import UserError
from jaxmem.evaluators.registry import check_evaluator
from jaxmem.loop import inputs, memory, training
from jaxmem.planner.row import Row
from jaxmem.planner.search import max_batch
from jaxmem.planner.targets import Target
from jaxmem.step.builder import Step
from jaxmem.weights import npz
from jaxmem.workdir import runs


@pytest.mark.parametrize(
    "pattern",
    [
        "{000000000..999999999}.tar",
        "{0..999}/{0..999}/{0..999}.tar",
        "{a,{b,{999999999..0}}}.tar",
        "{{0..999}{0..999}{0..999}}.tar",
        "{a,b}" * 30,
        "{a..z}" * 7,
    ],
)
def test_braces_of_too_many_names(pattern):
    with pytest.raises(UserError, match="more than 1,000,000 files"):
        open_source(dict(path=pattern))


@pytest.mark.parametrize("pattern", ["{{0..999999999},a}{", "{0..9}}", "{" * 2000 + "}" * 2000])
def test_braces_that_cannot_be_read(pattern):
    with pytest.raises(UserError, match="are not like"):
        open_source(dict(path=pattern))


@pytest.mark.parametrize(
    "pattern",
    ["{a{0..999},b{0..999},c{0..999}}", "a,b{9..-4..3}{x}{,y}", r"\{1,2\}{c..h..2}{0..3..0}"],
)
def test_braces_are_counted_as_they_expand(pattern):
    assert patterns._count(pattern) == len(list(braceexpand.braceexpand(pattern)))


@pytest.mark.parametrize(
    "op",
    [
        *(f"{name}(100000)" for name in ("resize", "resize_small", "resize_long", "tokenize")),
        *(f"{name}_crop(100000)" for name in ("central", "random", "inception", "paired")),
        "resize((8,100000))",
        "decode_jpeg_and_inception_crop(100000)",
        "paired_fit(100000)",
        "paired_rescale(1,100000)",
        "paired_rescale(smaller_size=100000)",
        "randaug(100000)",
        "onehot(1000000000)",
    ],
)
def test_ops_of_absurd_sizes(op):
    with pytest.raises(UserError, match=rf"In the pp op {op.partition('(')[0]}: .*(below|<) 1"):
        pp.parse(op)


@pytest.mark.parametrize("value", [0, 10**9])
@pytest.mark.parametrize(
    ("make", "key"),
    [
        *((tiny_config, f"model.image.{key}") for key in (*model_keys.SIZE_KEYS, "res")),
        *((tiny_config, f"model.text.{key}") for key in ("depth", "vocab_size", "max_len")),
        (tiny_config, "input.batch_size"),
        (tiny_ijepa, "model.image.width"),
        (tiny_ijepa, "model.predictor.depth"),
        (tiny_ijepa, "mask.group_size"),
        (tiny_distill, "model.text.depth"),
        (tiny_distill, "model.unet.widths"),
        (tiny_distill, "model.vae.units"),
        (tiny_segment, "model.backbone.depths"),
        (tiny_segment, "model.head.width"),
    ],
)
def test_models_of_absurd_sizes(make, key, value):
    text = f"({value},)" if key.endswith(("widths", "depths")) else str(value)
    with pytest.raises(UserError, match=rf"{key} must be at least \d and below"):
        Step(make({key: text}), jax.devices()[:1])


def test_too_many_patches_to_mask():
    with pytest.raises(UserError, match="16,384 patches"):
        Step(tiny_ijepa({"model.image.res": 8000}), jax.devices()[:1])


def test_a_config_file_cannot_set_a_depth_of_0(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def get_config(): return dict(total_steps=1, model=dict(text=dict(depth=0)))")
    with pytest.raises(UserError, match=r"model\.text\.depth must be at least 1.*None"):
        load_config(str(file))


def test_stored_sizes_of_0_still_mean_the_variants(tmp_path):
    config = load_config("configs/siglip_b16.py")
    stored = plain(config)
    for tower in "image", "text":
        stored["model"][tower] |= dict.fromkeys(model_keys.SIZE_KEYS, 0)
    (tmp_path / "config.json").write_text(json.dumps(stored))
    workdir = epath.Path(tmp_path)
    assert model_keys.sizes(runs.read_config(workdir).model, "image") == (768, 12, 3072, 12)
    assert not runs.differences(workdir, config, "")

    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.comment = json.dumps({"model": stored["model"]}).encode()
    described = override(npz.description(str(tmp_path / "x.npz")), {})
    assert model_keys.sizes(described.model, "text") == (768, 12, 3072, 12)


def test_an_evaluators_batch():
    options = dict(type="retrieval", data=dict(name="x"), pp="", batch_size=10**9)
    with pytest.raises(UserError, match=r"evals\.x: batch_size .* below 100,000,000"):
        check_evaluator("x", options, ["image", "text"])


@pytest.mark.slow
def test_a_plan_may_have_a_batch_of_many_millions(capsys):
    with pytest.raises(UserError, match="below 100,000,000"):
        plan.main(["--config", TOY, "--target=cpu:2", "--per_device_batch=50000000"])
    assert plan.main(["--config", TOY, "--target=cpu:2", f"--per_device_batch={2**25}"]) == 0
    assert f"{2**26:,}" in capsys.readouterr().out


def test_the_search_for_a_batch_stops_at_the_limit():
    class Roomy:
        def step(self, config, target):
            row = Row("cpu", 2, config.input.batch_size, peak_bytes=config.input.batch_size)
            row.judge(2**40)
            return row

        def add_loss(self, *_):
            pass

    rows = max_batch.search(Roomy(), load_config(TOY), Target("cpu", 2))
    assert [row.batch_size for row in rows if row.answer] == [limits.BATCH - 2]


def test_a_batch_that_cannot_be_held_is_refused_before_the_data_is_opened(tmp_path):
    keys = {"input.batch_size": 2**26, "model.image.res": 1024, "input.data.path": "absent.csv"}
    with pytest.raises(UserError, match=r"A batch of 67,108,864 takes .* on each device"):
        training.train(tiny_config(keys), jax.devices()[:1], str(tmp_path))


@pytest.mark.slow
def test_a_large_batch_is_not_loaded_before_the_compile_refuses_it(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "capacity_of", lambda _: 2**20)
    monkeypatch.delattr(inputs, "train_batches")
    with pytest.raises(memory.DoesNotFit):
        training.train(
            load_config(TOY, {"input.batch_size": 10**5}), jax.devices()[:1], str(tmp_path)
        )


def test_a_wrong_size_shows_in_the_first_example(tmp_path, monkeypatch):
    monkeypatch.delattr(inputs, "train_batches")
    config = load_config(TOY, {"input.pp": 'decode|resize(500)|tokenize(4,"digits")'})
    with pytest.raises(UserError, match=r"gives 'image' as uint8\[500, 500, 3\]"):
        training.train(config, jax.devices()[:1], str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("input.data.path={a,{0..999999999}}.tar", "more than 1,000,000 files"),
        ("input.batch_size=1000000000", "below 100,000,000"),
        ("input.pp=decode|resize(100000)", "below 10,000"),
    ],
)
def test_refusals_need_little_memory(tmp_path, flag, message):
    argv = "--config", DIGITS, f"--config.{flag}", "--workdir", tmp_path
    with Process(*argv) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**31, 2**31))
        output = process.ends_with(2)
    assert message in output
    assert "Traceback" not in output
