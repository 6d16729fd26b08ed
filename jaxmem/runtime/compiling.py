"""The device that a program is traced for, and the options that it is compiled with."""

import os
import re
from typing import Any, NamedTuple

import jax

from jaxmem.runtime import devices

STAND_IN = "jaxmem_stand_in"
"""The target of a call that takes the place of a kernel in a plan. It has an attribute `flops`."""
FIRST_PASS = "first_pass"
"""The scope of a forward pass that a later one repeats."""
ALONE = {"xla_gpu_shard_autotuning": False}
"""The options of a compile that other hosts may leave out. Without them it would wait for those."""
_O1 = 19  # As XLA numbers its levels of effort.
_SCHEDULED_SHARE = 0.9
"""Of the pool. The rest is for the next batch, and for a plan's margin."""
_cudnn_has_failed = False


class Chip(NamedTuple):
    """What a model may know of its device, to choose kernels by.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        capability: An NVIDIA GPU's compute capability, such as (9, 0). Otherwise it is empty.
        present: False if the device is only described, so that the program will never run.
        trusts_cudnn: False once the fused attention kernel has failed its trial on it.
        hosts: The host of each device of its cluster, in JAX's order.
    """

    platform: str
    capability: tuple[int, ...] = ()
    present: bool = True
    trusts_cudnn: bool = True
    hosts: tuple[int, ...] = ()

    @classmethod
    def of(cls, device: Any) -> "Chip":
        version = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
        present = device.client.runtime_type != "compile_only_runtime"
        capability = tuple(map(int, version.groups())) if version else ()
        is_distrusted = present and _cudnn_has_failed
        hosts = tuple(x.process_index for x in device.client.devices())
        return cls(device.platform, capability, present, not is_distrusted, hosts)


class Pool(NamedTuple):
    """The bytes of a GPU that JAX may use, and those that it has."""

    size: int
    card: int

    @classmethod
    def of(cls, device: Any) -> "Pool | None":
        """Returns the pool of one of this process's devices, if that is a GPU that reports one."""
        if device.platform != "gpu" or not Chip.of(device).present:
            return None
        limit = (device.memory_stats() or {}).get("bytes_limit")
        if not limit:
            return None
        if devices.pool_grows():  # Its limit is the whole card.
            return cls(int(limit * devices.mem_fraction()), card=limit)
        return cls(limit, card=int(limit / devices.mem_fraction()))

    def slop_factor(self, arguments: int) -> int:
        """Returns the percentage by which XLA fits a program with such arguments to the pool.

        XLA knows nothing of the pool. It takes 80% of the card, subtracts the arguments, and lets
        the temporaries have this percentage of the rest.
        """
        assumed = max(1, 0.8 * self.card - arguments)
        wanted = _SCHEDULED_SHARE * self.size - arguments
        return min(max(1, round(100 * wanted / assumed)), 1000)


tracing_for: Any = jax.make_user_context(None)
"""`with tracing_for(chip):` sets what `chip` returns. JAX keeps a trace for each value."""


def chip() -> Chip:
    """Returns the chip that is being traced for. Outside a step, that is JAX's default device."""
    return tracing_for.value or Chip.of(jax.local_devices()[0])


def distrust_cudnn() -> None:
    """Keeps the fused attention kernel out of all that is traced for this process's devices."""
    global _cudnn_has_failed
    _cudnn_has_failed = True


def is_fused_attention(primitive: Any, params: dict[str, Any]) -> bool:
    """Whether an equation of a trace is cuDNN's attention, or its stand-in."""
    real = primitive.name.startswith("dot_product_attention")
    return real or params.get("target_name") == STAND_IN


def options(
    chip: Chip, *, overlap: bool = True, prefetch_layers: bool, slop_factor: int | None = None
) -> dict[str, Any]:
    """Returns the compiler's options for a step, without those that the user has set.

    Args:
        chip: Each of the devices. Only a GPU needs options.
        overlap: Whether to spend memory on running collectives beside other work.
        prefetch_layers: Whether `overlap` gathers a layer's weights while the one before it runs.
            That is part of the level O1, which also doubles the body and the buffers of each loop.
        slop_factor: From `Pool.slop_factor`, if the pool is known.
    """
    if chip.platform != "gpu":
        return {}
    chosen: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": overlap,
        # cuBLAS adds biases and residuals, and applies GELU, without another pass over memory.
        "xla_gpu_enable_triton_gemm": False,
    }
    if slop_factor:
        chosen["xla_gpu_memory_limit_slop_factor"] = slop_factor
    if overlap and prefetch_layers and jax.config.values["jax_optimization_level"] == "UNKNOWN":
        chosen["optimization_level"] = _O1
    return {name: x for name, x in chosen.items() if f"--{name}" not in os.getenv("XLA_FLAGS", "")}


def must_repeat() -> bool:
    """Whether XLA's flags ask a GPU for the same bits in every run."""
    flag = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)"
    return bool(re.search(flag, os.getenv("XLA_FLAGS", ""), re.IGNORECASE))
