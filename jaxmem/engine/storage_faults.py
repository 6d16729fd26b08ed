"""Makes sense of the errors of Orbax and TensorStore."""

import errno
import logging
import os
import re
import sys
from typing import Any


def _errno(error: BaseException) -> int | None:
    found = re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error.__cause__ or error))
    return int(found[1]) if found else None


def may_pass(error: BaseException) -> bool:
    """A fault of the system or the network says nothing against the checkpoint."""
    remote = re.match("UNAVAILABLE|DEADLINE|UNAUTH|PERMISSION", str(error.__cause__ or error))
    return bool(remote) or _errno(error) not in (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


def brief(error: BaseException) -> str:
    """TensorStore's messages run to pages. The system's own reason, if there is one, suffices."""
    text = str(error.__cause__ or error) or repr(error)
    if number := _errno(error):
        return os.strerror(number)
    return re.split(r"\n| \[\w+ ?\w*=", text)[0][:300]


def silence_orbax() -> None:
    """A failed read or write is reported once. This drops its echoes from other threads."""

    def is_echo(error: Any) -> bool:
        return isinstance(error, RuntimeError) and str(error) == "Event loop is closed"

    report, report_unraisable = sys.excepthook, sys.unraisablehook
    sys.excepthook = lambda *args: None if is_echo(args[1]) else report(*args)
    sys.unraisablehook = lambda x: None if is_echo(x.exc_value) else report_unraisable(x)
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
