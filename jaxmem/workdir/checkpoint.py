"""The format of checkpoints, and how to find and read them.

They are Orbax's, and hold global arrays by name, so that any devices can restore them.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import trees
from jaxmem.errors import RunFailed, UserError
from jaxmem.step import ema
from jaxmem.step.state import TrainState
from jaxmem.trainer import Variables
from jaxmem.workdir.best import Best
from jaxmem.workdir.runs import in_bucket, stored_config
from jaxmem.workdir.storage_faults import Damaged, brief, is_damage, names_in, reported, vanished

FORMAT = 1
"""The version of a workdir's layout. It is stored in every checkpoint."""

FINISHED = "commit_success.txt"
"""The file that Orbax writes last."""

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class TrainingData(NamedTuple):
    """What a checkpoint records of the data. A part that is not known is empty."""

    examples: int = 0
    fingerprint: str = ""


def by_name(state: TrainState) -> dict[str, Any]:
    """Names the leaves `params/img/...`, `state/...`, `frozen/...`, `optimizer/...` and so on."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removeprefix("variables/"): x
        for path, x in jax.tree.leaves_with_path(state)
    }


def checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """Adds up the bit patterns of this host's part of each array, so that sharding is no matter.

    Orbax checks its indexes, but would restore arrays with changed bytes without a word.
    """
    return {name: _checksum(array) for name, array in sorted(arrays.items())}


def _checksum(array: jax.Array | np.ndarray) -> int:
    parts: list[Any] = [array]
    if isinstance(array, jax.Array):
        parts = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
    word = f"u{min(array.dtype.itemsize, 4)}"
    return sum(int(np.asarray(part).view(word).sum(dtype=np.uint32)) for part in parts) % 2**32


def verify(notes: dict[str, Any], sums: dict[str, int]) -> None:
    """Raises `Damaged` unless these checksums are those in a checkpoint's notes."""
    for name, total in sums.items():
        if notes["checksums"].get(name) != total:
            raise Damaged(f"{name} is not as it was saved")


def notes_and_shapes(path: epath.Path) -> tuple[dict[str, Any], trees.Tree]:
    """Returns what jaxmem noted in a checkpoint, and its tree of shapes and dtypes."""
    notes = json.loads((path / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    if notes["format"] > FORMAT:
        raise UserError(f"{path} has format {notes['format']}, from a newer jaxmem. Upgrade.")
    for part in path.iterdir():
        part.stat()  # Orbax would take a part that it cannot reach for a missing one.
    return notes, dict(ocp.PyTreeCheckpointHandler().metadata(path).tree)


def is_finished(path: epath.Path) -> bool:
    """Whether a checkpoint is whole. In a bucket a marker says so, and elsewhere its name."""
    return path.name.isdecimal() and (not in_bucket(path) or FINISHED in names_in(path))


def newest_first(folder: epath.Path) -> Iterator[int]:
    """Yields the steps of the finished checkpoints."""
    steps = sorted((int(name) for name in names_in(folder) if name.isdecimal()), reverse=True)
    return (step for step in steps if is_finished(folder / str(step)))


def saved_steps(workdir: epath.Path) -> list[int]:
    """Returns the steps of the finished checkpoints, oldest first."""
    return sorted(newest_first(workdir / "checkpoints"))


def chosen_step(workdir: epath.Path, which: str) -> int:
    """Returns the step of the checkpoint that `which` names: a number, or "best"."""
    steps = saved_steps(workdir)
    listing = f"The steps that it has are: {', '.join(map(str, steps)) or 'none'}."
    if which != "best":
        if not (which.isdecimal() and int(which) in steps):
            raise UserError(f"{workdir} has no checkpoint of --step {which}. {listing}")
        return int(which)
    keep_best = stored_config(workdir).get("keep_best")
    if not (keep_best and isinstance(keep_best, str)):
        raise UserError(f"--step best needs keep_best, which {workdir} did not set. {listing}")
    best = Best(keep_best)
    best.read(workdir)
    step = best.among(steps)
    if not step:
        raise UserError(f"No checkpoint in {workdir} has a value of {best.name} yet. {listing}")
    return step


def newest_good(
    folder: epath.Path, read: Callable[[epath.Path], _T], only: int = 0
) -> tuple[int, _T]:
    """Returns the step of the newest checkpoint that is not damaged, and what `read` makes of it.

    With `only`, no other step is tried. Any fault but damage is raised.
    """
    for step in [only] if only else newest_first(folder):
        path = folder / str(step)
        try:
            with contextlib.suppress(Damaged):  # Damage counts only if it shows twice.
                return step, _read_once(path, read)
            return step, _read_once(path, read)
        except Damaged as damage:
            if only:
                raise UserError(f"{path} is damaged: {damage}.") from damage
            _log.warning("The checkpoint %s is damaged: %s", path, str(damage))
    raise UserError(
        f"No checkpoint in {folder} can be read. Restore it from a copy, or give a new --workdir."
    )


def _read_once(path: epath.Path, read: Callable[[epath.Path], _T]) -> _T:
    """Returns `read(path)`, and tells `Damaged` from the other ways in which that can fail."""
    folder = path.parent
    remedy = "Try again. If that lasts, move the folder away to use the checkpoint before it."
    with reported(f"read {path}", remedy):
        try:
            return read(path)
        except Exception as error:
            if not names_in(folder):
                raise vanished(folder.parent) from error
            if path.name not in names_in(folder):
                raise RunFailed(f"{path} was removed while it was read. Try again.") from error
            if not is_damage(error):
                raise
            reason = brief(error)
    raise Damaged(reason)


def read_variables(
    workdir: epath.Path, step: int = 0, averaged: bool = False
) -> tuple[int, Variables]:
    """Returns the step and NumPy variables of a checkpoint, by default the newest whole one.

    With `averaged`, the parameters are their moving averages. It writes nothing.
    """
    if next(newest_first(workdir / "checkpoints"), None) is None:
        raise UserError(f"{workdir} has no checkpoint. Give the --workdir of a training run.")

    def read(path: epath.Path) -> Variables:
        notes, shapes = notes_and_shapes(path)
        parts = [*Variables._fields, "ema"] if averaged else Variables._fields
        wanted = {name: tree for name, tree in shapes.items() if name in parts}
        args = ocp.args.PyTreeRestore(
            item=jax.tree.map(lambda _: 0, wanted),
            restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted),
            partial_restore=True,
        )
        found = ocp.PyTreeCheckpointHandler().restore(path, args=args)
        verify(notes, checksums(trees.flatten(found)))
        variables = Variables(*(found.get(name, {}) for name in Variables._fields))
        means = trees.flatten(found.get("ema", {}))
        if averaged and not ema.of(variables, means):
            raise UserError(
                f"{path} holds no average of the weights, only {', '.join(shapes)}. "
                "A run keeps one if it sets ema_decay."
            )
        return ema.averaged(variables, means) if averaged else variables

    return newest_good(workdir / "checkpoints", read, step)
