"""The shapes of a step's batch, which rows this host loads, and their way to the devices."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem.config import levers
from jaxmem.data.loader.pieces import Pieces
from jaxmem.data.pp import Pipeline
from jaxmem.step.gradients import Differentiator
from jaxmem.step.sharding import abstract
from jaxmem.trainer import AXIS, Batch


def shapes(
    example: Mapping[str, jax.ShapeDtypeStruct], count: int, pipeline: Pipeline, mesh: Mesh
) -> Batch:
    """Returns the shapes and shardings of `count` examples, as they leave the host."""
    batch = {}
    for name, x in example.items():
        dtype = "float32" if name in pipeline.float_keys else x.dtype
        batch[name] = abstract(mesh, (count, *x.shape), dtype, P(AXIS))
    return batch


class Batches:
    """How a step takes its batch. A piece is the part of it that one call of a program takes.

    Attributes:
        in_pieces: Whether the step is several programs, with a micro-batch for each device as a
            piece. Otherwise the whole batch is one piece.
        streamed: Whether a piece goes to the devices anew for each pass, and does not stay there.
        rereads: Whether the host also loads it anew for each pass, so that it need not hold it.
        prefetch: How many batches or pieces may wait on the devices.
        whole: Shapes and shardings of the global batch.
        piece: Those of one piece.
        pieces: For each piece, the places in the global batch that this host loads.
    """

    def __init__(
        self, config: ConfigDict, pipeline: Pipeline, mesh: Mesh, differentiator: Differentiator
    ) -> None:
        self._sharding = NamedSharding(mesh, P(AXIS))
        trainer, batch_size = differentiator.trainer, config.input.batch_size
        offloaded = levers.offloaded(config)
        self.in_pieces = "inputs" in offloaded or "optimizer" in offloaded
        self.streamed = "inputs" in offloaded
        self.prefetch: int = config.prefetch_to_device
        self.whole = shapes(trainer.example, batch_size, pipeline, mesh)
        device_bytes = sum(x.size * x.dtype.itemsize for x in self.whole.values()) // mesh.size
        self.rereads = self.streamed and device_bytes > config.memory.hold_inputs_mib * 2**20

        own = [i for i, x in enumerate(mesh.devices) if x.process_index == jax.process_index()]
        self.piece = self.whole
        self.pieces = Pieces(batch_size, mesh.size, tuple(own))
        if self.in_pieces:
            rows = batch_size // differentiator.passes
            if trainer.sees_previous:
                rows += mesh.size
            self.piece = shapes(trainer.example, rows, pipeline, mesh)
            self.pieces = dataclasses.replace(
                self.pieces,
                passes=differentiator.passes,
                overlap=trainer.sees_previous,
                reads=2 if self.rereads and differentiator.needs_two_passes else 1,
            )

    def put(self, rows: Batch) -> Batch:
        """Starts moving this host's rows of one piece to its devices."""
        return jax.make_array_from_process_local_data(self._sharding, rows)

    def send(self, pieces: Iterable[Batch]) -> Batch | Iterable[Batch]:
        """Returns a batch as the step takes it. If `streamed`, each pass iterates over `pieces`."""
        if self.streamed:
            return _Streamed(self.put, pieces)
        on_devices = [self.put(rows) for rows in pieces]
        return on_devices if self.in_pieces else on_devices[0]


@dataclasses.dataclass(frozen=True)
class _Streamed:
    put: Callable[[Batch], Batch]
    pieces: Iterable[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.put, self.pieces)
