"""XLA's GPU and TPU compilers: whether they are installed, and absent devices to compile for."""

import functools
import importlib.metadata
import json
import math
import os
from typing import Any

import jax
from jax.experimental import topologies

from jaxmem.errors import UserError
from jaxmem.planner import cards
from jaxmem.runtime import devices

_GPU_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_THREADS_PER_CORE: dict[tuple[int, ...], int] = {(7, 5): 1024}
_THREADS_PER_CORE |= dict.fromkeys([(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)], 1536)


def versions() -> dict[str, str | None]:
    """Returns the versions of everything that decides what a compile gives."""
    packages = "jax", "jaxlib", *_GPU_PLUGINS, "libtpu", "flax", "optax"
    return {package: _version(package) for package in packages}


def require(card_name: str) -> None:
    """Raises UserError, with the command that installs it, if this card's compiler is missing."""
    if card_name in cards.TPUS:
        if not _version("libtpu"):
            raise _missing(card_name, "plan-tpu", f'"jax[tpu]=={_version("jax")}"')
        return
    jaxlib = _version("jaxlib")
    if jaxlib not in map(_version, _GPU_PLUGINS):
        raise _missing(card_name, "plan-gpu", f"jax-cuda12-plugin=={jaxlib} nvidia-cuda-nvcc-cu12")


def _missing(card_name: str, extra: str, packages: str) -> UserError:
    return UserError(
        f"Planning for {card_name} needs its compiler. "
        f'In the checkout run: pip install ".[{extra}]" (anywhere else: pip install {packages})'
    )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def gpus(card: cards.Card, count: int) -> list[jax.Device]:
    """Returns GPUs that exist only as a description, on as few hosts as hold them."""
    hosts = math.ceil(count / card.devices_per_host)
    topology = f"1x{hosts}x{min(count, card.devices_per_host)}"
    return _described_gpus(_target_config(card), topology)[:count]


def _target_config(card: cards.Card) -> str:
    """Returns a stream_executor.GpuTargetConfigProto, in protobuf's text format."""
    assert card.chip
    capability, cores, shared_kib, l2_mib, ghz = card.chip
    major, minor = capability
    reserved_kib = 1 if major >= 8 else 0  # CUDA keeps this much of a core's shared memory.
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {cores} fpus_per_core: {64 if capability <= (8, 0) else 128}
          clock_rate_ghz: {ghz} memory_bandwidth: {round(card.bandwidth)}
          device_memory_size: {card.memory_bytes} l2_cache_size: {round(l2_mib * 2**20)}
          shared_memory_per_core: {shared_kib << 10} shared_memory_per_block: {48 << 10}
          shared_memory_per_block_optin: {(shared_kib - reserved_kib) << 10}
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {_THREADS_PER_CORE.get(capability, 2048)}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          runtime_version: "12.9.0" driver_version: "12.9.0" dnn_version: "9.10.0"
        }}
        platform_name: "CUDA" device_description_str: {json.dumps(card.kind, ensure_ascii=False)}
        dnn_version_info {{ major: 9 minor: 10 }}
    """


@functools.cache
def _described_gpus(config: str, topology: str) -> list[jax.Device]:
    devices.load_gpu_compiler()
    with devices.muted():
        found = topologies.get_topology_desc("", "cuda", target_config=config, topology=topology)
    return found.devices


@functools.cache
def tpus(name: str, count: int) -> list[jax.Device]:
    """Returns a slice of TPUs that exists only as a description."""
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
    topology = f"{name.removeprefix('tpu-')}:{cards.slices(name)[count]}"
    with devices.muted():
        return topologies.get_topology_desc(topology, "tpu", **options).devices
