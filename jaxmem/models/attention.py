"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

MASKED = -1e30


def attend(
    q: Float[Array, "batch queries heads width"],
    k: Float[Array, "batch keys heads width"],
    v: Float[Array, "batch keys heads width"],
    valid: Bool[Array, "batch keys"] | None = None,
    *,
    causal: bool = False,
) -> Float[Array, "batch queries heads width"]:
    """Returns softmax(q kᵀ / √width) v, with the softmax in float32.

    Args:
        q: Queries.
        k: Keys. Their number may differ from that of the queries.
        v: Values.
        valid: False for keys that are padding. Each query needs at least one key.
        causal: Whether query i sees only keys 0 to i.
    """
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores *= q.shape[-1] ** -0.5
    if valid is not None:
        scores = jnp.where(valid[:, None, None, :], scores, MASKED)
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), scores, MASKED)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
