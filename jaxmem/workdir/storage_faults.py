"""Makes sense of the errors of Orbax, TensorStore and gcsfs."""

import contextlib
import errno
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from types import TracebackType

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
    """Whether a part is missing, cut short or changed. Any other fault may be temporary."""
    number = _errno(error)
    if number:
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
    """Lists a folder, if it exists. Unlike `glob`, this raises if the storage has a fault."""
    with reported(f"list {folder}"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [path.name for path in folder.iterdir()]
    return []


def brief(error: BaseException) -> str:
    """Returns the reason for an error in a few words. TensorStore's messages run to pages."""
    number = _errno(error)
    if number:
        return os.strerror(number)
    if isinstance(error, FileNotFoundError):  # gcsfs gives only a URL.
        return os.strerror(errno.ENOENT)
    text = str(error.__cause__ or error) or repr(error)
    return re.split(r"\n| \[\w+ ?\w*=", text)[0][:300]


def silence_orbax() -> None:
    """A failed read or write is reported once. This drops its echoes from other threads."""

    report = sys.excepthook
    report_unraisable = sys.unraisablehook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not _is_echo(error):
            report(kind, error, traceback)

    def unraisablehook(event: "sys.UnraisableHookArgs") -> None:
        if not _is_echo(event.exc_value):
            report_unraisable(event)

    sys.excepthook = excepthook
    sys.unraisablehook = unraisablehook
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    # When several reads fail at once, asyncio reports each task that Orbax no longer awaits.
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())


def _is_echo(error: BaseException | None) -> bool:
    if error is None:
        return False
    was_abandoned = isinstance(error.__cause__, GeneratorExit)
    loop_is_closed = isinstance(error, RuntimeError) and str(error) == "Event loop is closed"
    return was_abandoned or loop_is_closed
