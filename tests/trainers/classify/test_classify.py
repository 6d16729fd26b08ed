"""The classifier against big_vision's definitions, written out in NumPy."""

import itertools
import json

import jax
import jax.numpy as jnp
import model_reference as reference
import numpy as np
import pytest
from image_files import flat
from processes import Process
from scipy import ndimage, special
from source_files import shard, write
from support import (
    assert_trees_close,
    controls,
    random_batch,
    random_state,
    random_variables,
    read_metrics,
    relative_error,
    tiny_classify,
)

import jaxmem
from jaxmem import model_keys, trees
from jaxmem.config import load_config
from jaxmem.data import register_source
from jaxmem.errors import UserError
from jaxmem.evaluators import Model
from jaxmem.evaluators.registry import build_evaluator
from jaxmem.loop.offline import evaluate
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.trainer import Context
from jaxmem.weights import names

ONEHOT = 'decode|resize(8)|value_range(-1,1)|onehot(10,key="label",key_result="labels")'


def make_step(overrides=None, devices=1):
    return Step(tiny_classify(overrides), jax.devices()[:devices])


def waves(side, width):
    quarter, table = width // 4, np.zeros((side * side, width))
    for row, column, i in itertools.product(range(side), range(side), range(quarter)):
        x, y = (place / 10_000 ** (i / (quarter - 1)) for place in (column, row))
        table[row * side + column, i::quarter] = np.sin(x), np.cos(x), np.sin(y), np.cos(y)
    return table


def logits_of(xp, p, image, pool):
    x = image.reshape(-1, 2, 4, 2, 4, 3).swapaxes(2, 3).reshape(-1, 4, 48)
    x = x @ p["embedding"]["kernel"].reshape(48, -1) + p["embedding"]["bias"]
    x = x + p.get("pos_embedding", waves(2, x.shape[-1]))
    if pool == "tok":
        x = xp.concatenate([xp.repeat(p["cls"], len(x), axis=0), x], axis=1)
    x = reference.encoder(xp, p["Transformer"], x, False)
    if pool == "map":
        head = p["MAPHead_0"]
        probe = xp.repeat(head["probe"], len(x), axis=0)
        x = reference.attention(xp, head["MultiHeadDotProductAttention_0"], probe, x)
        y = reference.norm(head["LayerNorm_0"], x, False)
        x = x + reference.mlp(xp, head["MlpBlock_0"], y, False)
    x = x.mean(1) if pool == "gap" else x[:, 0]
    if "pre_logits" in p:
        x = xp.tanh(reference.dense(p["pre_logits"], x))
    return reference.dense(p["head"], x)


def loss_of(xp, logits, y, name):
    if name == "softmax_xent":
        return -(y * (logits - xp.log(xp.exp(logits).sum(1, keepdims=True)))).sum(1).mean()
    return (y * xp.logaddexp(0, -logits) + (1 - y) * xp.logaddexp(0, logits)).sum(1).mean()


@pytest.mark.parametrize(
    ("pool", "posemb", "rep_size"),
    [("gap", "sincos2d", True), ("tok", "learn", 5), ("map", "learn", False), ("0", "learn", None)],
)
def test_logits(pool, posemb, rep_size):
    model = dict(width=16, mlp_dim=8, pool_type=pool, posemb=posemb, rep_size=rep_size)
    step = make_step({"model": model})
    variables, image = random_variables(step), random_batch(step)["image"] / 127.5 - 1
    found = jax.jit(lambda v: step.trainer.forward(v, {"image": jnp.float32(image)}, Context()))
    assert relative_error(found(variables), logits_of(np, variables.params, image, pool)) < 1e-5
    assert len(variables.params["head"]["kernel"]) == (5 if rep_size == 5 else 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "more", "devices"),
    [
        ("softmax_xent", {}, 1),
        ("sigmoid_xent", {"input.pp": ONEHOT, "memory.microbatch": 2}, 2),
        ("softmax_xent", {"memory": dict(microbatch=1, remat="full", sharding="fsdp")}, 4),
        pytest.param("softmax_xent", {"spmd": "pmap"}, 8, marks=pytest.mark.slow),
    ],
)
def test_a_step_with_mixup_is_big_visions_on_any_split(loss, more, devices):
    """The update is that of its momentum_hp, whose first step is the clipped gradient."""
    recipe = dict(loss=loss, optax_name="big_vision.momentum_hp", lr=0.5, wd=0.01)
    model = dict(width=32, mlp_dim=32, rep_size=True)
    step = make_step(recipe | more | dict(model=model, grad_clip_norm=0.1), devices)
    batch, y = random_batch(step), np.eye(10, dtype="f4")[[3, 1, 4, 1, 5, 9, 2, 6]]
    batch |= {"labels": y} if "labels" in batch else {"label": np.int32(y.argmax(1))}
    batch["own_share"] = np.full(8, 0.7, "f4")
    image, y = (0.7 * x + 0.3 * np.roll(x, 1, axis=0) for x in (batch["image"] / 127.5 - 1, y))
    before = random_variables(step).params
    objective = jax.value_and_grad(lambda p: loss_of(jnp, logits_of(jnp, p, image, "gap"), y, loss))
    value, gradients = jax.device_get(jax.jit(objective)(before))
    norm = np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(gradients)))
    old, gradients = trees.flatten(before), trees.flatten(gradients)
    expected = {
        k: -0.5 * 0.1 / norm * gradients[k] - 0.01 * k.endswith("kernel") * old[k] for k in old
    }

    program = step.single.trace().lower().compile()
    state, metrics = program(random_state(step), step.batches.put(batch), controls(step))
    moved = {k: np.asarray(x) - old[k] for k, x in trees.flatten(state.variables.params).items()}
    np.testing.assert_allclose([metrics["training_loss"], metrics["l2_grads"]], [value, norm], 1e-4)
    assert_trees_close(moved, expected, 1e-3)


