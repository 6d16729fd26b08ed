"""Orbax checkpoints. They hold global arrays by name, so any devices can restore them."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import trees
from jaxmem.engine.step import TrainState
from jaxmem.errors import UserError


def _names(state: TrainState) -> list[str]:
    """Names the leaves `params/img/...`, `state/...`, `frozen/...` and `optimizer/...`."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    return [name.removeprefix("variables/") for name in names]


def _as_dict(state: TrainState) -> trees.Tree:
    return trees.unflatten(dict(zip(_names(state), jax.tree.leaves(state), strict=True)))


def describe_mismatch(found: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Lists the names and shapes that differ between two flat dicts of arrays, if any do."""

    def shape(arrays: dict[str, Any], name: str) -> str:
        return str(tuple(arrays[name].shape)) if name in arrays else "nothing"

    lines = [
        f"\n  {name}: has {shape(found, name)}, the model needs {shape(wanted, name)}"
        for name in sorted(found.keys() | wanted.keys(), key=lambda k: (k.startswith("optim"), k))
        if shape(found, name) != shape(wanted, name)
    ]
    return "".join(lines[:12]) + (f"\n  and {len(lines) - 12} more" if len(lines) > 12 else "")


class Checkpoints:
    """The `checkpoints` folder of a workdir. It keeps the last two, and every `keep_steps`."""

    def __init__(self, workdir: epath.Path, keep_steps: int = 0) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, keep_period=keep_steps or None, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(
            workdir / "checkpoints", options=options, item_handlers=ocp.StandardCheckpointHandler()
        )

    @property
    def latest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is copied to the host. The writing goes on in the background."""
        self._manager.save(step, args=ocp.args.StandardSave(_as_dict(state)), force=True)

    def check(self, like: TrainState) -> None:
        """Refuses a newest checkpoint whose names or shapes differ from those of `like`."""
        found = trees.flatten(self._manager.item_metadata(self.latest).tree)
        if mismatch := describe_mismatch(found, trees.flatten(_as_dict(like))):
            raise UserError(
                f"The checkpoint in {self._manager.directory} is of another model or optimizer. "
                f"Use the config that wrote it, or a new --workdir.{mismatch}"
            )

    def restore(self, like: TrainState) -> TrainState:
        """Returns the newest state, with the shardings of `like`."""
        args = ocp.args.StandardRestore(_as_dict(like))
        flat = trees.flatten(self._manager.restore(self.latest, args=args))
        return jax.tree.unflatten(jax.tree.structure(like), [flat[name] for name in _names(like)])

    def close(self) -> None:
        """Waits for the writing to end."""
        self._manager.close()
