"""Memory settings change the cost, never the result."""

import dataclasses
import functools
from collections import ChainMap

import jax
import jax.extend
import numpy as np
import optax
import pytest
from support import (
    TOY,
    assert_trees_close,
    controls,
    only_in_full,
    random_batch,
    random_state,
    random_variables,
    tiny_config,
)

from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.config.levers import REMATS
from jaxmem.errors import UserError
from jaxmem.planner.breakdown import resident_parts
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target
from jaxmem.runtime.compiling import Chip
from jaxmem.step import settings
from jaxmem.step.builder import Step
from jaxmem.step.state import shardings

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TOWER = dict(width=32, depth=2, mlp_dim=64, num_heads=2, dropout=0.2)
STOCHASTIC = {
    "model.image": TOWER | dict(patch_size=4, patch_dropout=0.5),
    "model.text": TOWER,
    "optax_name": "big_vision.scale_by_adafactor",
    # A larger epsilon, so that rounding noise in gradients that are truly zero is not blown up.
    "optax": dict(eps=1e-6, dtype_momentum="float32"),
    "grad_clip_norm": 0.1,
    "lr": 1.0,
}
EVERYTHING = dict(microbatch=2, remat="full", attention="blockwise", sharding="fsdp")


def step_with(memory, devices=4, **more):
    return Step(tiny_config(STOCHASTIC | {"memory": memory} | more), jax.devices()[:devices])


@functools.cache
def plain_step(kind):
    return step_with({}, devices=1, **{"loss.kind": kind})


@functools.partial(jax.jit, static_argnums=0)
def gradients_and_update(step, state, batch, controls):
    gradients = step.single.gradients(state.variables, batch, controls).params
    return gradients, step.single.step(state, batch, controls)


def outcome(step):
    """Returns the raw gradients, and the change that one real step makes to the weights."""
    inputs = random_state(step), step.batches.put(random_batch(step)), controls(step)
    gradients, (new, metrics) = jax.device_get(gradients_and_update(step, *inputs))
    change = jax.tree.map(np.subtract, new.variables.params, random_variables(step).params)
    assert metrics["l2_grads"] > 2 * step.config.grad_clip_norm
    return gradients, change, metrics


@pytest.mark.parametrize(
    ("memory", "devices", "kind"),
    [
        (EVERYTHING, 4, "sigmoid"),
        only_in_full(dict(microbatch=1), 4, "sigmoid"),
        only_in_full(dict(remat="dots"), 4, "sigmoid"),
        only_in_full(dict(remat="attention"), 4, "sigmoid"),
        only_in_full(dict(remat="full"), 4, "sigmoid"),
        only_in_full(dict(attention="blockwise"), 4, "sigmoid"),
        only_in_full(dict(sharding="optimizer"), 4, "sigmoid"),
        only_in_full(dict(sharding="fsdp"), 8, "sigmoid"),
        slow(
            dict(microbatch=4, remat="dots", attention="blockwise", sharding="optimizer"),
            2,
            "softmax",
        ),
    ],
    ids=str,
)
def test_gradients_and_updates_equal_the_plain_steps(memory, devices, kind):
    actual = outcome(step_with(memory, devices, **{"loss.kind": kind}))
    for got, expected in zip(actual, outcome(plain_step(kind)), strict=True):
        assert_trees_close(got, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "attention"])
def test_a_gpus_unrolled_layers_give_the_plain_steps_result(remat):
    step = step_with(dict(remat=remat), 1)
    step.tracer.chip = Chip("gpu", (9, 0))
    inputs = step.state.variables, step.batches.whole, controls(step)
    assert "unroll=2" in str(jax.make_jaxpr(step.single.gradients)(*inputs))
    for got, wanted in zip(outcome(step), outcome(plain_step("sigmoid")), strict=True):
        assert_trees_close(got, wanted, 1e-4)


