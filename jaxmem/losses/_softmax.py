"""CLIP's loss. One sweep finds the normalisers of both directions, a second the gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmem.losses import _common
from jaxmem.losses._sweep import LOWEST, Partition, Total, sweep
from jaxmem.losses._tiles import Arrays, Pairs

_NORMALISER = Total(add=jnp.logaddexp)


def softmax_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    *,
    ids: _common.Ids = None,
    axis_name: Any = None,
    collective: str = "ppermute",
    backward: str = "fused",
    tile: int | None = None,
    with_stats: bool = False,
) -> _common.Result:
    """Returns the mean of the image-to-text and text-to-image cross-entropies of the global batch.

    Fused, it costs four matmuls, against six for two gathered directions, and holds a few float32
    copies of the local embeddings and one tile. The arguments are those of `sigmoid_loss`.
    """
    scalars = {"temperature": temperature}
    partition, ids, args = _common.prepare(
        zimg, ztxt, scalars, ids, axis_name, collective, backward, tile
    )
    summed_loss = _fused if backward == "fused" else _autodiff
    local, stats = summed_loss(partition, with_stats, ids, *args)
    x, y, t = args
    return _common.conclude(local, stats, x, y, t, 0.0, partition)


def _autodiff(
    partition: Partition, with_stats: bool, ids: Arrays, x: jax.Array, y: jax.Array, t: jax.Array
) -> tuple[Any, Any]:
    def direction(queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, Arrays]:
        normalisers, stats, own = [], [], jnp.float32(0)
        for block, pairs in _common.unrolled_blocks(keys, ids, partition):
            cosine = _common.cosines(queries, block)
            normalisers.append(jax.nn.logsumexp(pairs.counted(t * cosine, LOWEST), axis=1))
            own += jnp.where(pairs.match, t * cosine, 0).sum(axis=1)
            stats.append(_common.row_stats(cosine, pairs))
        loss = functools.reduce(jnp.logaddexp, normalisers) - own
        return loss.sum(), _common.add_stats(stats, ids)

    (by_image, stats), (by_text, _) = direction(x, y), direction(y, x)
    return (by_image + by_text) / 2, stats if with_stats else ()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(partition: Partition, with_stats: bool, *args: Any) -> tuple[Any, Any]:
    return _forward(partition, with_stats, *args)[0]


def _forward(
    partition: Partition, with_stats: bool, ids: Arrays, x: jax.Array, y: jax.Array, t: jax.Array
) -> tuple[Any, Any]:
    """Keeps each pair's own logit out of the sweeps.

    The sweeps then give the log-odds of a miss, from which a small loss and its gradient follow
    without subtracting two large logits or taking a probability from 1.
    """

    def visit(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        cosine = _common.cosines(*rows, *columns)
        logits = pairs.counted(jnp.where(pairs.match, LOWEST, t * cosine), LOWEST)
        stats = _common.row_stats(cosine, pairs) if with_stats else ()
        return (_logsumexp(logits, 1), *stats), _logsumexp(logits, 0)

    totals = (_NORMALISER, *(_common.stat_totals(ids) if with_stats else ()))
    (by_row, *stats), by_column = sweep(visit, (x,), (y,), totals, _NORMALISER, ids, partition)
    own = t * _common.matching_cosines(x, y)
    loss = jax.nn.softplus(by_row - own) + jax.nn.softplus(by_column - own)
    return (loss.sum() / 2, tuple(stats)), (ids, x, y, t, own, by_row, by_column)


def _backward(partition: Partition, with_stats: bool, saved: Any, cotangents: Any) -> Any:
    """Rebuilds each tile. A wrong pair's gradient is the sum of its two probabilities."""
    ids, x, y, t, own, by_row, by_column = saved
    missed = jax.nn.sigmoid(by_row - own) + jax.nn.sigmoid(by_column - own)

    def visit(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        (x, row_norm, missed), (y, column_norm) = rows, columns
        logits = t * _common.cosines(x, y)
        g = jnp.exp(logits - row_norm[:, None]) + jnp.exp(logits - column_norm)
        g = pairs.counted(jnp.where(pairs.match, -missed[:, None], g), 0.0)
        dx, dy = _common.pull_back(g, x, y)
        return (dx,), dy

    rows, columns = (x, jnp.logaddexp(by_row, own), missed), (y, jnp.logaddexp(by_column, own))
    gradient = Total(x.shape[1:], dtype=x.dtype)
    (dx,), dy = sweep(visit, rows, columns, (gradient,), gradient, ids, partition)
    of_loss, _ = cotangents
    scale = of_loss / 2
    dt = scale * jnp.sum(dx * x)
    return None, (scale * t * dx).astype(x.dtype), (scale * t * dy).astype(y.dtype), dt


def _logsumexp(logits: jax.Array, axis: int) -> jax.Array:
    top = logits.max(axis=axis, keepdims=True)
    return top.squeeze(axis) + jnp.log(jnp.exp(logits - top).sum(axis=axis))


_fused.defvjp(_forward, _backward)
