"""How the pairs are split: over which devices, on which hosts, and into what tiles."""

import dataclasses
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxmem.errors import UserError, unknown
from jaxmem.runtime import compiling

_COLLECTIVES = ("ppermute", "psum", "all_gather")
_BACKWARDS = ("fused", "autodiff")


@dataclasses.dataclass(frozen=True)
class Partition:
    """The arguments that all losses share, and that never change a result."""

    axis_name: Any
    mesh: Mesh | None
    collective: str
    backward: str
    tile: int | None

    def __post_init__(self) -> None:
        if self.collective not in _COLLECTIVES:
            raise unknown("collective", self.collective, _COLLECTIVES)
        if self.backward not in _BACKWARDS:
            raise unknown("backward", self.backward, _BACKWARDS)
        if self.tile is not None and self.tile < 1:
            raise UserError(f"tile must be at least 1, not {self.tile}.")

    @property
    def devices(self) -> int:
        return 1 if self.axis_name is None else lax.axis_size(self.axis_name)

    def broadcast(self, tree: Any, owner: jax.Array | int) -> Any:
        """Gives every device the `tree` of `owner`."""
        is_owner = lax.axis_index(self.axis_name) == owner
        return lax.psum(jax.tree.map(lambda x: jnp.where(is_owner, x, 0), tree), self.axis_name)

    def mean(self, tree: Any) -> Any:
        """Averages `tree` over the devices."""
        return tree if self.axis_name is None else lax.pmean(tree, self.axis_name)

    def places_by_host(self) -> list[list[int]]:
        """Returns the places along the axis, in one list for each host."""
        by_host = defaultdict(list)
        for place, host in enumerate(self._hosts()):
            by_host[host].append(place)
        return list(by_host.values())

    def _hosts(self) -> list[int]:
        """Returns the host of each place along the axis, or one host for all if that is unknown.

        A trace knows its mesh's shape but not its devices. Unless `mesh` gives them, they are taken
        to be all devices in JAX's order. A wrong guess costs time, and changes no result.
        """
        mesh = jax.sharding.get_abstract_mesh()
        chip = compiling.chip()
        hosts = [x.process_index for x in self.mesh.devices.flat] if self.mesh else chip.hosts
        names = self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)
        is_known = len(hosts) == mesh.size and set(names) <= set(mesh.axis_names)
        if not is_known or chip.platform == "tpu":  # A TPU's links do not go through its host.
            return [0] * self.devices
        along_axis = tuple(slice(None) if name in names else 0 for name in mesh.axis_names)
        return np.reshape(hosts, mesh.axis_sizes)[along_axis].ravel().tolist()


def varying_axes(*arrays: jax.Array) -> frozenset[Any]:
    """Returns the mesh axes over which `shard_map(check_vma=True)` knows any array to vary."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Marks `x` as varying over `axes`."""
    missing = tuple(axes - varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x
