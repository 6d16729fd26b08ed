"""The facts of a device: from `cards.toml`, or from a user's file of the same form."""

import dataclasses
import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import UserError, unknown

SHIPPED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
GPUS = tuple(name for name in SHIPPED if not name.startswith("tpu-"))
TPUS = tuple(name for name in SHIPPED if name not in GPUS)
DTYPES = ("float32", "bfloat16", "float16")

_REMARKS = ("source", "unconfirmed")
_FACTS = [key for key in SHIPPED["h100"] if key not in _REMARKS]  # All that a GPU needs.
_COUNTS = {"devices_per_host": 1, "cores": 1, "shared_kib": 48}  # With the least of each.
_CAPABILITIES = (6.0, 6.1, 7.0, 7.5, 8.0, 8.6, 8.7, 8.9, 9.0, 10.0, 10.3, 12.0, 12.1)


class Chip(NamedTuple):
    """What XLA's GPU compiler and the time model must know besides the memory."""

    capability: tuple[int, ...]
    cores: int
    shared_kib: int
    l2_mib: float
    ghz: float

    @property
    def hertz(self) -> float:
        return self.ghz * 1e9


@dataclasses.dataclass(frozen=True)
class Card:
    """One device. Bandwidths are peak bytes a second, for one device and in one direction.

    Attributes:
        name: The name of the target, or the path of the file.
        kind: What JAX calls such a device.
        platform: "cpu", "gpu" or "tpu".
        memory_bytes: All of its memory, of which JAX may take only a share.
        flops: By the name of a dtype, the peak dense FLOP/s of a matmul as JAX runs it there.
        bandwidth: Of its own memory, reads and writes together.
        link_bandwidth: To the other devices of its host.
        network_bandwidth: To other hosts: this device's share of the host's network.
        host_bandwidth: To the host's memory.
        devices_per_host: How many share a host.
        chip: For a GPU that can be compiled for in its absence.
        slices: For a TPU, the shapes that it comes in.
    """

    name: str
    kind: str
    platform: str
    memory_bytes: int
    flops: Mapping[str, float]
    bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    host_bandwidth: float
    devices_per_host: int
    chip: Chip | None = None
    slices: tuple[str, ...] = ()

    @property
    def has_nvlink(self) -> bool:
        """Whether devices reach each other faster than they reach the host, so not over PCIe."""
        return self.link_bandwidth > self.host_bandwidth

    def caveats(self, dtype: str) -> list[str]:
        """Returns what to know before training in this dtype."""
        if dtype == "bfloat16" and self.chip and self.chip.capability < (8, 0):
            return [
                f"A {self.kind} has no bfloat16 units, so its matmuls run at float32's speed. "
                "--config.dtype=float16 uses its tensor cores."
            ]
        return []


def load(name: str) -> Card:
    """Returns a shipped card, or the GPU that the file of this name describes."""
    if name in SHIPPED:
        return _card(name, _with_base(SHIPPED[name]))
    try:
        facts = tomllib.loads(Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the card file {name}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"The card file {name} is not TOML: {error}.") from None
    try:
        for key, value in facts.items():
            _check(key, value)
    except UserError as error:
        raise UserError(f"In the card file {name}: {error}") from None
    facts = _with_base(facts)
    missing = [key for key in _FACTS if key not in facts]
    if missing:
        raise UserError(
            f"The card file {name} lacks {', '.join(missing)}. "
            'Add them, or take them from a similar card, as in base = "l40s".'
        )
    return _card(name, facts)


def slices(name: str) -> dict[int, str]:
    """Returns the shapes that a TPU comes in, such as "2x4", by their number of devices."""
    return {math.prod(map(int, shape.split("x"))): shape for shape in load(name).slices}


def _with_base(facts: dict[str, Any]) -> dict[str, Any]:
    """Adds what the facts leave out, from the shipped card that they name as `base`."""
    if "base" not in facts:
        return facts
    return _with_base(SHIPPED[facts["base"]]) | facts


def _check(key: str, value: Any) -> None:
    keys = ["base", *_FACTS, *_REMARKS]
    if key not in keys:
        raise unknown("key", key, keys)
    if key in ("base", "capability"):
        valid = GPUS if key == "base" else tuple(map(str, _CAPABILITIES))
        if str(value) not in valid:
            raise unknown(key, value, valid)
    elif key == "kind":
        if not (isinstance(value, str) and value and value.isprintable()):
            raise UserError(f'kind must be a name in quotes, such as "NVIDIA A40", not {value!r}.')
    elif key in _COUNTS:
        _check_number(key, value, "whole number", (int,), least=_COUNTS[key])
    elif key in _FACTS:
        _check_number(key, value, "number", (int, float), least=0.001)


def _check_number(key: str, value: Any, what: str, types: tuple[type, ...], least: float) -> None:
    if type(value) not in types or not least <= value <= 10**6:
        raise UserError(f"{key} must be a {what} from {least} to 1,000,000, not {value!r}.")


def _card(name: str, facts: dict[str, Any]) -> Card:
    chip = None
    if "slices" not in facts:
        chip = Chip(
            capability=tuple(map(int, str(facts["capability"]).split("."))),
            cores=facts["cores"],
            shared_kib=facts["shared_kib"],
            l2_mib=facts["l2_mib"],
            ghz=facts["ghz"],
        )
    return Card(
        name=name,
        kind=facts["kind"],
        platform="gpu" if chip else "tpu",
        memory_bytes=int(facts["memory_mib"] * 2**20),
        flops={dtype: facts[f"{dtype}_tflops"] * 1e12 for dtype in DTYPES},
        bandwidth=facts["memory_gb_per_second"] * 1e9,
        link_bandwidth=facts["link_gb_per_second"] * 1e9,
        network_bandwidth=facts["network_gb_per_second"] * 1e9,
        host_bandwidth=facts["host_gb_per_second"] * 1e9,
        devices_per_host=facts["devices_per_host"],
        chip=chip,
        slices=tuple(facts.get("slices", ())),
    )
