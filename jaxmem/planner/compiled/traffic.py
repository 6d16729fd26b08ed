"""Counts the collectives of a compiled program, and the bytes that they send."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmem.planner.compiled import hlo

SENT: dict[str, Callable[[int], float]] = {  # For each byte of the operands, among n devices.
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: 1,
}


class UnknownTraffic(ValueError):
    """The program's text does not say how much it sends."""


class _Traffic(NamedTuple):
    sent: int = 0
    collectives: int = 0


def collectives(module: hlo.Module) -> tuple[int, int]:
    """Returns how many collectives one device runs in a call, and the bytes that it sends.

    The bytes are those of the ring algorithms. Where n devices take part and the whole array
    (gathered, or not yet scattered) has S bytes, an all-gather or a reduce-scatter sends
    S(n − 1)/n, and an all-reduce, which is one of each, twice that. An all-to-all sends
    (n − 1)/n of its operand, and a permute all of it. So a gather costs what its n − 1 permutes
    would. Collectives that the compiler has combined count as one. Of a conditional, the branch
    that sends most counts.

    Raises:
        UnknownTraffic: If, say, a collective is in a loop whose length depends on the data.
    """
    total = _computation(module, module.entry.name, {})
    return total.collectives, total.sent


def _computation(module: hlo.Module, name: str, state: hlo.Known) -> _Traffic:
    within = module.computations[name]
    each = [_instruction(module, within, op, state) for op in within.instructions.values()]
    return _Traffic(*map(sum, zip(*each, strict=True)))


def _instruction(
    module: hlo.Module, within: hlo.Computation, op: hlo.Instruction, state: hlo.Known
) -> _Traffic:
    kind = op.opcode.removesuffix("-start")
    if kind in SENT:
        return _collective(module, within, op, kind)
    if kind == "ragged-all-to-all":
        raise UnknownTraffic("the size of a ragged all-to-all depends on the data")
    if kind == "while":
        trips, constant = module.trips(op, within.integers(op.operands[0], state))
        test, body = (_computation(module, x, constant) for x in op.called("condition", "body"))
        if trips is None and (test.collectives or body.collectives):
            raise UnknownTraffic("some are in a loop whose length is not known in advance")
        return _Traffic(*(a + (trips or 0) * (a + b) for a, b in zip(test, body, strict=True)))
    return max((_computation(module, name, {}) for name in op.alternatives), default=_Traffic())


def _collective(
    module: hlo.Module, within: hlo.Computation, op: hlo.Instruction, kind: str
) -> _Traffic:
    # A TPU repeats a collective in each fusion that overlaps with it, from its start to its end.
    root = within.instructions[within.root]
    repeated = root.opcode != "custom-call" or "AsyncCollectiveStart" not in root.attributes
    if "chain_id=" in op.attribute("frontend_attributes") and repeated:
        return _Traffic()
    if within.name.startswith("all-reduce-scatter"):  # A TPU's fusion of all-reduce and slice.
        kind = "reduce-scatter"
    return _Traffic(round(within.operand_bytes(op) * SENT[kind](len(group(module, op)))), 1)


def group(module: hlo.Module, op: hlo.Instruction) -> list[int]:
    """Returns the first of a collective's `replica_groups`, from any of their three spellings."""
    text = op.attributes.partition(", replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", text):
        return hlo.numbers(listed[1])
    if iota := re.match(r"\[\d+,(\d+)\]<=\[(.*?)\](T\(.*?\))?", text):
        shape = hlo.numbers(iota[2])
        ids = np.arange(math.prod(shape)).reshape(shape)
        return list((ids.transpose(hlo.numbers(iota[3])) if iota[3] else ids).flat[: int(iota[1])])
    if mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", text):
        sizes = {axis: int(size) for axis, size in re.findall(r"'([^']*)'=(\d+)", mesh[1])}
        members = [0]
        for axis, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", mesh[2]):
            size = int(part or sizes[axis])  # An axis is 'x', and a part of one is 'x':(1)2.
            span = math.prod([*sizes.values()][[*sizes].index(axis) :]) // int(before or 1)
            members = [first + i for first in members for i in range(0, span, span // size)]
        return members
    if text and not text.startswith("{}"):
        raise UnknownTraffic(f"their groups have a form that is new to jaxmem, {text[:40]!r}")
    return list(range(module.devices))
