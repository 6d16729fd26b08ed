"""SigLIP's loss. Pairs are independent, so one sweep gives the loss and its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import ArrayLike

from jaxmem.losses import _arguments, _common, _statistics
from jaxmem.losses._block import Total
from jaxmem.losses._mapping import on_each_device
from jaxmem.losses._pairwise import PairwiseLoss
from jaxmem.losses._partition import Partition
from jaxmem.losses._sweep import sweep
from jaxmem.losses._tiles import Arrays, Identities, Pairs


def sigmoid_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    bias: ArrayLike,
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
    """Returns −Σ log σ(±logit) over all pairs of the global batch, divided by its N images.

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
        negatives: This device's embeddings of texts that match no image, (count, width). Every
            image meets those of every device.
        negative_mask: Which rows of `negatives` hold a text, if some are padding.
        negative_ids: Their ids, in the form of `ids`. None stands for a kind that they lack.
        axis_name: The axis that splits the batch into equal shards. Without one, the arrays are
            the global batch's, and the loss maps itself over the program's devices.
        mesh: Their mesh. It saves time if they are on several hosts, and not in the order of
            `jax.devices()`.
        collective: `ppermute`, `psum`, or `all_gather`, which holds all texts at once.
        backward: `fused`, or `autodiff`, the textbook form whose memory grows with the devices.
        tile: The largest side of a tile of logits; None suits the backend. `autodiff` ignores it.
        with_stats: Also return the mean `positive_logit`, the mean `negative_logit`, and as
            `accuracy` the share of images whose own text scores strictly highest.
    """
    partition = Partition(axis_name, mesh, collective, backward, tile)
    examples = _arguments.examples(zimg, ztxt, ids)
    hard = _arguments.negatives(examples, negatives, negative_mask, negative_ids)
    scalars = _arguments.scalar("temperature", temperature), _arguments.scalar("bias", bias)
    local = PairwiseLoss(_fused if backward == "fused" else _autodiff, with_stats)
    return on_each_device(local, partition, examples, hard, scalars)


def _autodiff(
    partition: Partition,
    with_stats: bool,
    ids: Identities,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
    b: jax.Array,
) -> tuple[Any, Any]:
    loss, stats = jnp.float32(0), []
    for (block,), pairs in _common.unrolled_blocks(len(x), (y,), ids, partition):
        cosine = _common.cosines(x, block)
        scores = jax.nn.log_sigmoid(jnp.where(pairs.match, 1, -1) * (t * cosine + b))
        loss -= pairs.counted(scores, 0.0).sum()
        if with_stats:
            stats.append(_statistics.of_rows(cosine, pairs))
    return loss, _statistics.added(stats, ids)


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
        stats = _statistics.of_rows(cosine, pairs) if with_stats else ()
        return (loss.sum(axis=1), g.sum(axis=1), dx, *stats), dy

    gradient = Total(x.shape[1:], dtype=x.dtype)
    totals = (Total(), Total(), gradient, *(_statistics.totals(ids) if with_stats else ()))
    (loss, db, dx, *stats), dy = sweep(visit, (x,), (y,), totals, gradient, ids, partition)
    return (loss.sum(), tuple(stats)), (*_common.gradients(dx, dy, x, t), db.sum())


def _backward(partition: Partition, with_stats: bool, gradients: Arrays, cotangents: Any) -> Any:
    """Only scales what `_forward` has computed. The ids have no gradient."""
    of_loss, _ = cotangents
    return None, *((g * of_loss).astype(g.dtype) for g in gradients)


_fused.defvjp(_forward, _backward)
