"""Plays a compiled program's schedule through, to predict how long it takes."""

import collections
import dataclasses

from jaxmem.planner.cards import DTYPES, Card
from jaxmem.planner.compiled import hlo, traffic
from jaxmem.planner.timing import rates
from jaxmem.planner.timing.kernels import kernel

TIME_PARTS = ("matmuls", "memory_bound", "launches", "communication", "host_transfer")
_BACKGROUND = ("communication", "host_transfer")
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "add-dependency", "opt-barrier"),
}

Tally = collections.defaultdict[str, float]
"""Seconds under the names of `TIME_PARTS`, and FLOPs under the name of their dtype.

Besides, `moved` is the bytes that kernels read and write, and `unsure` is the seconds of loops
whose length depends on the data, which are in the parts for one turn each.
"""


def play(module: hlo.Module, card: Card, shares: rates.Shares = rates.FITTED) -> Tally:
    """Returns the tally of one call of a GPU's or a CPU's program, on one of its devices."""
    return _Player(module, card, shares).computation(module.entry.name, {})


def feed(tally: Tally, card: Card, size: int, *, ahead: bool) -> None:
    """Adds the wait for a device's arrays. Those sent ahead travel during the call before."""
    travel = rates.transfer_seconds(card, size)
    tally["host_transfer"] += max(0, travel - ahead * seconds(tally))


def peak_flops(tally: Tally, card: Card) -> float:
    """Returns the card's FLOP/s in the fastest dtype that the program multiplies in."""
    return max((card.flops[x] for x in DTYPES if tally[x]), default=card.flops["float32"])


def seconds(tally: Tally) -> float:
    """Returns the sum of the parts."""
    return sum(tally[part] for part in TIME_PARTS)


def _tally(**amounts: float) -> Tally:
    return collections.defaultdict(float, amounts)


def add(total: Tally, more: Tally, times: int = 1) -> None:
    """Adds `more` to `total`."""
    for key, amount in more.items():
        total[key] += times * amount


@dataclasses.dataclass(frozen=True)
class _Player:
    module: hlo.Module
    card: Card
    shares: rates.Shares

    def computation(self, name: str, state: hlo.Known) -> Tally:
        """Kernels run in the order of the text, one at a time.

        A collective or a transfer runs beside them from its `-start`, after any earlier one on its
        link. It is charged only for what is left of it at its `-done`.
        """
        within, total = self.module.computations[name], _tally()
        ends: dict[str, tuple[str, float]] = {}
        busy_until = dict.fromkeys(_BACKGROUND, 0.0)
        for key, op in within.instructions.items():
            if op.opcode.endswith(("-update", "-done")):
                if op.operands[0] in ends:
                    part, end = ends[op.operands[0]]
                    total[part] += max(0, end - seconds(total))
            elif op.opcode not in _FREE:
                cost = self.instruction(within, key, state)
                if op.opcode.endswith("-start") and '"is_sync":true' not in op.attributes:
                    for part in filter(cost.get, _BACKGROUND):
                        busy_until[part] = max(busy_until[part], seconds(total)) + cost.pop(part)
                        ends[key] = part, busy_until[part]
                add(total, cost)
        for part, end in busy_until.items():
            total[part] += max(0, end - seconds(total))
        return total

    def instruction(self, within: hlo.Computation, name: str, state: hlo.Known) -> Tally:
        op = within.instructions[name]
        if (kind := op.opcode.removesuffix("-start")) in traffic.SENT:
            return _tally(communication=self.collective(within, op, kind))
        if kind == "while":
            return self.loop(op, within.integers(op.operands[0], state))
        if not op.is_fusion and op.alternatives:
            return max((self.computation(x, {}) for x in op.alternatives), key=seconds)
        moved, flops, dtype, transferred = kernel(self.module, within, name)
        if transferred:
            time = rates.transfer_seconds(self.card, transferred)
            return _tally(host_transfer=time, launches=rates.LAUNCH_SECONDS, moved=moved)
        time = rates.kernel_seconds(self.card, moved, flops, dtype, self.shares)
        cost = _tally(launches=rates.LAUNCH_SECONDS, moved=moved, **{dtype: flops})
        cost["matmuls" if flops else "memory_bound"] = time - rates.LAUNCH_SECONDS
        return cost

    def loop(self, op: hlo.Instruction, start: hlo.Known) -> Tally:
        trips, constant = self.module.trips(op, start)
        total = _tally()
        for name in op.called("condition", "body"):
            add(total, self.computation(name, constant), 1 if trips is None else trips)
        if trips is None:
            total["unsure"] = seconds(total)
        return total

    def collective(self, within: hlo.Computation, op: hlo.Instruction, kind: str) -> float:
        per_host = self.card.devices_per_host
        if kind == "collective-permute":  # It ends with its slowest pair.
            pairs = op.attributes.partition("source_target_pairs=")[2].partition("}}")[0]
            places = [device // per_host for device in hlo.numbers(pairs)]
            devices, hosts = 2, 1 + (places[::2] != places[1::2])
        else:
            group = traffic.group(self.module, op)
            devices, hosts = len(group), len({device // per_host for device in group})
        size = within.operand_bytes(op)
        return rates.collective_seconds(self.card, kind, size, devices, hosts, self.shares)
