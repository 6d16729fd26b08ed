"""The `loss` evaluator, against losses worked out in NumPy."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from support import TOY, random_variables, tiny_config, tiny_distill, tiny_ijepa, tiny_segment

from jaxmem.config import load_config
from jaxmem.data import open_source, parse_pp
from jaxmem.errors import UserError
from jaxmem.loop.evaluation import Evaluation
from jaxmem.runtime import plugins
from jaxmem.step.builder import Step
from jaxmem.step.scoring import Scorer
from jaxmem.step.state import shardings
from jaxmem.trainer import Context, Loss, Mean


def entry(count, **options):
    return {"evals.val": dict(type="loss", data=dict(split=f"test[:{count}]"), **options)}


def measure(config, devices, scale=1.0):
    step = Step(config, jax.devices()[:devices])
    variables = jax.tree.map(lambda x: abs(x) * scale if scale != 1 else x, random_variables(step))
    placed = jax.device_put(variables, shardings(step.state.variables))
    return Evaluation(step, None).run(placed, 0), step, variables


def examples(config, count):
    source = open_source(dict(name="digit_strips", split=f"test[:{count}]"))
    pipeline = parse_pp(config.input.pp)
    rows = [pipeline.host(source[i], np.random.default_rng(0)) for i in range(count)]
    return pipeline.device({key: np.stack([x[key] for x in rows]) for key in ("image", "labels")})


@pytest.mark.parametrize(
    ("devices", "size", "keys"),
    [
        (1, 0, {}),
        (4, 10, {"memory.sharding": "fsdp", "memory.microbatch": 2}),
        (8, 64, {"spmd": "pmap"}),
    ],
)
def test_each_example_counts_once_and_without_dropout(devices, size, keys):
    config = load_config(TOY, entry(21, batch_size=size) | keys | {"model.dropout": 0.5})
    metrics, _, variables = measure(config, devices)
    batch, head = examples(config, 21), variables.params["head"]
    pixels = np.float64(batch["image"]).reshape(21, -1) * variables.frozen["gain"]
    logits, (target, weight) = pixels @ head["kernel"] + head["bias"], batch["labels"].T[:2]
    loss = np.average(-log_softmax(logits, 1)[np.arange(21), target], weights=weight)
    wanted = {"val/loss": loss, "val/accuracy": np.mean(logits.argmax(1) == target)}
    assert metrics == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (4, {"memory.sharding": "fsdp", "memory.microbatch": 2}),
        pytest.param(
            1, {"loss.collective": "psum", "loss.duplicates": "ignore"}, marks=pytest.mark.slow
        ),
        pytest.param(8, {"loss.collective": "all_gather"}, marks=pytest.mark.slow),
    ],
)
def test_a_coupled_loss_sees_batches_in_source_order_and_the_remainder_alone(devices, keys):
    config = tiny_config(entry(13, batch_size=10) | keys)
    metrics, step, variables = measure(config, devices)
    embed = jax.jit(lambda batch: step.trainer.forward(variables, batch, Context()))
    zimg, ztxt = np.float64(embed(examples(config, 13)))
    logits = np.exp(variables.params["t"]) * zimg @ ztxt.T + variables.params["b"]
    errors = np.logaddexp(0, (1 - 2 * np.eye(13)) * logits)
    if config.loss.duplicates == "ignore":
        tokens = examples(config, 13)["labels"]
        errors *= np.eye(13) + (tokens[:, None] != tokens).any(-1)
    wanted = (errors[:10, :10].sum() + errors[10:, 10:].sum()) / 13
    assert metrics["val/loss"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_ijepa, tiny_distill, tiny_segment])
def test_masks_noise_and_batch_statistics_do_not_depend_on_the_split(make):
    split = entry(7, batch_size=4) | {"memory.sharding": "fsdp", "memory.remat": "full"}
    one, many = measure(make(entry(7)), 1, 0.1)[0], measure(make(split), 4, 0.1)[0]
    assert one["val/loss"] > 0
    assert many == pytest.approx(one, rel=1e-4, abs=1e-3 * (make is tiny_ijepa))


def test_a_coupled_loss_gets_the_entries_that_it_reads_from_every_pass(monkeypatch):
    def coupled(config):
        def loss(variables, logits, batch, ctx):
            return Loss(Mean(batch["labels"][:, 0].std() + batch["image"][:, 4].std()))

        return dataclasses.replace(build(config), loss=loss, couples_examples=True)

    module = plugins.trainer_module(TOY)
    build = module.build
    monkeypatch.setattr(module, "build", coupled)
    config = load_config(TOY, entry(11, batch_size=7) | {"memory.microbatch": 2})
    batch = examples(config, 11)
    first, rest = (
        batch["labels"][rows, 0].std() + np.float64(batch["image"])[rows, 4].std()
        for rows in (slice(7), slice(7, 11))
    )
    wanted = (7 * first + 4 * rest) / 11
    assert measure(config, 2)[0]["val/loss"] == pytest.approx(wanted, rel=1e-5)


def unwritten(keys):
    raise NotImplementedError("the evaluation branch")


def asserts(keys):
    assert keys is not None


@pytest.mark.parametrize(
    ("without_keys", "bug"),
    [
        (jax.vmap(jax.random.normal), None),
        (lambda keys: jax.random.normal(keys[0]), None),
        (jax.random.split, None),
        (asserts, None),
        (unwritten, NotImplementedError),
        (lambda keys: {}["keys"], KeyError),
        (lambda keys: jax.numpy.ones(2) @ jax.numpy.ones(3), TypeError),
    ],
)
def test_only_a_want_of_keys_brings_keys(without_keys, bug):
    step = Step(load_config(TOY), jax.devices()[:1])
    toy, given = step.trainer, []

    def forward(variables, batch, ctx):
        given.append(ctx.keys is not None)
        if ctx.keys is None:
            without_keys(ctx.keys)
        return toy.forward(variables, batch, ctx)

    step.trainer = dataclasses.replace(toy, forward=forward)
    with pytest.raises(bug) if bug else contextlib.nullcontext():
        Scorer(step).programs(step.state.variables, step.batches.whole, 16, step.pipeline.device)
    assert given == ([False] if bug else [False, True])


def test_a_wrong_shape_is_refused_before_any_step():
    config = load_config(TOY, entry(4, pp='decode|resize(5)|tokenize(4,"digits")'))
    with pytest.raises(UserError, match=r"evals.val: pp gives 'image' the shape \(5, 5, 3\)"):
        Evaluation(Step(config, jax.devices()[:1]), None)
