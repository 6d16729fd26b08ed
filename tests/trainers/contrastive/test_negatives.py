"""`loss.negatives`, from the stored examples to the step's gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loss_reference import dense
from planning import by_settings, plan, spread
from support import (
    assert_trees_close,
    controls,
    only_in_full,
    random_variables,
    read_metrics,
    tiny_config,
    train_steps,
)

import jaxmem
from jaxmem import embed, export, trees
from jaxmem.data import encode_png, parse_pp
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.source import as_source
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.trainer import Context
from trainers.contrastive import negatives

TOKENIZE = 'tokenize(4,"digits")'
PP = f'decode|random_crop((8,24))|value_range(-1,1)|{TOKENIZE}|keep("image","labels")'
WRONG = {
    "one": [],
    "two": ["one"],
    "three three three": ["three three three four", "five"],  # The first is cut to its caption.
    "four": ["six", "seven", "eight", "nine"],
}


def picture(shade):
    return encode_png(shade + np.random.default_rng(shade).integers(20, size=(16, 40)))


PAIRS = [
    dict(image=picture(10 * i), caption=caption, negatives=wrong)
    for i, (caption, wrong) in enumerate([*WRONG.items()] * 4)
]


def config_with(overrides):
    return tiny_config({"input.pp": PP, "loss.negatives": 2} | overrides)


def make_step(overrides, devices=1):
    return Step(config_with(overrides), jax.devices()[:devices])


def batches(step, count=1, start=0, rows=range(16), workers=0):
    options = dict(seed=0, batch_size=16, start_step=start, options=dict(workers=workers))
    with train_batches(as_source(PAIRS), step.pipeline, pieces=[rows], **options) as stream:
        return [jax.tree.map(np.copy, batch) for batch in itertools.islice(stream, count)]


def tokens(text):
    return tuple(parse_pp(TOKENIZE).host({"caption": text}, None)["labels"])


def test_each_example_brings_a_draw_of_its_own_negatives():
    drawn = {tokens(caption): set() for caption in WRONG}
    for batch in batches(make_step({}), 10):
        rows = zip(batch["labels"], batch["negatives"], batch["negative_mask"], strict=True)
        for caption, wrong, mask in rows:
            drawn[tuple(caption)].add(frozenset(map(tuple, wrong[mask])))
    pairs = itertools.combinations(WRONG["four"], 2)
    expected = [[[]], [["one"]], [["five"]], pairs]
    assert [*drawn.values()] == [{frozenset(map(tokens, x)) for x in some} for some in expected]


@pytest.mark.parametrize("workers", [0, only_in_full(2)])
def test_draws_do_not_depend_on_hosts_workers_or_resuming_and_change_no_crop(workers):
    step = make_step({})
    [share], [_, whole] = batches(step, 1, 1, range(8, 16), workers), batches(step, 2)
    np.testing.assert_equal(share, jax.tree.map(lambda x: x[8:], whole))
    [plain] = batches(make_step({"loss.negatives": 0}), 1, 1)
    np.testing.assert_equal({key: whole[key] for key in ("image", "labels")}, plain)


def test_each_text_has_its_own_dropout_key():
    keys = jax.random.split(jax.random.key(0), 2)
    batch = {"labels": np.zeros((2, 4), int), "negatives": np.zeros((2, 2, 4), int)}
    _, own = negatives.with_captions(batch, keys)
    expected = [jax.random.fold_in(key, text) for key in keys for text in (1, 2, 3)]
    assert (own == jnp.stack(expected)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "duplicates"),
    [
        ("sigmoid", "ignore"),
        only_in_full("softmax", "ignore"),
        only_in_full("softmax", "negative"),
    ],
)
def test_the_step_with_microbatches_matches_the_dense_reference(kind, duplicates):
    overrides = {"loss.kind": kind, "loss.duplicates": duplicates, "memory.microbatch": 2}
    step = make_step(overrides, devices=4)
    [batch], variables = batches(step), random_variables(step)
    actual = jax.jit(step.single.gradients)(variables, step.batches.put(batch), controls(step))
    wrong = batch["negatives"][batch["negative_mask"]]

    @jax.jit
    def towers(params):
        inputs = step.pipeline.device({"image": jnp.asarray(batch["image"])})
        inputs["labels"] = jnp.concatenate([batch["labels"], wrong])
        given = variables._replace(params=params), inputs, Context()
        return step.trainer.predict["image"](*given), step.trainer.predict["text"](*given)

    z, pull_back = jax.vjp(towers, variables.params)
    t, b = np.exp(variables.params["t"][0]), variables.params.get("b", [0])[0]
    ids = ([batch["labels"]], [wrong]) if duplicates == "ignore" else ()
    loss, (dx, dy, dt, db), stats = dense(kind, *z, t, b, *ids)
    expected = pull_back((np.float32(dx), np.float32(dy)))[0] | {"t": np.array([t * dt])}
    expected |= {"b": np.array([db])} if kind == "sigmoid" else {}
    assert_trees_close(actual.params, trees.flatten(expected), 1e-4)
    assert actual.metrics["training_loss"] == pytest.approx(loss, abs=1e-4)
    assert actual.metrics["negative_logit"] == pytest.approx(stats["negative_logit"], abs=1e-4)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "levers"),
    [
        ({}, {"memory.microbatch": 2, "memory.offload": "inputs", "loss.collective": "psum"}),
        ({"lora.rank": 2}, {"memory.sharding": "fsdp", "memory.remat": "full"}),
    ],
)
def test_levers_and_devices_change_nothing_with_dropout(model, levers):
    shared = model | {"model.text.dropout": 0.3, "loss.duplicates": "ignore"}
    plain, plain_metrics = train_steps(make_step(shared))
    state, metrics = train_steps(make_step(shared | levers, devices=4))
    assert metrics["training_loss"] == pytest.approx(plain_metrics["training_loss"], rel=1e-5)
    assert_trees_close(state.optimizer, plain.optimizer, 1e-4)


def test_data_and_config_must_agree(caplog):
    source = as_source([{"image": b"", "caption": "one", "wrong": "two"}])
    with pytest.raises(UserError, match=r"'caption', 'wrong'.*negative_key"):
        with_data(config_with({}), source)
    with_data(config_with({"input.data.negative_key": "wrong"}), source)
    assert not caplog.text
    with_data(config_with({"input.data.negative_key": "wrong", "loss.negatives": 0}), source)
    assert "loss.negatives=1" in caplog.text


@pytest.mark.full
@pytest.mark.slow
def test_a_run_is_evaluated_exported_and_used_on_data_without_them(tmp_path):
    lines = []
    for number, pair in enumerate(PAIRS):
        (tmp_path / f"{number}.png").write_bytes(pair["image"])
        lines.append(f'{number}.png,{pair["caption"]},"{pair["negatives"]}"\n')
    for name in ("negatives", "wrong", "unused"):
        (tmp_path / f"{name}.csv").write_text(f"image,caption,{name}\n" + "".join(lines))
    unused, run = str(tmp_path / "unused.csv"), str(tmp_path / "run")
    evals = {
        "with": dict(type="loss", data=dict(path=f"{tmp_path}/wrong.csv", negative_key="wrong")),
        "without": dict(type="loss", data=dict(path=unused)),
        "search": dict(type="retrieval", data=dict(path=unused), pp=PP),
    }
    data = {"input.data.path": f"{tmp_path}/negatives.csv", "total_steps": 1, "evals": evals}
    resized = {"input.pp": PP.replace("random_crop", "resize"), "fake_devices": 0}
    jaxmem.run(config_with(data | resized), run)
    last = read_metrics(run)[-1]
    assert last["with/loss"] > last["without/loss"]
    export.main([f"--workdir={run}", f"--out={tmp_path}/model.npz", "--format=npz"])
    embed.main([unused, f"--model={tmp_path}/model.npz", f"--out={tmp_path}/z.npz"])
    assert len(np.load(tmp_path / "z.npz")["image"]) == len(PAIRS)


@pytest.mark.full
@pytest.mark.compiler
@pytest.mark.usefixtures("default_generator")
def test_the_loss_stays_flat_on_h100():
    rows = plan(
        "configs/siglip_b16.py",
        "--only=loss",
        "--config.loss.negatives=2",
        "--config.loss.duplicates=ignore",
        "--vary=loss.kind=sigmoid,softmax",
        "--target=h100:8,256",
        "--per_device_batch=4096",
    )
    assert len(rows) == 4
    for sizes in by_settings(rows, "loss_bytes").values():
        assert spread(sizes) <= 0.02
