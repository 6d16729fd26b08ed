"""`loss.duplicates`, from the stored examples to the step's gradients."""

import itertools

import jax
import numpy as np
import pytest
from etils import epath
from loss_reference import dense
from support import (
    DIGITS,
    assert_trees_close,
    controls,
    random_batch,
    random_variables,
    read_metrics,
    tiny_config,
)

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.data import encode_png, open_source
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.source import as_source
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.trainer import Context
from jaxmem.workdir import runs

IGNORE = {"loss.duplicates": "ignore"}
CROPS = 'decode|random_crop((8,24))|value_range(-1,1)|tokenize(4,"digits")|keep("image","labels")'
CAPTIONS = ["one two", "One Two", "three", "four"]
"""The first two have the same tokens."""


def make_step(overrides, devices=1):
    return Step(tiny_config({"input.pp": CROPS} | overrides), jax.devices()[:devices])


def picture(shade):
    return encode_png(shade + np.random.default_rng(shade).integers(20, size=(16, 40)))


def batches(step, source, count=1, rows=None, workers=0):
    size = step.config.input.batch_size
    options = dict(seed=0, batch_size=size, start_step=0, options=dict(workers=workers))
    source = as_source(source)
    with train_batches(source, step.pipeline, pieces=[rows or range(size)], **options) as stream:
        return [jax.tree.map(np.copy, batch) for batch in itertools.islice(stream, count)]


def equal_rows(x):
    x = x.reshape(len(x), -1)
    return (x[:, None] == x).all(-1)


PAIRS = [dict(image=picture(50 * i), caption=text) for i in range(4) for text in CAPTIONS]


def test_ids_follow_the_stored_image_and_the_tokens():
    [batch], [plain] = batches(make_step(IGNORE), PAIRS), batches(make_step({}), PAIRS)
    shades = batch["image"][:, 0, 0, 0] // 50
    np.testing.assert_array_equal(equal_rows(batch["image_id"]), equal_rows(shades))
    np.testing.assert_array_equal(equal_rows(batch["caption_id"]), equal_rows(batch["labels"]))
    assert len(np.unique(batch["caption_id"], axis=0)) == 3
    assert len(np.unique(batch["image"], axis=0)) > 12
    assert plain.keys() == {"image", "labels"}
    np.testing.assert_equal({key: batch[key] for key in plain}, plain)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_ids_do_not_depend_on_hosts_or_workers(workers):
    step = make_step(IGNORE)
    share = batches(step, PAIRS, 2, range(8, 16), workers)
    np.testing.assert_equal(share, jax.tree.map(lambda x: x[8:], batches(step, PAIRS, 2)))


def test_an_image_that_is_stored_under_another_name():
    pp = CROPS.replace("decode", 'flatten|decode(inkey="files/jpg")')
    step = make_step(IGNORE | {"input.pp": pp})
    source = [dict(files=dict(jpg=x["image"]), caption=x["caption"]) for x in PAIRS]
    np.testing.assert_equal(batches(step, source), batches(make_step(IGNORE), PAIRS))
    with pytest.raises(UserError, match="by the stored 'files/jpg'"):
        step.trainer.extend_example(PAIRS[0], {}, rng=None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sigmoid", "softmax"])
def test_the_step_with_microbatches_matches_the_dense_reference(kind):
    step = make_step(IGNORE | {"loss.kind": kind, "memory.microbatch": 2}, devices=4)
    [batch], variables = batches(step, PAIRS), random_variables(step)
    actual = jax.jit(step.single.gradients)(variables, step.batches.put(batch), controls(step))

    @jax.jit
    def towers(params):
        inputs = step.pipeline.device(jax.tree.map(jax.numpy.asarray, batch))
        return step.trainer.forward(variables._replace(params=params), inputs, Context())

    z, pull_back = jax.vjp(towers, variables.params)
    t, b = np.exp(variables.params["t"][0]), variables.params.get("b", [0])[0]
    ids = batch["image"][:, 0, 0, 0] // 50, batch["labels"]
    loss, (dx, dy, dt, db), stats = dense(kind, *z, t, b, ids)
    expected = pull_back((np.float32(dx), np.float32(dy)))[0] | {"t": np.array([t * dt])}
    expected |= {"b": np.array([db])} if kind == "sigmoid" else {}
    assert_trees_close(actual.params, trees.flatten(expected), 1e-4)
    for name, value in (stats | {"training_loss": loss}).items():
        assert actual.metrics[name] == pytest.approx(value, abs=1e-4), name
    assert stats["ignored_pairs"] > 0.3


def test_a_released_fine_tuning_run_resumes_with_two_flags(tmp_path):
    workdir, name = epath.Path(tmp_path), "configs/siglip_finetune.py"
    released = {"loss.duplicates": "negative", "loss.kind": "sigmoid"}
    runs.write_config(workdir, load_config(name, released))
    changed = runs.changes(workdir, load_config(name), "")
    assert {x.key: x.old for x in changed} == released


def warnings_for(step, host_batches, caplog):
    for batch in host_batches:
        step.trainer.check_batch(batch)
    return [x.getMessage() for x in caplog.records if "loss.duplicates=ignore" in x.getMessage()]


@pytest.mark.parametrize(
    ("key", "kinds", "mode", "count"),
    [("labels", 100, "negative", 1), ("image", 10, "negative", 1), ("labels", 2, "ignore", 0)],
)
def test_many_repeats_are_mentioned_once(key, kinds, mode, count, caplog):
    step, rng = (
        make_step({"loss.duplicates": mode, "input.batch_size": 100}),
        np.random.default_rng(0),
    )
    pool = random_batch(step)
    some = (pool | {key: pool[key][rng.integers(kinds, size=100)]} for _ in range(5))
    assert len(warnings_for(step, some, caplog)) == count


def test_the_first_run_gets_no_warning(caplog):
    step = Step(load_config(DIGITS), jax.devices()[:1])
    first = batches(step, open_source({"name": "digit_strips"}), 15)
    assert not warnings_for(step, first, caplog)


@pytest.mark.full
@pytest.mark.slow
def test_a_folder_of_classes(tmp_path, caplog):
    for index in range(16):
        (folder := tmp_path / "data" / CAPTIONS[2 + index % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").write_bytes(picture(index))
    data = {"input.pp": CROPS, "input.data.path": str(tmp_path / "data"), "total_steps": 2}
    evals = {"evals": {"val": dict(type="loss", data=dict(path=data["input.data.path"]))}}
    jaxmem.run(tiny_config(data | evals | IGNORE), tmp_path / "run")
    last = read_metrics(tmp_path / "run")[-1]
    assert [last["ignored_pairs"], last["val/ignored_pairs"]] == pytest.approx([7 / 15] * 2)
    assert "loss.duplicates" not in caplog.text
    with pytest.raises(UserError, match=r"loss\.duplicates: was 'ignore', is 'negative'"):
        jaxmem.run(tiny_config(data), tmp_path / "run")
    jaxmem.run(tiny_config(data), tmp_path / "other")
    assert caplog.text.count("46.7% of the pairs") == 1
