"""Orbax checkpoints. They hold global arrays by name, so any devices can restore them."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import hosts, trees
from jaxmem.engine.step import TrainState
from jaxmem.engine.storage_faults import brief, may_pass
from jaxmem.errors import RunFailed, UserError
from jaxmem.trainer import Variables

FORMAT = 1
"""The version of a workdir's layout. It is stored in every checkpoint."""

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


def _by_name(state: TrainState) -> dict[str, Any]:
    """Names the leaves `params/img/...`, `state/...`, `frozen/...` and `optimizer/...`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removeprefix("variables/"): x
        for path, x in jax.tree.leaves_with_path(state)
    }


def _checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """Adds up each array's bit patterns, which gives one result however it is sharded.

    Orbax checks its indexes, but would restore arrays with changed bytes without a word.
    """

    def own(x: Any) -> int:
        shards = getattr(x, "addressable_shards", None)
        parts = [x] if shards is None else [s.data for s in shards if not s.replica_id]
        words = (np.asarray(part).view(f"u{min(x.dtype.itemsize, 4)}") for part in parts)
        return sum(int(part.sum(dtype=np.uint32)) for part in words) % 2**32

    return {name: own(x) for name, x in sorted(arrays.items())}


def _over_hosts(sums: dict[str, int]) -> dict[str, int]:
    columns = zip(*hosts.everyone(*sums.values()), strict=True)
    return {name: sum(column) % 2**32 for name, column in zip(sums, columns, strict=True)}


def _verify(notes: dict[str, Any], sums: dict[str, int]) -> None:
    saved = notes["checksums"]
    if changed := [name for name, total in sums.items() if saved[name] != total]:
        raise ValueError(f"{changed[0]} is not as it was saved")


def _notes(path: epath.Path) -> dict[str, Any]:
    notes: dict[str, Any] = json.loads((path / "_CHECKPOINT_METADATA").read_text())[
        "custom_metadata"
    ]
    if notes["format"] > FORMAT:
        raise UserError(f"{path} has format {notes['format']}, from a newer jaxmem. Upgrade.")
    return notes


def _steps(folder: epath.Path) -> list[int]:
    """Returns those of the finished checkpoints, newest first."""
    paths = [x for x in folder.iterdir() if x.name.isdecimal()] if folder.exists() else []
    # In a bucket a marker says that one is finished. Elsewhere, its name does.
    finished = (x for x in paths if "://" not in str(x) or (x / "commit_success.txt").exists())
    return sorted((int(path.name) for path in finished), reverse=True)


def _newest_good(folder: epath.Path, read: Callable[[epath.Path], _T]) -> tuple[int, _T]:
    for step in _steps(folder):
        try:
            return step, read(folder / str(step))
        except (UserError, RunFailed, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax, TensorStore and JSON have no error class in common.
            if may_pass(error):
                raise RunFailed(
                    f"Cannot read {folder / str(step)}: {brief(error)}. Try again."
                ) from error
            _log.warning("The checkpoint %s is damaged: %s", folder / str(step), brief(error))
    raise UserError(
        f"No checkpoint in {folder} can be read. Restore it from a copy, or give a new --workdir."
    )


class Checkpoints:
    """The `checkpoints` folder of a workdir. All hosts use it together.

    Args:
        workdir: The run's folder.
        keep_last: How many of the newest to keep.
        keep_steps: Multiples of this are kept for good.
    """

    def __init__(self, workdir: epath.Path, keep_last: int = 2, keep_steps: int = 0) -> None:
        self._folder, self._keep = workdir / "checkpoints", (keep_last, keep_steps)
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        self._writer = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), async_options=options)
        self._writing = 0
        if hosts.leads():
            self._folder.mkdir(exist_ok=True)
            self._remove_drafts()

    @property
    def latest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(_steps(self._folder), default=0)

    def save(self, step: int, state: TrainState, examples: int = 0) -> None:
        """Returns once the state is copied to the host. The writing goes on in the background."""
        self.wait()
        arrays, self._writing = _by_name(state), step
        notes = dict(format=FORMAT, examples=examples, checksums=_over_hosts(_checksums(arrays)))
        with self._reporting():
            args = ocp.args.StandardSave(trees.unflatten(arrays))
            self._writer.save(
                self._folder / str(step), args=args, force=True, custom_metadata=notes
            )

    def poll(self) -> None:
        """Raises if the writing has failed, and removes old checkpoints if it has succeeded."""
        with self._reporting():
            self._writer.check_for_errors()
        if self._writing and self.latest == self._writing:
            self.wait()

    def wait(self) -> None:
        """Waits for the writing to end. Only then are older checkpoints removed."""
        with self._reporting():
            self._writer.wait_until_finished()
        if self._writing and hosts.leads():
            keep_last, period = self._keep
            for step in _steps(self._folder)[keep_last:]:
                if not period or step % period:
                    self._rename(step, "tmp")  # So that nothing half removed is taken for whole.
            self._remove_drafts()
        self._writing = 0

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            step, self._writing = self._writing, 0
            if hosts.leads():
                self._remove_drafts()
            raise RunFailed(
                f"Cannot save step {step} in {self._folder}: {brief(error)}\nEarlier checkpoints "
                f"are whole. If the disk is full, make room. The same command then goes on from "
                f"step {self.latest}."
            ) from error

    def _rename(self, step: int, ending: str) -> None:
        target = self._folder / f"{step}.{ending}"
        target.rmtree(missing_ok=True)
        (self._folder / str(step)).rename(target)

    def _remove_drafts(self) -> None:
        for path in self._folder.iterdir():
            if re.fullmatch(r"\d+\.(tmp|orbax-checkpoint-tmp.*)", path.name):
                with contextlib.suppress(OSError):
                    path.rmtree()

    def check(self, like: TrainState) -> int:
        """Refuses checkpoints whose names or shapes differ from those of `like`.

        Returns the size of the training data when the newest was saved, or 0 if unknown.
        """
        notes, found = _newest_good(self._folder, _notes_and_shapes)[1]
        if mismatch := trees.describe_mismatch(trees.flatten(found), _by_name(like)):
            raise UserError(
                f"The checkpoint in {self._folder} is of another model or optimizer. "
                f"Use the config that wrote it, or a new --workdir.{mismatch}"
            )
        return int(notes.get("examples", 0))

    def restore(self, like: TrainState) -> tuple[int, TrainState]:
        """Returns the newest whole state, with the shardings of `like`, and its step.

        Newer ones are damaged. They are renamed to `STEP.damaged`, for the user to remove.
        """
        wanted = _by_name(like)

        def read(path: epath.Path) -> TrainState:
            args, failed = ocp.args.StandardRestore(trees.unflatten(wanted)), True
            try:
                found = trees.flatten(ocp.StandardCheckpointHandler().restore(path, args=args))
                failed = False
            finally:  # Each host reads its own shards, so one may fail alone.
                failures = hosts.everyone(failed)
            if [1] in failures:
                raise ValueError(f"process {failures.index([1])} cannot read its part")
            sums = _over_hosts(_checksums(found))  # First, as the others wait in it.
            _verify(_notes(path), sums)
            return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

        step, state = _newest_good(self._folder, read)
        hosts.everyone(step)  # Nothing is renamed until all have read.
        for newer in _steps(self._folder) if hosts.leads() else ():
            if newer > step:
                self._rename(newer, "damaged")
                _log.warning("Going back to step %d. %d.damaged may be removed.", step, newer)
        return step, state


def _notes_and_shapes(path: epath.Path) -> tuple[dict[str, Any], trees.Tree]:
    return _notes(path), dict(ocp.PyTreeCheckpointHandler().metadata(path).tree)


def read_variables(workdir: epath.Path) -> tuple[int, Variables]:
    """Returns the step and the NumPy variables of the newest whole checkpoint. Writes nothing."""
    if not _steps(workdir / "checkpoints"):
        raise UserError(f"{workdir} has no checkpoint. Give the --workdir of a training run.")

    def read(path: epath.Path) -> Variables:
        notes, shapes = _notes_and_shapes(path)
        wanted = {name: tree for name, tree in shapes.items() if name in Variables._fields}
        args = ocp.args.PyTreeRestore(
            item=jax.tree.map(lambda _: 0, wanted),
            restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted),
            partial_restore=True,
        )
        found = ocp.PyTreeCheckpointHandler().restore(path, args=args)
        _verify(notes, _checksums(trees.flatten(found)))
        return Variables(*(found.get(name, {}) for name in Variables._fields))

    return _newest_good(workdir / "checkpoints", read)
