"""Says why a machine's GPU cannot be used: its driver, or JAX's plugin, is missing or broken."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxmem.errors import UserError

_ROOT = Path("/")
_NVIDIA_FILES = "dev/nvidia[0-9c]*"
_GPU_FILES = (_NVIDIA_FILES, "dev/dxg", "dev/kfd")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_INSTALL = 'pip install "jax[cuda12]"'
_REMEDY = (
    "If nvidia-smi fails, mend the driver, and reboot after an update of it. If it works, see "
    f"whether another program fills the GPU, or run {_INSTALL} and unset LD_LIBRARY_PATH."
)


def shows_no_gpu() -> bool:
    """Whether it is certain that no driver offers this process a GPU."""
    has_files = any(any(_ROOT.glob(pattern)) for pattern in _GPU_FILES)
    return sys.platform == "linux" and not has_files


@contextlib.contextmanager
def explained() -> Iterator[list[str]]:
    """Surrounds the start of JAX, and turns a backend's failure into a `UserError`.

    JAX only logs a plugin's failure, with a traceback. The yielded list gets its reason instead.
    """
    complaints: list[str] = []

    def is_other_news(record: logging.LogRecord) -> bool:
        _, error, _ = record.exc_info or (None, None, None)
        if error:
            complaints.append(_sentence(error))
        return not error and "NVIDIA GPU may be present" not in record.getMessage()

    log = logging.getLogger("jax._src.xla_bridge")
    log.addFilter(is_other_news)
    try:
        yield complaints
    except RuntimeError as error:
        if "initialize backend 'cuda'" not in str(error):
            raise
        reason, *_ = *complaints, _sentence(error)
        raise UserError(
            f"JAX cannot start on the GPU: {reason} {_REMEDY} JAX_PLATFORMS=cpu does without it."
        ) from error
    finally:
        log.removeFilter(is_other_news)


def warn_of_unused_gpu(complaints: list[str]) -> None:
    """Call it if JAX has only the CPU, though nobody asked for that. `explained` has the list."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if complaints:
        cause = f"JAX's plugin for it failed: {complaints[0]} {_REMEDY}"
    elif any(_ROOT.glob(_NVIDIA_FILES)):
        cause = f"JAX has no plugin for it. Run {_INSTALL}."
    elif any(map(_is_nvidia_gpu, _ROOT.glob("sys/bus/pci/devices/*"))):
        cause = (
            "no driver offers it. Install NVIDIA's driver until nvidia-smi works, and start a "
            "container with --gpus all."
        )
    else:
        return
    logging.getLogger(__name__).warning("Using the CPU. This machine has a GPU, but %s", cause)


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS)


def _sentence(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400]
    return text if text.endswith((".", "?")) else f"{text}."
