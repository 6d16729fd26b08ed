"""What one kernel of a compiled program multiplies, and what it reads and writes.

This is read from the program's text, because XLA's own figures do not serve. `cost_analysis` is
None for a device that is absent, and is elsewhere one total that counts a loop's body once.
`hlo_module_cost_analysis` needs a client with a device. The `reification_cost` of each kernel is
left empty. And the instructions of an `HloModule` give Python neither shapes nor attributes.
"""

import collections
import math
import re
from typing import NamedTuple

from jaxmem.planner.compiled import hlo
from jaxmem.runtime.compiling import STAND_IN

_DTYPES = {"bf16": "bfloat16", "f16": "float16"}
_LIBRARY = re.compile(f"__cublas|__cudnn|{STAND_IN}")
_ATTENTION_SCORES = re.compile(r'intermediate_tensor_shape":.*?"dimensions":\[(?P<shape>.*?)\]')
_CONTRACTED = re.compile(r'lhs_contracting_dim\w+(?:=\{|":\[)(?P<axes>[^]}]*)')
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # With the place of the operand written.
_VIEWS = ("bitcast", "tuple")


class Kernel(NamedTuple):
    """The work of one launch.

    Attributes:
        moved: Bytes read from and written to the device's memory.
        flops: In matmuls and convolutions.
        dtype: Of the operands that are multiplied.
        transferred: Bytes read from and written to the host's memory.
    """

    moved: float
    flops: float = 0
    dtype: str = "float32"
    transferred: float = 0


def kernel(within: hlo.Computation, name: str) -> Kernel:
    """Returns the work of an instruction, which may be a fusion of many."""
    op = within.instructions[name]
    if op.is_fusion:
        inner = within.fused(op)
        reads = _parameters_read(inner)
        written = _written(inner, inner.root)
    else:
        reads = [_read(within, {operand: [name]}, operand) for operand in op.operands]
        written = _written(within, name)
    sizes = dict(zip(op.operands, reads, strict=True)) | {name: written}
    on_host = sum(size for key, size in sizes.items() if within.instructions[key].on_host)
    flops, dtype = _products(within, op)
    moved = sum(sizes.values()) - on_host
    return Kernel(moved, flops, _DTYPES.get(dtype, "float32"), on_host)


def _parameters_read(fused: hlo.Computation) -> list[int]:
    """Returns the bytes that a fusion reads of each of its operands."""
    parameters = {}
    users = collections.defaultdict(list)
    for name, op in fused.instructions.items():
        if op.opcode == "parameter":
            parameters[int(op.arguments)] = name
        for operand in set(op.operands):
            users[operand].append(name)
    return [_read(fused, users, parameters[place]) for place in sorted(parameters)]


def _read(within: hlo.Computation, users: dict[str, list[str]], name: str) -> int:
    """Returns the bytes of an array that its users read.

    One that is only sliced is read in part, and one that is updated in place not at all.
    """
    whole = within.instructions[name].bytes
    total = 0
    for key in users.get(name, ()):
        user = within.instructions[key]
        is_first_operand = user.operands[0] == name
        if user.opcode in ("bitcast", "convert") and key in users:
            total += _read(within, users, key) * whole // max(user.bytes, 1)
        elif is_first_operand and user.opcode in _SLICES:
            total += user.bytes
        elif not (is_first_operand and user.opcode in _UPDATES):
            total += whole
    return min(whole, total)


def _written(within: hlo.Computation, name: str) -> int:
    op = within.instructions[name]
    if op.opcode in _VIEWS:
        return sum(_written(within, operand) for operand in op.operands)
    if op.opcode == "copy-start":  # Its result repeats its operand.
        return op.arrays[0].bytes
    if op.opcode in _UPDATES:
        return within.instructions[op.operands[_UPDATES[op.opcode]]].bytes
    if len(op.arrays) > 1 and _LIBRARY.search(op.attribute("custom_call_target")):
        return op.bytes - op.arrays[-1].bytes  # The last is scratch space.
    return op.bytes


def _products(within: hlo.Computation, op: hlo.Instruction) -> tuple[int, str]:
    """Returns the FLOPs of the matmuls and convolutions in `op`, and the type of their operands."""
    if op.is_fusion:
        inner = within.fused(op)
        each = [_products(inner, x) for x in inner.instructions.values()]
        _, dtype_of_largest = max(each)
        return sum(flops for flops, _ in each), dtype_of_largest
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0, ""
    left_arrays, right_arrays = (within.instructions[name].arrays for name in op.operands[:2])
    if not left_arrays:  # A custom call may take a token.
        return 0, ""
    left = left_arrays[0]
    target = op.attribute("custom_call_target")
    if op.attribute("dim_labels"):
        return _convolution(op, left, right_arrays[0]), left.dtype
    if STAND_IN in target:
        return hlo.numbers(op.attribute("backend_config"))[0], left.dtype
    scores = _ATTENTION_SCORES.search(op.attributes)
    if scores:
        matmuls = 5 if "Backward" in target else 2  # Those of cuDNN's attention.
        keys = hlo.numbers(scores["shape"])[-1]
        return matmuls * 2 * left.size * keys, left.dtype
    contracted = _CONTRACTED.search(op.attributes)
    if contracted:
        depth = math.prod(left.shape[axis] for axis in hlo.numbers(contracted["axes"]))
        return 2 * op.arrays[0].size * depth, left.dtype
    return 0, ""


def _convolution(op: hlo.Instruction, left: hlo.Array, right: hlo.Array) -> int:
    """Returns the FLOPs of a convolution, or of one of its gradients."""
    target = op.attribute("custom_call_target")
    # cuDNN's gradients keep the labels of the forward pass, with the arrays in other places.
    weights = right
    output = op.arrays[0]
    if "BackwardInput" in target:
        output = left
    elif "BackwardFilter" in target:
        weights, output = output, weights
    weight_labels = op.attribute("dim_labels").split("_")[1]  # As in b01f_01io->b01f.
    features = weights.shape[weight_labels.index("o")]
    dilation = re.search(r"lhs_dilate=(?P<factors>\S+)", op.attribute("window"))
    spread = math.prod(hlo.numbers(dilation["factors"])) if dilation else 1
    return 2 * output.size * weights.size // (features * spread)
