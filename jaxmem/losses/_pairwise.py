"""What the sigmoid and softmax losses do on each device, around their own sums over pairs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxmem.losses import _arguments, _common, _statistics
from jaxmem.losses._arguments import Examples, Negatives
from jaxmem.losses._partition import Partition
from jaxmem.losses._tiles import Arrays

SummedLoss = Callable[..., tuple[Any, Any]]
"""From (partition, with_stats, ids, x, y, *scalars), a device's summed loss and row statistics."""


@dataclasses.dataclass(frozen=True)
class PairwiseLoss:
    """One device's part of a loss. Equal ones share a compiled program."""

    summed_loss: SummedLoss
    with_stats: bool

    def __call__(
        self, partition: Partition, examples: Examples, negatives: Negatives | None, scalars: Arrays
    ) -> _statistics.Result:
        """Returns the global batch's loss. `scalars` are the temperature, and then any bias."""
        y, ids = _arguments.columns(examples, negatives)
        summed, by_row = self.summed_loss(partition, self.with_stats, ids, examples.x, y, *scalars)
        loss = _common.batch_mean(summed, len(examples.x), partition)
        if not self.with_stats:
            return loss
        return loss, _statistics.of_batch(by_row, examples, negatives, partition, *scalars)
