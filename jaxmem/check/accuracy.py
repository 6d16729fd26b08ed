"""How far a result is from its reference."""

from typing import Any

import jax
import numpy as np


def error(found: Any, expected: Any, *, floor: float = 0.0) -> float:
    """Returns the largest max|a − b| / max|b| of any array. It is NaN if any number is.

    Args:
        found: A tree of arrays. Each host judges the shards that it holds, so nothing is sent.
        expected: The same tree, of arrays that this host holds whole.
        floor: The denominator is at least this share of the tree's largest entry. Trees of
            parameters need one, because some true gradients are zero.
    """
    references = [np.asarray(x, np.float64) for x in jax.tree.leaves(expected)]
    least = floor * np.max([np.abs(x).max() for x in references])
    errors = []
    for array, reference in zip(jax.tree.leaves(found), references, strict=True):
        scale = np.max([np.abs(reference).max(), least, np.finfo(np.float32).tiny])
        for index, part in _parts(array):
            difference = np.asarray(part, np.float64) - reference[index]
            errors.append(np.abs(difference).max() / scale)
    return float(np.max(errors))


def _parts(array: Any) -> list[tuple[Any, Any]]:
    if isinstance(array, jax.Array):
        return [(shard.index, shard.data) for shard in array.addressable_shards]
    return [(..., array)]
