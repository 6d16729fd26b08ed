"""What the two losses share: arguments, matmuls, the unrolled baseline and statistics."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxmem.errors import UserError, unknown
from jaxmem.losses._sweep import LOWEST, Partition, Total, vary, varying_axes
from jaxmem.losses._tiles import Arrays, Pairs

Result = Float[Array, ""] | tuple[Float[Array, ""], dict[str, Float[Array, ""]]]
Ids = ArrayLike | tuple[ArrayLike, ...] | None
_COLLECTIVES = ("ppermute", "psum", "all_gather")
_TIE = 1e-6


def prepare(
    zimg: Any,
    ztxt: Any,
    scalars: dict[str, Any],
    ids: Ids,
    axis_name: Any,
    collective: str,
    backward: str,
    tile: int | None,
) -> tuple[Partition, Arrays, Arrays]:
    """Checks the arguments, and returns the partition, the ids and the other arrays.

    All arrays are marked as varying over the same mesh axes, as loops need under `check_vma`.
    """
    if collective not in _COLLECTIVES:
        raise unknown("collective", collective, _COLLECTIVES)
    if backward not in ("fused", "autodiff"):
        raise unknown("backward", backward, ("fused", "autodiff"))
    if tile is not None and tile < 1:
        raise UserError(f"tile must be at least 1, not {tile}.")
    if zimg.ndim != 2 or zimg.shape != ztxt.shape or not len(zimg):
        raise UserError(
            "zimg and ztxt must have one shape, (examples on this device, width), "
            f"but they have {zimg.shape} and {ztxt.shape}."
        )
    dtype = jnp.result_type(zimg, ztxt, float)
    arrays = [jnp.asarray(zimg, dtype), jnp.asarray(ztxt, dtype)]
    for name, value in scalars.items():
        if jnp.size(value) != 1:
            raise UserError(f"{name} must be one number, but its shape is {jnp.shape(value)}.")
        arrays.append(jnp.asarray(value, jnp.float32).reshape(()))
    if not isinstance(ids, tuple):
        ids = () if ids is None else (ids,)
    words = [_words(x, len(zimg)) for x in ids]
    place = [] if axis_name is None else [lax.axis_index(axis_name)]
    varied = functools.partial(vary, axes=varying_axes(*arrays, *words, *place))
    return Partition(axis_name, collective, tile), (*map(varied, words),), (*map(varied, arrays),)


def _words(ids: ArrayLike, examples: int) -> jax.Array:
    """Returns the ids as a matrix, with a row of integers for each example."""
    ids = jnp.asarray(ids)
    if ids.shape[:1] != (examples,) or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(
            f"ids must be integers with a row for each of the {examples} examples on this device, "
            f"or a tuple of such arrays, not {ids.dtype}{list(ids.shape)}."
        )
    return ids.reshape(examples, -1)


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


def stat_totals(ids: Arrays) -> tuple[Total, ...]:
    """Says how the results of `row_stats` add up."""
    return Total(add=jnp.maximum), *([Total(), Total()] if ids else [])


def row_stats(cosine: Float[Array, "rows columns"], pairs: Pairs) -> Arrays:
    """Returns the best cosine among each image's negatives. With ids, also their sum and count."""
    cosine = lax.stop_gradient(cosine)
    rival = pairs.only_kept(jnp.where(pairs.match, LOWEST, cosine), LOWEST).max(axis=1)
    if pairs.kept is None:
        return (rival,)
    negative = pairs.counted(jnp.where(pairs.match, 0.0, 1.0), 0.0)
    return rival, (negative * cosine).sum(axis=1), negative.sum(axis=1)


def add_stats(blocks: Sequence[Arrays], ids: Arrays) -> Arrays:
    """Adds up the `row_stats` of several blocks."""
    shares = zip(stat_totals(ids), zip(*blocks, strict=True), strict=False)
    return tuple(functools.reduce(total.add, x) for total, x in shares)


def unrolled_blocks(
    y: jax.Array, ids: Arrays, partition: Partition
) -> Iterator[tuple[jax.Array, Pairs]]:
    """Yields each device's block as the textbook loops do, for autodiff to see through."""
    n, axis, columns = len(y), partition.axis_name, (y, *ids)

    def pairs(block: Arrays, offset: Any) -> tuple[jax.Array, Pairs]:
        match = jnp.arange(n)[:, None] + offset == jnp.arange(len(block[0]))
        return block[0], Pairs(match).without_duplicates(ids, block[1:])

    if partition.devices == 1:
        yield pairs(columns, 0)
    elif partition.collective == "all_gather":
        yield pairs(lax.all_gather(columns, axis, tiled=True), lax.axis_index(axis) * n)
    elif partition.collective == "psum":
        for owner in range(partition.devices):
            block = tuple(partition.broadcast(x, owner) for x in columns)
            yield pairs(block, (lax.axis_index(axis) - owner) * n)
    else:
        for hop in range(partition.devices):
            columns = partition.shift(columns) if hop else columns
            yield pairs(columns, hop * n)


def conclude(
    local: jax.Array,
    stats: Arrays,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
    b: jax.Array | float,
    partition: Partition,
) -> Result:
    """Averages one device's summed loss over the global batch, and any `row_stats` too.

    This `pmean` stays outside every `custom_vjp`. It makes the cotangent equal on all devices,
    which the travelling gradients rely on, and it gives the losses JAX's usual conventions.
    """

    def mean(tree: Any) -> Any:
        return tree if partition.axis_name is None else lax.pmean(tree, partition.axis_name)

    loss = mean(local / len(x))
    if not stats:
        return loss
    x, y, t, b, stats = lax.stop_gradient((x, y, t, b, stats))
    rivals, *negatives = stats
    own = matching_cosines(x, y)
    positive, accuracy, x_mean, y_mean = mean(
        (
            own.mean(),
            jnp.mean(own > rivals + _TIE, dtype=jnp.float32),
            x.mean(axis=0, dtype=jnp.float32),
            y.mean(axis=0, dtype=jnp.float32),
        )
    )
    n = len(x) * partition.devices
    more = {}
    if negatives:
        total, count = mean([z.mean() for z in negatives])
        negative = total / jnp.where(count > 0, count, 1)
        more["ignored_pairs"] = (n - 1 - count) / max(n - 1, 1)
    else:  # The mean of all dot products is the dot product of the means, so this needs no sweep.
        negative = (n * jnp.sum(x_mean * y_mean) - positive) / max(n - 1, 1)
    t, b = mean((t, jnp.float32(b)))
    return loss, {
        "positive_logit": t * positive + b,
        "negative_logit": t * negative + b,
        "accuracy": accuracy,
        **more,
    }
