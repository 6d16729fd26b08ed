"""The format of checkpoints, and how to find and read them.

They are Orbax's, and hold global arrays by name, so that any devices can restore them. Weights
that never change may lie in one more Orbax folder beside them, which `frozen.py` writes.
"""

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import trees
from jaxmem.errors import RunFailed, UserError
from jaxmem.runtime import hosts, mapped, resident
from jaxmem.step import ema
from jaxmem.step.state import TrainState
from jaxmem.trainer import Variables
from jaxmem.workdir import migrations
from jaxmem.workdir.best import Best
from jaxmem.workdir.runs import in_bucket, stored_config
from jaxmem.workdir.storage_faults import Damaged, brief, is_damage, names_in, reported, vanished

FROZEN = r"frozen-[0-9a-f]{8}"
"""Matches the name of a folder of weights that several checkpoints share."""

FINISHED = "commit_success.txt"
"""The file that Orbax writes last."""

_PORTIONS = 16
"""The host reads a model in about this many parts."""
_SMALLEST_PORTION = 2**20
"""A model with no more parameters than this is read at once."""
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


def checksums_over_hosts(arrays: dict[str, Any]) -> dict[str, int]:
    """Returns the checksums of the whole arrays. All hosts call it together."""
    own = checksums(arrays)
    columns = zip(*hosts.everyone(*own.values()), strict=True)
    return {name: sum(column) % 2**32 for name, column in zip(own, columns, strict=True)}


def verify(notes: dict[str, Any], sums: dict[str, int]) -> None:
    """Raises `Damaged` unless these checksums are those in a checkpoint's notes."""
    for name, total in sums.items():
        if notes["checksums"].get(name) != total:
            frozen = notes["frozen"]
            place = f" in {frozen['folder']}" if frozen and name in frozen["names"] else ""
            raise Damaged(f"{name}{place} is not as it was saved")


def read_notes(path: epath.Path) -> dict[str, Any]:
    """Returns what jaxmem noted in a checkpoint.

    Its `checksums` cover all arrays. Its `frozen` is None, or has the `folder` beside it that holds
    some of them, and their `names`.
    """
    notes = json.loads((path / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    return migrations.upgraded_notes(notes, str(path))


def read_arrays(
    path: epath.Path, read: Callable[[epath.Path, trees.Tree], trees.Tree]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a checkpoint's notes, and what `read(folder, shapes)` finds in its folders."""
    notes = read_notes(path)
    found = trees.flatten(read(path, _shapes(path)))
    if not notes["frozen"]:
        return notes, found
    name = notes["frozen"]["folder"]
    if not re.fullmatch(FROZEN, name) or name not in names_in(path.parent):
        raise Damaged(f"the folder {name} beside it, with its frozen weights, is missing")
    folder = path.parent / name
    with _blaming(folder):
        shapes = _shapes(folder)
        if sorted(trees.flatten(shapes)) != notes["frozen"]["names"]:
            raise Damaged("they are those of another run")
        return notes, found | trees.flatten(read(folder, shapes))


@contextlib.contextmanager
def _blaming(frozen_folder: epath.Path) -> Iterator[None]:
    """Meanwhile, errors name this folder, and not just the checkpoint that needs it."""
    try:
        yield
    except Exception as error:
        if is_damage(error):
            raise Damaged(f"its frozen weights in {frozen_folder.name}: {brief(error)}") from None
        with reported(f"read {frozen_folder}"):
            raise


def _shapes(folder: epath.Path) -> trees.Tree:
    for part in folder.iterdir():
        part.stat()  # Orbax would take a part that it cannot reach for a missing one.
    return dict(ocp.PyTreeCheckpointHandler().metadata(folder).tree)


def notes_and_shapes(path: epath.Path) -> tuple[dict[str, Any], trees.Tree]:
    """Returns what jaxmem noted in a checkpoint, and its tree of shapes and dtypes."""
    notes, shapes = read_arrays(path, lambda _, shapes: shapes)
    return notes, trees.unflatten(shapes)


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
    if best.is_start_better(step):
        raise UserError(
            f"The best weights of {workdir} are those of its model_init: {best.name} was "
            f"{best.values[0]:.4g} before training, and at best {best.values[step]:.4g} since. "
            f"Use model_init itself, or give --step {step} for the best checkpoint, which export "
            "can --blend with it."
        )
    return step


def newest_good(
    folder: epath.Path, read: Callable[[epath.Path], _T], only: int = 0
) -> tuple[int, _T]:
    """Returns the step of the newest checkpoint that is not damaged, and what `read` makes of it.

    With `only`, no other step is tried. Any fault but damage is raised.
    """
    newest_damage = ""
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
            newest_damage = newest_damage or f" Step {step} is damaged: {damage}."
    raise UserError(
        f"No checkpoint in {folder} can be read.{newest_damage} Restore it from a copy, or give a "
        "new --workdir."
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

    def read_folder(folder: epath.Path, shapes: trees.Tree) -> trees.Tree:
        parts = [*Variables._fields, "ema"] if averaged else Variables._fields
        wanted = trees.flatten({name: tree for name, tree in shapes.items() if name in parts})
        arrays: dict[str, np.ndarray] = {}
        for names in _portions(wanted):
            arrays |= _read_on_host(folder, names)
            resident.release()
        return trees.unflatten(arrays)

    def read(path: epath.Path) -> Variables:
        notes, arrays = read_arrays(path, read_folder)
        verify(notes, checksums(arrays))
        found = trees.unflatten(arrays)
        variables = Variables(*(found.get(name, {}) for name in Variables._fields))
        means = trees.flatten(found.get("ema", {}))
        if averaged and not ema.of(variables, means):
            raise UserError(
                f"{path} holds no average of the weights. A run keeps one if it sets ema_decay."
            )
        return ema.averaged(variables, means) if averaged else variables

    return newest_good(workdir / "checkpoints", read, step)


def _portions(shapes: dict[str, Any]) -> Iterator[list[str]]:
    """Yields the names of arrays to read together, the largest first.

    Orbax holds several copies of what it is reading, so that is kept to a small part of the whole.
    """
    sizes = {name: math.prod(x.shape) for name, x in shapes.items()}
    limit = max(sum(sizes.values()) // _PORTIONS, _SMALLEST_PORTION)
    names: list[str] = []
    total = 0
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if names and total + sizes[name] > limit:
            yield names
            names, total = [], 0
        names.append(name)
        total += sizes[name]
    if names:
        yield names


def _read_on_host(folder: epath.Path, names: list[str]) -> dict[str, np.ndarray]:
    """Returns these arrays in pages of their own, which a CPU device takes without a copy."""
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    args = ocp.args.PyTreeRestore(
        item=trees.unflatten(dict.fromkeys(names, 0)),
        restore_args=trees.unflatten(dict.fromkeys(names, as_numpy)),
        partial_restore=True,
    )
    found = trees.flatten(ocp.PyTreeCheckpointHandler().restore(folder, args=args))
    resident.release()
    arrays = {name: mapped.empty(x.shape, x.dtype) for name, x in found.items()}
    for name, x in found.items():
        arrays[name][...] = x
    return arrays
