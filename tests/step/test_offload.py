"""What the host holds changes the cost, never the result."""

import functools

import jax
import numpy as np
import pytest
from etils import epath
from support import (
    TOY,
    assert_trees_close,
    only_in_full,
    random_state,
    random_variables,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
    train_steps,
)

from jaxmem.config import load_config
from jaxmem.planner.breakdown import host_parts
from jaxmem.planner.targets import Target
from jaxmem.step import chunks
from jaxmem.step.builder import Step
from jaxmem.workdir.checkpointer import Checkpoints

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ALL = "inputs+activations+optimizer"
TOWER = dict(width=32, depth=2, mlp_dim=64, num_heads=2, dropout=0.2)
ADAFACTOR = {
    "optax_name": "big_vision.scale_by_adafactor",
    # A larger epsilon, so that rounding noise in gradients that are truly zero is not blown up.
    "optax": dict(eps=1e-6, dtype_momentum="float32"),
    "grad_clip_norm": 5e-3,
    "lr": 1.0,
}
METHODS = {
    "contrastive": lambda keys: tiny_config(
        {"model.image": TOWER, "model.text": TOWER, "loss.duplicates": "ignore"}
        | {"lr_mults": [(".*encoderblock_1/.*", 2.0)]}
        | keys
    ),
    "classify": lambda keys: tiny_classify({"mixup.p": 0.5, "num_classes": 10} | keys),
    "ijepa": tiny_ijepa,
    "distill": tiny_distill,
    "segment": tiny_segment,
}


@functools.cache
def outcome(method, devices, spmd="shard_map", **memory):
    """Returns what two steps do to the weights, the rest of the state, and the metrics."""
    step = Step(
        METHODS[method](ADAFACTOR | dict(memory=memory, spmd=spmd)), jax.devices()[:devices]
    )
    state, metrics = train_steps(step, 2)
    assert metrics["l2_grads"] > 2 * step.config.grad_clip_norm
    change = jax.tree.map(np.subtract, state.variables.params, random_variables(step).params)
    return change, state.optimizer, {"": state.variables.state, "one": 1}, metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "devices", "memory"),
    [
        ("contrastive", 2, dict(offload=ALL, microbatch=2, sharding="fsdp")),
        ("classify", 2, dict(offload="inputs", microbatch=2, spmd="pmap")),
        slow("contrastive", 4, dict(offload="optimizer", sharding="optimizer")),
        only_in_full("ijepa", 2, dict(offload=ALL, microbatch=2, sharding="optimizer")),
        only_in_full("distill", 2, dict(offload=ALL, microbatch=2)),
        only_in_full("segment", 2, dict(offload=ALL)),
    ],
    ids=str,
)
def test_two_steps_equal_the_plain_ones(method, devices, memory, monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_WEIGHTS", 5000)  # So that the unstacked group is cut too.
    monkeypatch.setattr(chunks, "_UNSTACKED_CHUNKS", 2)
    for got, expected in zip(outcome(method, devices, **memory), outcome(method, 1), strict=True):
        assert_trees_close(got, expected, 1e-4)


def test_the_state_starts_and_stays_in_the_hosts_memory(tmp_path):
    plain, step = (
        Step(tiny_classify({"num_classes": 10, "memory.offload": x}), jax.devices()[:2])
        for x in ("none", "optimizer")
    )
    state = step.initializer.state()
    assert len(state.optimizer) == step.config.model.depth + 1
    checkpoints = Checkpoints(epath.Path(tmp_path))
    checkpoints.save(1, step.chunks.joined(state))
    checkpoints.wait()
    restored = checkpoints.restore(step.state)[1]
    for form in state, restored, step.chunks.split(restored):
        assert {x.sharding.memory_kind for x in jax.tree.leaves(form.optimizer)} == {"pinned_host"}
    stored = step.chunks.joined(state).optimizer
    assert jax.tree.map(np.shape, stored) == jax.tree.map(np.shape, plain.state.optimizer)


@pytest.mark.parametrize(("duplicates", "kept"), [("negative", 0), ("ignore", 2)])
def test_only_what_the_loss_reads_stays_on_the_devices(duplicates, kept):
    keys = {"memory": dict(offload="inputs", microbatch=2), "loss.duplicates": duplicates}
    _, entries = Step(tiny_config(keys), jax.devices()[:2]).programs()["score"].carried
    assert len(entries) == kept
    assert not entries.keys() & {"image", "labels"}


def test_a_step_that_is_not_finite_changes_nothing():
    step = Step(load_config(TOY, {"memory.offload": "optimizer"}), jax.devices()[:2])
    state = step.initializer.state()
    spoilt = jax.tree.map(lambda x: x * np.inf, state.variables.params)
    state = state._replace(variables=state.variables._replace(params=spoilt))
    before = jax.tree.map(np.array, step.chunks.joined(state))
    after, metrics = train_steps(step, state=state)
    assert not np.isfinite(metrics["training_loss"])
    np.testing.assert_equal(jax.tree.leaves(after), jax.tree.leaves(before))


def test_no_numpy_array_goes_through_device_put_during_a_step(monkeypatch):
    """Among several hosts, that would gather it from all of them to compare."""
    step = Step(load_config(TOY, {"memory.offload": "optimizer"}), jax.devices()[:2])
    state = step.chunks.split(random_state(step))
    sent, device_put = [], jax.device_put

    def noting(arrays, *places, **options):
        sent.extend(jax.tree.leaves(arrays))
        return device_put(arrays, *places, **options)

    monkeypatch.setattr(jax, "device_put", noting)
    train_steps(step, state=state)
    assert {isinstance(x, jax.Array) for x in sent} == {True}


@pytest.mark.compiler
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_gpus_host_holds_one_copy_to_save_and_a_pool_that_doubles(offload):
    step = Step(load_config(TOY, {"memory.offload": offload}), Target("h100", 2).devices())
    parts = host_parts(step, per_host=2)
    weights = 4 * (8 * 24 * 3 + 1) * 16
    variables = weights + 4 + 4  # With one number of state, and a frozen one.
    moments = 2 * weights + 4
    if offload == "none":
        assert parts["a checkpoint"] == variables + moments
        assert "spare pinned memory" not in parts
    else:
        assert parts["a checkpoint"] == variables
        assert 2**18 < parts["optimizer state"] == 2 * 2 * moments
        assert parts["optimizer state"] + parts["spare pinned memory"] == 2**19
