"""SigLIP's loss in four short forms, for reading. Train with `jaxmem.losses.sigmoid_loss`.

Each of W devices holds n image embeddings x and the n matching text embeddings y, of width d.
With N = Wn, a temperature t and a bias b, all four forms compute

    L = −1/N · Σᵢ Σⱼ log σ(sᵢⱼ · (t · xᵢ·yⱼ + b)),    where sᵢⱼ = +1 if i = j, and −1 otherwise.

S is a matrix of these signs, and ℓ(x, y) is the double sum, with its minus, over one n × n block.
The forms differ in how texts reach a device, and in what it must keep until the backward pass:

    form            texts arrive by      kept on each device
    dense_loss      one all_gather       n × N logits and N texts      grows with W
    ppermute_loss   W − 1 ppermutes      W blocks of both              grows with W
    psum_loss       W psums              W blocks of both              grows with W
    fused_loss      W ppermutes          two n × d gradients           flat

In a config, the first three are `loss.backward=autodiff` with `loss.collective` as `all_gather`,
`ppermute` and `psum`, and the last is the default. `_sweep.py` fuses the other two collectives too.

Call them inside `shard_map` or `pmap`, with float32 embeddings of length 1, and with a
temperature and a bias that all devices share.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

__all__ = ["dense_loss", "fused_loss", "ppermute_loss", "psum_loss"]

Embeddings = Float[Array, "n d"]
Scalar = Float[Array, ""]


def dense_loss(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> Scalar:
    """Gathers all texts, and scores this device's images against them at once.

        L = mean over devices of  −1/n · Σ log σ(S ⊙ (t · x Yᵀ + b)),    Y = all_gather(y)

    The logits are one n × N matrix, so twice the devices take twice the memory.
    """
    n = len(x)
    all_texts = lax.all_gather(y, axis_name, tiled=True)
    logits = t * (x @ all_texts.T) + b
    own_texts = lax.axis_index(axis_name) * n + jnp.arange(n)
    signs = 2 * jax.nn.one_hot(own_texts, len(all_texts)) - 1
    loss = -jax.nn.log_sigmoid(signs * logits).sum()
    return lax.pmean(loss / n, axis_name)


def ppermute_loss(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> Scalar:
    """Passes the blocks of texts around a ring, as the SigLIP paper describes.

        L = mean over devices of  1/n · Σₖ ℓ(x, y⁽ᵏ⁾),    y⁽ᵏ⁾ = the block after k hops

    The forward pass needs only one block at a time. But the gradient of each term ℓ depends on
    its block and its logits, so autodiff keeps those of all W hops.
    """
    loss = _block_loss(x, y, t, b, is_own=True)
    for _ in range(lax.axis_size(axis_name) - 1):
        y = _to_next_device(y, axis_name)
        loss += _block_loss(x, y, t, b, is_own=False)
    return lax.pmean(loss / len(x), axis_name)


def psum_loss(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> Scalar:
    """Lets each device in turn broadcast its texts, through a sum to which the others add zeros.

        L = mean over devices of  1/n · Σₖ ℓ(x, yₖ),    yₖ = psum(y if I am device k, else 0)

    The collective differs from that of `ppermute_loss`, but autodiff keeps the same W blocks.
    """
    loss = jnp.float32(0)
    for owner in range(lax.axis_size(axis_name)):
        is_own = lax.axis_index(axis_name) == owner
        block = lax.psum(jnp.where(is_own, y, 0), axis_name)
        loss += _block_loss(x, block, t, b, is_own)
    return lax.pmean(loss / len(x), axis_name)


def fused_loss(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> Scalar:
    """Goes round the ring of `ppermute_loss`, and differentiates each block while it is here.

    No pair's term depends on another pair, so its gradient is known at once:

        G = ∂ℓ/∂logits = −S ⊙ σ(−S ⊙ logits)
        ∂ℓ/∂x = t · G y        ∂ℓ/∂y = t · Gᵀ x        ∂ℓ/∂t = Σ G ⊙ x yᵀ        ∂ℓ/∂b = Σ G

    These are added to running sums, and the logits are dropped. The sum for a block of texts
    travels with it, and is home after W hops. Nothing of a hop is kept, so memory is flat.
    """
    t, b = lax.pcast((t, b), axis_name, to="varying")  # Each device has its own gradient for them.
    return lax.pmean(_ring_loss(x, y, t, b, axis_name) / len(x), axis_name)


def _ring(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> tuple[Scalar, Any]:
    """Returns the summed loss of this device's images, and the gradients of x, y, t and b.

    It is the forward pass of `_ring_loss`, so the gradients are all that the backward pass gets.
    """

    def hop(index: jax.Array, carry: Any) -> Any:
        block, loss, (dx, dy, dt, db) = carry
        signs = _signs(len(x), is_own=index == 0)
        cosines = x @ block.T
        margins = signs * (t * cosines + b)
        loss -= jax.nn.log_sigmoid(margins).sum()
        g = -signs * jax.nn.sigmoid(-margins)
        dx += t * (g @ block)
        dy += t * (g.T @ x)
        dt += (g * cosines).sum()
        db += g.sum()
        block, dy = _to_next_device((block, dy), axis_name)
        return block, loss, (dx, dy, dt, db)

    start = y, jnp.zeros_like(t), jax.tree.map(jnp.zeros_like, (x, y, t, b))
    _, loss, gradients = lax.fori_loop(0, lax.axis_size(axis_name), hop, start)
    return loss, gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _ring_loss(x: Embeddings, y: Embeddings, t: Scalar, b: Scalar, axis_name: str) -> Scalar:
    loss, _ = _ring(x, y, t, b, axis_name)
    return loss


def _scale_gradients(axis_name: str, gradients: Any, cotangent: Scalar) -> Any:
    """The whole backward pass. The final `pmean` has made `cotangent` equal on all devices."""
    return tuple(cotangent * gradient for gradient in gradients)


_ring_loss.defvjp(_ring, _scale_gradients)


def _block_loss(
    x: Embeddings, block: Embeddings, t: Scalar, b: Scalar, is_own: bool | jax.Array
) -> Scalar:
    """Returns ℓ(x, block) = −Σ log σ(S ⊙ (t · x blockᵀ + b)), for one n × n block of pairs."""
    logits = t * (x @ block.T) + b
    return -jax.nn.log_sigmoid(_signs(len(x), is_own) * logits).sum()


def _signs(n: int, is_own: bool | jax.Array) -> Float[Array, "n n"]:
    """Returns S. Only a device's own block has matching pairs, which lie on its diagonal."""
    return jnp.where(jnp.eye(n, dtype=bool) & is_own, 1.0, -1.0)


def _to_next_device(tree: Any, axis_name: str) -> Any:
    devices = lax.axis_size(axis_name)
    return lax.ppermute(tree, axis_name, [(i, (i + 1) % devices) for i in range(devices)])
