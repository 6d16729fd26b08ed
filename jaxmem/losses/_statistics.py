"""What `with_stats` returns: the mean logits, the accuracy, and the share of pairs left out."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmem.losses._arguments import Examples, Negatives
from jaxmem.losses._block import LOWEST, Total
from jaxmem.losses._common import matching_cosines
from jaxmem.losses._partition import Partition
from jaxmem.losses._tiles import Arrays, Identities, Pairs

Statistics = dict[str, Float[Array, ""]]
Result = Float[Array, ""] | tuple[Float[Array, ""], Statistics]
_TIE = 1e-6


def totals(ids: Identities) -> tuple[Total, ...]:
    """Says how the results of `of_rows` add up."""
    return Total(add=jnp.maximum), *([Total(), Total()] if ids.rows else [])


def of_rows(cosine: Float[Array, "rows columns"], pairs: Pairs) -> Arrays:
    """Returns the best cosine of each image's wrong texts. With ids, also their sum and count."""
    cosine = lax.stop_gradient(cosine)
    rival = pairs.only_kept(jnp.where(pairs.match, LOWEST, cosine), LOWEST).max(axis=1)
    if pairs.kept is None:
        return (rival,)
    wrong = pairs.counted(jnp.where(pairs.match, 0.0, 1.0), 0.0)
    return rival, (wrong * cosine).sum(axis=1), wrong.sum(axis=1)


def added(blocks: Sequence[Arrays], ids: Identities) -> Arrays:
    """Adds up what `of_rows` gave for several blocks."""
    shares = zip(totals(ids), zip(*blocks, strict=True), strict=False)
    return tuple(functools.reduce(total.add, x) for total, x in shares)


def of_batch(
    by_row: Arrays,
    examples: Examples,
    negatives: Negatives | None,
    partition: Partition,
    t: jax.Array,
    b: jax.Array | float = 0.0,
) -> Statistics:
    """Returns the statistics of the global batch, from the totals of each device's rows."""
    by_row, examples, negatives, t, b = lax.stop_gradient((by_row, examples, negatives, t, b))
    rivals, *counted = by_row
    own = matching_cosines(examples.x, examples.y)
    is_right = own > rivals + _TIE
    texts = len(own) + (negatives.texts() if negatives else 0.0)
    positive, accuracy, texts, t, b = partition.mean(
        (own.mean(), is_right.mean(dtype=jnp.float32), texts, t, jnp.float32(b))
    )
    wrong_texts = texts * partition.devices - 1
    if counted:
        total, count = partition.mean([x.mean() for x in counted])
    else:
        total = _mean_of_row_sums(examples, negatives, partition) - positive
        count = wrong_texts
    statistics = {
        "positive_logit": t * positive + b,
        "negative_logit": t * total / jnp.where(count > 0, count, 1) + b,
        "accuracy": accuracy,
    }
    if examples.ids:
        statistics["ignored_pairs"] = (wrong_texts - count) / jnp.maximum(wrong_texts, 1)
    return statistics


def _mean_of_row_sums(
    examples: Examples, negatives: Negatives | None, partition: Partition
) -> jax.Array:
    """That is the mean image's product with the sum of all texts, so it needs no sweep."""
    texts = examples.y.sum(axis=0, dtype=jnp.float32)
    if negatives:
        texts += negatives.y.sum(axis=0, dtype=jnp.float32)
    image, texts = partition.mean((examples.x.mean(axis=0, dtype=jnp.float32), texts))
    return partition.devices * jnp.sum(image * texts)
