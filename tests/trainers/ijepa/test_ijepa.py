import functools
import io
import itertools
import logging
import math

import jax
import jax.numpy as jnp
import model_reference as reference
import numpy as np
import pytest
from jaxmem.trainers.ijepa.models import sincos_positions
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from support import (
    assert_trees_close,
    controls,
    make_mesh,
    random_batch,
    random_state,
    random_variables,
    read_metrics,
    relative_error,
    tiny_ijepa,
)
from weights_support import save_run, write_images

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.config.durations import Timescale
from jaxmem.config.rescale import rescale
from jaxmem.data.opening import open_source
from jaxmem.errors import UserError
from jaxmem.evaluators import Model
from jaxmem.evaluators.probe import accuracies
from jaxmem.evaluators.registry import build_evaluator
from jaxmem.loop import training
from jaxmem.step.builder import Step
from jaxmem.weights.exporting import export

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_step(overrides=None, devices=1):
    config = tiny_ijepa({"model.image.epsilon": 1e-5} | (overrides or {}))
    return Step(config, jax.devices()[:devices])


def batch_of(step):
    return random_batch(step) | step.trainer.extend_batch(0, 1, np.arange(8))


@functools.cache
def unpadded():
    """Returns the loss, its gradients and the spread, from sequences of their true lengths."""
    step = make_step()
    variables, batch = random_variables(step), batch_of(step)
    assert (batch["context"] < 0).any()
    assert (batch["targets"] < 0).any()
    patches = (batch["image"] / 127.5 - 1).reshape(8, 7, 4, 7, 4, 3)

    def embed(p):
        x = jnp.einsum("brpsqc,pqcw->brsw", patches, p["embedding"]["kernel"]).reshape(8, 49, -1)
        return x + p["embedding"]["bias"] + variables.frozen["encoder_positions"]

    def blocks(p, x):
        return reference.encoder(jnp, p["Transformer"], x, clip=True)

    def loss(params):
        seen = blocks(variables.state["encoder"], embed(variables.state["encoder"]))
        seen = reference.norm(dict(scale=1, bias=0), seen, clip=True)
        p, positions, errors = params["predictor"], variables.frozen["predictor_positions"], []
        for group in np.split(np.arange(8), [3, 6]):  # Contexts have one length within a group.
            context, targets = (batch[name][group] for name in ("context", "targets"))
            context, targets = context[:, context[0] >= 0], targets[..., targets[0, 0] >= 0]
            x = blocks(params["encoder"], embed(params["encoder"])[group[:, None], context])
            x = reference.dense(p["embedding"], x) + positions[context]
            block = targets.reshape(-1, targets.shape[-1])
            y = jnp.concatenate([x.repeat(2, axis=0), p["mask_token"] + positions[block]], axis=1)
            predicted = reference.dense(p["head"], blocks(p, y)[:, context.shape[1] :])
            errors.append(jnp.abs(predicted - seen[group.repeat(2)[:, None], block]))
        error = jnp.concatenate(errors)
        spread = jnp.sqrt(seen.mean(1).var(0).mean())
        return jnp.where(error < 1, error**2 / 2, error - 0.5).mean(), spread

    (value, spread), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(variables.params)
    return value, trees.flatten(gradients), float(spread)


@pytest.mark.parametrize(
    ("memory", "devices"),
    [
        slow({}, 1),
        slow(dict(microbatch=1, remat="full", attention="blockwise", sharding="fsdp"), 4),
        slow(dict(remat="dots", sharding="optimizer"), 8),
    ],
    ids=str,
)
def test_padding_and_memory_settings_change_nothing(memory, devices):
    step = make_step({"memory": memory}, devices)
    out = jax.jit(step.single.gradients)(random_variables(step), batch_of(step), controls(step))
    loss, gradients, spread = unpadded()
    assert relative_error(out.metrics["training_loss"], loss) < 1e-5
    assert_trees_close(out.params, gradients, 1e-5)
    assert float(step.trainer.finish_metrics(out.metrics)["feature_spread"]) == pytest.approx(
        spread, rel=1e-3
    )


