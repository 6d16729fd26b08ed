"""Counts the FLOPs of a traced program. XLA's own figure counts a loop's body once."""

import math
import re
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmem.runtime.compiling import FIRST_PASS, STAND_IN

_KERNELS = ("pallas_call", "ragged_dot", "dot_product_attention")
_REPEATS = re.compile(f"rematted_computation|{FIRST_PASS}")
_CUDNN_MATMULS = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}


class UnknownFlops(ValueError):
    """The trace does not say how much the program computes."""


def flops(traced: Any, split: int = 1, *, recomputed: bool = True) -> int:
    """Returns one device's FLOPs in matmuls and convolutions, two for each multiply-add.

    Dead code does not count. Of a conditional, the largest branch counts.

    Args:
        traced: The result of `jax.jit(f).trace(...)`. It is not compiled.
        split: How many devices share the work outside `shard_map`, where shapes are global.
        recomputed: Whether to count what `jax.checkpoint` or a second pass computes again.

    Raises:
        UnknownFlops: If a matmul is in a `while_loop`, or the program calls a custom kernel.
    """
    return _jaxpr(live(traced), split, recomputed)


def live(traced: Any) -> Any:
    """Returns the jaxpr without its dead code, but with all of its arguments."""
    jaxpr = _open(traced.jaxpr)
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def equations(program: Any) -> int:
    """Returns the length of a trace, which says how long it takes to make and to compile."""
    inner = (jaxprs_in_params(equation.params) for equation in _open(_open(program)).eqns)
    return sum(1 + sum(map(equations, called)) for called in inner)


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _jaxpr(jaxpr: Any, split: int, recomputed: bool) -> int:
    return sum(
        equation_flops(equation, split, recomputed)
        for equation in _open(jaxpr).eqns
        if recomputed or not _REPEATS.search(str(equation.source_info.name_stack))
    )


def equation_flops(equation: Any, split: int = 1, recomputed: bool = True) -> int:
    """Returns what `flops` counts for one equation."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * equation.outvars[0].aval.size * depth // split
    if name == "conv_general_dilated":
        return _convolution(equation) // split
    if params.get("target_name") == STAND_IN:
        return int(dict(params["attributes"])["flops"])
    if name in _CUDNN_MATMULS:
        q, k = (variable.aval for variable in equation.invars[:2])
        keys = k.shape[1 + params["layout"]]  # In layout 1, the heads come first.
        return 2 * _CUDNN_MATMULS[name] * q.size * keys // split
    if name.startswith(_KERNELS):
        raise UnknownFlops(f"{name} is a custom kernel")
    if name == "shard_map":
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        split = max(1, split // math.prod(params["mesh"].shape[axis] for axis in manual))
    if name == "custom_linear_solve":  # Its other functions serve only its derivatives.
        return _jaxpr(params["jaxprs"].solve, split, recomputed)
    inner = [_jaxpr(jaxpr, split, recomputed) for jaxpr in jaxprs_in_params(params)]
    if name == "while" and any(inner):
        raise UnknownFlops("a matmul is in a loop whose length is not known in advance")
    if name == "cond":
        return max(inner)
    return sum(inner) * (params["length"] if name == "scan" else 1)


def _convolution(equation: Any) -> int:
    """Leaves out products with padding and dilation, so each gradient costs what the layer does."""
    params = equation.params
    image, kernel, output = (
        [variable.aval.shape[axis] for axis in order]  # Batch or outputs, features, then space.
        for variable, order in zip(
            (*equation.invars, *equation.outvars), params["dimension_numbers"], strict=True
        )
    )
    products = output[0] * output[1] * kernel[1]
    for axis, (before, _) in enumerate(params["padding"]):
        starts = np.arange(output[2 + axis]) * params["window_strides"][axis] - before
        taps = np.arange(kernel[2 + axis]) * params["rhs_dilation"][axis]
        pixel, between = np.divmod(starts[:, None] + taps, params["lhs_dilation"][axis])
        products *= int(np.sum((between == 0) & (pixel >= 0) & (pixel < image[2 + axis])))
    return 2 * products
