"""What arrives from outside the steps: a signal to stop, and the time for a checkpoint."""

import collections
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.trainer import AXIS


class Interrupts:
    """Makes all hosts stop or save after the same step, whichever of them got the signal."""

    def __init__(self, mesh: Mesh, ckpt_minutes: float) -> None:
        self._mesh = mesh
        self._period = 60 * ckpt_minutes
        self._signal = 0
        self._merge = jax.jit(lambda x: x.max(axis=0), out_shardings=NamedSharding(mesh, P()))
        self._under_way: collections.deque[jax.Array] = collections.deque()
        self.saved()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Meanwhile, SIGTERM and Ctrl-C are only noted for `poll`. A second Ctrl-C interrupts."""

        def note(number: int, frame: FrameType | None) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number
            with contextlib.suppress(OSError):  # The same signal may have ended a `tee`.
                os.write(2, b"\nSaving a checkpoint, then stopping.\n")

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def saved(self) -> None:
        """Restarts the time to the next checkpoint."""
        self._since = time.monotonic()
        self._is_stale = bool(self._under_way)  # That answer was asked for before this save.

    def poll(self) -> tuple[int, bool]:
        """Returns the signal to stop for, or 0, and whether a checkpoint is due by the clock.

        Among several hosts the answer is one step old, so that nobody waits for it.
        """
        is_overdue = 0 < self._period <= time.monotonic() - self._since
        if not self._mesh.is_multi_process:
            return self._signal, is_overdue
        own = np.array([self._signal, is_overdue], np.int32)
        rows = np.tile(own, (len(self._mesh.local_devices), 1))
        split = NamedSharding(self._mesh, P(AXIS))
        self._under_way.append(self._merge(jax.make_array_from_process_local_data(split, rows)))
        if len(self._under_way) < 2:
            return 0, False
        number, is_any_overdue = np.asarray(self._under_way.popleft()).tolist()
        is_overdue = bool(is_any_overdue) and not self._is_stale
        self._is_stale = False
        return number, is_overdue