@pytest.mark.slow
def test_a_step_moves_the_ema_and_counts_overflows():
    step = make_step({"memory": dict(microbatch=2, sharding="fsdp"), "ema_momentum": (0.5, 1.0)}, 2)
    old, batch = (
        random_variables(step),
        batch_of(step) | {"overflow": np.int32([1, 1, 1, *[0] * 5])},
    )
    new, metrics = (
        step.single.trace()
        .lower()
        .compile()(random_state(step), step.batches.put(batch), controls(step, 4))
    )
    momentum = 0.5 + 0.5 * 4 / 10
    expected = jax.tree.map(
        lambda ema, weight: momentum * ema + (1 - momentum) * weight,
        old.state["encoder"],
        new.variables.params["encoder"],
    )
    assert_trees_close(new.variables.state["encoder"], expected, 1e-6)
    assert metrics["mask/overflows"] == pytest.approx(old.state["overflows"] + 3)
    assert metrics["mask/context_length"] == pytest.approx((batch["context"] >= 0).sum() / 8)


def test_positions_have_the_originals_layout():
    row, column = 1, 2
    angles = np.array([[column, column / 100], [row, row / 100]])
    expected = np.hstack([np.sin(angles), np.cos(angles)]).ravel()
    np.testing.assert_allclose(sincos_positions((2, 3), 8)[row * 3 + column], expected, atol=1e-7)


def test_h14_is_the_published_recipe():
    step = Step(load_config("configs/ijepa_h14.py"), jax.devices()[:1])
    encoder = sum(x.size for x in jax.tree.leaves(step.state.variables.params["encoder"]))
    assert encoder == 32 * (12 * 1280**2 + 13 * 1280) + (14 * 14 * 3 + 1) * 1280 + 2 * 1280
    scale = Timescale.of(step.config, 2048 * 625)
    rates = [step.optimizer.rates(scale)(625 * epoch) for epoch in (0, 40, 300)]
    assert [step.optimizer.learning_rate(x) for x in rates] == pytest.approx([2e-4, 1e-3, 1e-6])
    assert [step.config.wd * x[-1] for x in rates[::2]] == pytest.approx([0.04, 0.4])


def test_a_quarter_of_the_batch_rescales_the_recipe():
    overrides = {
        "input.batch_size": 512,
        "reference_batch_size": 2048,
        "schedule.warmup_steps": 100,
    }
    config, changes = rescale(load_config("configs/ijepa_h14.py", overrides))
    assert (config.lr, config.total_epochs, config.schedule.warmup_steps) == (5e-4, 300, 400)
    assert config.lr * config.wd == pytest.approx(1e-3 * 0.04 / 4)
    assert math.prod([config.ema_momentum[0]] * 4) == pytest.approx(0.996)
    assert "lr: 0.001 -> 0.0005" in changes
    assert rescale(config) == (config, [])


@pytest.mark.parametrize("bad", [{"schedule": "cosine"}, {"schedule.scale_with_batchsize": True}])
def test_what_cannot_be_rescaled_is_refused(bad):
    with pytest.raises(UserError, match="Cannot rescale"):
        rescale(tiny_ijepa(bad | {"reference_batch_size": 16}))


def test_the_probe_matches_classes_by_name(tmp_path):
    colours = {"cat": (255, 0, 0), "dog": (0, 255, 0), "fox": (0, 0, 255)}
    for split, names, count in ("fit", colours, 12), ("val", ("cat", "fox"), 1):
        for name, index in itertools.product(names, range(count)):
            (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (1, 1), colours[name]).save(tmp_path / split / name / f"{index}.png")
    data = dict(fit_data=dict(path=f"{tmp_path}/fit"), data=dict(path=f"{tmp_path}/val"))
    evaluator = build_evaluator("pets", dict(type="probe", pp="decode", **data), {}, make_mesh(1))
    metrics = evaluator(Model(lambda _, batch, finish: batch["image"][:, 0, 0] * 1.0, 0, None))
    assert metrics == {"z/probe/pets_accuracy": 1.0, "z/knn/pets_accuracy": 1.0}


