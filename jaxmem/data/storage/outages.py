"""Waits out faults of the storage, which say nothing about the data and must not change a batch."""

import functools
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from jaxmem.errors import RunFailed

_T = TypeVar("_T")

_PATIENCE_SECONDS = 120.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_QUEUE_SECONDS = 2.0

_hopeless_until = 0.0
"""Once a request has given up, those begun before this time give up at their next fault."""


def retried(path: str, request: Callable[[], _T], may_pass: Callable[[Exception], bool]) -> _T:
    """Returns `request()`. An error that `may_pass` is retried, and in the end stops the run."""
    global _hopeless_until
    began = time.monotonic()
    deadline = None
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if not may_pass(error):
                raise
            now = time.monotonic()
            if deadline is None:
                deadline = now + _PATIENCE_SECONDS
            if now >= deadline or began < _hopeless_until:
                _hopeless_until = now + _QUEUE_SECONDS
                raise RunFailed(
                    f"Cannot read {path}: {cause(error)}. The storage has been failing for "
                    f"{_PATIENCE_SECONDS:g} s. When it works again, run the same command."
                ) from None
        if pause == _LONGEST_PAUSE_SECONDS:
            _announce()
        time.sleep(min(deadline - now, pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def cause(error: Exception) -> str:
    """Returns an error's own words, on one line."""
    if isinstance(error, FileNotFoundError):
        return "no such file or folder"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:300].rstrip(".")


@functools.cache
def _announce() -> None:
    logging.getLogger(__name__).warning(
        "The storage of the data is failing. Each read is tried for %g s.", _PATIENCE_SECONDS
    )
