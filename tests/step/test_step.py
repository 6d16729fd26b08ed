import functools
import itertools
import math

import jax
import jax.numpy as jnp
import model_reference
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special
from support import (
    TOY,
    assert_trees_close,
    controls,
    random_batch,
    random_state,
    random_variables,
    relative_error,
    tiny_config,
)

from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.trainer import AXIS, Clock

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_step(config, devices):
    step = Step(config, jax.devices()[:devices])
    assert step.mesh.size == devices
    return step


def raw_gradients(step, batch, index=0):
    if step.config.spmd == "pmap":
        batch = {name: x.reshape(step.mesh.size, -1, *x.shape[1:]) for name, x in batch.items()}
        function = jax.pmap(step.single.gradients, AXIS, in_axes=(None, 0, None), out_axes=None)
    else:
        function = jax.jit(step.single.gradients)
    return jax.device_get(function(random_variables(step), batch, controls(step, index)))


@functools.cache
def dense_gradients(kind):
    """Returns the loss and its gradients from plain towers and all N² logits, on one device."""
    step = make_step(tiny_config({"loss.kind": kind}), 1)
    batch = random_batch(step)

    def loss(params):
        zimg = model_reference.image_tower(jnp, params["img"], batch["image"] / 127.5 - 1)
        ztxt = model_reference.text_tower(jnp, params["txt"], batch["labels"])
        zimg, ztxt = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (zimg, ztxt))
        logits, n = jnp.exp(params["t"]) * zimg @ ztxt.T, len(zimg)
        if kind == "sigmoid":
            return -jax.nn.log_sigmoid((2 * np.eye(n) - 1) * (logits + params["b"])).sum() / n
        return -sum(jnp.trace(jax.nn.log_softmax(logits, axis)) for axis in (0, 1)) / (2 * n)

    value, gradients = jax.jit(jax.value_and_grad(loss))(random_variables(step).params)
    return float(value), trees.flatten(gradients)


@pytest.mark.parametrize(
    ("kind", "spmd", "collective", "backward", "devices"),
    [
        ("sigmoid", "shard_map", "ppermute", "fused", 4),
        slow("sigmoid", "pmap", "psum", "fused", 8),
        slow("sigmoid", "shard_map", "all_gather", "autodiff", 2),
        slow("softmax", "pmap", "ppermute", "fused", 4),
    ],
)
def test_raw_gradients_equal_a_dense_computation(kind, spmd, collective, backward, devices):
    loss = dict(kind=kind, collective=collective, backward=backward)
    step = make_step(tiny_config({"spmd": spmd, "loss": loss}), devices)
    actual = raw_gradients(step, random_batch(step))
    value, gradients = dense_gradients(kind)
    assert relative_error(actual.metrics["training_loss"], value) < 1e-4
    assert_trees_close(actual.params, gradients, 1e-4)


@functools.cache
def first_steps(spmd, collective, devices):
    """Returns the loss and the gradient norm of three steps."""
    step = make_step(tiny_config({"spmd": spmd, "loss.collective": collective}), devices)
    run, state, history = step.single.trace().lower().compile(), random_state(step), []
    for index in range(3):
        state, metrics = run(
            state, step.batches.put(random_batch(step, index)), controls(step, index)
        )
        history.append([float(metrics["training_loss"]), float(metrics["l2_grads"])])
    return np.array(history)


@pytest.mark.parametrize(
    ("spmd", "collective", "devices"),
    [
        ("pmap", "psum", 8),
        slow("shard_map", "ppermute", 8),
        slow("shard_map", "psum", 2),
        slow("shard_map", "all_gather", 4),
        slow("pmap", "ppermute", 4),
        slow("pmap", "all_gather", 2),
        slow("pmap", "ppermute", 1),
    ],
)
def test_first_steps_agree(spmd, collective, devices):
    expected = first_steps("shard_map", "ppermute", 1)
    np.testing.assert_allclose(first_steps(spmd, collective, devices), expected, rtol=1e-3)


def test_first_step_logs_the_dense_loss_and_the_norm_before_clipping():
    value, gradients = dense_gradients("sigmoid")
    norm = math.sqrt(sum(np.square(np.asarray(x)).sum() for x in gradients.values()))
    assert norm > 2 * tiny_config().grad_clip_norm
    np.testing.assert_allclose(first_steps("shard_map", "ppermute", 1)[0], [value, norm], rtol=1e-4)


