"""SigLIP's loss. Pairs are independent, so one sweep gives the loss and its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmem.losses import _common
from jaxmem.losses._sweep import Arrays, Layout, Total, sweep
from jaxmem.losses._tiles import Pairs


def sigmoid_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    bias: ArrayLike,
    *,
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
        axis_name: The axis that splits the batch into equal shards, if any.
        collective: `ppermute`, `psum`, or `all_gather`, which holds all texts at once.
        backward: `fused`, or `autodiff`, the textbook form whose memory grows with the devices.
        tile: The largest side of a tile of logits; None suits the backend. `autodiff` ignores it.
        with_stats: Also return the mean `positive_logit`, the mean `negative_logit`, and as
            `accuracy` the share of images whose own text scores strictly highest.
    """
    scalars = {"temperature": temperature, "bias": bias}
    layout, args = _common.prepare(zimg, ztxt, scalars, axis_name, collective, backward, tile)
    local, rivals = (_fused if backward == "fused" else _autodiff)(layout, with_stats, *args)
    x, y, t, b = args
    return _common.conclude(local, rivals, x, y, t, b, layout)


def _autodiff(
    layout: Layout, with_stats: bool, x: jax.Array, y: jax.Array, t: jax.Array, b: jax.Array
) -> tuple[Any, Any]:
    loss, rivals = jnp.float32(0), []
    for block, pairs in _common.unrolled_blocks(y, layout):
        cosine = _common.cosines(x, block)
        loss -= jax.nn.log_sigmoid(jnp.where(pairs.match, 1, -1) * (t * cosine + b)).sum()
        if with_stats:
            rivals.append(_common.rival(cosine, pairs))
    return loss, functools.reduce(jnp.maximum, rivals) if with_stats else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(layout: Layout, with_stats: bool, *args: jax.Array) -> tuple[Any, Any]:
    return _forward(layout, with_stats, *args)[0]


def _forward(
    layout: Layout, with_stats: bool, x: jax.Array, y: jax.Array, t: jax.Array, b: jax.Array
) -> tuple[Any, Arrays]:
    def visit(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        cosine = _common.cosines(*rows, *columns)
        sign = jnp.where(pairs.match, 1.0, -1.0)
        margin = sign * (t * cosine + b)
        small = jnp.exp(-jnp.abs(margin))
        loss = pairs.only_fresh(jnp.log1p(small) - jnp.minimum(margin, 0), 0.0)
        g = pairs.only_fresh(-sign * jnp.where(margin > 0, small, 1.0) / (1 + small), 0.0)
        dx, dy = _common.pull_back(g, *rows, *columns)
        stats = (_common.rival(cosine, pairs),) if with_stats else ()
        return (loss.sum(axis=1), g.sum(axis=1), dx, *stats), dy

    gradient = Total(x.shape[1:], dtype=x.dtype)
    totals = (Total(), Total(), gradient, *((_common.RIVAL,) if with_stats else ()))
    (loss, db, dx, *rivals), dy = sweep(visit, (x,), (y,), totals, gradient, layout)
    dt = jnp.sum(dx * x)
    gradients = (t * dx).astype(x.dtype), (t * dy).astype(y.dtype), dt, db.sum()
    return (loss.sum(), rivals[0] if with_stats else None), gradients


def _backward(layout: Layout, with_stats: bool, gradients: Arrays, cotangents: Any) -> Arrays:
    return tuple((g * cotangents[0]).astype(g.dtype) for g in gradients)


_fused.defvjp(_forward, _backward)
