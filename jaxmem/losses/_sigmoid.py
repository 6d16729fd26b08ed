"""SigLIP's loss. Pairs are independent, so one sweep gives the loss and its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmem.losses import _common
from jaxmem.losses._sweep import Partition, Total, sweep
from jaxmem.losses._tiles import Arrays, Pairs


def sigmoid_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    bias: ArrayLike,
    *,
    ids: _common.Ids = None,
    axis_name: Any = None,
    collective: str = "ppermute",
    backward: str = "fused",
    tile: int | None = None,
    with_stats: bool = False,
) -> _common.Result:
    """Returns −Σ log σ(±logit) over all N² pairs of the global batch, divided by N.

    Fused, it costs three matmuls, as the dense loss does, and holds a few float32 copies of the
    local embeddings and one tile. Each device sends and receives every block once, with its
    gradient.

    Args:
        zimg: This device's normalised image embeddings, (examples, width).
        ztxt: The matching text embeddings.
        temperature: The multiplier of the cosines, not its logarithm.
        bias: Added to the logits.
        ids: Integers, (examples,) or (examples, words), or a tuple of such arrays. Two different
            examples whose rows are equal in any of them are left out as a pair. The statistics
            then skip such pairs too, and `ignored_pairs` is their share.
        axis_name: The axis that splits the batch into equal shards, if any.
        collective: `ppermute`, `psum`, or `all_gather`, which holds all texts at once.
        backward: `fused`, or `autodiff`, the textbook form whose memory grows with the devices.
        tile: The largest side of a tile of logits; None suits the backend. `autodiff` ignores it.
        with_stats: Also return the mean `positive_logit`, the mean `negative_logit`, and as
            `accuracy` the share of images whose own text scores strictly highest.
    """
    scalars = {"temperature": temperature, "bias": bias}
    partition, ids, args = _common.prepare(
        zimg, ztxt, scalars, ids, axis_name, collective, backward, tile
    )
    summed_loss = _fused if backward == "fused" else _autodiff
    local, stats = summed_loss(partition, with_stats, ids, *args)
    x, y, t, b = args
    return _common.conclude(local, stats, x, y, t, b, partition)


def _autodiff(
    partition: Partition,
    with_stats: bool,
    ids: Arrays,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
    b: jax.Array,
) -> tuple[Any, Any]:
    loss, stats = jnp.float32(0), []
    for block, pairs in _common.unrolled_blocks(y, ids, partition):
        cosine = _common.cosines(x, block)
        scores = jax.nn.log_sigmoid(jnp.where(pairs.match, 1, -1) * (t * cosine + b))
        loss -= pairs.counted(scores, 0.0).sum()
        if with_stats:
            stats.append(_common.row_stats(cosine, pairs))
    return loss, _common.add_stats(stats, ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(partition: Partition, with_stats: bool, *args: Any) -> tuple[Any, Any]:
    return _forward(partition, with_stats, *args)[0]


def _forward(
    partition: Partition,
    with_stats: bool,
    ids: Arrays,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
    b: jax.Array,
) -> tuple[Any, Arrays]:
    """Returns this device's summed loss and statistics, and the gradients of x, y, t and b."""

    def visit(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        cosine = _common.cosines(*rows, *columns)
        sign = jnp.where(pairs.match, 1.0, -1.0)
        margin = sign * (t * cosine + b)
        # One exponential gives both −log σ(margin) and its gradient, and cannot overflow.
        small = jnp.exp(-jnp.abs(margin))
        loss = pairs.counted(jnp.log1p(small) - jnp.minimum(margin, 0), 0.0)
        g = pairs.counted(-sign * jnp.where(margin > 0, small, 1.0) / (1 + small), 0.0)
        dx, dy = _common.pull_back(g, *rows, *columns)
        stats = _common.row_stats(cosine, pairs) if with_stats else ()
        return (loss.sum(axis=1), g.sum(axis=1), dx, *stats), dy

    gradient = Total(x.shape[1:], dtype=x.dtype)
    totals = (Total(), Total(), gradient, *(_common.stat_totals(ids) if with_stats else ()))
    (loss, db, dx, *stats), dy = sweep(visit, (x,), (y,), totals, gradient, ids, partition)
    # `dx` and `dy` still lack the factor t, so this is the sum of g times the cosines.
    dt = jnp.sum(dx * x)
    gradients = (t * dx).astype(x.dtype), (t * dy).astype(y.dtype), dt, db.sum()
    return (loss.sum(), tuple(stats)), gradients


def _backward(partition: Partition, with_stats: bool, gradients: Arrays, cotangents: Any) -> Any:
    """Only scales what `_forward` has computed. The ids have no gradient."""
    of_loss, _ = cotangents
    return None, *((g * of_loss).astype(g.dtype) for g in gradients)


_fused.defvjp(_forward, _backward)
