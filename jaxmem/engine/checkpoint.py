"""Orbax checkpoints. They hold global arrays by name, so any devices can restore them."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmem import trees
from jaxmem.engine.step import TrainState
from jaxmem.errors import UserError
from jaxmem.trainer import Variables


def _names(state: TrainState) -> list[str]:
    """Names the leaves `params/img/...`, `state/...`, `frozen/...` and `optimizer/...`."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    return [name.removeprefix("variables/") for name in names]


def _as_dict(state: TrainState) -> trees.Tree:
    return trees.unflatten(dict(zip(_names(state), jax.tree.leaves(state), strict=True)))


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
        if mismatch := trees.describe_mismatch(found, trees.flatten(_as_dict(like))):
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


def read_variables(workdir: epath.Path) -> tuple[int, Variables]:
    """Returns the step and the NumPy variables of the newest checkpoint. It writes nothing."""
    folder = workdir / "checkpoints"
    steps = ocp.utils.checkpoint_steps(folder) if folder.exists() else []
    if not steps:
        raise UserError(f"{workdir} has no checkpoint. Give the --workdir of a training run.")
    options = ocp.CheckpointManagerOptions(create=False)
    with ocp.CheckpointManager(
        folder, options=options, item_handlers=ocp.PyTreeCheckpointHandler()
    ) as reader:
        saved = reader.item_metadata(max(steps)).tree
        wanted = {name: saved[name] for name in Variables._fields if name in saved}
        args = ocp.args.PyTreeRestore(
            item=jax.tree.map(lambda _: 0, wanted),
            restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted),
            partial_restore=True,
        )
        found = reader.restore(max(steps), args=args)
    return max(steps), Variables(*(found.get(name, {}) for name in Variables._fields))
