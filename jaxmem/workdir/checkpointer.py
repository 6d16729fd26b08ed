"""Saves, prunes and restores the checkpoints of a training run."""

import contextlib
import logging
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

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
from jaxmem.step import loss_scale
from jaxmem.step.state import TrainState
from jaxmem.workdir import checkpoint, migrations
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import TrainingData, by_name, checksums_over_hosts
from jaxmem.workdir.frozen import FrozenWeights
from jaxmem.workdir.runs import in_bucket
from jaxmem.workdir.storage_faults import Damaged, is_damage, names_in, reported

_KEEP = "KEEP"
"""The name of the file that marks a checkpoint as kept for good."""
_log = logging.getLogger(__name__)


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
# STEP/default/, which is not our layout, and removes a checkpoint in place, so that a kill leaves
# half of one under a whole one's name.
class Checkpoints:
    """The `checkpoints` folder of a workdir. All hosts use it together.

    Args:
        workdir: The run's folder.
        keep_last: How many of the newest to keep.
        keep_steps: Multiples of this are kept for good.
        best: The one that it prefers is kept too.
        unchanging: The names of the arrays that no step changes, which are stored only once.
    """

    def __init__(
        self,
        workdir: epath.Path,
        keep_last: int = 2,
        keep_steps: int = 0,
        best: Best | None = None,
        unchanging: Collection[str] = (),
    ) -> None:
        self._best = best or Best("")
        self._folder = workdir / "checkpoints"
        self._keep_steps = keep_steps
        multiples = [policies.EveryNSteps(keep_steps)] if keep_steps else []
        self._policy = policies.AnyPreservationPolicy([policies.LatestN(keep_last), *multiples])
        self._writer = _writer()
        self._frozen = FrozenWeights(self._folder, unchanging, self._writer)
        self._writing = 0
        if hosts.leads():
            with reported(f"write in {self._folder}"):
                self._folder.mkdir(exist_ok=True)
            self._remove_drafts()

    @property
    def latest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return next(checkpoint.newest_first(self._folder), 0)

    def save(self, step: int, state: TrainState, data: TrainingData | None = None) -> None:
        """Returns once the state is copied to the host. The writing goes on in the background.

        Only frozen weights that are not stored yet are written at once.
        """
        self.wait()
        self._writing = step
        arrays = by_name(state)
        with self._reporting():
            frozen, frozen_sums = self._frozen.store(arrays)
            own = {name: x for name, x in arrays.items() if name not in frozen_sums}
            notes = dict(frozen=frozen, checksums=checksums_over_hosts(own) | frozen_sums)
            notes = migrations.with_format(notes | (data or TrainingData())._asdict())
            args = ocp.args.PyTreeSave(trees.unflatten(own))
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
        written = self._writing
        self._writing = 0
        if written and hosts.leads():
            if self._keep_steps and written % self._keep_steps == 0:
                self.keep([written])
            for step in self._outdated():
                self._discard(step)
            self._remove_drafts()
            self._frozen.remove_unused()

    def _outdated(self) -> Iterator[int]:
        """Yields the steps of the checkpoints that nothing keeps."""
        steps = sorted(checkpoint.newest_first(self._folder))
        infos: Any = [types.SimpleNamespace(step=step) for step in steps]
        preserved = self._policy.should_preserve(infos, context=policies.PreservationContext())
        best = self._best.among(steps)
        for step, is_preserved in zip(steps, preserved, strict=True):
            if not (is_preserved or step == best or _KEEP in names_in(self._folder / str(step))):
                yield step

    def keep(self, steps: Iterable[int]) -> None:
        """Marks these checkpoints, so that they outlast any later config."""
        with reported(f"write in {self._folder}"):
            for step in steps:
                (self._folder / str(step) / _KEEP).write_text("")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Turns a failed save into one line, and removes what it has left."""
        remedy = "Earlier checkpoints are whole. If the disk is full, make room."
        try:
            with reported(f"save step {self._writing} in {self._folder}", remedy):
                yield
        except RunFailed as error:
            self._writing = 0
            if hosts.leads():
                self._remove_drafts()
                self._frozen.remove_unused()
            raise RunFailed(f"{error} The same command goes on from step {self.latest}.") from error

    def _discard(self, step: int) -> None:
        """Turns a checkpoint into a draft atomically, so that half of one never counts as whole."""
        with reported(f"remove step {step} from {self._folder}"):
            if in_bucket(self._folder):
                (self._folder / str(step) / checkpoint.FINISHED).unlink()
            else:
                self._rename(step, "tmp")

    def _rename(self, step: int, ending: str) -> None:
        target = self._folder / f"{step}.{ending}"
        target.rmtree(missing_ok=True)
        (self._folder / str(step)).rename(target)

    def _remove_drafts(self) -> None:
        """Removes the folders of checkpoints that are unfinished or discarded."""
        with contextlib.suppress(OSError, RunFailed):  # What stays is removed the next time.
            for name in names_in(self._folder):
                ours = re.fullmatch(r"\d+(\.tmp|\.orbax-checkpoint-tmp.*)?", name)
                if ours and not checkpoint.is_finished(self._folder / name):
                    (self._folder / name).rmtree()

    def check(self, like: TrainState) -> TrainingData:
        """Refuses checkpoints whose names or shapes differ from those of `like`.

        Returns what the training data was when the newest was saved.
        """
        _, (notes, shapes) = checkpoint.newest_good(self._folder, checkpoint.notes_and_shapes)
        optional: dict[str, Any] = {"ema": {}, "loss_scale": {}}
        found = trees.flatten(shapes | optional)
        mismatch = trees.describe_mismatch(found, by_name(like._replace(**optional)))
        if mismatch:
            raise UserError(
                f"The checkpoint in {self._folder} is of another model or optimizer. "
                "Use the config that wrote it, which is the default without --config, or a new "
                f"--workdir.{mismatch}"
            )
        return TrainingData(int(notes.get("examples", 0)), notes.get("fingerprint", ""))

    def restore(self, like: TrainState) -> tuple[int, TrainState]:
        """Returns the newest whole state, with the shardings and dtypes of `like`, and its step.

        Newer ones are damaged. They are renamed to `STEP.damaged`, for the user to remove.
        An average that was not saved starts from the parameters, and one that is not wanted goes.
        A loss scale that was not saved starts anew.
        """
        step, restored = checkpoint.newest_good(self._folder, _Restorer(like).read)
        hosts.everyone(step)  # Nothing is renamed until all have read.
        if hosts.leads():
            self._set_aside_newer(step)
        self._frozen.resume(restored.notes, restored.cast)
        return step, restored.state

    def _set_aside_newer(self, step: int) -> None:
        for newer in checkpoint.newest_first(self._folder):
            if newer > step:
                with reported(f"set step {newer} aside in {self._folder}"):
                    self._rename(newer, "damaged")
                _log.warning("Going back to step %d. %d.damaged may be removed.", step, newer)


class _Restored(NamedTuple):
    """A state, its checkpoint's notes, and the names of the arrays that got another dtype."""

    state: TrainState
    notes: dict[str, Any]
    cast: set[str]


