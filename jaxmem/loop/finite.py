"""Keeps numbers that are not finite out of the checkpoints, and accounts for skipped updates."""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem.errors import RunFailed
from jaxmem.step.chunks import Chunks
from jaxmem.step.state import Metrics, TrainState
from jaxmem.workdir.checkpoint import by_name

_MOST_UNREAD = 100


class Watch:
    """Warns of each step that was not finite, and ends the run after more than `most` in a row.

    Attributes:
        skipped: How many there have been.
    """

    def __init__(self, most: int, skipped: int, state: TrainState, chunks: Chunks) -> None:
        self._chunks = chunks
        self._most = most
        self._in_a_row = 0
        self.skipped = skipped
        self._unread: dict[int, tuple[jax.Array, jax.Array]] = {}
        self._intended = self._not_finite(state)  # Such as a minimum that starts at infinity.

    def note(self, step: int, metrics: Metrics) -> None:
        """Keeps a step's results unread, since reading would wait for it."""
        self._unread[step] = metrics["training_loss"], metrics["l2_grads"]
        if len(self._unread) >= _MOST_UNREAD:
            self.check()

    def check(self) -> None:
        """Waits for the steps that have been noted, and looks at their losses and gradients."""
        results = jax.device_get(self._unread)
        self._unread = {}
        for step, (loss, norm) in results.items():
            if math.isfinite(loss) and math.isfinite(norm):
                self._in_a_row = 0
                continue
            self._in_a_row += 1
            self.skipped += 1
            culprit = "gradient" if math.isfinite(loss) else "loss"
            what = f"The {culprit} is not finite at step {step}"
            if self._in_a_row > self._most:
                raise RunFailed(
                    f"{what}, and skip_nonfinite allows {self._most} such steps in a row. No "
                    "weights or checkpoints hold its update. Lower lr, lengthen the warm-up, or "
                    "raise skip_nonfinite."
                )
            logging.getLogger(__name__).warning("%s, so its update was skipped.", what)

    def check_before_saving(self, step: int, state: TrainState) -> None:
        """Raises if an array of the state is not finite, which a finite gradient can still cause.

        The step cannot hold such an update back: it would need room for two states.
        """
        spoilt = self._not_finite(state) - self._intended
        if spoilt:
            raise RunFailed(
                f"{max(spoilt)} is not finite after step {step}, so that step is not saved. "
                "Earlier checkpoints are whole. Lower lr, or raise optax.eps."
            )

    def _not_finite(self, state: TrainState) -> set[str]:
        found = jax.device_get(_each_is_finite(state._replace(optimizer={})))
        for key, moments in state.optimizer.items():
            found.optimizer[key] = jax.device_get(_each_is_finite(self._chunks.fetch(moments)))
        return {name for name, is_finite in by_name(found).items() if not is_finite}


@jax.jit
def _each_is_finite(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.isfinite(x).all(), tree)
