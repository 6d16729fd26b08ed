"""Hardware to plan for. XLA's GPU and TPU compilers need only a description of it."""

import dataclasses
import re
from collections.abc import Iterable

import jax

from jaxmem.errors import UserError, unknown
from jaxmem.planner import cards, compilers, detect
from jaxmem.runtime import devices
from jaxmem.runtime.compiling import Pool
from jaxmem.runtime.host_share import host_memory

MAX_DEVICES = 4096
_PRESENT = ("local", "cpu")
NAMES = (*_PRESENT, *cards.SHIPPED)


@dataclasses.dataclass(frozen=True)
class Target:
    """A number of JAX devices of one kind.

    Attributes:
        name: One of `NAMES`, or the path of a card file.
        count: For `local`, 0 means all that there are.
        budget: Bytes that replace the capacity of a device.
        price: What one device costs for an hour.
    """

    name: str
    count: int
    budget: int | None = None
    price: float | None = None

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"

    @property
    def present(self) -> bool:
        """Whether the devices exist in this process, as opposed to being described."""
        return self.name in _PRESENT

    @property
    def card(self) -> cards.Card:
        """The facts of one of the devices."""
        if not self.present:
            return cards.load(self.name)
        return detect.card_of(self.devices()[0], len(self.devices()))

    @property
    def kind(self) -> str:
        """What JAX calls such a device."""
        return self.devices()[0].device_kind if self.present else self.card.kind

    @property
    def platform(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        if self.present:
            return jax.default_backend() if self.name == "local" else "cpu"
        return "tpu" if self.name in cards.TPUS else "gpu"

    def devices(self) -> list[jax.Device]:
        """Returns devices that can be compiled for."""
        if self.name in cards.TPUS:
            return compilers.tpus(self.name, self.count)
        if not self.present:
            return compilers.gpus(self.card, self.count)
        on_cpu = self.name == "cpu"
        found = jax.devices("cpu" if on_cpu else None)
        if len(found) < self.count:
            remedy = "set jax_num_cpu_devices" if on_cpu else "name the hardware instead"
            raise UserError(f"{self} asks for more than the {len(found)} devices here: {remedy}.")
        return found[: self.count] if self.count else list(found)

    def capacity(self, mem_fraction: float | None = None) -> int | None:
        """Returns the bytes that a JAX process may use on one device, if that is known."""
        if self.budget:
            return self.budget
        if self.present:
            return capacity_of(self.devices())
        share = devices.mem_fraction(mem_fraction) if self.platform == "gpu" else 1
        return int(self.card.memory_bytes * share)

    def pool(self) -> Pool | None:
        """Returns what a GPU's compiler is to schedule for. Other compilers take no such limit."""
        if self.platform != "gpu":
            return None
        if self.present:
            pool = Pool.of(jax.local_devices()[0])
        else:
            whole = self.card.memory_bytes
            pool = Pool(int(whole * devices.mem_fraction()), whole)
        return pool._replace(size=self.budget) if pool and self.budget else pool


def memory_stat(local: Iterable[jax.Device], name: str) -> int | None:
    """Returns the devices' largest value of a statistic, or None if their allocator keeps none."""
    values = [(device.memory_stats() or {}).get(name, 0) for device in local]
    return max(values) or None


def capacity_of(real: list[jax.Device]) -> int | None:
    """Returns what each of these real devices may use. CPU devices share the host's memory."""
    local = [device for device in real if device.process_index == jax.process_index()]
    platform = local[0].platform
    if platform == "cpu":
        return host_memory() // len(local)
    limit = memory_stat(local[:1], "bytes_limit")
    if limit and platform == "gpu" and devices.pool_grows():  # Its limit is the whole card.
        return int(limit * devices.mem_fraction())
    return limit


def parse(text: str) -> list[Target]:
    """Reads `NAME:COUNT[,COUNT]...`, and checks the card and that its compiler is installed."""
    card_file = re.fullmatch(r"(.*\.toml)(?::(.*))?", text, re.IGNORECASE)
    if card_file:
        name, counts = card_file.groups("")
        cards.load(name)
    else:
        name, _, counts = text.lower().partition(":")
        if name not in NAMES:
            raise unknown("target", name, [*NAMES, "FILE.toml"])
    targets = [Target(name, _count(name, count)) for count in counts.split(",") if count]
    if name not in _PRESENT:
        compilers.require(name)
    return targets or [Target(name, _default_count(name))]


def _default_count(name: str) -> int:
    if name == "local":
        return 0
    return min(cards.slices(name)) if name in cards.TPUS else 1


def valid_counts(name: str) -> list[int]:
    """Returns the usual sizes of a cluster of this hardware."""
    return list(cards.slices(name)) if name in cards.TPUS else [2**i for i in range(13)]


def _count(name: str, text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= MAX_DEVICES:
        raise UserError(f"A device count is from 1 to {MAX_DEVICES}, as in {name}:8, not {text!r}.")
    if name in cards.TPUS and int(text) not in cards.slices(name):
        valid = ", ".join(map(str, cards.slices(name)))
        raise UserError(f"{name} does not come in {text} devices. Valid counts: {valid}.")
    return int(text)
