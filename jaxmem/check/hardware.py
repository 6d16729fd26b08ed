"""Starts the devices, and describes them and the software for a bug report."""

import importlib.metadata
import logging.handlers
import os
import platform
import re
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxmem.check.outcome import Outcome
from jaxmem.data.loader.workers import cores
from jaxmem.errors import UserError
from jaxmem.runtime import devices, drivers
from jaxmem.runtime.host_share import host_memory

CPU_DEVICES = 4
"""Without an accelerator, so that the collectives really run."""
_PACKAGES = re.compile(
    r"jaxmem|jax|jaxlib|flax|orbax-checkpoint|libtpu|jax-\w+-plugin|nvidia-(cudnn|nccl)-cu\d+"
)
_VARIABLES = re.compile(r"(XLA|JAX|NCCL)_\w+|CUDA_VISIBLE_DEVICES|LIBTPU_INIT_ARGS")
_DRIVER = Path("/sys/module/nvidia/version")


def describe(fake_devices: int | None) -> Outcome:
    """Returns the hardware in `details`. It raises if there is a GPU that JAX cannot use."""
    variables = {name: x for name, x in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}
    found, warnings = _start(fake_devices)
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
    notes = warnings
    if own.platform == "cpu":
        notes.append("On a CPU all sizes are small, and the results say nothing of an accelerator.")
    if own.platform == "cpu" and not fake_devices:
        notes.append(f"All but the trainers use {CPU_DEVICES} fake devices in each process.")
    return Outcome(notes=notes, details=details)


def _start(fake_devices: int | None) -> tuple[list[jax.Device], list[str]]:
    """Returns devices that have computed something, and any warning about a GPU that is unused."""
    heard = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger(drivers.__name__).addHandler(heard)
    try:
        found = devices.start(fake_devices)
    except AssertionError as error:  # JAX's way to say that it found none of them.
        wanted = jax.config.values["jax_platforms"]
        raise UserError(f"JAX_PLATFORMS is {wanted}, but JAX found no such device.") from error
    warnings = [record.getMessage() for record in heard.buffer]
    if warnings and not drivers.shows_no_gpu():  # Else it may be a container that was given none.
        raise UserError(warnings[0].removeprefix("Using the CPU. "))
    jnp.square(jnp.eye(8) @ jnp.eye(8)).block_until_ready()  # An old driver fails only here.
    return found, warnings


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
