"""Adapters, frozen weights in bfloat16, and frozen layers below the trained ones."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from support import (
    TOY,
    assert_trees_close,
    controls,
    only_in_full,
    random_batch,
    random_variables,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
    train_steps,
)
from weights_support import make_step, save_run

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.loop.offline import evaluate
from jaxmem.planner.cards import load as load_card
from jaxmem.planner.traced.arithmetic import flops
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.step import ema, lora, settings
from jaxmem.step.builder import Step
from jaxmem.step.state import TrainState
from jaxmem.weights import npz, saved
from jaxmem.weights.exporting import export
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.runs import keep_config, locate, write_config

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LORA = {"lora": dict(rank=2, alpha=6)}


def classify(keys=None):
    return tiny_classify({"num_classes": 10, "model.width": 32, "model.depth": 3} | (keys or {}))


def step_of(config, devices=1):
    return Step(config, jax.devices()[:devices])


def gradients(step, variables):
    batch = random_batch(step)
    if extend := step.trainer.extend_batch:
        batch |= extend(0, 0, np.arange(step.config.input.batch_size))
    return jax.device_get(jax.jit(step.single.gradients)(variables, batch, controls(step)).params)


def summed(params):
    """The reference: each kernel plus alpha / rank times its adapters' product."""
    flat = dict(trees.flatten(params))
    for name in [name for name in flat if name.endswith("/lora_a")]:
        a, b, kernel = flat.pop(name), flat.pop(name[:-1] + "b"), name[:-6] + "kernel"
        flat[kernel] = np.float32(flat[kernel]) + 3 * (a @ b).reshape(flat[kernel].shape)
    return flat


@pytest.mark.parametrize(
    ("config", "memory"),
    [
        (classify, dict(sharding="fsdp", microbatch=2)),
        only_in_full(tiny_distill, dict(remat="dots")),
        slow(tiny_segment, {}),
    ],
    ids=["classify", "distill", "segment"],
)
def test_adapters_get_the_chain_rule_of_the_plain_models_gradients(config, memory):
    step = step_of(config(LORA | {"memory": memory}), 2)
    variables = random_variables(step)
    flat = trees.flatten(variables.params)
    if config is classify:  # Large weights saturate its softmax, which magnifies rounding.
        flat = {name: x / 3 if re.search("kernel|lora_", name) else x for name, x in flat.items()}
        variables = variables._replace(params=trees.unflatten(flat))
    whole = variables._replace(params=trees.unflatten(summed(variables.params)))
    full, found, expected = gradients(step_of(config()), whole), gradients(step, variables), {}
    for name in found:
        if name.endswith("lora_a"):
            a, b = flat[name], flat[name[:-1] + "b"]
            slope = 3 * full[name[:-6] + "kernel"].reshape(*a.shape[:-1], -1)
            expected |= {name: slope @ b.mT, name[:-1] + "b": a.mT @ slope}
        elif not name.endswith("lora_b"):
            assert name.startswith("head/")
            expected[name] = full[name]
    assert sum(name.endswith("lora_a") for name in found) > 2
    assert_trees_close(found, expected, 1e-3 if config is tiny_segment else 1e-4)


def test_a_run_starts_as_the_plain_model_with_its_matrices_in_bfloat16():
    step = step_of(classify(LORA | {"frozen_dtype": "bfloat16"}))
    found = trees.flatten(jax.device_get(step.initializer.state().variables.params))
    for name, x in trees.flatten(step_of(classify()).initializer.variables().params).items():
        is_frozen_matrix = name.endswith(("kernel", "embedding", "cls")) and "head/" not in name
        is_frozen_matrix |= name.endswith(("query/bias", "key/bias", "value/bias"))
        assert found[name].dtype == ("bfloat16" if is_frozen_matrix else "float32"), name
        np.testing.assert_array_equal(x.astype(found[name].dtype), found.pop(name))
    for name, x in found.items():
        assert x.any() == name.endswith("lora_a")
        assert np.abs(x).max() <= x.shape[-2] ** -0.5


