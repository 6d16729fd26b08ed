"""Scaled dot-product attention, in three implementations that give one result."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Integer, Shaped

from jaxmem.models import cudnn_attention
from jaxmem.models.cudnn_trial import AttentionTrial
from jaxmem.runtime import compiling, trials

Valid = Shaped[Array, "batch keys"] | Integer[Array, " batch"] | None
_Mask = jax.Array | None
"""True where a key or a score counts. None means that all do."""
_Saved = tuple[jax.Array, jax.Array, jax.Array, _Mask, jax.Array, jax.Array]
KEPT = "attention"
"""The name by which a remat policy can keep what attention takes and gives."""
_MASKED = -1e30
_BLOCK = 128
_LONG = 1024
"""With more keys than this, the scores outweigh all else that a layer holds."""
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_scores = functools.partial(jnp.einsum, "bhqd,bhkd->bhqk")
"""They are the largest arrays of a step, so they stay in the compute dtype."""


def attend(
    q: Float[Array, "batch queries heads width"],
    k: Float[Array, "batch keys heads width"],
    v: Float[Array, "batch keys heads width"],
    valid: Valid = None,
    *,
    causal: bool = False,
    implementation: str = "xla",
) -> Float[Array, "batch queries heads width"]:
    """Returns softmax(q kᵀ / √width) v, with the softmax in float32.

    Args:
        q: Queries.
        k: Keys. Their number may differ from that of the queries.
        v: Values.
        valid: How many keys come before the padding in each example, which is at least one.
            Or a mask that is False for padding anywhere, which no fused kernel takes.
        causal: Whether query i sees only keys 0 to i.
        implementation: `xla` keeps all queries × keys scores for the backward pass. `blockwise`
            holds those of 128 queries at a time, and pays one more matmul to rebuild them.
            `cudnn` is NVIDIA's fused kernel where that can serve, and else `blockwise`.
            `auto` is the fused kernel where it can serve, and else chooses by the length.
    """
    chex.assert_shape([k, v], (len(q), k.shape[1], *q.shape[2:]))
    if valid is not None:
        if valid.ndim != 1:
            valid = valid.astype(bool)
        chex.assert_shape(valid, k.shape[:2] if valid.dtype == bool else k.shape[:1])
    q, k, v = checkpoint_name((q, k, v), KEPT)
    form = chosen(implementation, q, k.shape[1], valid)
    if form == "cudnn":
        trials.ask_for(AttentionTrial.like(q, k, causal, padded=valid is not None))
        return cudnn_attention.attend(q, k, v, valid, causal)
    if valid is not None and valid.ndim == 1:
        valid = jnp.arange(k.shape[1]) < valid[:, None]
    unfused = _whole if form == "xla" else _blockwise
    return checkpoint_name(unfused(causal, q, k, v, valid), KEPT)


def chosen(
    implementation: str,
    q: jax.Array | jax.ShapeDtypeStruct,
    keys: int,
    valid: jax.Array | jax.ShapeDtypeStruct | None,
) -> str:
    """Returns "xla", "blockwise" or "cudnn": what `attend` uses for these queries and keys."""
    if implementation == "xla" or q.shape[1] == 1:
        return "xla"
    has_mask = valid is not None and valid.ndim != 1
    fusable = cudnn_attention.can_serve(q.dtype, q.shape[-1]) and not has_mask
    if implementation == "auto":
        # The fused backward pass adds up in an order that varies.
        if fusable and not compiling.must_repeat():
            return "cudnn"
        return "blockwise" if keys > _LONG else "xla"
    return "cudnn" if fusable and implementation == "cudnn" else "blockwise"


def _whole(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, valid: _Mask) -> jax.Array:
    """Attends with all scores at once.

    For tensor cores, XLA would pad the scores to multiples of 8 by copying them twice. So the far
    smaller queries, keys and values are padded here.
    """
    queries, keys = q.shape[1], k.shape[1]
    uses_tensor_cores = compiling.chip().capability and q.dtype.itemsize == 2 and queries > 1
    multiple = 8 if uses_tensor_cores else 1
    if keys % multiple:
        if valid is None:
            valid = jnp.ones((1, keys), bool)
        valid = jnp.pad(valid, [(0, 0), (0, -keys % multiple)])
    q, k, v = (
        jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, -x.shape[1] % multiple), (0, 0)])
        for x in (q, k, v)
    )
    weights = _softmax(q.shape[-1], _scores(q, k), _allowed(q, k, valid, causal, 0))
    return (weights @ v)[:, :, :queries].swapaxes(1, 2)


def _allowed(
    q: jax.Array, k: jax.Array, valid: _Mask, causal: bool, first: int | jax.Array
) -> _Mask:
    """Returns which scores count, for queries that start at position `first`."""
    allowed = None if valid is None else valid[:, None, None, :]
    if causal:
        past = first + jnp.arange(q.shape[2]).reshape(1, 1, -1, 1) >= jnp.arange(k.shape[2])
        allowed = past if allowed is None else allowed & past
    return allowed


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(width: int, scores: jax.Array, allowed: _Mask) -> jax.Array:
    """Saves only its result, which the next matmul saves anyway, and no float32 copy."""
    logits = scores.astype(jnp.float32) * width**-0.5
    if allowed is not None:  # With `jnp.where` on the logits, a step moves up to 3% more bytes.
        logits = lax.min(logits, jnp.where(allowed, jnp.inf, _MASKED))
    return jax.nn.softmax(logits).astype(scores.dtype)


def _softmax_forward(
    width: int, scores: jax.Array, allowed: _Mask
) -> tuple[jax.Array, tuple[jax.Array, _Mask]]:
    weights = _softmax(width, scores, allowed)
    return weights, (weights, allowed)


def _softmax_backward(
    width: int, saved: tuple[jax.Array, _Mask], d_weights: jax.Array
) -> tuple[jax.Array, None]:
    weights, allowed = saved
    p = weights.astype(jnp.float32)
    scale = width**-0.5 if allowed is None else width**-0.5 * allowed  # Zero where masked.
    d_scores = p * (d_weights - jnp.sum(p * d_weights, axis=-1, keepdims=True)) * scale
    return d_scores.astype(d_weights.dtype), None


_softmax.defvjp(_softmax_forward, _softmax_backward)


def _to_blocks(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns equal blocks of queries with their heads first, and where each block starts."""
    queries = x.shape[1]
    count = math.ceil(queries / _BLOCK)
    size = math.ceil(queries / count)
    x = jnp.pad(x, [(0, 0), (0, count * size - queries), (0, 0), (0, 0)])
    blocks = x.reshape(len(x), count, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
    return blocks, size * jnp.arange(count)


def _from_blocks(blocks: jax.Array, like: jax.Array) -> jax.Array:
    joined = blocks.transpose(1, 0, 3, 2, 4).reshape(len(like), -1, *like.shape[2:])
    return joined[:, : like.shape[1]]


def _block_logits(q: jax.Array, k: jax.Array, allowed: _Mask) -> jax.Array:
    logits = _scores(q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    # With `lax.min`, as in `_softmax`, a GPU would hold one more block of very long rows.
    return logits if allowed is None else jnp.where(allowed, logits, _MASKED)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blockwise(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, valid: _Mask) -> jax.Array:
    """Attends with one block of queries at a time, and saves two numbers for each row of scores."""
    out, _ = _blockwise_forward(causal, q, k, v, valid)
    return out


def _blockwise_forward(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, valid: _Mask
) -> tuple[jax.Array, _Saved]:
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)

    def block(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, first = inputs
        scores = _block_logits(q, k, _allowed(q, k, valid, causal, first))
        top = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(axis=-1, keepdims=True)
        out = _einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v) / total
        return out.astype(v.dtype), top[..., 0], total[..., 0]

    out, top, total = lax.map(block, _to_blocks(q))
    top, total = checkpoint_name((top, total), KEPT)
    return _from_blocks(out, q), (q, k, v, valid, top, total)


def _blockwise_backward(
    causal: bool, saved: _Saved, d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, valid, top, total = saved

    def block(
        sums: tuple[jax.Array, jax.Array], inputs: tuple[jax.Array, ...]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        dk, dv = sums
        q, first, d_out, top, total = inputs
        allowed = _allowed(q, k, valid, causal, first)
        weights = jnp.exp(_block_logits(q, k, allowed) - top[..., None]) / total[..., None]
        dv += _einsum("bhqk,bhqd->bhkd", weights.astype(v.dtype), d_out)
        d_scores, _ = _softmax_backward(q.shape[-1], (weights, allowed), _scores(d_out, v))
        dk += _einsum("bhqk,bhqd->bhkd", d_scores, q)
        return (dk, dv), d_scores @ k

    zeros = jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)
    q_blocks, firsts = _to_blocks(q)
    d_out_blocks, _ = _to_blocks(d_out)
    (dk, dv), dq = lax.scan(block, zeros, (q_blocks, firsts, d_out_blocks, top, total))
    dk, dv = (x.astype(k.dtype).swapaxes(1, 2) for x in (dk, dv))
    return _from_blocks(dq, q), dk, dv, None


_blockwise.defvjp(_blockwise_forward, _blockwise_backward)
