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
    """The bytes come first, so that `max` picks the one that sends most."""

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
    return _Traffic(sum(x.sent for x in each), sum(x.collectives for x in each))


def _instruction(
    module: hlo.Module, within: hlo.Computation, op: hlo.Instruction, state: hlo.Known
) -> _Traffic:
    kind = op.opcode.removesuffix("-start")
    if kind in SENT:
        return _collective(module, within, op, kind)
    if kind == "ragged-all-to-all":
        raise UnknownTraffic("the size of a ragged all-to-all depends on the data")
    if kind == "while":
        return _loop(module, op, within.integers(op.operands[0], state))
    return max((_computation(module, name, {}) for name in op.alternatives), default=_Traffic())


def _loop(module: hlo.Module, op: hlo.Instruction, start: hlo.Known) -> _Traffic:
    trips, constant = module.trips(op, start)
    test, body = (_computation(module, x, constant) for x in op.called("condition", "body"))
    if trips is None:
        if test.collectives or body.collectives:
            raise UnknownTraffic("some are in a loop whose length is not known in advance")
        return _Traffic()
    tests = trips + 1
    return _Traffic(
        sent=tests * test.sent + trips * body.sent,
        collectives=tests * test.collectives + trips * body.collectives,
    )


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
    devices = len(group(module, op))
    sent = within.operand_bytes(op) * SENT[kind](devices)
    return _Traffic(round(sent), collectives=1)


def group(module: hlo.Module, op: hlo.Instruction) -> list[int]:
    """Returns the first of a collective's `replica_groups`, from any of their three spellings."""
    _, _, text = op.attributes.partition(", replica_groups=")
    listed = re.match(r"\{\{(?P<first>[\d,]+)\}", text)
    if listed:
        return hlo.numbers(listed["first"])
    iota = re.match(r"\[\d+,(?P<size>\d+)\]<=\[(?P<shape>.*?)\](?P<order>T\(.*?\))?", text)
    if iota:
        return _iota_group(int(iota["size"]), hlo.numbers(iota["shape"]), iota["order"])
    mesh = re.match(r"mesh\[(?P<axes>.*?)\].*?\{(?P<spanned>.*?)\}", text)
    if mesh:
        return _mesh_group(mesh["axes"], mesh["spanned"])
    if text and not text.startswith("{}"):
        raise UnknownTraffic(f"their groups have a form that is new to jaxmem, {text[:40]!r}")
    return list(range(module.devices))


def _iota_group(size: int, shape: list[int], order: str | None) -> list[int]:
    """Reads `[2,4]<=[4,2]T(1,0)`: the devices are reshaped, transposed, and cut into groups."""
    devices = np.arange(math.prod(shape)).reshape(shape)
    if order:
        devices = devices.transpose(hlo.numbers(order))
    return list(devices.flat[:size])


def _mesh_group(axes: str, spanned: str) -> list[int]:
    """Reads `mesh['x'=4,'y'=2] {'x'}`. A group may also span part of an axis, as in `'x':(1)2`."""
    sizes = {axis: int(size) for axis, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    names = list(sizes)
    members = [0]
    for axis, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", spanned):
        from_axis_on = names[names.index(axis) :]
        span = math.prod(sizes[name] for name in from_axis_on) // int(before or 1)
        stride = span // int(part or sizes[axis])
        members = [first + offset for first in members for offset in range(0, span, stride)]
    return members
