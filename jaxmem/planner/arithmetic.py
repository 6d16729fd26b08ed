"""Counts the FLOPs of a traced program. XLA's own figure counts a loop's body once."""

import math
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_KERNELS = ("pallas_call", "ragged_dot", "dot_product_attention")


class UnknownFlops(ValueError):
    """The trace does not say how much the program computes."""


def flops(traced: Any, split: int = 1) -> int:
    """Returns one device's FLOPs in matmuls and convolutions, two for each multiply-add.

    Recomputation counts and dead code does not. Of a conditional, the largest branch counts.

    Args:
        traced: The result of `jax.jit(f).trace(...)`. It is not compiled.
        split: How many devices share the work outside `shard_map`, where shapes are global.

    Raises:
        UnknownFlops: If a matmul is in a `while_loop`, or the program calls a custom kernel.
    """
    jaxpr = _open(traced.jaxpr)
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _jaxpr(live, split)


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _jaxpr(jaxpr: Any, split: int) -> int:
    return sum(_equation(equation, split) for equation in _open(jaxpr).eqns)


def _equation(equation: Any, split: int) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * equation.outvars[0].aval.size * depth // split
    if name == "conv_general_dilated":
        return _convolution(equation) // split
    if name.startswith(_KERNELS):
        raise UnknownFlops(f"{name} is a custom kernel")
    if name == "shard_map":
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        split = max(1, split // math.prod(params["mesh"].shape[axis] for axis in manual))
    if name == "custom_linear_solve":  # Its other functions serve only its derivatives.
        return _jaxpr(params["jaxprs"].solve, split)
    inner = [_jaxpr(jaxpr, split) for jaxpr in jaxprs_in_params(params)]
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
