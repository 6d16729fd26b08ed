"""Makes sense of the errors of Orbax, TensorStore and gcsfs."""

import contextlib
import errno
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from jaxmem.errors import RunFailed, UserError

_MISSING_OR_GARBLED = (
    "NOT_FOUND|OUT_OF_RANGE|DATA_LOSS|.*(Zstd-compressed|ZSTD_decompress|CRC-32C|Invalid JSON)"
)
"""How TensorStore's messages begin, or what they hold, when the stored bytes are at fault."""


class Damaged(Exception):
    """A checkpoint is not as it was saved."""


def _errno(error: BaseException) -> int | None:
    found = re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error.__cause__ or error))
    return int(found[1]) if found else None


def is_damage(error: BaseException) -> bool:
    """Whether a part is missing, cut short or changed. Any other fault may pass."""
    if number := _errno(error):
        return number == errno.ENOENT
    cause = error.__cause__ or error
    kinds = Damaged, FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError
    return isinstance(cause, kinds) or bool(re.match(_MISSING_OR_GARBLED, str(cause)))


@contextlib.contextmanager
def reported(action: str, remedy: str = "Nothing is lost. Try again.") -> Iterator[None]:
    """Turns a fault of the storage into one line."""
    try:
        yield
    except (UserError, RunFailed, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # The libraries have no error class in common.
        raise RunFailed(f"Cannot {action}: {brief(error)}. {remedy}") from error


def vanished(workdir: epath.Path) -> RunFailed:
    """Returns the error for a workdir that has gone while a command was using it."""
    return RunFailed(
        f"The workdir {workdir} has vanished: it was removed, moved or unmounted while in use. "
        "Bring it back, or give its new place as --workdir."
    )


def names_in(folder: epath.Path) -> list[str]:
    """Unlike `exists` and `glob`, this does not answer a fault with "nothing there"."""
    with reported(f"list {folder}"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [path.name for path in folder.iterdir()]
    return []


def brief(error: BaseException) -> str:
    """TensorStore's messages run to pages. The system's own reason, if there is one, suffices."""
    text = str(error.__cause__ or error) or repr(error)
    if number := _errno(error):
        return os.strerror(number)
    if isinstance(error, FileNotFoundError):  # gcsfs gives only a URL.
        return os.strerror(errno.ENOENT)
    return re.split(r"\n| \[\w+ ?\w*=", text)[0][:300]


def silence_orbax() -> None:
    """A failed read or write is reported once. This drops its echoes from other threads."""

    def is_echo(error: Any) -> bool:
        abandoned = isinstance(getattr(error, "__cause__", None), GeneratorExit)
        return abandoned or (
            isinstance(error, RuntimeError) and str(error) == "Event loop is closed"
        )

    report, report_unraisable = sys.excepthook, sys.unraisablehook
    sys.excepthook = lambda *args: None if is_echo(args[1]) else report(*args)
    sys.unraisablehook = lambda x: None if is_echo(x.exc_value) else report_unraisable(x)
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
