"""A hidden folder in which output is written whole, before it takes the place of anything."""

import contextlib
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import psutil

_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yields an empty folder in `parent`, and removes it even if a signal ends the process.

    Nothing can clean up after SIGKILL, so this also removes what dead processes have left there.
    """
    prefix = f".jaxmem-draft-{socket.gethostname()}-"
    parent.mkdir(parents=True, exist_ok=True)
    for path in parent.iterdir():
        owner = re.fullmatch(rf"{re.escape(prefix)}(\d+)\.\w+", path.name)
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(path, ignore_errors=True)  # It may be another user's.
    with (
        _handling(_exit),
        tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}.", dir=parent) as folder,
    ):
        yield Path(folder)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Makes a signal to stop wait until the block is done."""
    received: list[int] = []
    with _handling(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


def _exit(number: int, frame: FrameType | None) -> None:
    """Unwinds the stack, which a signal's default action does not."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Gives the signals that stop a process to `handler`, for the time of the block.

    Only the main thread can handle signals. An ignored one, as under nohup, stays ignored.
    """
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)
