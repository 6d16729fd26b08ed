"""CLIP's loss. One sweep finds the normalisers of both directions, a second the gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import ArrayLike

from jaxmem.losses import _arguments, _common, _statistics
from jaxmem.losses._block import LOWEST, Total
from jaxmem.losses._mapping import on_each_device
from jaxmem.losses._pairwise import PairwiseLoss
from jaxmem.losses._partition import Partition
from jaxmem.losses._sweep import sweep
from jaxmem.losses._tiles import Arrays, Identities, Pairs

_NORMALISER = Total(add=jnp.logaddexp)


def softmax_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    *,
    ids: _arguments.Ids = None,
    negatives: ArrayLike | None = None,
    negative_mask: ArrayLike | None = None,
    negative_ids: _arguments.NegativeIds = None,
    axis_name: Any = None,
    mesh: Mesh | None = None,
    collective: str = "ppermute",
    backward: str = "fused",
    tile: int | None = None,
    with_stats: bool = False,
) -> _statistics.Result:
    """Returns the mean of the image-to-text and text-to-image cross-entropies of the global batch.

    Fused, it costs four matmuls, against six for two gathered directions, and holds a few float32
    copies of the local embeddings and one tile. The arguments are those of `sigmoid_loss`. As in
    NegCLIP, `negatives` are further wrong answers for each image, and ask for no image themselves.
    """
    partition = Partition(axis_name, mesh, collective, backward, tile)
    examples = _arguments.examples(zimg, ztxt, ids)
    hard = _arguments.negatives(examples, negatives, negative_mask, negative_ids)
    scalars = (_arguments.scalar("temperature", temperature),)
    local = PairwiseLoss(_fused if backward == "fused" else _autodiff, with_stats)
    return on_each_device(local, partition, examples, hard, scalars)


def _autodiff(
    partition: Partition,
    with_stats: bool,
    ids: Identities,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
) -> tuple[Any, Any]:
    n = len(x)

    def direction(queries: jax.Array, keys: jax.Array, ids: Identities) -> tuple[jax.Array, Arrays]:
        normalisers, stats, own = [], [], jnp.float32(0)
        for (block,), pairs in _common.unrolled_blocks(n, (keys,), ids, partition):
            cosine = _common.cosines(queries, block)
            normalisers.append(jax.nn.logsumexp(pairs.counted(t * cosine, LOWEST), axis=1))
            own += jnp.where(pairs.match, t * cosine, 0).sum(axis=1)
            stats.append(_statistics.of_rows(cosine, pairs))
        loss = functools.reduce(jnp.logaddexp, normalisers) - own
        return loss.sum(), _statistics.added(stats, ids)

    by_image, stats = direction(x, y, ids)
    by_text, _ = direction(y[:n], x, Identities(tuple(z[:n] for z in ids.columns), ids.rows))
    return (by_image + by_text) / 2, stats if with_stats else ()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(partition: Partition, with_stats: bool, *args: Any) -> tuple[Any, Any]:
    return _forward(partition, with_stats, *args)[0]


def _forward(
    partition: Partition,
    with_stats: bool,
    ids: Identities,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
) -> tuple[Any, Any]:
    """Keeps each pair's own logit out of the sweeps.

    The sweeps then give the log-odds of a miss, from which a small loss and its gradient follow
    without subtracting two large logits or taking a probability from 1.
    """

    def visit(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        cosine = _common.cosines(*rows, *columns)
        logits = pairs.counted(jnp.where(pairs.match, LOWEST, t * cosine), LOWEST)
        stats = _statistics.of_rows(cosine, pairs) if with_stats else ()
        return (_common.logsumexp(logits, 1), *stats), _common.logsumexp(logits, 0)

    totals = (_NORMALISER, *(_statistics.totals(ids) if with_stats else ()))
    (by_row, *stats), by_column = sweep(visit, (x,), (y,), totals, _NORMALISER, ids, partition)
    by_column = by_column[: len(x)]
    own = t * _common.matching_cosines(x, y[: len(x)])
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

    # With an infinite normaliser, a negative gives each image the probability 0.
    negatives = len(y) - len(x)
    column_norm = jnp.pad(jnp.logaddexp(by_column, own), (0, negatives), constant_values=-LOWEST)
    rows, columns = (x, jnp.logaddexp(by_row, own), missed), (y, column_norm)
    gradient = Total(x.shape[1:], dtype=x.dtype)
    (dx,), dy = sweep(visit, rows, columns, (gradient,), gradient, ids, partition)
    of_loss, _ = cotangents
    scale = of_loss / 2
    dx, dy, dt = _common.gradients(dx, dy, x, scale * t)
    return None, dx, dy, scale * dt


_fused.defvjp(_forward, _backward)
