"""float16: a step that overflows is repeated, and the scale is part of the run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    TOY,
    assert_trees_close,
    random_tree,
    read_metrics,
    tiny_classify,
    tiny_config,
    train_steps,
)

from jaxmem.config import load_config
from jaxmem.loop import training
from jaxmem.step import loss_scale
from jaxmem.step.builder import Step

SGD = {"optax_name": "trace", "optax": dict(decay=0.0), "grad_clip_norm": 0.0}


def gradients(config):
    """Without momentum, the optimizer's state is the last gradient."""
    state, metrics = train_steps(Step(config, jax.devices()[:2]))
    return state.optimizer, metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [{}, pytest.param(dict(offload="inputs", microbatch=2), marks=pytest.mark.slow)]
)
def test_the_first_step_overflows_and_still_gives_float32s_gradients(memory):
    found, metrics = gradients(tiny_config(SGD | {"dtype": "float16", "memory": memory}))
    assert 1 < metrics["loss_scale"] < loss_scale.FIRST
    assert_trees_close(found, gradients(tiny_config(SGD))[0], 0.03)


@pytest.mark.slow
def test_scaling_saves_gradients_that_float16_would_round_to_zero(monkeypatch):
    def slope(**keys):
        config = tiny_classify(SGD | {"num_classes": 10} | keys)
        step = Step(config, jax.devices()[:1])
        state = step.initializer.state()
        head = jax.tree.map(lambda x: 1e-7 * x, random_tree(state.variables.params["head"]))
        variables = state.variables._replace(params=state.variables.params | {"head": head})
        state, _ = train_steps(step, state=state._replace(variables=variables))
        return np.abs(state.optimizer["plain"].trace["embedding/kernel"]).max()

    expected = pytest.approx(slope(), rel=0.02, abs=0)
    assert slope(dtype="float16") == expected
    monkeypatch.setattr(loss_scale, "FIRST", 1.0)
    assert slope(dtype="float16") != expected


@pytest.mark.parametrize(
    ("scale", "calm", "loss", "norm", "after", "again"),
    [
        (8, 3, 1, 1, (8, 4), False),
        (8, 99, 1, 1, (16, 0), False),
        (8, 99, 1, np.inf, (2, 0), True),
        (8, 3, np.nan, np.nan, (8, 4), False),  # No scale would mend the loss itself.
        (2**-24, 0, 1, np.nan, (2**16, 0), False),
    ],
)
def test_the_rule(scale, calm, loss, norm, after, again):
    state = {"scale": jnp.float32(scale), "calm_steps": jnp.int32(calm)}
    new, metrics = loss_scale.adjusted(state, loss, norm)
    assert (new["scale"], new["calm_steps"]) == after
    assert metrics == {"loss_scale": scale, loss_scale.AGAIN: again}


def test_the_scale_is_resumed_and_a_run_may_enter_and_leave_float16(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_PATIENCE", 3)
    for steps, dtype in (1, "float32"), (3, "float16"), (5, "float16"), (6, "float32"):
        config = load_config(TOY, {"total_steps": steps, "dtype": dtype})
        training.train(config, jax.devices()[:1], str(tmp_path), change_config=True)
    scales = [line.get("loss_scale") for line in read_metrics(tmp_path)]
    assert scales == [None, 2**16, 2**16, 2**16, 2**17, None]
