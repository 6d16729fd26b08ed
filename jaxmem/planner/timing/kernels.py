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
_ADDRESSING = ("bitcast", "reshape", "transpose", "copy", "slice", "dynamic-slice")


class Matmul(NamedTuple):
    """`batch` products of a (rows, depth) matrix with a (depth, columns) one."""

    batch: float
    rows: float
    columns: float
    depth: float

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.rows * self.columns * self.depth


class Attention(NamedTuple):
    """A fused attention. `heads` counts those of all examples. Backwards, `matmuls` is 5."""

    heads: float
    queries: float
    keys: float
    width: float
    matmuls: int = 2

    @property
    def flops(self) -> float:
        return 2 * self.matmuls * self.heads * self.queries * self.keys * self.width


class Kernel(NamedTuple):
    """The work of one launch.

    Attributes:
        moved: Bytes read from and written to the device's memory.
        flops: In matmuls and convolutions.
        dtype: Of the operands that are multiplied.
        transferred: Bytes read from and written to the host's memory.
        shape: Of what it multiplies, if anything.
        computed: The bytes of a fused matmul's operands that the kernel must first compute.
    """

    moved: float
    flops: float = 0
    dtype: str = "float32"
    transferred: float = 0
    shape: Matmul | Attention | None = None
    computed: float = 0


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
    moved = sum(sizes.values()) - on_host
    return _arithmetic(within, op)._replace(moved=moved, transferred=on_host)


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


def _arithmetic(within: hlo.Computation, op: hlo.Instruction) -> Kernel:
    """Returns what `op` multiplies. A fusion has the shape and the dtype of its largest product."""
    if op.is_fusion:
        inner = within.fused(op)
        each = [_arithmetic(inner, x) for x in inner.instructions.values()]
        largest = max(each, key=lambda x: x.flops)
        return largest._replace(
            flops=sum(x.flops for x in each), computed=_computed_operands(inner)
        )
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return Kernel(0)
    left, right = (within.instructions[name].arrays for name in op.operands[:2])
    if not left or not right:  # A custom call may take a token.
        return Kernel(0)
    shape = _shape(op, left[0], right[0])
    if shape is None:
        return Kernel(0)
    return Kernel(0, round(shape.flops), _DTYPES.get(left[0].dtype, "float32"), shape=shape)


def _computed_operands(fused: hlo.Computation) -> int:
    """Returns the bytes of the operands of a fusion's matmuls that it does not merely load."""
    dots = [op for op in fused.instructions.values() if op.opcode == "dot"]
    operands = [fused.instructions[name] for dot in dots for name in dot.operands]
    return sum(op.bytes for op in operands if not _is_loaded(fused, op))


def _is_loaded(fused: hlo.Computation, op: hlo.Instruction) -> bool:
    if op.opcode in _ADDRESSING:
        return _is_loaded(fused, fused.instructions[op.operands[0]])
    return op.opcode == "parameter"


def _shape(op: hlo.Instruction, left: hlo.Array, right: hlo.Array) -> Matmul | Attention | None:
    """Returns the shape of a matmul, a convolution or an attention, from its first two operands."""
    if not (left.size and right.size):
        return None
    if op.attribute("dim_labels"):
        return _convolution(op, left, right)
    if STAND_IN in op.attribute("custom_call_target"):
        *batch, queries, heads, width = left.shape
        keys = right.shape[-3]
        flops = hlo.numbers(op.attribute("backend_config"))[0]
        matmuls = flops // (2 * left.size * keys)
        return Attention(math.prod(batch) * heads, queries, keys, width, matmuls)
    scores = _ATTENTION_SCORES.search(op.attributes)
    if scores:
        *heads_axes, queries, keys = hlo.numbers(scores["shape"])
        heads = math.prod(heads_axes)
        matmuls = 5 if "Backward" in op.attribute("custom_call_target") else 2
        return Attention(heads, queries, keys, left.size // (heads * queries), matmuls)
    contracted = _CONTRACTED.search(op.attributes)
    if contracted:
        depth = math.prod(left.shape[axis] for axis in hlo.numbers(contracted["axes"]))
        results = op.arrays[0].size
        rows, columns = (results * depth / other.size for other in (right, left))
        return Matmul(results / (rows * columns), rows, columns, depth)
    return None


def _convolution(op: hlo.Instruction, left: hlo.Array, right: hlo.Array) -> Matmul:
    """Returns a convolution, or one of its gradients, as the matmul that does the same sums."""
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
    pixels = output.size / features
    window = weights.size / (features * spread)
    if "BackwardFilter" in target:
        return Matmul(1, window, features, depth=pixels)
    return Matmul(1, pixels, features, depth=window)
