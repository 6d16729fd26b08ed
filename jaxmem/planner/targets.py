"""Hardware to plan for. XLA's GPU and TPU compilers need only a description of it."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.experimental import topologies

from jaxmem.errors import UserError, unknown
from jaxmem.planner import cards, detect
from jaxmem.runtime import devices

MAX_DEVICES = 4096
NAMES = ("local", "cpu", *cards.SHIPPED)
_THREADS_PER_CORE: dict[tuple[int, ...], int] = {(7, 5): 1024}
_THREADS_PER_CORE |= dict.fromkeys([(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)], 1536)
_GPU_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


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
        return self.name in ("local", "cpu")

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
        """Is "cpu", "gpu" or "tpu"."""
        if self.present:
            return jax.default_backend() if self.name == "local" else "cpu"
        return "tpu" if self.name in cards.TPUS else "gpu"

    def devices(self) -> list[Any]:
        """Returns devices that can be compiled for."""
        if not self.present:
            on_tpu = self.platform == "tpu"
            return _tpus(self.name, self.count) if on_tpu else _gpus(self.card, self.count)
        found = jax.devices("cpu" if self.name == "cpu" else None)
        if len(found) < self.count:
            remedy = (
                "set jax_num_cpu_devices" if self.name == "cpu" else "name the hardware instead"
            )
            raise UserError(f"{self} asks for more than the {len(found)} devices here: {remedy}.")
        return found[: self.count or None]

    def capacity(self, mem_fraction: float | None = None) -> int | None:
        """Returns the bytes that a JAX process may use on one device, if that is known."""
        if self.budget or self.present:
            return self.budget or capacity_of(self.devices())
        share = devices.mem_fraction(mem_fraction) if self.platform == "gpu" else 1
        return int(self.card.memory_bytes * share)


def memory_stat(local: Iterable[Any], name: str) -> int | None:
    """Returns the largest of a statistic. Some backends and allocators keep few, or none."""
    return max((device.memory_stats() or {}).get(name, 0) for device in local) or None


def capacity_of(real: list[Any]) -> int | None:
    """Returns what each of these real devices may use. CPU devices share the host's memory."""
    local = [device for device in real if device.process_index == jax.process_index()]
    if local[0].platform != "cpu":
        limit = memory_stat(local[:1], "bytes_limit")
        whole_card = local[0].platform == "gpu" and devices.pool_grows()
        return int(limit * devices.mem_fraction()) if limit and whole_card else limit
    return host_memory() // len(local)


def host_memory() -> int:
    """Returns this machine's memory, or its container's."""
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdecimal():
        total = min(total, int(text))
    return total


def parse(text: str) -> list[Target]:
    """Reads `NAME:COUNT[,COUNT]...`, and checks the card and that its compiler is installed."""
    if file := re.fullmatch(r"(.*\.toml)(?::(.*))?", text, re.IGNORECASE):
        name, counts = file.groups("")
        cards.load(name)
    else:
        name, _, counts = text.lower().partition(":")
        if name not in NAMES:
            raise unknown("target", name, [*NAMES, "FILE.toml"])
    default = 0 if name == "local" else min(_slices(name)) if name in cards.TPUS else 1
    targets = [Target(name, _count(name, c)) for c in counts.split(",") if counts]
    _require_compiler(name)
    return targets or [Target(name, default)]


def valid_counts(name: str) -> list[int]:
    """Returns the usual sizes of a cluster of this hardware."""
    return list(_slices(name)) if name in cards.TPUS else [2**i for i in range(13)]


def _count(name: str, text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= MAX_DEVICES:
        raise UserError(f"A device count is from 1 to {MAX_DEVICES}, as in {name}:8, not {text!r}.")
    if name in cards.TPUS and int(text) not in _slices(name):
        valid = ", ".join(map(str, _slices(name)))
        raise UserError(f"{name} does not come in {text} devices. Valid counts: {valid}.")
    return int(text)


def _slices(name: str) -> dict[int, str]:
    return {math.prod(map(int, shape.split("x"))): shape for shape in cards.load(name).slices}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def compiler_versions() -> dict[str, str | None]:
    """Returns the versions of everything that decides what a compile gives."""
    packages = "jax", "jaxlib", *_GPU_PLUGINS, "libtpu", "flax", "optax"
    return {package: _version(package) for package in packages}


def _require_compiler(name: str) -> None:
    jaxlib = _version("jaxlib")
    if name in cards.TPUS and not _version("libtpu"):
        extra, packages = "plan-tpu", f'"jax[tpu]=={_version("jax")}"'
    elif name not in ("local", "cpu", *cards.TPUS) and jaxlib not in map(_version, _GPU_PLUGINS):
        extra, packages = "plan-gpu", f"jax-cuda12-plugin=={jaxlib} nvidia-cuda-nvcc-cu12"
    else:
        return
    raise UserError(
        f'Planning for {name} needs its compiler. In the checkout run: pip install ".[{extra}]" '
        f"(anywhere else: pip install {packages})"
    )


def _gpus(card: cards.Card, count: int) -> list[Any]:
    assert card.chip
    capability, cores, shared_kib, l2_mib, ghz = card.chip
    major, minor = capability
    # A stream_executor.GpuTargetConfigProto, in protobuf's text format.
    description = f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {cores} fpus_per_core: {64 if capability <= (8, 0) else 128}
          clock_rate_ghz: {ghz} memory_bandwidth: {round(card.bandwidth)}
          device_memory_size: {card.memory_bytes} l2_cache_size: {round(l2_mib * 2**20)}
          shared_memory_per_core: {shared_kib << 10} shared_memory_per_block: {48 << 10}
          shared_memory_per_block_optin: {(shared_kib - (major >= 8)) << 10}
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {_THREADS_PER_CORE.get(capability, 2048)}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          runtime_version: "12.9.0" driver_version: "12.9.0" dnn_version: "9.10.0"
        }}
        platform_name: "CUDA" device_description_str: {json.dumps(card.kind, ensure_ascii=False)}
        dnn_version_info {{ major: 9 minor: 10 }}
    """
    hosts = f"1x{-(-count // card.devices_per_host)}x{min(count, card.devices_per_host)}"
    return _described(description, hosts)[:count]


@functools.cache
def _described(description: str, hosts: str) -> list[Any]:
    devices.load_gpu_compiler()
    with devices.muted():
        found = topologies.get_topology_desc("", "cuda", target_config=description, topology=hosts)
    return found.devices


@functools.cache
def _tpus(name: str, count: int) -> list[Any]:
    # Without these, libtpu asks a cloud metadata server what machine this is.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Plans may run side by side.
    options: dict[str, Any] = {}
    if name == "tpu-v4":  # As in the cloud: a chip's two cores are one device with all its memory.
        options["chip_config_name"] = "megacore"
    if count == 1:
        options["chips_per_host_bounds"] = [1, 1, 1]
    topology = f"{name.removeprefix('tpu-')}:{_slices(name)[count]}"
    with devices.muted():
        return topologies.get_topology_desc(topology, "tpu", **options).devices
