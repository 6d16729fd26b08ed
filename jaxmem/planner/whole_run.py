"""From a step to the whole run: how many steps it has, and so its hours and its cost."""

import glob
import os
from pathlib import Path

from ml_collections import ConfigDict

from jaxmem.config.durations import Timescale
from jaxmem.config.load import override
from jaxmem.config.rescale import rescale
from jaxmem.config.values import plain
from jaxmem.data.opening import open_for_training, stated_total
from jaxmem.data.splits import Data
from jaxmem.errors import UserError
from jaxmem.planner.row import Row

_FEW_EXAMPLES = 10_000
"""Finding the held-out examples may read them all. Of more than these, their share is taken."""


class WholeRun:
    """Adds hours and cost to rows. It counts the data only for a run in epochs, and only once.

    Args:
        examples: The examples of an epoch, if the user has given them.
    """

    def __init__(self, examples: int | None = None) -> None:
        self._given = examples
        self._counts: dict[str, int | UserError] = {}

    def add_to(self, row: Row, config: ConfigDict, price: float | None) -> None:
        """Fills in a row that has a step's time. `price` is that of one device for an hour."""
        if not (row.parts and row.step_seconds and row.step_seconds_range and row.batch_size):
            return
        config, _ = rescale(override(config, {"input.batch_size": row.batch_size}))
        if config.get("total_epochs"):
            examples = self._given or self._count(plain(config.input.data))
            if isinstance(examples, UserError):
                row.notes.append(f"For hours and cost, give an epoch's --examples N. {examples}")
                return
            row.epoch_examples = examples
        steps = Timescale(row.batch_size, row.epoch_examples or 0).steps(config, "total")
        if not steps or config.get("total_percent"):
            row.notes.append("For hours and cost, set total_steps, total_examples or total_epochs.")
            return
        row.run_steps = steps
        row.run_hours = steps * row.step_seconds / 3600
        row.run_hours_range = [steps * seconds / 3600 for seconds in row.step_seconds_range]
        if price is not None:
            row.run_cost = price * row.devices * row.run_hours
            row.run_cost_range = [price * row.devices * hours for hours in row.run_hours_range]

    def _count(self, data: Data) -> int | UserError:
        key = repr(data)
        if key not in self._counts:
            try:
                self._counts[key] = epoch_examples(data)
            except UserError as error:
                self._counts[key] = error
        return self._counts[key]


def epoch_examples(data: Data) -> int:
    """Returns how many examples `input.data` trains on. It fetches and prepares nothing.

    Raises:
        UserError: If the number is not stated, and the data is not on this machine.
    """
    kept_share = 1 - (data.get("holdout") or 0)
    stated = stated_total(data)
    if stated:
        return round(stated * kept_share)
    quick = {**data, "path": _local_path(data), "num_examples": None, "estimate_counts": True}
    whole = open_for_training(quick | {"holdout": 0})
    if kept_share == 1 or whole.remote or len(whole) > _FEW_EXAMPLES:
        return max(1, round(len(whole) * kept_share))
    return len(open_for_training(quick))


def _local_path(data: Data) -> str:
    """Returns `data.path`, or the folder in which TFDS has prepared `data.name`."""
    path = str(data.get("path") or "")
    name = data.get("name")
    if not path and not name:
        raise UserError("The config names no data to count.")
    root = data.get("data_dir") or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in (path or str(root)):
        raise UserError("A plan does not count remote data.")
    if path:
        return path
    folder = Path(root, str(name).replace(":", "/")).expanduser()
    prepared = [*folder.glob("dataset_info.json"), *folder.glob("[0-9]*/dataset_info.json")]
    if len(prepared) != 1:
        raise UserError(f"A plan counts {name} only if {root} holds one prepared version of it.")
    return glob.escape(str(prepared[0].parent))
