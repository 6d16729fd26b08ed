"""Helpers that several test files use."""

import chex
import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.trainer import AXIS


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
