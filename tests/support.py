"""Helpers that several test files use."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.step import loss_scale
from jaxmem.step.state import TrainState, shardings
from jaxmem.trainer import AXIS

ROOT = Path(__file__).parent.parent
DIGITS = str(ROOT / "configs" / "siglip_digits.py")
TOY = str(ROOT / "tests" / "toy_trainer.py")
"""A trainer and its config in one file. Its step compiles in a fraction of a second."""

TINY = {
    "input.batch_size": 16,
    "total_steps": 4,
    "log_training_steps": 1,
    "loss.tile": 3,
    "evals": {},
    "model.image.pool_type": "gap",
    **{
        f"model.{tower}": dict(width=8, depth=1, mlp_dim=16, num_heads=2)
        for tower in ("image", "text")
    },
}
"""Overrides that shrink the first run's config."""


def only_in_full(*values):
    """Returns a case of a parametrized test that waits for .ci/full."""
    return pytest.param(*values, marks=pytest.mark.full)


def tiny_config(overrides=None):
    """Returns the smallest contrastive config, with more overrides by dotted key."""
    return load_config(DIGITS, TINY | (overrides or {}))


def tiny_ijepa(overrides=None):
    """Returns the smallest I-JEPA config."""
    tiny = {
        "input.batch_size": 8,
        "evals": {},
        "model.image": dict(width=32, depth=2, mlp_dim=32, num_heads=2),
        "model.predictor": dict(width=16, depth=1),
        "mask.group_size": 3,
        "input.pp": 'decode|central_crop(8)|resize(28)|value_range(-1,1)|keep("image")',
    }
    return load_config("configs/ijepa_small.py", tiny | (overrides or {}))


def tiny_distill(overrides=None):
    """Returns the smallest distillation config."""
    tiny = {"input.batch_size": 8, "evals": {}, "model.unet": dict(widths=(8, 8), groups=2)}
    return load_config("configs/distill_small.py", tiny | (overrides or {}))


def tiny_segment(overrides=None):
    """Returns the smallest segmentation config."""
    tiny = {
        "evals": {},
        "model.backbone": dict(depths=(1,), width=4),
        "model.head": dict(width=8, rates=()),
    }
    return load_config("configs/segment_small.py", tiny | (overrides or {}))


def tiny_classify(overrides=None):
    """Returns the smallest classification config."""
    tiny = {"input.batch_size": 8, "evals": {}, "model": dict(width=8, mlp_dim=8, num_heads=2)}
    return load_config("configs/vit_digits.py", tiny | (overrides or {}))


def flags(overrides):
    """Returns overrides as they are written on the command line."""
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def random_tree(abstract, seed=0):
    """Fills a tree of shapes with NumPy's numbers, which spares compiling an init."""
    rng, filled = np.random.default_rng(seed), {}
    for name, x in sorted(trees.flatten(abstract).items()):
        centre = 1.0 if name.endswith("scale") or name == "t" else 0.0
        filled[name] = rng.normal(centre, 0.3, x.shape).astype(x.dtype)
    return trees.unflatten(filled)


def random_variables(step, seed=0):
    """Returns variables on the host that do not depend on the step's devices."""
    return step.state.variables._make(random_tree(x, seed) for x in step.state.variables)


def random_state(step, seed=0):
    """Returns random variables and an optimizer state of zeros, on the step's devices."""
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), step.state.optimizer)
    scaling = step.state.loss_scale and loss_scale.start()
    state = TrainState(random_variables(step, seed), zeros, loss_scale=scaling)
    return jax.device_put(state, shardings(step.state))


def train_steps(step, count=1, state=None):
    """Runs a step as training does, on random batches. Returns the state and the last metrics."""
    programs = step.programs().items()
    run = step.runner({name: compile_traced(x.traced, step.mesh)[0] for name, x in programs})
    state = state or step.chunks.split(random_state(step))
    for index in range(count):
        batch, turns = (
            random_batch(step, index),
            list(step.batches.pieces)[: step.batches.pieces.passes],
        )
        if extend := step.trainer.extend_batch:
            batch |= extend(0, index, np.arange(step.config.input.batch_size))
        pieces = [{name: x[rows] for name, x in batch.items()} for rows in turns]
        state, metrics = run(state, step.batches.send(pieces), controls(step, index))
    return jax.device_get((step.chunks.joined(state), metrics))


def random_batch(step, seed=0):
    """Returns a global batch on the host: any uint8 pixels, and other numbers from 0 to 9."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(256 if x.dtype == np.uint8 else 10, size=x.shape).astype(x.dtype)
        for name, x in sorted(step.batches.whole.items())
    }


def controls(step, index=0):
    """Returns the controls of an update with every schedule at 1."""
    return step.controls(index, 10, np.ones(step.optimizer.rate_count, np.float32))


def read_metrics(workdir):
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def make_mesh(devices):
    mesh = Mesh(jax.devices()[:devices], (AXIS,))
    chex.assert_equal(mesh.size, devices)
    return mesh


def relative_error(actual, reference, floor=0.0):
    actual, reference = np.asarray(actual, np.float64), np.asarray(reference, np.float64)
    assert actual.shape == reference.shape
    return np.abs(actual - reference).max() / max(np.abs(reference).max(), floor, 1e-30)


def assert_trees_close(actual, reference, tolerance):
    """Compares leaf by leaf. Some true gradients are zero, so 1% of the largest is a floor."""
    chex.assert_trees_all_equal_structs(actual, reference)
    floor = 0.01 * max(np.abs(np.asarray(x, np.float64)).max() for x in jax.tree.leaves(reference))
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(reference), strict=True
    ):
        error = relative_error(a, b, floor)
        assert error <= tolerance, f"{jax.tree_util.keystr(path)}: {error:.1e}"
