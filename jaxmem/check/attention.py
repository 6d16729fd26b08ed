"""Fused attention against plain attention, at the shapes where kernels go wrong."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.check.accuracy import error
from jaxmem.check.outcome import Bench, Figure, Outcome
from jaxmem.models import attention, cudnn_attention
from jaxmem.models.cudnn_trial import TOLERANCE, AttentionTrial
from jaxmem.runtime import compiling

_BATCH, _HEADS = 4, 2
_EXTREME_LOGIT = -150.0
"""So low that the exponential of its negative overflows float32."""
_EXTREME_KEY = -4.0
"""It is small because it multiplies a sound kernel's rounding in the gradient of the queries."""


class _Case(NamedTuple):
    tokens: int
    width: int = 64
    causal: bool = False
    padded: bool = False
    extreme: bool = False

    def __str__(self) -> str:
        flags = {"causal": self.causal, "padded": self.padded, "extreme logits": self.extreme}
        words = [word for word, is_set in flags.items() if is_set]
        return ", ".join([f"{self.tokens} tokens x {self.width}", *words])


_CASES = (
    _Case(196),
    _Case(197),  # An odd length.
    _Case(729, width=72),
    _Case(77, causal=True),
    _Case(135, width=24, padded=True),
    _Case(64, extreme=True),  # Half of the kernel's last block of keys is empty.
    _Case(576, extreme=True),
)


def check(bench: Bench) -> Outcome:
    """Compares the results and the gradients, on each host's first device."""
    outcome = Outcome()
    if cudnn_attention.can_serve(jnp.bfloat16, 64):
        form, dtype, bound = "cudnn", "bfloat16", TOLERANCE
        outcome.figures.append(_trial_of_training())
    else:
        form, dtype, bound = "blockwise", "float32", 1e-3
        outcome.notes.append("cuDNN cannot serve on these devices, so blockwise was checked.")
    for case in _CASES:
        inputs = _inputs(case).astype(dtype)
        with jax.default_matmul_precision("highest"):
            expected = _with_gradients(case, "xla")(*inputs.astype("float32"))
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            found = _with_gradients(case, form)(*inputs)
        what = f"{form} in {dtype}, {case}: error"
        outcome.figures.append(Figure(what, error(found, expected), bound))
    return outcome


def _trial_of_training() -> Figure:
    """Returns the error in the trial that training starts with, for fewer keys than queries."""
    errors = AttentionTrial(256, 77, width=40, dtype="float16", padded=True).errors()
    what = "cudnn in float16, 256 queries and 77 keys x 40, padded: error"
    return Figure(what, float(np.max(list(errors.values()))), TOLERANCE)


def _inputs(case: _Case) -> np.ndarray:
    """Returns queries, keys, values and the gradient of the result, stacked."""
    inputs = np.random.default_rng(0).normal(size=(4, _BATCH, case.tokens, _HEADS, case.width))
    if case.extreme:  # One feature lowers all logits alike, which leaves the softmax as it is.
        inputs[0, ..., 0] = _EXTREME_LOGIT * np.sqrt(case.width) / _EXTREME_KEY
        inputs[1, ..., 0] = _EXTREME_KEY
    return inputs


def _with_gradients(case: _Case, form: str) -> Any:
    lengths = np.linspace(1, case.tokens, _BATCH).astype(np.int32)
    attend = functools.partial(
        attention.attend,
        valid=jnp.asarray(lengths) if case.padded else None,
        causal=case.causal,
        implementation=form,
    )

    def both(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    options = compiling.options(compiling.chip(), prefetch_layers=False)
    return jax.jit(both, compiler_options=options)
