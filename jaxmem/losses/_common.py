"""What the two losses share: arguments, matmuls, the unrolled baseline and statistics."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmem.errors import UserError, unknown
from jaxmem.losses._sweep import LOWEST, Layout, Total, vary, varying_axes
from jaxmem.losses._tiles import Pairs

Result = Float[Array, ""] | tuple[Float[Array, ""], dict[str, Float[Array, ""]]]
RIVAL = Total(add=jnp.maximum)
_COLLECTIVES = ("ppermute", "psum", "all_gather")
_TIE = 1e-6


def prepare(
    zimg: Any,
    ztxt: Any,
    scalars: dict[str, Any],
    axis_name: Any,
    collective: str,
    backward: str,
    tile: int | None,
) -> tuple[Layout, list[jax.Array]]:
    """Checks the arguments, and returns the arrays in one dtype and varying over the same axes."""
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
    axes = varying_axes(*arrays, *([] if axis_name is None else [lax.axis_index(axis_name)]))
    return Layout(axis_name, collective, tile), [vary(x, axes) for x in arrays]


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


def rival(cosine: Float[Array, "rows columns"], pairs: Pairs) -> Float[Array, " rows"]:
    """Returns each image's best score with a text that is not its own."""
    return jnp.where(pairs.match, LOWEST, lax.stop_gradient(cosine)).max(axis=1)


def unrolled_blocks(y: jax.Array, layout: Layout) -> Iterator[tuple[jax.Array, Pairs]]:
    """Yields each device's block as the textbook loops do, for autodiff to see through."""
    n, axis = len(y), layout.axis_name

    def pairs(block: jax.Array, offset: Any) -> tuple[jax.Array, Pairs]:
        return block, Pairs(jnp.arange(n)[:, None] + offset == jnp.arange(len(block)))

    if layout.devices == 1:
        yield pairs(y, 0)
    elif layout.collective == "all_gather":
        yield pairs(lax.all_gather(y, axis, tiled=True), lax.axis_index(axis) * n)
    elif layout.collective == "psum":
        for owner in range(layout.devices):
            yield pairs(layout.broadcast(y, owner), (lax.axis_index(axis) - owner) * n)
    else:
        for hop in range(layout.devices):
            y = layout.shift(y) if hop else y
            yield pairs(y, hop * n)


def conclude(
    local: jax.Array,
    rivals: jax.Array | None,
    x: jax.Array,
    y: jax.Array,
    t: jax.Array,
    b: jax.Array | float,
    layout: Layout,
) -> Result:
    """Averages one device's summed loss over the global batch, with statistics given `rivals`.

    This `pmean` stays outside every `custom_vjp`. It makes the cotangent equal on all devices,
    which the travelling gradients rely on, and it gives the losses JAX's usual conventions.
    """

    def mean(tree: Any) -> Any:
        return tree if layout.axis_name is None else lax.pmean(tree, layout.axis_name)

    loss = mean(local / len(x))
    if rivals is None:
        return loss
    x, y, t, b, rivals = lax.stop_gradient((x, y, t, b, rivals))
    own = matching_cosines(x, y)
    positive, accuracy, x_mean, y_mean = mean(
        (
            own.mean(),
            jnp.mean(own > rivals + _TIE, dtype=jnp.float32),
            x.mean(axis=0, dtype=jnp.float32),
            y.mean(axis=0, dtype=jnp.float32),
        )
    )
    # The mean of all dot products is the dot product of the means, so this needs no sweep.
    n = len(x) * layout.devices
    negative = (n * jnp.sum(x_mean * y_mean) - positive) / max(n - 1, 1)
    t, b = mean((t, jnp.float32(b)))
    return loss, {
        "positive_logit": t * positive + b,
        "negative_logit": t * negative + b,
        "accuracy": accuracy,
    }
