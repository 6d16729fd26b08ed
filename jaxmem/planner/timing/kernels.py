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


def kernel(module: hlo.Module, within: hlo.Computation, name: str) -> Kernel:
    """Returns the work of an instruction, which may be a fusion of many."""
    op = within.instructions[name]
    inner = module.computations[op.called("calls")[0]] if op.is_fusion else None
    if inner:
        parameters = {
            int(x.arguments): key
            for key, x in inner.instructions.items()
            if x.opcode == "parameter"
        }
        users = collections.defaultdict(list)
        for key, user in inner.instructions.items():
            for operand in set(user.operands):
                users[operand].append(key)
        reads = [_read(inner, users, parameters[i]) for i in range(len(op.operands))]
        written = _written(inner, inner.root)
    else:
        reads = [_read(within, {operand: [name]}, operand) for operand in op.operands]
        written = _written(within, name)
    sizes = dict(zip(op.operands, reads, strict=True)) | {name: written}
    on_host = sum(size for key, size in sizes.items() if within.instructions[key].on_host)
    flops, dtype = _products(module, within, op)
    moved = sum(sizes.values()) - on_host
    return Kernel(moved, flops, _DTYPES.get(dtype, "float32"), on_host)


def _read(within: hlo.Computation, users: dict[str, list[str]], name: str) -> int:
    """An array that is only sliced is read in part, and one that is updated in place not at all."""
    whole, total = within.instructions[name].bytes, 0
    for key in users.get(name, ()):
        user = within.instructions[key]
        first = user.operands[0] == name
        if user.opcode in ("bitcast", "convert") and key in users:
            total += _read(within, users, key) * whole // max(user.bytes, 1)
        elif first and user.opcode in _SLICES:
            total += user.bytes
        elif not (first and user.opcode in _UPDATES):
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
    if op.arrays[1:] and _LIBRARY.search(op.attribute("custom_call_target")):
        return op.bytes - op.arrays[-1].bytes  # The last is scratch space.
    return op.bytes


def _products(module: hlo.Module, within: hlo.Computation, op: hlo.Instruction) -> tuple[int, str]:
    """Returns the FLOPs of the matmuls and convolutions in `op`, and the type of their operands."""
    if op.is_fusion:
        inner = module.computations[op.called("calls")[0]]
        each = [_products(module, inner, x) for x in inner.instructions.values()]
        return sum(flops for flops, _ in each), max(each)[1]
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0, ""
    left, right = (within.instructions[name].arrays for name in op.operands[:2])
    if op.attribute("dim_labels"):
        return _convolution(op, left[0], right[0]), left[0].dtype
    if STAND_IN in op.attribute("custom_call_target"):
        return hlo.numbers(op.attribute("backend_config"))[0], left[0].dtype
    if scores := re.search(r'intermediate_tensor_shape":.*?"dimensions":\[(.*?)\]', op.attributes):
        # cuDNN's attention is two matmuls forwards, and five backwards.
        matmuls = 5 if "Backward" in op.attribute("custom_call_target") else 2
        return matmuls * 2 * left[0].size * hlo.numbers(scores[1])[-1], left[0].dtype
    if axes := re.search(r'lhs_contracting_dim\w+(?:=\{|":\[)([^]}]*)', op.attributes):
        depth = math.prod(left[0].shape[axis] for axis in hlo.numbers(axes[1]))
        return 2 * op.arrays[0].size * depth, left[0].dtype
    return 0, ""


def _convolution(op: hlo.Instruction, left: hlo.Array, right: hlo.Array) -> int:
    """cuDNN's gradients keep the labels of the forward pass, with the arrays in other places."""
    weights, output, target = right, op.arrays[0], op.attribute("custom_call_target")
    if "BackwardInput" in target:
        output = left
    elif "BackwardFilter" in target:
        weights, output = output, right
    features = weights.shape[op.attribute("dim_labels").split("_")[1].index("o")]
    holes = re.search(r"lhs_dilate=(\S+)", op.attribute("window"))
    spread = math.prod(hlo.numbers(holes[1])) if holes else 1
    return 2 * output.size * weights.size // (features * spread)
