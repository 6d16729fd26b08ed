"""Orbax checkpoints. They hold global arrays by name, so any devices can restore them."""

import contextlib
import json
import logging
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import checkpoint_managers as policies

from jaxmem import trees
from jaxmem.errors import RunFailed, UserError
from jaxmem.runtime import hosts
from jaxmem.step import ema, loss_scale
from jaxmem.step.state import TrainState
from jaxmem.trainer import Variables
from jaxmem.workdir.best import Best
from jaxmem.workdir.runs import in_bucket
from jaxmem.workdir.storage_faults import Damaged, brief, is_damage, names_in, reported, vanished

FORMAT = 1
"""The version of a workdir's layout. It is stored in every checkpoint."""

_FINISHED, _KEEP = "commit_success.txt", "KEEP"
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


def _unaveraged(name: str) -> str:
    """Returns the name of the parameter that an entry of `ema` follows, and any other as it is."""
    return re.sub("^ema/", "params/", name)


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
    if changed := [name for name, total in sums.items() if saved.get(name) != total]:
        raise Damaged(f"{changed[0]} is not as it was saved")


def _notes_and_shapes(path: epath.Path) -> tuple[dict[str, Any], trees.Tree]:
    notes = json.loads((path / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    if notes["format"] > FORMAT:
        raise UserError(f"{path} has format {notes['format']}, from a newer jaxmem. Upgrade.")
    for part in path.iterdir():
        part.stat()  # Orbax would take a part that it cannot reach for a missing one.
    return notes, dict(ocp.PyTreeCheckpointHandler().metadata(path).tree)


def _finished(path: epath.Path) -> bool:
    """In a bucket a marker says that a checkpoint is finished. Elsewhere, its name does."""
    return path.name.isdecimal() and (not in_bucket(path) or _FINISHED in names_in(path))


def _steps(folder: epath.Path) -> Iterator[int]:
    """Gives those of the finished checkpoints, newest first."""
    steps = sorted((int(name) for name in names_in(folder) if name.isdecimal()), reverse=True)
    return (step for step in steps if _finished(folder / str(step)))


def saved_steps(workdir: epath.Path) -> list[int]:
    """Returns the steps of the finished checkpoints, oldest first."""
    return sorted(_steps(workdir / "checkpoints"))


def _newest_good(
    folder: epath.Path, read: Callable[[epath.Path], _T], only: int = 0
) -> tuple[int, _T]:
    """Goes back only past damage that shows twice. Any other fault is raised."""
    remedy = "Try again. If that lasts, move the folder away to use the checkpoint before it."
    for step in [only] if only else _steps(folder):
        for again in False, True:
            with reported(f"read {(path := folder / str(step))}", remedy):
                try:
                    return step, read(path)
                except Exception as error:
                    if not names_in(folder):
                        raise vanished(folder.parent) from error
                    if path.name not in names_in(folder):
                        raise RunFailed(
                            f"{path} was removed while it was read. Try again."
                        ) from error
                    if not is_damage(error):
                        raise
                    if again and only:
                        raise UserError(f"{path} is damaged: {brief(error)}.") from error
                    if again:
                        _log.warning("The checkpoint %s is damaged: %s", path, brief(error))
    raise UserError(
        f"No checkpoint in {folder} can be read. Restore it from a copy, or give a new --workdir."
    )


def _writer() -> ocp.AsyncCheckpointer:
    """Returns a writer that takes each shard from one replica, straight to ordinary host memory.

    By default Orbax has every replica slice out a part of the shard, which runs a program on
    arrays that may be offloaded. On a GPU it then copies through XLA's pinned pool, which never
    shrinks.
    """
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, enable_pinned_host_transfer=False
    )
    options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    return ocp.AsyncCheckpointer(handler, async_options=options)


# Orbax's policies choose what to keep, but its CheckpointManager is not used. That saves in
# STEP/default/, which is not format 1, and removes a checkpoint in place, so that a kill leaves
# half of one under a whole one's name.
class Checkpoints:
    """The `checkpoints` folder of a workdir. All hosts use it together.

    Args:
        workdir: The run's folder.
        keep_last: How many of the newest to keep.
        keep_steps: Multiples of this are kept for good.
        best: The one that it prefers is kept too.
    """

    def __init__(
        self, workdir: epath.Path, keep_last: int = 2, keep_steps: int = 0, best: Best | None = None
    ) -> None:
        self._best = best or Best("")
        self._folder, self._keep_steps = workdir / "checkpoints", keep_steps
        multiples = [policies.EveryNSteps(keep_steps)] if keep_steps else []
        self._policy = policies.AnyPreservationPolicy([policies.LatestN(keep_last), *multiples])
        self._writer = _writer()
        self._writing = 0
        if hosts.leads():
            with reported(f"write in {self._folder}"):
                self._folder.mkdir(exist_ok=True)
            self._remove_drafts()

    @property
    def latest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return next(_steps(self._folder), 0)

    def save(self, step: int, state: TrainState, data: TrainingData | None = None) -> None:
        """Returns once the state is copied to the host. The writing goes on in the background."""
        self.wait()
        arrays, self._writing = by_name(state), step
        notes = dict(format=FORMAT, checksums=_over_hosts(_checksums(arrays)))
        notes |= (data or TrainingData())._asdict()
        with self._reporting():
            args = ocp.args.PyTreeSave(trees.unflatten(arrays))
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
        written, self._writing = self._writing, 0
        if written and hosts.leads():
            if self._keep_steps and written % self._keep_steps == 0:
                self.keep([written])
            found: Any = [types.SimpleNamespace(step=x) for x in sorted(_steps(self._folder))]
            kept = self._policy.should_preserve(found, context=policies.PreservationContext())
            best = self._best.among(x.step for x in found)
            for x, keep in zip(found, kept, strict=True):
                if (
                    not keep
                    and x.step != best
                    and _KEEP not in names_in(self._folder / str(x.step))
                ):
                    self._discard(x.step)
            self._remove_drafts()

    def keep(self, steps: Iterable[int]) -> None:
        """Marks these checkpoints, so that they outlast any later config."""
        with reported(f"write in {self._folder}"):
            for step in steps:
                (self._folder / str(step) / _KEEP).write_text("")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        remedy = "Earlier checkpoints are whole. If the disk is full, make room."
        try:
            with reported(f"save step {self._writing} in {self._folder}", remedy):
                yield
        except RunFailed as error:
            self._writing = 0
            if hosts.leads():
                self._remove_drafts()
            raise RunFailed(f"{error} The same command goes on from step {self.latest}.") from error

    def _discard(self, step: int) -> None:
        """Makes it a draft at one stroke, so that nothing half removed is taken for whole."""
        with reported(f"remove step {step} from {self._folder}"):
            if in_bucket(self._folder):
                (self._folder / str(step) / _FINISHED).unlink()
            else:
                self._rename(step, "tmp")

    def _rename(self, step: int, ending: str) -> None:
        target = self._folder / f"{step}.{ending}"
        target.rmtree(missing_ok=True)
        (self._folder / str(step)).rename(target)

    def _remove_drafts(self) -> None:
        with contextlib.suppress(OSError, RunFailed):  # What stays is removed the next time.
            for name in names_in(self._folder):
                ours = re.fullmatch(r"\d+(\.tmp|\.orbax-checkpoint-tmp.*)?", name)
                if ours and not _finished(self._folder / name):
                    (self._folder / name).rmtree()

    def check(self, like: TrainState) -> TrainingData:
        """Refuses checkpoints whose names or shapes differ from those of `like`.

        Returns what the training data was when the newest was saved.
        """
        notes, found = _newest_good(self._folder, _notes_and_shapes)[1]
        optional: Any = {"ema": {}, "loss_scale": {}}
        found, wanted = trees.flatten(found | optional), by_name(like._replace(**optional))
        if mismatch := trees.describe_mismatch(found, wanted):
            raise UserError(
                f"The checkpoint in {self._folder} is of another model or optimizer. "
                f"Use the config that wrote it, or a new --workdir.{mismatch}"
            )
        return TrainingData(int(notes.get("examples", 0)), notes.get("fingerprint", ""))

    def restore(self, like: TrainState) -> tuple[int, TrainState]:
        """Returns the newest whole state, with the shardings and dtypes of `like`, and its step.

        Newer ones are damaged. They are renamed to `STEP.damaged`, for the user to remove.
        An average that was not saved starts from the parameters, and one that is not wanted goes.
        A loss scale that was not saved starts anew.
        """
        wanted, mesh = by_name(like), jax.tree.leaves(like)[0].sharding.mesh
        scaling = jax.jit(loss_scale.start, out_shardings=NamedSharding(mesh, P()))
        places = trees.flatten({"loss_scale": scaling.trace().out_info}) | wanted

        def read_own(path: epath.Path) -> tuple[dict[str, Any], dict[str, Any]]:
            notes, shapes = _notes_and_shapes(path)
            stored = trees.flatten(shapes)  # The checksums are of the dtypes that were saved.
            target = {
                name: places.get(name, places[_unaveraged(name)]).update(dtype=x.dtype)
                for name, x in stored.items()
            }
            args = ocp.args.StandardRestore(trees.unflatten(target))
            return notes, trees.flatten(ocp.StandardCheckpointHandler().restore(path, args=args))

        def read(path: epath.Path) -> TrainState:
            failed = damaged = False
            try:
                notes, found = read_own(path)
            except Exception as error:
                failed, damaged = True, is_damage(error)
                raise
            finally:  # Each host reads its own shards, so one may fail alone.
                outcomes = hosts.everyone(failed, damaged)
            if [True, False] in outcomes:
                raise OSError("another process cannot read its part")
            if [True, True] in outcomes:
                raise Damaged("another process found its part damaged")
            _verify(notes, _over_hosts(_checksums(found)))
            found = trees.flatten({"loss_scale": scaling() if like.loss_scale else {}}) | found
            for name, x in wanted.items():
                if name not in found:
                    copy = jax.jit(jnp.copy, out_shardings=x.sharding)
                    found[name] = copy(found[_unaveraged(name)])
            leaves = [found.pop(name).astype(x.dtype) for name, x in wanted.items()]
            return jax.tree.unflatten(jax.tree.structure(like), leaves)

        step, state = _newest_good(self._folder, read)
        hosts.everyone(step)  # Nothing is renamed until all have read.
        for newer in _steps(self._folder) if hosts.leads() else ():
            if newer > step:
                with reported(f"set step {newer} aside in {self._folder}"):
                    self._rename(newer, "damaged")
                _log.warning("Going back to step %d. %d.damaged may be removed.", step, newer)
        return step, state


def read_variables(
    workdir: epath.Path, step: int = 0, averaged: bool = False
) -> tuple[int, Variables]:
    """Returns the step and NumPy variables of a checkpoint, by default the newest whole one.

    With `averaged`, the parameters are their moving averages. It writes nothing.
    """
    if next(_steps(workdir / "checkpoints"), None) is None:
        raise UserError(f"{workdir} has no checkpoint. Give the --workdir of a training run.")

    def read(path: epath.Path) -> Variables:
        notes, shapes = _notes_and_shapes(path)
        parts = [*Variables._fields, "ema"] if averaged else Variables._fields
        wanted = {name: tree for name, tree in shapes.items() if name in parts}
        args = ocp.args.PyTreeRestore(
            item=jax.tree.map(lambda _: 0, wanted),
            restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted),
            partial_restore=True,
        )
        found = ocp.PyTreeCheckpointHandler().restore(path, args=args)
        _verify(notes, _checksums(trees.flatten(found)))
        variables = Variables(*(found.get(name, {}) for name in Variables._fields))
        means = trees.flatten(found.get("ema", {}))
        if averaged and not ema.of(variables, means):
            raise UserError(
                f"{path} holds no average of the weights, only {', '.join(shapes)}. "
                "A run keeps one if it sets ema_decay."
            )
        return ema.averaged(variables, means) if averaged else variables

    return _newest_good(workdir / "checkpoints", read, step)
