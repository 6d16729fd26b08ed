"""The host's account of the updates that the step left out because they were not finite."""

import logging
import math
from typing import Any

import jax

from jaxmem.errors import RunFailed

_MOST_UNREAD = 100


class Watch:
    """Names those steps, and ends the run once more than `most` follow each other.

    Attributes:
        skipped: How many there have been.
    """

    def __init__(self, most: int, skipped: int) -> None:
        self._most, self._in_a_row, self.skipped = most, 0, skipped
        self._unread: dict[int, Any] = {}

    def note(self, step: int, metrics: Any) -> None:
        """Keeps a step's results unread, since reading would wait for it."""
        self._unread[step] = metrics["training_loss"], metrics["l2_grads"]
        if len(self._unread) >= _MOST_UNREAD:
            self.check()

    def check(self) -> None:
        """Reads what has been noted."""
        results, self._unread = jax.device_get(self._unread), {}
        for step, (loss, norm) in results.items():
            if math.isfinite(loss) and math.isfinite(norm):
                self._in_a_row = 0
                continue
            self._in_a_row, self.skipped = self._in_a_row + 1, self.skipped + 1
            what = (
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step}"
            )
            if self._in_a_row > self._most:
                raise RunFailed(
                    f"{what}, and skip_nonfinite allows {self._most} such steps in a row. No "
                    "weights or checkpoints hold its update. Lower lr, lengthen the warm-up, or "
                    "raise skip_nonfinite."
                )
            logging.getLogger(__name__).warning("%s, so its update was skipped.", what)
