"""Runs a loss on each device, also where its caller has not mapped it over them.

Under plain `jit`, the compiler would gather all embeddings to cut its tiles from them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.losses._arguments import Negatives
from jaxmem.losses._lowering import on_hidden_mesh
from jaxmem.losses._partition import Partition, vary, varying_axes
from jaxmem.losses._tiles import Arrays

LocalLoss = Callable[[Partition, Any, Any, Arrays], Any]
"""From one device's examples and negatives, and the scalars, the result for the global batch."""


def on_each_device(
    loss: LocalLoss,
    partition: Partition,
    examples: Any,
    negatives: Negatives | None,
    scalars: Arrays,
) -> Any:
    """Calls `loss` directly with an `axis_name` or on one device, and else under `shard_map`."""
    arguments = examples, negatives, scalars
    if partition.axis_name is not None:
        return _locally(loss, partition, *arguments)
    mesh = _mesh_of(jax.tree.leaves(arguments), partition)
    on_mesh = functools.partial(_on_mesh, loss, partition)
    if mesh.empty:
        return on_hidden_mesh(on_mesh, arguments)
    return on_mesh(mesh, arguments)


def _on_mesh(loss: LocalLoss, partition: Partition, mesh: AbstractMesh, arguments: Any) -> Any:
    if mesh.manual_axes:  # The caller has mapped the loss, and wants each device's own.
        return _locally(loss, partition, *arguments)
    axes = _splitting_axes(mesh, jax.tree.leaves(arguments)[0])
    if not axes and not mesh.explicit_axes:
        return _locally(loss, partition, *arguments)
    return _mapped(loss, partition, mesh, axes, *arguments)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # Only `jit` takes a mesh without devices.
def _mapped(
    loss: LocalLoss,
    partition: Partition,
    mesh: AbstractMesh,
    axes: tuple[str, ...],
    examples: Any,
    negatives: Negatives | None,
    scalars: Arrays,
) -> Any:
    if negatives is not None:
        negatives = negatives.padded(_size(mesh, axes))
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    if mesh.explicit_axes:  # There, `shard_map` moves no array by itself.
        examples, negatives = jax.reshard((examples, negatives), NamedSharding(mesh, P(explicit)))
    split = dataclasses.replace(partition, axis_name=axes or None)
    local = functools.partial(_locally, loss, split)
    specs = P(axes), P(axes), P()
    mapped = jax.shard_map(local, mesh=partition.mesh or mesh, in_specs=specs, out_specs=P())
    return mapped(examples, negatives, scalars)


def _locally(loss: LocalLoss, partition: Partition, *arguments: Any) -> Any:
    """Marks all arrays as varying over the same mesh axes, as loops need under `check_vma`."""
    place = [] if partition.axis_name is None else [lax.axis_index(partition.axis_name)]
    axes = varying_axes(*jax.tree.leaves(arguments), *place)
    return loss(partition, *jax.tree.map(lambda x: vary(x, axes), arguments))


def _mesh_of(arrays: list[jax.Array], partition: Partition) -> AbstractMesh:
    """Returns the mesh that is in force, was given, or holds the arrays. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    if partition.mesh:
        meshes.append(partition.mesh.abstract_mesh)
    meshes += [jax.typeof(x).sharding.mesh for x in arrays]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _splitting_axes(mesh: AbstractMesh, x: jax.Array) -> tuple[str, ...]:
    """Returns the axes that split the rows of `x` into the most equal parts, if more than one.

    How the compiler will split them over automatic axes is not known yet, so any of those serves.
    """
    stated = jax.typeof(x).sharding.spec[0] or ()
    explicit = (stated,) if isinstance(stated, str) else tuple(stated)
    choices = [
        (*explicit, *automatic)
        for count in range(len(mesh.auto_axes) + 1)
        for automatic in itertools.combinations(mesh.auto_axes, count)
    ]
    even = [axes for axes in choices if len(x) % _size(mesh, axes) == 0]
    best = max(even, key=lambda axes: _size(mesh, axes))
    return tuple(axis for axis in mesh.axis_names if axis in best)  # `ppermute` needs this order.


def _size(mesh: AbstractMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
