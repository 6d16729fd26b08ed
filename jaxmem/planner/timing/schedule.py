"""Plays a compiled program's schedule through, to predict how long it takes."""

import collections
import dataclasses

from jaxmem.planner.breakdown import device_bytes
from jaxmem.planner.cards import DTYPES, Card
from jaxmem.planner.compiled import hlo, traffic
from jaxmem.planner.timing import kernel_time, rates
from jaxmem.planner.timing.kernels import kernel
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program

TIME_PARTS = ("matmuls", "memory_bound", "launches", "communication", "host_transfer")
_BACKGROUND = ("communication", "host_transfer")
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
}

Tally = collections.defaultdict[str, float]
"""Seconds under the names of `TIME_PARTS`, and FLOPs under the name of their dtype.

Besides, `moved` is the bytes that kernels read and write, and `unsure` is the seconds of loops
whose length depends on the data, which the parts count as running once.
"""


def new_tally(**amounts: float) -> Tally:
    return collections.defaultdict(float, amounts)


def play(module: hlo.Module, card: Card) -> Tally:
    """Returns the tally of one call of a GPU's or a CPU's program, on one of its devices."""
    return _Player(module, card).computation(module.entry.name, {})


def feed(tally: Tally, card: Card, size: int, *, ahead: bool) -> None:
    """Adds the wait for `size` bytes from the host. Those sent ahead travel in the call before."""
    wait = rates.transfer_seconds(card, size)
    if ahead:
        wait = max(0, wait - seconds(tally))
    tally["host_transfer"] += wait


def add_waiting(call: Tally, step: Step, program: Program, card: Card) -> None:
    """Adds how long one call of a step's program waits for its inputs and its offloaded moments.

    A chunk's two ways are charged one after the other, although a link may carry both at once.
    """
    feed(call, card, device_bytes(program.inputs), ahead=step.config.prefetch_to_device > 0)
    feed(call, card, 2 * device_bytes(program.moments), ahead=True)


def peak_flops(tally: Tally, card: Card) -> float:
    """Returns the card's FLOP/s in the fastest dtype that the program multiplies in."""
    return max((card.flops[x] for x in DTYPES if tally[x]), default=card.flops["float32"])


def seconds(tally: Tally) -> float:
    """Returns the sum of the parts."""
    return sum(tally[part] for part in TIME_PARTS)


def add(total: Tally, more: Tally, times: int = 1) -> None:
    """Adds `more` to `total`."""
    for key, amount in more.items():
        total[key] += times * amount


def _wait_until(end: float, total: Tally, part: str) -> None:
    total[part] += max(0, end - seconds(total))


@dataclasses.dataclass(frozen=True)
class _Player:
    module: hlo.Module
    card: Card

    def computation(self, name: str, state: hlo.Known) -> Tally:
        """Returns the tally of a computation, whose kernels run one at a time in the text's order.

        A collective or a transfer runs beside them from its `-start`, after any earlier one on its
        link. It is charged only for what is left of it at its `-done`, or for the cores that a
        collective takes if that is more.
        """
        within = self.module.computations[name]
        total = new_tally()
        ends: dict[str, tuple[str, float]] = {}  # By a start's name, its part and when it ends.
        busy_until = dict.fromkeys(_BACKGROUND, 0.0)
        for key, op in within.instructions.items():
            if op.opcode in _FREE:
                continue
            if op.opcode.endswith(("-update", "-done")):
                start = op.operands[0]
                if start in ends:
                    part, end = ends[start]
                    _wait_until(end, total, part)
                continue
            cost = self.instruction(within, key, state)
            if op.opcode.endswith("-start") and '"is_sync":true' not in op.attributes:
                for part in _BACKGROUND:
                    if cost.get(part):
                        busy_until[part] = max(busy_until[part], seconds(total)) + cost[part]
                        ends[key] = part, busy_until[part]
                        cost[part] *= rates.cores_taken(self.card) if part == "communication" else 0
            add(total, cost)
        for part, end in busy_until.items():
            _wait_until(end, total, part)
        return total

    def instruction(self, within: hlo.Computation, name: str, state: hlo.Known) -> Tally:
        op = within.instructions[name]
        kind = op.opcode.removesuffix("-start")
        if kind in traffic.SENT:
            return new_tally(communication=self.collective(within, op, kind))
        if kind == "while":
            return self.loop(op, within.integers(op.operands[0], state))
        if not op.is_fusion and op.alternatives:
            return max((self.computation(x, {}) for x in op.alternatives), key=seconds)
        work = kernel(within, name)
        launch = kernel_time.launch_seconds(self.card)
        cost = new_tally(launches=launch, moved=work.moved)
        if work.transferred:
            cost["host_transfer"] = rates.transfer_seconds(self.card, work.transferred)
            return cost
        cost[work.dtype] = work.flops
        cost["matmuls" if work.flops else "memory_bound"] = (
            kernel_time.seconds(self.card, work) - launch
        )
        return cost

    def loop(self, op: hlo.Instruction, start: hlo.Known) -> Tally:
        trips, constant = self.module.trips(op, start)
        total = new_tally()
        for name in op.called("condition", "body"):
            add(total, self.computation(name, constant), 1 if trips is None else trips)
        if trips is None:
            total["unsure"] = seconds(total)
        return total

    def collective(self, within: hlo.Computation, op: hlo.Instruction, kind: str) -> float:
        per_host = self.card.devices_per_host
        if kind == "collective-permute":  # It ends with its slowest pair.
            pairs = _pairs(op)
            crosses = any(source // per_host != target // per_host for source, target in pairs)
            hosts = 2 if crosses else 1
            devices = min(len(pairs), hosts * per_host)
        else:
            group = traffic.group(self.module, op)
            devices = len(group)
            hosts = len({device // per_host for device in group})
        return rates.collective_seconds(self.card, kind, within.operand_bytes(op), devices, hosts)


def _pairs(permute: hlo.Instruction) -> list[tuple[int, int]]:
    """Returns each sender with its receiver."""
    _, _, rest = permute.attributes.partition("source_target_pairs=")
    text, _, _ = rest.partition("}}")
    devices = hlo.numbers(text)
    return list(zip(devices[::2], devices[1::2], strict=True))
