"""Runs layers under remat, and gathers their sharded weights one layer at a time."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxmem.models.dense import layer_variables
from jaxmem.models.layers import Keys, fold
from jaxmem.models.remat import Compute
from jaxmem.runtime import compiling
from jaxmem.runtime.marks import Trained

Gather = Callable[[Any], Any] | None
"""Makes one layer's sharded parameters whole. It is None where they are whole already."""
_DEEPEST_UNROLLED = 24
"""Unrolled, a deeper stack would take several minutes to compile."""


def run_layer(
    owner: nn.Module, name: str, layer: nn.Module, *inputs: Any, gather: Gather, compute: Compute
) -> Any:
    """Applies one layer, made with `parent=None`, whose parameters are under `name` in `owner`."""
    if owner.is_initializing():
        y, variables = layer.init_with_output(owner.make_rng("params"), *inputs)
        owner.put_variable("params", name, variables["params"])
        return y

    def apply(params: Any, *inputs: Any) -> Any:
        return layer.apply(layer_variables(params, gather), *inputs)

    checkpointed = compute.checkpoint(apply, gathers=gather is not None)
    return checkpointed(owner.get_variable("params", name), *inputs)


@jax.custom_vjp
def _in_turn(inputs: Any) -> Any:
    """Completes a layer's gradients before the backward pass goes on to the next.

    To have work beside its collectives, the scheduler would put off the weights' gradients, and
    hold all their operands until then.
    """
    return inputs


_in_turn.defvjp(lambda inputs: (inputs, None), lambda _, d: (lax.optimization_barrier(d),))


def run_stack(
    owner: nn.Module,
    name: str,
    block: nn.Module,
    depth: int,
    x: jax.Array,
    *shared: Any,
    keys: Keys,
    gather: Gather,
    compute: Compute,
) -> jax.Array:
    """Applies `depth` layers as `block(x, *shared, keys=...)`.

    Their parameters are kept under `name` in `owner`, stacked along a leading axis. `block` must
    be made with `parent=None`.

    A loop compiles once, but copies all that a layer keeps into a stacked buffer and out again.
    So on a GPU the layers are unrolled. That takes more memory, so the settings that put memory
    first keep the loop. Frozen layers below the first trained one get a loop of their own.
    """
    if owner.is_initializing():
        rngs = jax.random.split(owner.make_rng("params"), depth)
        stacked = lax.map(lambda rng: block.init(rng, x, *shared, keys=None)["params"], rngs)
        owner.put_variable("params", name, stacked)
        return x

    gathers = gather is not None
    can_unroll = compiling.chip().platform == "gpu" and depth <= _DEEPEST_UNROLLED
    puts_memory_first = compute.remat == "full" or compute.attention == "blockwise" or gathers
    unrolled = can_unroll and not puts_memory_first

    def layer(params_and_index: tuple[Any, jax.Array], rows: jax.Array) -> tuple[jax.Array, None]:
        params, index = params_and_index
        if unrolled:
            rows, params = _in_turn((rows, params))
        variables = layer_variables(params, gather)
        y: Any = block.apply(variables, rows.reshape(x.shape), *shared, keys=fold(keys, index))
        return y.reshape(rows.shape), None

    checkpointed = compute.checkpoint(layer, gathers=gathers, in_loop=not unrolled)
    stack: Any = owner.get_variable("params", name)
    rows = x.reshape(-1, x.shape[-1])  # In the shape that matmuls give and take, it needs no copy.
    first_trained = Trained.first_in(stack)
    if first_trained:
        rows = _run_partly_frozen(first_trained, depth, checkpointed, stack, rows)
    else:
        layers = stack, jnp.arange(depth)
        rows, _ = lax.scan(lambda rows, one: checkpointed(one, rows), rows, layers, unroll=unrolled)
    return rows.reshape(x.shape)


def _run_partly_frozen(
    first: int, depth: int, layer: Callable[..., Any], stack: Any, rows: jax.Array
) -> jax.Array:
    """Applies all layers, and differentiates only those from `first` on.

    Frozen weights are indexed inside the loops, because slicing them beforehand would copy them.
    """
    leaves, tree = jax.tree.flatten(stack, is_leaf=Trained.marks)
    frozen = lax.stop_gradient(leaves)

    def apply_layer(rows: jax.Array, inputs: tuple[dict[int, Trained], jax.Array]) -> Any:
        trained, index = inputs
        params = [
            trained[place] if place in trained else jax.tree.map(lambda x: x[index], stacked)
            for place, stacked in enumerate(frozen)
        ]
        return layer((jax.tree.unflatten(tree, params), index), rows)

    marked = {place: x for place, x in enumerate(leaves) if Trained.marks(x)}
    trained = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, depth - first), marked)
    upper_layers: Any = trained, jnp.arange(first, depth)
    lower_layers: Any = {}, jnp.arange(first)
    rows, _ = lax.scan(apply_layer, rows, lower_layers)
    rows, _ = lax.scan(apply_layer, rows, upper_layers)
    return rows
