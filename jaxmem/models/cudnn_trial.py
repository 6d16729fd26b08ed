"""Compares cuDNN's fused attention with plain attention in float64, on a small input."""

from typing import NamedTuple

import jax
import numpy as np

from jaxmem.models import cudnn_attention
from jaxmem.models.cudnn_attention import KEY_BLOCK
from jaxmem.runtime import compiling

TOLERANCE = 5e-2
"""Of an array's largest entry. Rounding to bfloat16 stays below a fifth of it."""
_RESULTS = "result", "gradient of the queries", "gradient of the keys", "gradient of the values"
_HEADS = 2


class AttentionTrial(NamedTuple):
    """One kind of call of the kernel.

    Attributes:
        queries: Their number in each example.
        keys: Their number, with any padding.
        width: That of a head.
        dtype: "bfloat16" or "float16".
        causal: Whether query i sees only keys 0 to i.
        padded: Whether one of the examples has fewer keys than the other.
    """

    queries: int
    keys: int
    width: int
    dtype: str
    causal: bool = False
    padded: bool = False

    @classmethod
    def like(cls, q: jax.Array, k: jax.Array, causal: bool, padded: bool) -> "AttentionTrial":
        """Returns a short trial, whose last block of tokens is as full as that of `q` and `k`."""
        queries, keys = (_shortened(x.shape[1]) for x in (q, k))
        takes_lengths = padded or keys % KEY_BLOCK != 0
        return cls(queries, keys, q.shape[-1], q.dtype.name, causal, takes_lengths)

    def fault(self) -> str | None:
        """Runs the kernel forward and backward. Returns what went wrong, or None if nothing did."""
        call = f"on {self.queries} x {self.keys} tokens of width {self.width} in {self.dtype}"
        try:
            errors = self.errors()
        except Exception as error:  # JAX, XLA and cuDNN each refuse with their own types.
            reason, _, _ = str(error).strip().partition("\n")
            return f"{call} it raised {type(error).__name__}: {reason[:300].rstrip('.')}"
        for name, size in errors.items():
            if not np.isfinite(size):
                return f"{call} its {name} is not finite"
            if size > TOLERANCE:
                return f"{call} its {name} is off by {size:.0%}"
        return None

    def errors(self) -> dict[str, float]:
        """Returns the error of the result and of each gradient, over its largest entry."""
        rng = np.random.default_rng(0)
        tokens = self.queries, self.keys, self.keys, self.queries
        q, k, v, d_out = (rng.normal(size=(2, count, _HEADS, self.width)) for count in tokens)
        v += 1  # So that a key of zeros, if it were seen, would dilute the result.
        inputs = [x.astype(self.dtype) for x in (q, k, v, d_out)]
        shorter = self.keys - self.keys // 3 if self.padded else self.keys
        lengths = np.array([self.keys, shorter], np.int32)

        found = jax.jit(self._fused, compiler_options=compiling.ALONE)(lengths, *inputs)
        expected = self._plain(lengths, *(x.astype(np.float64) for x in inputs))
        errors = {}
        for name, got, wanted in zip(_RESULTS, found, expected, strict=True):
            gap = np.abs(np.asarray(got, np.float64) - wanted).max()
            scale = max(np.abs(wanted).max(), 1)  # With one key, two of the gradients are zero.
            errors[name] = float(gap / scale)
        return errors

    def _fused(
        self, lengths: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array
    ) -> tuple[jax.Array, ...]:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return cudnn_attention.attend(q, k, v, lengths if self.padded else None, self.causal)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    def _plain(self, lengths: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        q, k, v, d_out = (x.swapaxes(1, 2) for x in inputs)
        allowed = np.arange(self.keys) < lengths.reshape(-1, 1, 1, 1)
        if self.causal:
            allowed = allowed & np.tri(self.queries, self.keys, dtype=bool)
        scale = self.width**-0.5
        weights = np.where(allowed, np.exp(scale * q @ k.swapaxes(2, 3)), 0)
        weights /= weights.sum(axis=-1, keepdims=True)
        d_weights = d_out @ v.swapaxes(2, 3)
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True))
        dq = d_scores @ k
        dk = d_scores.swapaxes(2, 3) @ q
        dv = weights.swapaxes(2, 3) @ d_out
        return [x.swapaxes(1, 2) for x in (weights @ v, dq, dk, dv)]


def _shortened(tokens: int) -> int:
    return min(tokens, 2 * KEY_BLOCK + tokens % KEY_BLOCK)