def test_mixups_share_is_one_folded_beta_draw_for_each_step():
    draw = make_step({"mixup.p": 1.0}).trainer.extend_batch
    shares = np.array([draw(0, step, np.arange(3))["own_share"] for step in range(2000)])
    assert (shares == shares[:, :1]).all()
    np.testing.assert_allclose(np.quantile(shares, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.02)
    assert draw(0, 7, np.array([5]))["own_share"] == shares[7, 0]


def test_the_head_starts_at_its_bias():
    head = make_step({"init_head_bias": -6.9}).initializer.variables().params["head"]
    assert not np.asarray(head["kernel"]).any()
    np.testing.assert_allclose(head["bias"], np.full(10, -6.9))


@pytest.mark.parametrize(
    ("variant", "millions"), [("S/16", 22), ("So400m/14", 413), ("g/14", 1011), ("G/14", 1843)]
)
def test_sizes_are_the_published_ones(variant, millions):
    """Those of arXiv 2106.04560 and 2305.13035, which count no head."""
    config = load_config(f"configs/vit_s16_i1k.py:variant={variant}", {"model.rep_size": False})
    params = Step(config, jax.devices()[:1]).state.variables.params
    count = sum(x.size for x in jax.tree.leaves(params | {"head": {}}))
    assert count / 1e6 == pytest.approx(millions, rel=0.02)


def test_other_trainers_have_the_large_sizes_too():
    config = load_config("configs/siglip_b16.py:variant=e/14")
    assert model_keys.sizes(config.model, "text") == (1792, 56, 15360, 16)


def pretrained(path, overrides=None):
    model = dict(width=8, mlp_dim=8, num_heads=2, pool_type="tok", posemb="learn")
    step = make_step({"model": model, "model_init": str(path)} | (overrides or {}))
    return step.initializer.pretrained().params


@pytest.fixture(scope="module")
def params():
    model = dict(width=8, mlp_dim=8, num_heads=2, pool_type="tok", posemb="learn")
    return random_variables(make_step({"model": model})).params


def test_npz_files_load_scanned_or_not_and_from_before_linen(params, tmp_path):
    apart = names.unstack(trees.flatten(params))
    old = {
        name.replace("Attention_0", "Attention_1")
        .replace("LayerNorm_1", "LayerNorm_2")
        .replace("MlpBlock_0", "MlpBlock_3"): x
        for name, x in apart.items()
    }
    rows = np.concatenate([np.full((1, 1, 8), 0.25), old.pop("pos_embedding")], axis=1)
    old |= {"Transformer/posembed_input/pos_embedding": rows, "cls": old["cls"] - 0.25}
    towers = {f"params/img/{name}": x for name, x in apart.items()} | {"params/t": np.ones(1)}
    for number, arrays in enumerate([trees.flatten(params), apart, old, towers]):
        np.savez(file := tmp_path / f"{number}.npz", **arrays)
        assert_trees_close(pretrained(file), params, 1e-6)


def test_transfer_takes_a_new_head_and_resolution(params, tmp_path):
    np.savez(file := tmp_path / "x.npz", **trees.flatten(params))
    task = dict(num_classes=3, class_names=()) | {"input.pp": "decode|resize(12)"}
    with pytest.raises(UserError, match=r"head in .* \(8, 10\).* \(8, 3\).*dont_load"):
        pretrained(file, task)
    found = pretrained(file, task | {"model_load.dont_load": ["head/kernel", "head/bias"]})
    assert found["head"] == dict(kernel=None, bias=None)
    zoomed = ndimage.zoom(params["pos_embedding"].reshape(2, 2, 8), (1.5, 1.5, 1), order=1)
    np.testing.assert_allclose(found["pos_embedding"], zoomed.reshape(1, 9, 8), atol=1e-6)


FOLDER = {"input.pp": "decode|value_range(-1,1)", "model.res": 4, "model.patch_size": 2}
FOLDER |= dict(num_classes=None, class_names=(), total_steps=30, fake_devices=2, mixup={"p": 0})


@pytest.mark.slow
def test_the_classes_follow_a_folder_and_are_matched_by_name(tmp_path):
    colours = ["blue", "green", "red"]
    write(tmp_path, {f"train/{x}/{i}.png": flat(x) for x in colours for i in range(3)})
    write(tmp_path, {f"val/{x}/0.png": flat(x) for x in colours[1:]})
    val = dict(type="classification", data=dict(path=f"{tmp_path}/val"), pp=FOLDER["input.pp"])
    evals = dict(val=val, same=val | dict(type="loss"))
    keys = {"input.data.path": f"{tmp_path}/train", "evals": evals, "lr": 0.03}
    summary = jaxmem.run(tiny_classify(FOLDER | keys), tmp_path / "run")
    assert summary.metrics["val/prec@1"] == 1
    assert summary.metrics["same/loss"] == pytest.approx(summary.metrics["val/loss"], 1e-4)
    for other in {"num_classes": 3}, {"input.data.path": f"{tmp_path}/val"}:
        config = tiny_classify(FOLDER | keys | {"evals": dict(val=val)} | other)
        assert evaluate(config, jax.devices()[:1], f"{tmp_path}/run")["val/prec@1"] == 1
    assert "val/prec@1 = 1.0000" in str(summary)
    stored = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (stored["num_classes"], stored["class_names"]) == (3, colours)
    assert jaxmem.load(tmp_path / "run").embed_images(tmp_path / "val/red/0.png").shape == (1, 8)


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        ("0 1 0 7", dict(num_classes=3), "has 8 classes, but num_classes is 3"),
        ("0 1 -2", {}, "label -2"),
        ("a b c", dict(num_classes=2), "has 3 classes, but num_classes is 2"),
        ("a b", dict(class_names=("b", "a")), "another order"),
        ("a b", dict(class_names=("B", "A")), "another order"),
        ("b c", dict(class_names=("a", "b", "c")), "another order"),
        ("0 1", dict(num_classes=3, class_names=("x", "y")), "2 names for 3 classes"),
        ("0 1", {"input.pp": ONEHOT, "num_classes": 4, "model.res": 8}, r"float32\[10\].*\[4\]"),
    ],
)
def test_bad_labels_are_refused_before_the_first_step(tmp_path, labels, keys, message):
    rows = "".join(f"x.png,{label}\n" for label in labels.split())
    write(tmp_path, {"x.png": flat("red"), "data.csv": f"image,label\n{rows}"})
    config = tiny_classify(FOLDER | {"input.data.path": f"{tmp_path}/data.csv"} | keys)
    with pytest.raises(UserError, match=message):
        jaxmem.run(config, tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_plan_asks_for_num_classes_without_reading_every_shard(tmp_path):
    shards = {f"{i}.tar": shard("ab") if i < 19 else "Reading this would fail." for i in range(20)}
    write(tmp_path, shards | {"sizes.json": json.dumps(dict.fromkeys(shards, 2))})
    with pytest.raises(UserError, match="or set num_classes"):
        with_data(tiny_classify(FOLDER | {"input.data.path": f"{tmp_path}/*.tar"}))


def test_a_blank_label_beside_a_caption_is_refused_before_the_first_step(tmp_path):
    write(
        tmp_path, {"x.png": flat("red"), "data.csv": "image,caption,label\nx.png,a,b\nx.png,c,\n"}
    )
    with pytest.raises(UserError, match="A blank one"):
        jaxmem.run(
            tiny_classify(FOLDER | {"input.data.path": f"{tmp_path}/data.csv"}), tmp_path / "r"
        )


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 13), (4, 8)])
def test_the_evaluator_counts_any_true_label_and_no_example_without_one(devices, batch_size):
    rng = np.random.default_rng(0)
    logits, sets = rng.normal(size=(13, 4)), [[0], [1, 2], [], [3]] * 3 + [[2]]
    register_source("scored")(
        lambda _: [dict(image=x, labels=y) for x, y in zip(logits, sets, strict=True)]
    )
    entry = dict(type="classification", data=dict(name="scored"), pp="onehot(4)")
    config, mesh = dict(num_classes=4, loss="softmax_xent"), make_step({}, devices).mesh
    evaluator = build_evaluator("val", entry | dict(batch_size=batch_size), config, mesh)
    counted = [(x, y) for x, y in zip(logits, sets, strict=True) if y]
    expected = {
        "val/prec@1": np.mean([x.argmax() in y for x, y in counted]),
        "val/loss": np.mean([-special.log_softmax(x)[y].sum() for x, y in counted]),
    }
    found = evaluator(Model(lambda name, batch, finish: batch["image"], 0, None))
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.full
@pytest.mark.slow
def test_the_digits_are_learnt(tmp_path):
    argv = "--config=configs/vit_digits.py", f"--workdir={tmp_path}"
    with Process(*argv, env={"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}) as run:
        run.ends_with(0)
    assert read_metrics(tmp_path)[-1]["val/prec@1"] >= 0.95
