"""Counts the FLOPs of a traced program. XLA's own figure counts a loop's body once."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Traced

from jaxmem.planner.timing.kernels import Attention, Matmul
from jaxmem.runtime.compiling import FIRST_PASS, STAND_IN
from jaxmem.step.programs import opened

_KERNELS = ("pallas_call", "ragged_dot", "dot_product_attention")
_RECOMPUTATION = re.compile(f"rematted_computation|{FIRST_PASS}")
_CUDNN_MATMULS = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}


class UnknownFlops(ValueError):
    """The trace does not say how much the program computes."""


def flops(traced: Traced, split: int = 1, *, recomputed: bool = True) -> int:
    """Returns one device's FLOPs in matmuls and convolutions, two for each multiply-add.

    Dead code does not count. Of a conditional, the largest branch counts.

    Args:
        traced: The result of `jax.jit(f).trace(...)`. It is not compiled.
        split: How many devices share the work outside `shard_map`, where shapes are global.
        recomputed: Whether to count what `jax.checkpoint` or a second pass computes again.

    Raises:
        UnknownFlops: If a matmul is in a `while_loop`, or the program calls a custom kernel.
    """
    return _jaxpr_flops(live(traced), split, recomputed)


def live(traced: Traced) -> Jaxpr:
    """Returns the jaxpr without its dead code, but with all of its arguments."""
    jaxpr = opened(traced.jaxpr)
    pruned, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return pruned


def equations(traced: Traced) -> int:
    """Returns the length of a trace, which says how long it takes to make and to compile."""
    return _length(opened(traced.jaxpr))


def _length(jaxpr: Jaxpr) -> int:
    total = len(jaxpr.eqns)
    for equation in jaxpr.eqns:
        total += sum(_length(opened(called)) for called in jaxprs_in_params(equation.params))
    return total


def _jaxpr_flops(jaxpr: Jaxpr, split: int, recomputed: bool) -> int:
    return sum(
        equation_flops(equation, split, recomputed)
        for equation in opened(jaxpr).eqns
        if recomputed or not _RECOMPUTATION.search(str(equation.source_info.name_stack))
    )


def equation_flops(equation: JaxprEqn, split: int = 1, recomputed: bool = True) -> int:
    """Returns what `flops` counts for one equation."""
    name = equation.primitive.name
    params = equation.params
    if name == "dot_general":
        return _matmul_flops(equation) // split
    if name == "conv_general_dilated":
        return _convolution_flops(equation) // split
    if params.get("target_name") == STAND_IN:
        return int(dict(params["attributes"])["flops"])
    if name in _CUDNN_MATMULS:
        return _cudnn_attention_flops(equation) // split
    if name.startswith(_KERNELS):
        raise UnknownFlops(f"{name} is a custom kernel")
    if name == "shard_map":
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        split = max(1, split // math.prod(params["mesh"].shape[axis] for axis in manual))
    if name == "custom_linear_solve":  # Its other functions serve only its derivatives.
        return _jaxpr_flops(params["jaxprs"].solve, split, recomputed)
    inner = [_jaxpr_flops(jaxpr, split, recomputed) for jaxpr in jaxprs_in_params(params)]
    if name == "while" and any(inner):
        raise UnknownFlops("a matmul is in a loop whose length is not known in advance")
    if name == "cond":
        return max(inner)
    if name == "scan":
        return sum(inner) * params["length"]
    return sum(inner)


def product(equation: JaxprEqn) -> Matmul | Attention | None:
    """Returns the shape of a matmul, a convolution or a fused attention, or None if it is empty."""
    total = equation_flops(equation)
    if not total:
        return None
    name = equation.primitive.name
    left, right = _shapes(equation.invars[:2])
    output = _shapes(equation.outvars)[0]
    results = math.prod(output)
    if name == "dot_general":
        depth = total / (2 * results)
        rows = results * depth / math.prod(right)
        columns = results * depth / math.prod(left)
        return Matmul(results / (rows * columns), rows, columns, depth)
    if name == "conv_general_dilated":
        features = output[equation.params["dimension_numbers"].out_spec[1]]
        return Matmul(1, results / features, features, total / (2 * results))
    tokens_axis = -2 if equation.params.get("layout") == 1 else -3
    queries, keys, width = left[tokens_axis], right[tokens_axis], left[-1]
    heads = math.prod(left) / (queries * width)
    return Attention(heads, queries, keys, width, total // (2 * math.prod(left) * keys))


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [variable.aval.shape for variable in variables]


def _matmul_flops(equation: JaxprEqn) -> int:
    left, _ = _shapes(equation.invars)
    [output] = _shapes(equation.outvars)
    (contracted, _), _ = equation.params["dimension_numbers"]
    depth = math.prod(left[axis] for axis in contracted)
    return 2 * math.prod(output) * depth


def _cudnn_attention_flops(equation: JaxprEqn) -> int:
    queries, keys = _shapes(equation.invars[:2])
    heads_come_first = equation.params["layout"] == 1
    key_count = keys[2] if heads_come_first else keys[1]
    return 2 * _CUDNN_MATMULS[equation.primitive.name] * math.prod(queries) * key_count


def _convolution_flops(equation: JaxprEqn) -> int:
    """Leaves out products with padding and dilation, so each gradient costs what the layer does."""
    params = equation.params
    shapes = _shapes([*equation.invars, *equation.outvars])
    image, kernel, output = (
        [shape[axis] for axis in order]
        for shape, order in zip(shapes, params["dimension_numbers"], strict=True)
    )
    _, _, *image_sides = image
    _, features_in, *kernel_sides = kernel
    examples, features_out, *output_sides = output
    products = examples * features_out * features_in
    for axis, (before, _) in enumerate(params["padding"]):
        starts = np.arange(output_sides[axis]) * params["window_strides"][axis] - before
        taps = np.arange(kernel_sides[axis]) * params["rhs_dilation"][axis]
        pixel, between = np.divmod(starts[:, None] + taps, params["lhs_dilation"][axis])
        on_a_pixel = (between == 0) & (pixel >= 0) & (pixel < image_sides[axis])
        products *= int(np.count_nonzero(on_a_pixel))
    return 2 * products
