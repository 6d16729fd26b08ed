"""What the losses share: their matmuls, the unrolled baseline, and the last average."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmem.losses._partition import Partition
from jaxmem.losses._route import around
from jaxmem.losses._tiles import Arrays, Identities, Pairs


def cosines(
    x: Float[Array, "rows width"], y: Float[Array, "columns width"]
) -> Float[Array, "rows columns"]:
    """Returns all dot products, in float32."""
    return jnp.einsum("rd,cd->rc", x, y, preferred_element_type=jnp.float32)


def matching_cosines(x: Float[Array, "n width"], y: Float[Array, "n width"]) -> Float[Array, " n"]:
    """Returns the diagonal of `cosines`."""
    return jnp.sum(x.astype(jnp.float32) * y.astype(jnp.float32), axis=1)


def pull_back(
    g: Float[Array, "rows columns"], x: Float[Array, "rows width"], y: Float[Array, "columns width"]
) -> tuple[Float[Array, "rows width"], Float[Array, "columns width"]]:
    """Turns the gradient of `cosines(x, y)` into float32 gradients of `x` and `y`."""
    g = g.astype(x.dtype)
    return (
        jnp.einsum("rc,cd->rd", g, y, preferred_element_type=jnp.float32),
        jnp.einsum("rc,rd->cd", g, x, preferred_element_type=jnp.float32),
    )


def logsumexp(logits: jax.Array, axis: int) -> jax.Array:
    """Like JAX's, without its care for infinities, which no tile holds."""
    top = logits.max(axis=axis, keepdims=True)
    return top.squeeze(axis) + jnp.log(jnp.exp(logits - top).sum(axis=axis))


def unrolled_blocks(
    rows: int, columns: Arrays, ids: Identities, partition: Partition
) -> Iterator[tuple[Arrays, Pairs]]:
    """Yields each device's `columns` as the textbook loops do, for autodiff to see through."""
    count, axis = len(columns[0]), partition.axis_name
    travelling = columns, ids.columns

    def with_pairs(block: tuple[Arrays, Arrays], offset: Any) -> tuple[Arrays, Pairs]:
        columns, their_ids = block
        match = jnp.arange(rows)[:, None] + offset == jnp.arange(len(columns[0]))
        return columns, Pairs(match).without_duplicates(Identities(ids.rows, their_ids))

    if partition.devices == 1:
        yield with_pairs(travelling, 0)
    elif partition.collective == "all_gather":
        yield with_pairs(lax.all_gather(travelling, axis, tiled=True), lax.axis_index(axis) * count)
    elif partition.collective == "psum":
        for owner in range(partition.devices):
            block = partition.broadcast(travelling, owner)
            yield with_pairs(block, (lax.axis_index(axis) - owner) * count)
    else:
        to_next = around(list(range(partition.devices)))
        for hop in range(partition.devices):
            travelling = lax.ppermute(travelling, axis, to_next) if hop else travelling
            yield with_pairs(travelling, hop * count)


def batch_mean(summed: jax.Array, examples: int, partition: Partition) -> jax.Array:
    """Averages the summed loss of each device's `examples` over the global batch.

    This `pmean` stays outside every `custom_vjp`. It makes the cotangent equal on all devices,
    which the travelling gradients rely on, and it gives the losses JAX's usual conventions.
    """
    return partition.mean(summed / examples)


def gradients(
    dx: jax.Array, dy: jax.Array, x: jax.Array, factor: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the gradients of x, y and the temperature, from the sums of `pull_back`.

    Those lack the temperature as a `factor`, so Σ dx·x is the sum of g times the cosines.
    """
    return (factor * dx).astype(x.dtype), (factor * dy).astype(x.dtype), jnp.sum(dx * x)