def plain_adam(lr, steps):
    """Yields Optax's own Adam on the plain gradients: loss, gradients, moments and weights."""
    step, adam = plain_step("sigmoid"), optax.adam(lr)
    state, update = random_state(step), jax.jit(adam.update)
    params = trees.flatten(random_variables(step).params)
    moments = jax.jit(adam.init)(params)
    for index in range(steps):
        variables = state.variables._replace(params=trees.unflatten(params))
        placed = jax.device_put(state._replace(variables=variables), shardings(step.state))
        inputs = placed, step.batches.put(random_batch(step, index)), controls(step, index)
        gradients, (_, metrics) = jax.device_get(gradients_and_update(step, *inputs))
        changes, moments = jax.device_get(update(gradients, moments))
        params = jax.tree.map(np.add, params, changes)
        yield metrics["training_loss"], gradients, moments[0], params


@pytest.mark.full
@pytest.mark.slow
def test_adam_at_its_default_epsilon_differs_only_where_the_gradient_is_rounding_noise():
    """Adam's update hides a gradient's scale, and so would clipping. The moments show it."""
    lr = 1e-3
    step = step_with(
        EVERYTHING, optax_name="scale_by_adam", optax={}, lr=lr, wd=0.0, grad_clip_norm=0.0
    )
    program, state = step.single.trace().lower().compile(), random_state(step)
    clear = dict.fromkeys(step.optimizer.trained, True)
    for index, (loss, gradients, moments, params) in enumerate(plain_adam(lr, steps=3)):
        state, metrics = program(
            state, step.batches.put(random_batch(step, index)), controls(step, index)
        )
        assert metrics["training_loss"] == pytest.approx(float(loss), rel=1e-5)
        for moment in "mu", "nu":
            groups = [getattr(group, moment) for group in state.optimizer.values()]
            assert_trees_close(dict(ChainMap(*groups)), getattr(moments, moment), 1e-4)
        largest = max(abs(x).max() for x in gradients.values())
        for name, x in trees.flatten(state.variables.params).items():
            clear[name] &= abs(gradients[name]) > 1e-6 * largest
            error = abs(np.array(x) - params[name]).max(where=clear[name], initial=0)
            assert error < lr / 100, name
    assert np.concatenate([x.ravel() for x in clear.values()]).mean() > 0.95


@pytest.mark.parametrize("more", [{"spmd": "pmap"}, {"memory.sharding": "fsdp"}], ids=str)
def test_an_uncoupled_weighted_loss_accumulates_exactly(more):
    def run(overrides, devices):
        config = load_config(TOY, {"model.dropout": 0.3, "optax_name": "identity"} | overrides)
        step = Step(config, jax.devices()[:devices])
        program = step.single.trace().lower().compile()
        state, metrics = program(
            random_state(step), step.batches.put(random_batch(step)), controls(step)
        )
        return jax.device_get((state.variables, metrics))

    assert_trees_close(run({"memory.microbatch": 2} | more, 2), run({}, 1), 1e-5)


