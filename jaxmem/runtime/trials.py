"""How a model tells the loop which calls of a fused kernel it relies on, so that it tries them."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Protocol


class Trial(Protocol):
    """A small call of a kernel, of the same kind as one in a model. Alike calls are equal."""

    def __hash__(self) -> int: ...

    def fault(self) -> str | None:
        """Runs the call on this host. Returns what went wrong, or None if its result is right."""


_collected: contextvars.ContextVar[list[Trial] | None] = contextvars.ContextVar(
    "trials", default=None
)


@contextlib.contextmanager
def collecting() -> Iterator[list[Trial]]:
    """Yields a list that gets each distinct trial that is asked for inside the block."""
    found: list[Trial] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def ask_for(trial: Trial) -> None:
    """Call it while a model is traced. Outside `collecting`, it does nothing."""
    found = _collected.get()
    if found is not None and trial not in found:
        found.append(trial)
