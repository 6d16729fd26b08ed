"""How the step tells a stack of layers which of them are trained, and which adapted."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trained:
    """A stacked parameter whose layers below `first` are frozen.

    Where any parameter has this mark, the stacked ones without it are frozen altogether.
    `Context.gather` takes it off.
    """

    value: Any
    first: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def marks(x: Any) -> bool:
        return isinstance(x, Trained)

    @classmethod
    def first_in(cls, tree: Any) -> int:
        """Returns the lowest trained layer, or 0 if nothing is marked."""
        return min((x.first for x in jax.tree.leaves(tree, cls.marks) if cls.marks(x)), default=0)

    @classmethod
    def strip(cls, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.value if cls.marks(x) else x, tree, is_leaf=cls.marks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """A kernel with LoRA's adapters. `Context.gather` puts its `total` in its place."""

    kernel: Any
    a: Any
    b: Any
    scale: float = dataclasses.field(metadata={"static": True})

    def total(self) -> jax.Array:
        """Returns kernel + scale · a @ b."""
        return self.kernel + _product(self.scale * self.a, self.b).reshape(self.kernel.shape)


@jax.custom_jvp
def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns a @ b, hidden from `memory.remat`, which would keep this whole kernel."""
    return a @ b


_product.defjvps(lambda da, _, a, b: da @ b, lambda db, _, a, b: a @ db)
