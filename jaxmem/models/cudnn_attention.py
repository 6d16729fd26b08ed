"""cuDNN's fused attention: when it can serve, and what stands in for it in a plan."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmem.runtime import compiling

KEY_BLOCK = 128
"""The kernel takes keys in blocks of this many."""


def can_serve(dtype: DTypeLike, width: int) -> bool:
    """Whether the kernel takes heads of this width on the device that is being traced for.

    It needs Ampere or later. JAX also lets heads of up to 256 through from Hopper on, but cuDNN has
    their backward pass on Hopper alone.
    """
    chip = compiling.chip()
    widest = 256 if chip.capability == (9, 0) else 128
    half = jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)
    has_kernel = chip.capability >= (8, 0) and chip.trusts_cudnn
    return has_kernel and half and width % 8 == 0 and width <= widest


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array | None, causal: bool
) -> jax.Array:
    """Attends with the fused kernel. `lengths` counts each example's keys before its padding.

    JAX trains through cuDNN only at even lengths, so an odd one gets a masked extra token.
    Lengths are given whenever the last block of keys is not full. Without them, cuDNN before 9.26
    can make the queries' gradient NaN from that block's empty places.
    """
    queries, keys = q.shape[1], k.shape[1]
    if lengths is None and keys % KEY_BLOCK:
        lengths = jnp.full(len(k), keys, jnp.int32)
    q, k, v = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    if not compiling.chip().present:
        return _stand_in(q, k, v)[:, :queries]
    options: dict[str, Any] = dict(is_causal=causal, implementation="cudnn")
    if lengths is not None:
        # Under vmap JAX needs both lengths to be mapped, so they are made to depend on `q`.
        zeros = (q[:, 0, 0, 0] > jnp.inf).astype(jnp.int32)
        options["query_seq_lengths"] = zeros + q.shape[1]
        options["key_value_seq_lengths"] = zeros + lengths.astype(jnp.int32)
    return jax.nn.dot_product_attention(q, k, v, **options)[:, :queries]


@jax.custom_vjp
def _stand_in(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Has the buffers and the layouts of the real kernel, which compiles only on a GPU."""
    out, _ = _forward(q, k, v)
    return out


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    batch, queries, heads, _ = q.shape
    results = [_like(q), jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)]
    out, log_sums = _opaque_call((q, k, v), results, matmuls=2, workspace=0)
    return out, (q, k, v, log_sums, out)


def _backward(saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, log_sums, _ = saved
    workspace = q.size + log_sums.size  # The queries' gradient, and one more sum for each row.
    results = [_like(q), _like(k), _like(v)]
    return _opaque_call((*saved, d_out), results, matmuls=5, workspace=workspace)


_stand_in.defvjp(_forward, _backward)


def _opaque_call(
    operands: Sequence[jax.Array], results: list[jax.ShapeDtypeStruct], matmuls: int, workspace: int
) -> tuple[jax.Array, ...]:
    """Returns the results of a call that nothing implements, and that tells the planner its FLOPs.

    `operands` start with the queries and the keys. The call also holds `workspace` float32 numbers.
    """
    q, k, *_ = operands
    buffers = [*results, jax.ShapeDtypeStruct((workspace,), jnp.float32)]
    call = jax.ffi.ffi_call(compiling.STAND_IN, buffers, vmap_method="sequential")
    *outputs, _ = call(*operands, flops=2 * matmuls * q.size * k.shape[1])
    return tuple(outputs)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
