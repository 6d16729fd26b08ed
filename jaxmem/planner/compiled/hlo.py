"""Reads the text of a compiled program: its instructions, their sizes and its loops' lengths."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_HEADING = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\]")
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "copy": int,
    "bitcast": int,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}
_BRANCHES = "branch_computations", "true_computation", "false_computation"
_LONGEST_LOOP = 100_000

Known = dict[int, int]
"""The integers that are known in a loop's state, by their place in it."""


def numbers(text: str) -> list[int]:
    """Returns the whole numbers in a text, such as `{0,2}` or `3x3`."""
    return [int(digits) for digits in re.findall(r"\d+", text)]


class Array(NamedTuple):
    """One array of a result. Its `dtype` is spelt as in `bf16`."""

    dtype: str
    bits: int
    shape: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line: `%name = shape opcode(arguments), attributes`."""

    shape: str
    opcode: str
    arguments: str
    attributes: str

    @functools.cached_property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @functools.cached_property
    def arrays(self) -> list[Array]:
        found = _ARRAY.findall(self.shape)
        return [Array(dtype, int(bits or 8), numbers(shape)) for dtype, bits, shape in found]

    @property
    def bytes(self) -> int:
        """The size of the result, over all arrays of a tuple and without any padding."""
        return sum(array.bytes for array in self.arrays)

    @property
    def on_host(self) -> bool:
        """Whether the result is in the host's memory, which is XLA's memory space 5."""
        return "S(5)" in self.shape

    def attribute(self, key: str) -> str:
        """Returns the text of an attribute that has no nested braces, or an empty string."""
        match = re.search(rf", {key}=(\{{[^}}]*\}}|[^,]*)", self.attributes)
        return match[1] if match else ""

    def called(self, *keys: str) -> list[str]:
        """Returns the names of the computations in these attributes."""
        return [name for key in keys for name in _NAME.findall(self.attribute(key))]

    @property
    def is_fusion(self) -> bool:
        """Newer compilers start some fusions in the background."""
        return self.opcode in ("fusion", "fusion-start")

    @property
    def alternatives(self) -> list[str]:
        """The computation of a call, a fusion or a start, or the branches of a conditional."""
        if self.opcode.endswith(("-update", "-done")):
            return []
        if self.opcode == "conditional":
            return self.called(*_BRANCHES)
        return self.called("to_apply" if self.opcode == "call" else "calls")


@dataclasses.dataclass
class Computation:
    """Instructions by name. The result is that of `root`, and `others` are those it may call."""

    name: str
    others: dict[str, "Computation"] = dataclasses.field(repr=False, compare=False)
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""

    def operand_bytes(self, op: Instruction) -> int:
        return sum(self.instructions[name].bytes for name in op.operands)

    def fused(self, fusion: Instruction) -> "Computation":
        """Returns the computation that a fusion runs."""
        return self.others[fusion.called("calls")[0]]

    def integer(self, name: str, state: Known) -> int | None:
        """Returns a scalar's value, if it follows from constants and the parameter's `state`."""
        op = self.instructions[name]
        if op.opcode == "constant":
            return int(op.arguments) if re.fullmatch(r"-?\d+", op.arguments) else None
        if op.opcode == "get-tuple-element":
            from_state = self.instructions[op.operands[0]].opcode == "parameter"
            return state.get(int(op.attribute("index"))) if from_state else None
        if not re.match(r"(pred|[su]\d+)\[\]", op.shape):
            return None
        if op.opcode == "parameter":  # Of a fusion, whose operands are its state.
            return state.get(int(op.arguments))
        values: list[Any] = [self.integer(operand, state) for operand in op.operands]
        if None in values:
            return None
        if op.is_fusion:
            inner = self.fused(op)
            return inner.integer(inner.root, dict(enumerate(values)))
        function = _ARITHMETIC.get(op.attribute("direction") or op.opcode)
        return function(*values) if function else None

    def integers(self, name: str, state: Known) -> Known:
        """Returns the entries of a tuple that `integer` can work out."""
        op = self.instructions[name]
        if op.opcode != "tuple":
            return {}
        values = [self.integer(operand, state) for operand in op.operands]
        return {index: value for index, value in enumerate(values) if value is not None}


class Module:
    """The computations of `compiled.as_text()`.

    Attributes:
        computations: By name.
        entry: The one that is the program.
        devices: How many devices run it.
    """

    def __init__(self, text: str) -> None:
        header, *lines = text.splitlines()
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", header)
        self.devices = math.prod(map(int, counts))
        self.computations: dict[str, Computation] = {}
        for line in lines:
            heading = _HEADING.match(line)
            if heading:
                current = Computation(heading["name"], self.computations)
                self.computations[current.name] = current
                if heading["entry"]:
                    self.entry = current
                continue
            instruction = _INSTRUCTION.match(line)
            if instruction:
                root, name, shape, opcode, arguments, attributes = instruction.groups("")
                current.instructions[name] = Instruction(shape, opcode, arguments, attributes)
                if root:
                    current.root = name

    def trips(self, loop: Instruction, start: Known) -> tuple[int | None, Known]:
        """Returns how often a `while` runs, or None, and the part of `start` that never changes.

        The CPU and GPU compilers write the count down, except for a loop that they pipeline. Then,
        as for a TPU, the loop's counter is run here.
        """
        written = re.search(r'"known_trip_count":\{(?:"n":"(?P<count>\d+)")?', loop.attributes)
        if written:
            return int(written["count"] or 0), {}
        condition, body = (self.computations[name] for name in loop.called("condition", "body"))
        state = constant = start
        for trips in range(_LONGEST_LOOP):
            again = condition.integer(condition.root, state)
            if again is None:
                break
            if not again:
                return trips, constant
            state = body.integers(body.root, state)
            constant = dict(constant.items() & state.items())
        return None, {}