def test_temperature_is_clamped():
    step = make_step(tiny_config({"model.temperature_max": 100}), 1)
    variables = random_variables(step)
    for before, after in ((500, 100), (20, 20), (0.5, 1)):
        variables.params["t"] = np.log([before], dtype="float32")
        clamped = step.trainer.after_update(variables, Clock(0, 0.0))
        assert np.exp(clamped.params["t"][0]) == pytest.approx(after, rel=1e-5)


@pytest.mark.slow
def test_a_temperature_above_the_limit_gives_finite_gradients_and_is_clamped_by_the_step():
    overrides = {"model.form": "clip", "loss.kind": "softmax", "dtype": "bfloat16"}
    step = make_step(tiny_config(overrides | {"model.temperature_max": 100}), 2)
    state = random_state(step)
    params = state.variables.params
    params["t"] = jax.device_put(np.log([500], dtype="float32"), params["t"].sharding)
    run = step.single.trace().lower().compile()
    state, metrics = run(state, step.batches.put(random_batch(step)), controls(step))
    assert np.isfinite(metrics["l2_grads"])
    assert np.exp(state.variables.params["t"][0]) == pytest.approx(100, rel=1e-5)


@pytest.mark.parametrize("spmd", ["shard_map", "pmap"])
@pytest.mark.usefixtures("default_generator")
def test_state_is_donated_and_only_what_trains_changes(spmd):
    schedule = [("head/bias", None), (".*", {})]
    step = make_step(load_config(TOY, {"spmd": spmd, "schedule": schedule}), 4)
    old, before, batch = random_state(step), random_variables(step), random_batch(step)
    compiled = step.single.trace().lower().compile()
    new, _ = compiled(old, step.batches.put(batch), controls(step))
    assert all(x.is_deleted() for x in jax.tree.leaves(old))
    assert (
        compiled.memory_analysis().alias_size_in_bytes >= 3 * before.params["head"]["kernel"].nbytes
    )
    assert all(x.sharding.spec == P() for x in jax.tree.leaves(new))
    after = jax.device_get(new.variables)
    assert (after.params["head"]["kernel"] != before.params["head"]["kernel"]).any()
    np.testing.assert_array_equal(after.params["head"]["bias"], before.params["head"]["bias"])
    assert after.frozen == before.frozen
    assert after.state["pixel_mean"] == pytest.approx(batch["image"].mean() / 127.5 - 1, abs=1e-5)


@pytest.mark.parametrize(("spmd", "devices"), [*itertools.product(["shard_map", "pmap"], [1, 8])])
def test_a_users_weighted_loss_is_divided_once_for_the_global_batch(spmd, devices):
    step = make_step(load_config(TOY, {"spmd": spmd}), devices)
    batch, variables = random_batch(step), random_variables(step)
    batch["labels"][:4, 1] = 0  # Some devices have nothing to average.
    target, weight = batch["labels"][:, 0], batch["labels"][:, 1] / batch["labels"][:, 1].sum()
    x = (batch["image"].reshape(16, -1) / 127.5 - 1) * variables.frozen["gain"]
    log_p = special.log_softmax(model_reference.dense(variables.params["head"], x), axis=1)
    g = weight[:, None] * (np.exp(log_p) - np.eye(16)[target])

    actual = raw_gradients(step, batch)
    assert_trees_close(actual.params, {"head/kernel": x.T @ g, "head/bias": g.sum(0)}, 1e-4)
    assert actual.metrics["training_loss"] == pytest.approx(
        -weight @ log_p[range(16), target], 1e-4
    )
    assert actual.metrics["accuracy"] == np.mean(log_p.argmax(1) == target)


def test_randomness_follows_seed_and_step_but_not_the_devices():
    def kernel_gradient(devices, index=0, **overrides):
        step = make_step(load_config(TOY, {"model.dropout": 0.5, **overrides}), devices)
        return raw_gradients(step, random_batch(step), index).params["head/kernel"]

    reference = kernel_gradient(1)
    assert relative_error(kernel_gradient(8, spmd="pmap"), reference) < 1e-4
    assert relative_error(kernel_gradient(1, index=1), reference) > 0.1
    assert relative_error(kernel_gradient(1, seed=1), reference) > 0.1


def test_a_batch_that_the_devices_do_not_divide_names_the_nearest():
    with pytest.raises(UserError, match=r"16 does not divide among 3 devices\. Use 15 or 18"):
        make_step(tiny_config(), 3)
