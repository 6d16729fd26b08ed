"""Which places of a batch a host loads, and in how many pieces."""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Pieces(Sequence[list[int]]):
    """For each piece of a step, the places in the global batch that this host loads.

    A piece holds one micro-batch for each of the host's devices.

    Attributes:
        batch_size: The global batch.
        devices: The number of all devices.
        own: The numbers of this host's devices among them.
        passes: The pieces that make up a batch.
        overlap: Whether each micro-batch is led by the example before it in the global batch.
        reads: How often a step goes through the pieces.
    """

    batch_size: int
    devices: int
    own: tuple[int, ...]
    passes: int = 1
    overlap: bool = False
    reads: int = 1

    @property
    def size(self) -> int:
        """The rows of a piece."""
        microbatch = self.batch_size // self.devices // self.passes
        return len(self.own) * (microbatch + 1 if self.overlap else microbatch)

    def __len__(self) -> int:
        return self.passes * self.reads

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index] % self.passes
        device_batch = self.batch_size // self.devices
        microbatch = device_batch // self.passes
        lead = 1 if self.overlap else 0
        places: list[int] = []
        for device in self.own:
            start = device * device_batch + number * microbatch
            places += (row % self.batch_size for row in range(start - lead, start + microbatch))
        return places
