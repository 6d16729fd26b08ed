"""Starts JAX on the right devices, without the complaints of plugins whose hardware is absent."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmem.errors import UserError
from jaxmem.runtime import drivers

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_FRACTION_VARIABLES = (_FRACTION, _OLD_FRACTION)
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops what native code writes to stderr. Python's own `sys.stderr` is dropped with it."""
    sys.stderr.flush()
    original = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def import_jax() -> None:
    """Imports JAX. libtpu, if installed, would print advice even where there is no TPU."""
    with muted():
        import jax  # noqa: F401


def start(fake_devices: int | None = None, without_accelerator: int = 0) -> list[Any]:
    """Returns the devices to run on. Call it before anything else uses a device.

    Args:
        fake_devices: Use this many CPU devices in each process, whatever hardware there is.
        without_accelerator: How many CPU devices to use if there is nothing else.
    """
    import jax

    # XLA would stop offloading at 64 GiB. This is only a cap, and the plan checks the host's size.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "100000")
    # On a TPU machine JAX has named its platforms by now.
    may_choose = not (fake_devices or jax.config.values["jax_platforms"])
    if fake_devices or (may_choose and drivers.shows_no_gpu()):
        jax.config.update("jax_platforms", "cpu")
    count = fake_devices or without_accelerator
    if count:
        with contextlib.suppress(RuntimeError):  # Started already: by a test, or a user's program.
            jax.config.update("jax_num_cpu_devices", count)
    quiet = muted() if jax.config.values["jax_platforms"] == "cpu" else contextlib.nullcontext()
    with quiet, drivers.explained() as complaints:
        devices = jax.devices()
    if may_choose and devices[0].platform == "cpu":
        jax.config.update("jax_platforms", "cpu")  # So that a second call does not warn again.
        drivers.warn_of_unused_gpu(complaints)
    if jax.process_index():
        logging.getLogger("jaxmem").setLevel(logging.WARNING)  # Progress is the leader's to tell.
    if devices[0].platform != "cpu" or not count:
        return devices
    count *= jax.process_count()
    if not fake_devices:
        logging.getLogger(__name__).info(
            "No accelerator found: using %d fake CPU devices.", len(devices[:count])
        )
    return devices[:count]


def cache_compiles(devices: list[Any]) -> None:
    """Keeps compiled programs on disk, unless JAX's own settings say where, or say not to.

    JAX writes them from process 0 alone, so for several the user must name a shared folder.
    """
    import jax

    if devices[0].platform == "cpu" and len(devices) > 1:
        # Read back from the cache, such a program can deadlock between two of its collectives.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not (jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized()):
        with contextlib.suppress(OSError):  # Without one, a run only starts more slowly.
            folder = cache_folder() / "programs"
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def cache_folder() -> Path:
    """Returns where jaxmem keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmem"


@functools.cache
def load_gpu_compiler() -> None:
    """Registers the CUDA plugin, which JAX drops if it has started without finding a GPU."""
    import jax
    from jax.experimental import topologies

    start()
    try:
        with muted():
            topologies.get_topology_desc("", "cuda", topology="1x1x1")
    except NotImplementedError:
        jax.config.update("jax_platforms", jax.default_backend())  # Skips the plugin's checks.
        for plugin in importlib.metadata.entry_points(group="jax_plugins"):
            if "cuda" in plugin.name:
                with muted():
                    plugin.load().initialize()
    except jax.errors.JaxRuntimeError:  # It is registered, and wants a description of the chip.
        pass


def pool_grows() -> bool:
    """Whether JAX's pool may grow from 75% of a GPU to all of it, as from jaxlib 0.12.1."""
    version = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("jaxlib"))[:3]))
    return (
        version >= (0, 12, 1)
        and not any(map(os.getenv, _FRACTION_VARIABLES))
        and os.getenv(_PREALLOCATE) not in ("false", "False", "0")
        and os.getenv("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc").lower() in ("default", "bfc")
        and not re.search(
            "memory_fraction_policy|buffers_in_default_space", os.getenv("XLA_FLAGS", "")
        )
    )


def mem_fraction(given: float | None = None) -> float:
    """Returns JAX's share of a GPU: the one given, else the environment's, else the default.

    A pool that grows is counted as 90%, because CUDA and NCCL allocate outside it.
    """
    if given:
        return given
    for name in _FRACTION_VARIABLES:
        text = os.environ.get(name)
        if text:
            try:
                return float(text)
            except ValueError:
                raise UserError(f"{name} must be a number such as 0.9, not {text!r}.") from None
    return 0.9 if pool_grows() else 0.75


def set_mem_fraction(fraction: float | None) -> None:
    """Gives JAX this share of each GPU. Call it before `start`."""
    if fraction is not None:
        os.environ.pop(_OLD_FRACTION, None)  # JAX refuses to have both.
        os.environ[_FRACTION] = str(fraction)


def leave_gpus_free() -> None:
    """Has JAX take a GPU's memory only on demand, up to the same share. Call it before `start`."""
    if pool_grows():  # Such a pool would otherwise stop at 75%.
        set_mem_fraction(mem_fraction())
    os.environ[_PREALLOCATE] = "false"
