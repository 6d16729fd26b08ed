"""Starts the devices, and describes them and the software for a bug report."""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxmem.check.outcome import Outcome
from jaxmem.data.loader.workers import cores
from jaxmem.errors import UserError
from jaxmem.planner.targets import host_memory
from jaxmem.runtime import devices

CPU_DEVICES = 4
"""Without an accelerator, so that the collectives really run."""
DRIVER_ADVICE = (
    "For an NVIDIA GPU, nvidia-smi must list it, or else its driver is missing or broken, and JAX "
    'needs its plugin: pip install "jax[cuda12]". To check the CPU instead, give --fake_devices 4.'
)
_PACKAGES = re.compile(
    r"jaxmem|jax|jaxlib|flax|orbax-checkpoint|libtpu|jax-\w+-plugin|nvidia-(cudnn|nccl)-cu\d+"
)
_VARIABLES = re.compile(r"(XLA|JAX|NCCL)_\w+|CUDA_VISIBLE_DEVICES|LIBTPU_INIT_ARGS")
_DRIVER = Path("/sys/module/nvidia/version")


def describe(fake_devices: int | None) -> Outcome:
    """Returns the hardware in `details`. It raises if there is a GPU that JAX cannot use."""
    variables = {name: x for name, x in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}
    found = _working_devices(fake_devices)
    own = jax.local_devices()[0]
    details = {
        "platform": own.platform,
        "kind": own.device_kind,
        "devices": len(found),
        "processes": jax.process_count(),
        "fake": bool(fake_devices),
        "pool_bytes": (own.memory_stats() or {}).get("bytes_limit"),
        "host_bytes": host_memory(),
        "cores": cores(),
        "versions": _versions(),
        "environment": variables,
    }
    notes = []
    if own.platform == "cpu":
        notes.append("All this ran on a CPU, at small sizes, so it says nothing of an accelerator.")
    if own.platform == "cpu" and not fake_devices:
        notes.append(
            f"No accelerator was found, so all but the trainers ran on {CPU_DEVICES} fake devices "
            f"in each process. {DRIVER_ADVICE}"
        )
    return Outcome(notes=notes, details=details)


def _working_devices(fake_devices: int | None) -> list[jax.Device]:
    try:
        found = devices.start(fake_devices)
    except AssertionError as error:  # JAX's way to say that it found none of them.
        wanted = jax.config.values["jax_platforms"]
        raise UserError(
            f"JAX_PLATFORMS asks for {wanted}, but JAX found no such device."
        ) from error
    # On Linux, `start` leaves the choice to JAX only if it has seen a GPU's device files.
    has_gpu = sys.platform == "linux" and not jax.config.values["jax_platforms"]
    if has_gpu and found[0].platform == "cpu":
        raise UserError("This machine has a GPU, but JAX found only the CPU.")
    jnp.square(jnp.eye(8) @ jnp.eye(8)).block_until_ready()  # An old driver fails only here.
    return found


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    installed = {
        str(package.name).lower().replace("_", "-"): package.version
        for package in reversed(list(importlib.metadata.distributions()))
    }
    versions |= {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    if _DRIVER.exists():
        versions["driver"] = _DRIVER.read_text().strip()
    return versions