class _Restorer:
    """Reads checkpoints as states with the shardings and dtypes of `like`."""

    def __init__(self, like: TrainState) -> None:
        self._like = like
        self._wanted = by_name(like)
        mesh = jax.tree.leaves(like)[0].sharding.mesh
        self._new_loss_scale = jax.jit(loss_scale.start, out_shardings=NamedSharding(mesh, P()))

    def read(self, path: epath.Path) -> _Restored:
        """All hosts call it together. Each reads its own shards, and all fail if one does."""
        failed = damaged = False
        try:
            notes, found = checkpoint.read_arrays(path, self._read_own_shards)
        except Exception as error:
            failed = True
            damaged = is_damage(error)
            raise
        finally:
            outcomes = hosts.everyone(failed, damaged)
        if any(has_failed and not is_damaged for has_failed, is_damaged in outcomes):
            raise OSError("another process cannot read its part")
        if any(is_damaged for _, is_damaged in outcomes):
            raise Damaged("another process found its part damaged")
        checkpoint.verify(notes, checksums_over_hosts(found))

        self._add_missing(found)
        cast = {name for name, x in self._wanted.items() if found[name].dtype != x.dtype}
        leaves = [found.pop(name).astype(x.dtype) for name, x in self._wanted.items()]
        return _Restored(jax.tree.unflatten(jax.tree.structure(self._like), leaves), notes, cast)

    def _read_own_shards(self, folder: epath.Path, shapes: trees.Tree) -> trees.Tree:
        """Returns the arrays in the saved dtypes, which the checksums are of."""
        places = trees.flatten({"loss_scale": self._new_loss_scale.trace().out_info}) | self._wanted
        target = {
            name: places.get(name, places[_unaveraged(name)]).update(dtype=stored.dtype)
            for name, stored in trees.flatten(shapes).items()
        }
        args = ocp.args.StandardRestore(trees.unflatten(target))
        return ocp.StandardCheckpointHandler().restore(folder, args=args)

    def _add_missing(self, found: dict[str, jax.Array]) -> None:
        """Starts the loss scale and the averages that are wanted but were not saved."""
        if self._like.loss_scale:
            for name, start in trees.flatten({"loss_scale": self._new_loss_scale()}).items():
                found.setdefault(name, start)
        for name, wanted in self._wanted.items():
            if name not in found:
                copy = jax.jit(jnp.copy, out_shardings=wanted.sharding)
                found[name] = copy(found[_unaveraged(name)])


def _unaveraged(name: str) -> str:
    """Returns the name of the parameter that an entry of `ema` follows, and any other as it is."""
    return re.sub("^ema/", "params/", name)
