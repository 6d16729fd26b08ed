"""Which arrays are split over the devices, along which axis, and how they are made whole."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxmem import trees
from jaxmem.runtime.marks import Trained
from jaxmem.step.optim import UNSTACKED, Flat
from jaxmem.step.state import TrainState
from jaxmem.trainer import AXIS, Variables

_SMALLEST = 1024
"""Splitting fewer elements than this would save less than the collective costs."""


def device_bytes(tree: Any) -> int:
    """Returns what one device holds of these abstract, sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def abstract(mesh: Mesh, shape: Sequence[int], dtype: DTypeLike, spec: P | None = None) -> Any:
    """Returns the `ShapeDtypeStruct` of an array on the devices, replicated unless `spec` says."""
    sharding = NamedSharding(mesh, P() if spec is None else spec)
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where each array of the state lies.

    Attributes:
        mesh: The devices.
        mode: `memory.sharding`. "optimizer" splits the gradients, the moments and the average of
            the weights. "fsdp" splits the variables too, and "replicate" splits nothing.
        stacked: Regex for the variables that have a leading depth axis.
    """

    mesh: Mesh
    mode: str
    stacked: str

    def is_stacked(self, name: str) -> bool:
        """Whether the variable of that name has a leading depth axis."""
        return bool(re.fullmatch(self.stacked, name))

    def gradient_spec(self, name: str, param: jax.Array) -> P:
        """Returns how to split the gradient of a parameter, which is also how its moments are."""
        devices = 1 if self.mode == "replicate" else self.mesh.size
        return split(param.shape, devices, self.is_stacked(name))

    def sharded(self, state: TrainState) -> TrainState:
        """Gives each shape of a state its sharding."""
        variable_parts = self.mesh.size if self.mode == "fsdp" else 1
        moment_parts = 1 if self.mode == "replicate" else self.mesh.size

        def place(x: jax.Array, parts: int, stacked: bool) -> Any:
            return abstract(self.mesh, x.shape, x.dtype, split(x.shape, parts, stacked))

        def by_name(flat: Flat, parts: int) -> Flat:
            return {name: place(x, parts, self.is_stacked(name)) for name, x in flat.items()}

        def variables(tree: trees.Tree) -> trees.Tree:
            return trees.unflatten(by_name(trees.flatten(tree), variable_parts))

        def moments(group: str) -> Any:
            stacked = group != UNSTACKED
            return jax.tree.map(lambda x: place(x, moment_parts, stacked), state.optimizer[group])

        return TrainState(
            variables=Variables(*map(variables, state.variables)),
            optimizer={group: moments(group) for group in state.optimizer},
            ema=by_name(state.ema, moment_parts),
            loss_scale=by_name(state.loss_scale, 1),
        )


def split(shape: Sequence[int], devices: int, stacked: bool) -> P:
    """Splits the longest axis that the devices divide, but never depth. Without one, replicates."""
    first = 1 if stacked else 0
    axes = [axis for axis in range(first, len(shape)) if shape[axis] % devices == 0]
    if devices == 1 or not axes or math.prod(shape[first:]) < _SMALLEST:
        return P()
    longest = max(axes, key=lambda axis: shape[axis])
    return P(*[None] * longest, AXIS)


def split_axis(spec: P) -> int | None:
    """Returns the axis that `split` chose."""
    return len(spec) - 1 if len(spec) else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of an array. `axis` counts from the end, so a scan may slice it."""

    value: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})


def gather(tree: Any) -> Any:
    """Makes every `Shard` in `tree` whole. Its transpose reduces and scatters the gradient."""

    def whole(x: Any) -> Any:
        if not isinstance(x, Shard):
            return x
        return lax.all_gather(x.value, AXIS, axis=x.axis % x.value.ndim, tiled=True)

    return jax.tree.map(whole, Trained.strip(tree), is_leaf=lambda x: isinstance(x, Shard))


def total(x: jax.Array, spec: P) -> jax.Array:
    """Sums `x` over the devices, and leaves each with its part under `spec`."""
    axis = split_axis(spec)
    if axis is None:
        return lax.psum(x, AXIS)
    return lax.psum_scatter(x, AXIS, scatter_dimension=axis, tiled=True)
