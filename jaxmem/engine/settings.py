"""Refuses settings that cannot combine, before anything is traced."""

import math

from ml_collections import ConfigDict

from jaxmem.errors import UserError
from jaxmem.trainer import Trainer


def divisors(number: int) -> list[int]:
    """Returns them in ascending order."""
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def check(config: ConfigDict, devices: int) -> None:
    """Checks what depends only on the config and the number of devices."""
    batch, memory = config.input.batch_size, config.memory
    if batch % devices:
        below = batch // devices * devices
        nearest = " or ".join(str(n) for n in (below, below + devices) if n)
        raise UserError(
            f"input.batch_size={batch} does not divide among {devices} devices. Use {nearest}."
        )
    if memory.microbatch and batch // devices % memory.microbatch:
        valid = divisors(batch // devices)
        near = sorted(sorted(valid, key=lambda d: abs(math.log(d / memory.microbatch)))[:4])
        raise UserError(
            f"memory.microbatch={memory.microbatch} does not divide the {batch // devices} "
            f"examples on each device. Use {', '.join(map(str, near))}, or 0 for all at once."
        )
    if config.spmd == "pmap" and memory.sharding != "replicate":
        raise UserError(
            f"spmd=pmap cannot do memory.sharding={memory.sharding}. "
            "Use spmd=shard_map, or memory.sharding=replicate."
        )
    if memory.attention == "cudnn" and config.dtype != "bfloat16":
        raise UserError(
            "memory.attention=cudnn needs dtype=bfloat16. For float32 use blockwise or xla."
        )


def check_trainer(config: ConfigDict, trainer: Trainer, platform: str) -> None:
    """Checks what depends on the method and the kind of device."""
    if config.memory.microbatch and trainer.batch_statistics:
        raise UserError(
            "memory.microbatch would change this model's batch statistics, and so the result. "
            "Leave it at 0, and save memory with memory.remat=dots or full."
        )
    if config.memory.attention == "cudnn" and platform != "gpu":
        raise UserError(
            f"memory.attention=cudnn needs an NVIDIA GPU, not a {platform.upper()}. "
            "Use blockwise or xla."
        )