def test_targets_choose_kernels_and_layers_and_nothing_else_moves():
    keys = dict(rank=2, targets=["encoderblock_2/.*/query", "encoderblock_1/.*/Dense_0"], whole=[])
    step = step_of(classify({"lora": keys, "wd": 1e-3, "wd_mults": [(".*", 1.0)]}))
    before, after = random_variables(step).params, train_steps(step)[0].variables.params
    moved = {
        "/".join(name.split("/")[-2:]): (x != trees.flatten(before)[name]).any((1, 2)).tolist()
        for name, x in trees.flatten(after).items()
        if (x != trees.flatten(before)[name]).any()
    }
    query, mlp = [False, False, True], [False, True, False]
    assert moved == {
        **dict.fromkeys(["query/lora_a", "query/lora_b"], query),
        **dict.fromkeys(["Dense_0/lora_a", "Dense_0/lora_b"], mlp),
    }


def top(depth, layers):
    return {
        "model.depth": depth,
        "schedule": [(f".*block_[{layers}]/.*|head/.*", {}), (".*", None)],
    }


@pytest.mark.parametrize("fields", [{}, slow(dict(layered=".*block/.*kernel"))], ids=str)
def test_layers_above_frozen_ones_get_the_gradients_of_the_whole_model(fields, monkeypatch):
    build = settings.build_trainer
    monkeypatch.setattr(settings, "build_trainer", lambda x: replace(build(x), **fields))
    step = step_of(classify(top(3, "12") | {"memory": dict(sharding="fsdp", microbatch=2)}), 2)
    variables = random_variables(step)
    found, full = gradients(step, variables), gradients(step_of(classify()), variables)
    upper = [{k: x[k][1:] if "block" in k else x[k] for k in found} for x in (found, full)]
    assert_trees_close(*upper, 1e-4)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        lambda depth: top(depth, depth - 1),
        lambda depth: {"model.depth": depth, "lora": dict(rank=2, targets=f".*_{depth - 1}/.*")},
    ],
    ids=["schedule", "lora"],
)
@pytest.mark.usefixtures("default_generator")
def test_a_frozen_lower_layer_costs_a_forward_pass_and_keeps_nothing(keys):
    shallow, deep = (step_of(classify(keys(n) | {"input.batch_size": 256})) for n in (3, 9))
    everything = [flops(step_of(classify({"model.depth": n})).single.trace()) for n in (3, 9)]
    # A backward pass is twice a forward one. LoRA's own products add a little.
    added = (flops(deep.single.trace()) - flops(shallow.single.trace())) / 256 * 8
    assert added == pytest.approx((everything[1] - everything[0]) / 3, rel=0.02)
    sizes = [x.single.trace().lower().compile().memory_analysis() for x in (shallow, deep)]
    assert sizes[1].temp_size_in_bytes < 1.1 * sizes[0].temp_size_in_bytes


def test_a_step_spares_the_products_for_the_kernels_gradients():
    sizes = {"model.width": 768, "model.mlp_dim": 3072, "input.batch_size": 1024}
    full, adapted = (step_of(classify(sizes | keys)) for keys in ({}, {"lora.rank": 16}))
    assert flops(adapted.single.trace()) < 0.72 * flops(full.single.trace())


def test_no_remat_keeps_a_sum_for_each_layer():
    keys = {"model.width": 256, "model.depth": 24, "input.batch_size": 1, "model.patch_size": 8}
    guess = Estimate.of(step_of(classify(LORA | keys)), load_card("h100"))
    assert guess.temporaries < 0.3 * guess.resident


def test_exports_and_loaded_runs_hold_the_sums(tmp_path):
    step = make_step(LORA | {"frozen_dtype": "bfloat16"})
    variables = random_variables(step)
    workdir = save_run(tmp_path / "run", step.config, variables)
    export(workdir, "npz", str(tmp_path / "out.npz"))
    continued = make_step({"model_init": workdir}).initializer.pretrained()
    for found in npz.read(str(tmp_path / "out.npz")), jaxmem.load(workdir).variables, continued:
        assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype("float32")}
        assert_trees_close(trees.flatten(found.params), summed(variables.params), 1e-6)


