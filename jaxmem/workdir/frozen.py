"""Stores the weights that never change once, for all checkpoints of a run.

They go in `checkpoints/frozen-ID/`, which is whole before any checkpoint names it, is never
written again, and is removed only when no checkpoint names it. So a kill can leave an unused one
at worst.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import trees
from jaxmem.errors import RunFailed, UserError
from jaxmem.runtime import hosts
from jaxmem.step.builder import Step
from jaxmem.trainer import Clock, Variables
from jaxmem.workdir import checkpoint
from jaxmem.workdir.storage_faults import names_in, reported

_WORTHWHILE_SHARE = 0.1
"""If less of the state is frozen, each checkpoint holds it too, and so stands by itself."""


def unchanging(step: Step) -> list[str]:
    """Returns the names of the arrays to store once: those that no step can change, or none."""
    arrays = checkpoint.by_name(step.state)
    changing = {f"params/{name}" for name in step.optimizer.trained} | _changed_after_update(step)
    names = [x for x in arrays if x.startswith(("params/", "frozen/")) and x not in changing]
    sizes = {name: x.size * x.dtype.itemsize for name, x in arrays.items()}
    frozen_size = sum(sizes[name] for name in names)
    return names if frozen_size >= _WORTHWHILE_SHARE * sum(sizes.values()) else []


def _changed_after_update(step: Step) -> set[str]:
    """Returns the names of the variables that the trainer's `after_update` does not pass on."""
    changed: set[str] = set()

    def trace(variables: Variables, clock: Clock) -> None:
        if step.trainer.after_update:
            before = trees.flatten(variables._asdict())
            after = trees.flatten(step.trainer.after_update(variables, clock)._asdict())
            changed.update(name for name, x in before.items() if after[name] is not x)

    jax.eval_shape(trace, step.state.variables, Clock._make((np.int32(0), np.float32(0))))
    return changed


class FrozenWeights:
    """The folder of frozen weights that a run's next checkpoints name. All hosts use it together.

    Args:
        parent: The workdir's `checkpoints`.
        names: From `unchanging`.
        writer: That of the checkpoints. It must be idle during `store`.
    """

    def __init__(
        self, parent: epath.Path, names: Collection[str], writer: ocp.AsyncCheckpointer
    ) -> None:
        self._parent = parent
        self._names = sorted(names)
        self._writer = writer
        self._folder = ""
        self._checksums: dict[str, int] = {}
        self._files: set[tuple[str, int, int]] = set()

    def resume(self, notes: dict[str, Any], cast: set[str]) -> None:
        """Goes on with a restored checkpoint's folder, unless other weights are frozen from here.

        `cast` names the arrays that were restored in another dtype.
        """
        frozen = notes["frozen"]
        if frozen and frozen["names"] == self._names and cast.isdisjoint(self._names):
            self._use(frozen["folder"], {name: notes["checksums"][name] for name in self._names})

    def store(self, arrays: dict[str, Any]) -> tuple[dict[str, Any] | None, dict[str, int]]:
        """Writes the frozen ones among a state's arrays, unless they are stored already.

        Returns the `frozen` of a checkpoint's notes, and their checksums.
        """
        if not self._names:
            return None, {}
        if not (self._folder and hosts.leaders_value(self._is_untouched())):
            self._write({name: arrays[name] for name in self._names})
        return dict(folder=self._folder, names=self._names), self._checksums

    def remove_unused(self) -> None:
        """Removes the folders, whole or not, that neither a checkpoint nor this run needs.

        Only the leading process calls it. If any checkpoint's notes cannot be read, all stay.
        """
        with contextlib.suppress(OSError, ValueError, KeyError, RunFailed, UserError):
            names = names_in(self._parent)
            ours = rf"{checkpoint.FROZEN}(\.orbax-checkpoint-tmp.*)?"
            unused = {name for name in names if re.fullmatch(ours, name)} - {self._folder}
            for name in names:
                if unused and re.fullmatch(r"\d+(\.damaged)?", name):
                    frozen = checkpoint.read_notes(self._parent / name)["frozen"]
                    if frozen:
                        unused.discard(frozen["folder"])
            for name in unused:
                (self._parent / name).rmtree()

    def _write(self, arrays: dict[str, Any]) -> None:
        if hosts.leads():
            self.remove_unused()  # An attempt that was killed may have left one.
        folder = f"frozen-{hosts.leaders_value(secrets.randbits(32)):08x}"
        if self._folder:
            logging.getLogger(__name__).warning(
                "The frozen weights in %s have been changed or removed, so they are saved again as "
                "%s. If earlier checkpoints do not open, put a copy of that in their place.",
                self._parent / self._folder,
                folder,
            )
        self._writer.save(self._parent / folder, args=ocp.args.PyTreeSave(trees.unflatten(arrays)))
        self._writer.wait_until_finished()
        self._use(folder, checkpoint.checksums_over_hosts(arrays))

    def _use(self, folder: str, checksums: dict[str, int]) -> None:
        self._folder = folder
        self._checksums = checksums
        if hosts.leads():
            with reported(f"list {self._parent / folder}"):
                self._files = _files_in(self._parent / folder)

    def _is_untouched(self) -> bool:
        """Whether all files are as they were. Only the leading process looks."""
        return hosts.leads() and self._files <= _files_in(self._parent / self._folder)


def _files_in(folder: epath.Path) -> set[tuple[str, int, int]]:
    """Returns the path, size and time of change of each file in and below a folder."""
    files = set()
    for name in names_in(folder):
        path = folder / name
        status = path.stat()
        if status.is_directory:
            files |= _files_in(path)
        else:
            files.add((str(path), status.length, status.mtime))
    return files