def test_both_classifiers_learn_what_can_be_learnt():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=600)
    noise = rng.normal(size=(600, 4))

    def scores(features):
        return accuracies(features[:300], labels[:300], features[300:], labels[300:]).values()

    assert min(scores(np.eye(4)[labels] + 0.1 * noise)) == 1
    assert max(scores(noise)) < 0.35


def embedded_digits(model, split):
    source = open_source(dict(name="digit_strips", split=split))
    rows = [source[i] for i in range(len(source))]
    features = model.embed_images(Image.open(io.BytesIO(row["image"])) for row in rows)
    return features, [row["middle_digit"] for row in rows]


@pytest.mark.slow
def test_a_run_lowers_the_loss_probes_what_it_saves_and_says_what_it_rescaled(tmp_path, caplog):
    """On digits the probe is as good at initialisation, so its score cannot show learning."""
    small, fit, scored = load_config("configs/ijepa_small.py"), "train[:200]", "test[:201]"
    probe = small.evals.digits.to_dict()
    probe |= dict(fit_data=dict(split=fit), data=dict(split=scored), batch_size=64)
    overrides = {"input.pp": small.input.pp, "total_steps": 50, "reference_batch_size": 16}
    # At this rate the features move far enough that the initial ones would score differently.
    config = tiny_ijepa(overrides | {"evals": {"digits": probe}, "lr": 1e-2})
    with caplog.at_level(logging.INFO, "jaxmem"):
        training.train(config, jax.devices()[:2], str(tmp_path))
    first, *_, last = read_metrics(tmp_path)
    assert "total_steps: 50 -> 100" in caplog.text
    assert (first["step"], last["step"], last["mask/overflows"]) == (1, 100, 0)
    assert last["training_loss"] < first["training_loss"] / 2

    model = jaxmem.load(tmp_path)
    neighbours = KNeighborsClassifier(20).fit(*embedded_digits(model, fit))
    expected = neighbours.score(*embedded_digits(model, scored))
    assert last["z/knn/digits_accuracy"] == pytest.approx(expected, abs=0.006)  # One near tie.
    assert model.embed_images([Image.new("L", (8, 8))]).shape == (1, 32)
    with pytest.raises(UserError, match="cannot embed a text"):
        model.embed_texts(["seven"])


@pytest.mark.oracle
def test_the_encoder_matches_transformers_in_and_out(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=32, num_hidden_layers=2, intermediate_size=32, num_attention_heads=2)
    theirs = transformers.IJepaModel(transformers.IJepaConfig(**sizes, image_size=28, patch_size=4))
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "in")
    processor = transformers.ViTImageProcessor(size=dict(height=28, width=28))
    processor.save_pretrained(tmp_path / "in")
    paths = write_images(tmp_path)
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    with torch.no_grad():
        tokens = theirs(pixels).last_hidden_state
    expected = torch.nn.functional.normalize(tokens.mean(1)).numpy()
    assert relative_error(jaxmem.load(tmp_path / "in").embed_images(paths), expected) < 1e-4

    overrides = {"model_init": str(tmp_path / "in"), "model.image.epsilon": 1e-12}
    step = make_step(
        overrides | {"input.pp": 'decode|resize(28,"bilinear",True)|value_range(-1,1)'}
    )
    variables = jax.tree.map(
        lambda x, y: x if y is None else y, random_variables(step), step.initializer.pretrained()
    )
    assert_trees_close(variables.params["encoder"], variables.state["encoder"], 0)
    export(save_run(tmp_path / "run", step.config, variables), "hf", str(tmp_path / "out"))
    again, info = transformers.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    processor = transformers.ViTImageProcessor.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        inputs = processor([Image.open(path) for path in paths], return_tensors="pt")
        assert relative_error(again(**inputs).last_hidden_state, tokens) < 1e-4
