"""Fixes the order in which the towers run, so that the compiler cannot choose one that needs more.

The tower that is differentiated first works beside the saved activations of both. So the one with
the larger layers goes forward first, and backward last.
"""

import functools
import math
import re
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.models import STACKED, ImageTower, TextTower

_BELOW_THE_STACK = "embedding/.*|pos_embedding"
"""Without the table of tokens, whose large gradient is better made late."""


def image_is_larger(model: ConfigDict, image: ImageTower, text: TextTower, texts: int) -> bool:
    """Whether an image takes more of a layer's memory than an example's `texts` texts do."""
    patches = model.image.max_patches or math.prod(model_keys.grid(model))
    kept = patches * (1 - image.patch_dropout)
    return kept * image.spec.mlp_dim >= texts * model.text.max_len * text.spec.mlp_dim


def after(z: jax.Array, params: Any) -> tuple[jax.Array, Any]:
    """Returns one tower's result `z` and the other's `params`, unchanged.

    In a gradient's computation, the tower of `params` then goes forward after `z` is made, and
    backward before the gradient of `z` is used.
    """
    with_paths, tree = jax.tree.flatten_with_path(params)
    names = tuple(jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in with_paths)
    z, leaves = _after(names, z, [leaf for _, leaf in with_paths])
    return z, jax.tree.unflatten(tree, leaves)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _after(
    names: tuple[str, ...], z: jax.Array, leaves: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    return z, leaves


@functools.partial(_after.defjvp, symbolic_zeros=True)
def _after_jvp(names: tuple[str, ...], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Ties `z` to the lowest trained parameters, whose gradients are the last of their tower.

    A barrier on all would give frozen ones a gradient, and keep micro-batches from adding to the
    stack's gradient in place.
    """
    z, leaves = primals
    d_z, d_leaves = tangents
    if isinstance(d_z, SymbolicZero):
        return primals, tangents
    trained = [i for i, d in enumerate(d_leaves) if not isinstance(d, SymbolicZero)]
    below = [i for i in trained if re.fullmatch(_BELOW_THE_STACK, names[i])]
    stacked = [i for i in trained if re.fullmatch(STACKED, names[i])]
    places = below or stacked
    return _tied(z, leaves, places), _tied(d_z, d_leaves, places)


def _tied(
    z: jax.Array, leaves: list[jax.Array], places: list[int]
) -> tuple[jax.Array, list[jax.Array]]:
    z, tied = lax.optimization_barrier((z, {i: leaves[i] for i in places}))
    return z, [tied.get(i, leaf) for i, leaf in enumerate(leaves)]