def loops_around(jaxpr, names, depth=0):
    """Yields, for each such collective on an array, its size and how many loops enclose it."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in names:
            yield from ((x.aval.size, depth) for x in eqn.outvars)
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from loops_around(inner, names, depth + (eqn.primitive.name == "scan"))


@pytest.mark.parametrize("sharding", ["replicate", "optimizer"])
def test_gradients_are_reduced_once_a_step(sharding):
    for step in (
        step_with(dict(microbatch=1, sharding=sharding)),
        Step(
            load_config(TOY, {"memory": dict(microbatch=1, sharding=sharding)}), jax.devices()[:4]
        ),
    ):
        reductions = list(loops_around(step.single.trace().jaxpr, ("psum", "reduce_scatter")))
        assert len(reductions) >= len(step.optimizer.trained)
        assert {depth for _, depth in reductions} == {0}


def test_fsdp_gathers_one_layer_at_a_time():
    gathers = set(
        loops_around(step_with(dict(sharding="fsdp")).single.trace().jaxpr, ("all_gather",))
    )
    assert (32 * 64, 1) in gathers
    assert max(size for size, _ in gathers) == 32 * 64


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "dots", "full"])
def test_the_program_does_not_lengthen_with_depth(remat):
    def operations(depth):
        step = step_with(dict(remat=remat), 1, **{"model.image.depth": depth})
        return step.single.trace().lower().as_text().count("stablehlo.")

    assert operations(3) == operations(40)


def test_sharding_divides_the_state():
    def state_bytes(sharding):
        config = load_config("configs/siglip_b16.py:variant=S/16", {"memory.sharding": sharding})
        parts = resident_parts(Step(config, jax.devices()[:8]))
        return np.array([parts["weights"], parts["optimizer_state"]])

    whole = state_bytes("replicate")
    np.testing.assert_allclose(whole / state_bytes("optimizer"), [1, 8], rtol=0.02)
    np.testing.assert_allclose(whole / state_bytes("fsdp"), [8, 8], rtol=0.02)


def test_predictions_do_not_depend_on_the_sharding():
    def embed(memory):
        step = step_with(memory)
        variables = jax.device_put(random_variables(step), shardings(step.state.variables))
        return step.predict(
            variables, "image", step.batches.put(random_batch(step)), step.pipeline.device
        )

    assert_trees_close(embed(EVERYTHING), embed({}), 1e-5)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.usefixtures("default_generator")
def test_what_each_lever_saves():
    def row(overrides, devices=1):
        tower = dict(depth=6, dropout=0.0)
        sizes = {"model.image": TOWER | tower | dict(patch_size=2), "model.text": TOWER | tower}
        config = tiny_config(sizes | {"input.batch_size": 256, "loss.tile": 64} | overrides)
        return Planner().step(config, Target("cpu", devices))

    def activations(row):
        return row.parts["activations_and_temporaries"]

    none, dots, attention, full = (row({"memory.remat": remat}) for remat in REMATS)
    assert activations(full) < activations(attention) < activations(dots)
    assert activations(full) < 0.8 * activations(dots) < 0.64 * activations(none)
    assert none.flops < dots.flops < attention.flops < full.flops
    replicated, sharded = (row({"memory.sharding": x}, devices=2) for x in ("replicate", "fsdp"))
    assert sharded.peak_bytes < replicated.peak_bytes
    assert sharded.flops == replicated.flops
    micro = row({"memory.microbatch": 16})
    assert activations(micro) < activations(none) / 8
    assert micro.flops == pytest.approx(4 / 3 * none.flops, rel=0.03)
    locked = row({"schedule": [("img/.*", None), (".*", {})]})
    assert activations(locked) < activations(full)
    assert locked.flops < 0.45 * none.flops


def test_bfloat16_momentum_halves_its_state():
    adam = {"optax_name": "scale_by_adam"}
    full, half = (
        resident_parts(step_with({}, **adam, optax=options))["optimizer_state"]
        for options in ({}, {"mu_dtype": "bfloat16"})
    )
    assert half == pytest.approx(0.75 * full, rel=1e-3)


def test_clip_b32_is_the_published_model():
    step = Step(load_config("configs/clip_b32.py"), jax.devices()[:1])
    params = trees.flatten(step.state.variables.params)
    assert sum(x.size for x in params.values()) == 151_277_313
    decayed = {name for name, wd in step.optimizer._wd.items() if wd}
    assert {"txt/Embed_0/embedding", "img/embedding/kernel", "img/head/kernel"} <= decayed
    assert not [name for name in decayed if name.endswith(("bias", "scale", "cls"))]
    # 24 of 49 patches, and the class token.
    assert "bf16[32768,25,768]" in str(step.single.trace().jaxpr)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"memory.microbatch": 3}, "does not divide the 4 examples .* Use 1, 2, 4, or 0"),
        ({"memory.microbatch": 8}, "Use 1, 2, 4, or 0"),
        ({"memory.sharding": "fsdp", "spmd": "pmap"}, "Use spmd=shard_map"),
        ({"memory.attention": "cudnn"}, "needs dtype=bfloat16"),
        ({"memory.attention": "cudnn", "dtype": "bfloat16"}, "needs an NVIDIA GPU"),
    ],
)
def test_settings_that_cannot_combine(overrides, message):
    with pytest.raises(UserError, match=message):
        Step(tiny_config(overrides), jax.devices()[:4])


def test_batch_statistics_refuse_micro_batches():
    config = load_config(TOY, {"memory.microbatch": 2})
    trainer = dataclasses.replace(Step(config, jax.devices()[:1]).trainer, batch_statistics=True)
    with pytest.raises(UserError, match="batch statistics"):
        settings.check(config, trainer, 1, "cpu")
