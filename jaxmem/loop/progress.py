"""What a person sees of a run as it goes: the progress bar, and a profile on request."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable

import jax
import tqdm
from etils import epath

from jaxmem.runtime import hosts, units
from jaxmem.step.builder import Step
from jaxmem.step.state import TrainState

_WARM_UP_STEPS = 3


class Progress:
    """The progress bar, and throughput without the pauses for evaluation and saving.

    `waited` gives the seconds that the loop has waited for data so far.
    """

    def __init__(
        self,
        step: Step,
        start: int,
        total: int,
        predicted: float | None,
        waited: Callable[[], float],
    ) -> None:
        self._predicted = predicted
        self._waited = waited
        self._batch = step.config.input.batch_size
        self._devices = step.mesh.size
        self._bar = tqdm.tqdm(
            initial=min(start, total),
            total=total,
            bar_format="{l_bar}{bar}| step {n}/{total}, {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 15,
            maxinterval=60,
            disable=not hosts.leads(),
        )
        self.restart(start)

    def restart(self, done: int) -> None:
        """Starts the stretch of steps that the next `report` is about."""
        self._first = done
        self._began = time.perf_counter()
        self._waited_before = self._waited()

    def advance(self) -> None:
        with contextlib.suppress(OSError):  # Nobody may be reading any more.
            self._bar.update()

    def report(self, done: int, loss: float) -> dict[str, float]:
        """Shows and returns the speed since `restart`, and the share of time waited for data."""
        seconds = time.perf_counter() - self._began
        speed = (done - self._first) * self._batch / seconds
        share = (self._waited() - self._waited_before) / seconds
        shown = f"loss {loss:.4f}, {units.figure(speed)} examples/s"
        metrics = {"img/sec/core": speed / self._devices, "input/share_waited": share}
        if self._predicted:
            shown += f" (predicted {units.figure(self._predicted)})"
            metrics["img/sec/core_predicted"] = self._predicted / self._devices
        self._bar.set_postfix_str(f"{shown}, {share:.0%} waiting for data", refresh=False)
        return metrics

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()


class Profile:
    """Traces `count` steps of the leading process, after a few that warm up if there is room."""

    def __init__(self, workdir: epath.Path, start: int, total: int, count: int) -> None:
        self._first = max(start, min(start + _WARM_UP_STEPS, total - count))
        self._workdir = workdir
        self._count = count if hosts.leads() else 0
        self._tracing = False

    def between_steps(self, done: int, state: TrainState) -> None:
        if self._count and done in (self._first, self._first + self._count):
            jax.block_until_ready(state)
            if self._tracing:
                self.close()
            else:
                jax.profiler.start_trace(str(self._workdir))
                self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logging.getLogger(__name__).info("The profile is in plugins/profile in the workdir.")