def test_a_checkpoint_and_its_average_keep_the_alpha_that_they_had(tmp_path):
    step = make_step(LORA | {"ema_decay": 0.9})
    variables, other = random_variables(step), random_variables(step, seed=1)
    means = {k: x for k, x in trees.flatten(other.params).items() if "lora_" in k}
    averages = trees.unflatten(trees.flatten(variables.params) | means)
    workdir, out = locate(str(tmp_path)), str(tmp_path / "out.npz")
    write_config(workdir, step.config)
    checkpoints = Checkpoints(workdir)
    checkpoints.save(3, TrainState(variables, {}, means))
    checkpoints.wait()
    keep_config(workdir, [3])
    changes = {"lora.alpha": 60, "input.pp": step.config.input.pp.replace("-1,1", "0,1")}
    write_config(workdir, make_step(LORA | changes).config)

    for averaged, params in (False, variables.params), (True, averages):
        export(str(workdir), "npz", out, which="3", ema=averaged)
        assert_trees_close(trees.flatten(npz.read(out).params), summed(params), 1e-6)
    assert_trees_close(
        trees.flatten(saved.read_run(str(workdir)).params), summed(variables.params), 1e-6
    )
    for source in out, str(workdir):
        assert "value_range(-1,1)" in saved.describe(source)["input"]["pp"]


def test_evaluating_with_another_alpha_is_refused(tmp_path):
    evals = {"evals": {"val": dict(type="loss", data=dict(split="test[:8]"))}}
    step = step_of(classify(LORA))
    workdir = save_run(tmp_path, step.config, random_variables(step))
    with pytest.raises(UserError, match=r"lora.alpha: was 6.0, is 0.0"):
        evaluate(classify({"lora.rank": 2} | evals), jax.devices()[:1], workdir)


@pytest.mark.slow
def test_ijepas_target_follows_the_sums_and_its_predictor_trains_whole():
    step = step_of(tiny_ijepa(LORA | {"ema_momentum": (0.0, 0.0)}))
    new = train_steps(step)[0].variables
    assert_trees_close(trees.flatten(new.state["encoder"]), summed(new.params["encoder"]), 1e-6)
    assert {*trees.flatten({"predictor": new.params["predictor"]})} < {*step.optimizer.trained}


def test_a_trainers_own_average_is_not_adapted_twice():
    step = step_of(tiny_distill(LORA))
    variables = random_variables(step)
    found = lora.merged(ema.averaged(variables, {}), plain(step.config))
    assert_trees_close(found.params, variables.state["ema"], 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(targets="q_proj"), "'q_proj' matches no dense kernel, such as img/"),
        (dict(targets=["embedding"]), "matches no dense kernel"),
        (dict(targets=["("]), "is not a regex"),
        (dict(targets=3), "must be a regex or a list"),
        (dict(whole=["scale", "temperature"]), "lora.whole: 'temperature' matches no parameter"),
    ],
)
def test_bad_rules_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        step_of(tiny_config({"lora": dict(rank=2) | keys}))


def test_a_users_trainer_is_adapted():
    assert step_of(load_config(TOY, LORA)).optimizer.trained == ["head/lora_a", "head/lora_b"]


@pytest.mark.parametrize(
    "edits",
    [
        {"KEYS = {": 'KEYS = {"lora": {"rank": 4}, '},
        {
            "KEYS = ": "MODEL = ",
            "    config.lr =": "    config.update(MODEL); config.lora = dict(rank=4); config.lr =",
        },
    ],
    ids=["declared", "undeclared"],
)
def test_a_trainer_that_has_its_own_lora_keeps_it(edits, tmp_path):
    text = functools.reduce(lambda x, edit: x.replace(*edit), edits.items(), Path(TOY).read_text())
    (tmp_path / "own.py").write_text(text)
    config = load_config(str(tmp_path / "own.py"))
    assert step_of(config).optimizer.trained == ["head/bias", "head/kernel"]
    assert saved.describe_run(plain(config))["lora"] == {"rank": 4}
