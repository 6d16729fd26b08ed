"""This process's resident memory, as Linux counts it. Importing it does not import JAX."""

import ctypes
import gc
from pathlib import Path


def release() -> None:
    """Gives the system the memory that was freed, which the C library would keep for later."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
    if trim:
        trim(0)


def restart() -> int:
    """Releases freed memory, starts the count of `peak` anew, and returns the present size."""
    gc.collect()
    release()
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> int:
    """Returns the largest size since `restart`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    _, kibibytes, _ = next(line for line in lines if line.startswith("VmHWM")).split()
    return 1024 * int(kibibytes)
