"""What evaluators are given, and the options that all of them share."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import Mesh

from jaxmem.config import limits
from jaxmem.data.opening import check_data, open_for_scoring
from jaxmem.data.pp import parse
from jaxmem.data.pp.registry import require_size
from jaxmem.data.source import Source
from jaxmem.data.storage import files, text
from jaxmem.errors import UserError
from jaxmem.trainer import Batch

LARGEST_DEFAULT_DEVICE_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Model:
    """The model at one step of training.

    Attributes:
        predict: Takes the name of a function in `Trainer.predict`, a batch of global arrays
            sharded on their first axis, and the preprocessing that is left for the device, such
            as `Feed.finish`. Returns rows sharded likewise. Each new such function compiles anew.
        step: The number of updates done.
        workdir: The run's folder, if it has one.
        score: Returns the trainer's summed loss and metrics over the pieces of one batch.
    """

    predict: Callable[[str, Batch, Callable[[Batch], Batch]], Any]
    step: int
    workdir: str | os.PathLike[str] | None
    score: Callable[..., Any] | None = None


Evaluator = Callable[[Model], dict[str, float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """An entry of `config.evals`. Each type of evaluator may add fields.

    Attributes:
        data: The source, in the form of `config.input.data`.
        pp: The preprocessing of each example.
        prefix: Starts each metric's name. If it ends in "/", the evaluator's name follows it.
        batch_size: Examples in one pass, over all devices, unless `memory.microbatch` allows fewer.
            No metric depends on it.
    """

    data: Mapping[str, Any]
    pp: str
    prefix: str = ""
    batch_size: int = 0

    def __post_init__(self) -> None:
        check_data(self.data)
        parse(self.pp)
        if self.batch_size != 0:
            require_size("batch_size", self.batch_size, limits.BATCH)

    def open_data(self) -> Source:
        """Opens `data`. Of a data set in CLIP_benchmark's layout, the default split is `test`."""
        return open_for_scoring(self.data)

    def read_lines(self, key: str) -> list[str]:
        """Returns the lines, but for blank ones, of the text file whose path is that option."""
        path = files.absolute(os.fspath(vars(self)[key]))
        lines = text.read_lines(path)
        if not lines:
            fault = "is not a file" if lines is None else "is empty"
            raise UserError(f"{key}: {path} {fault}. Give a list, or a file with one on each line.")
        return lines

    def metric_prefix(self, default: str, name: str) -> str:
        """Returns all of a metric's name but its last part."""
        prefix = self.prefix or default
        return f"{prefix}{name}_" if prefix.endswith("/") else prefix

    def pass_size(self, config: Mapping[str, Any], mesh: Mesh) -> int:
        """Returns the examples to give the model at once, over all devices."""
        return pass_size(self.batch_size, config, mesh)


def pass_size(wanted: int, config: Mapping[str, Any], mesh: Mesh) -> int:
    """Returns the examples in one pass: `wanted`, but at most a micro-batch for each device.

    A `wanted` of 0 means a training batch, up to `LARGEST_DEFAULT_DEVICE_BATCH` for each device.
    """
    if not wanted:
        largest = mesh.size * LARGEST_DEFAULT_DEVICE_BATCH
        trained = config.get("input", {}).get("batch_size")
        wanted = min(trained, largest) if trained else largest
    microbatch = config.get("memory", {}).get("microbatch")
    return min(wanted, mesh.size * microbatch) if microbatch else wanted
