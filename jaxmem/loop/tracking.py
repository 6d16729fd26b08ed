"""A copy of the metrics in Weights & Biases. No failure there stops a run."""

import contextlib
import inspect
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.defaults import engine_value
from jaxmem.config.values import plain
from jaxmem.errors import UserError, unknown
from jaxmem.runtime import hosts
from jaxmem.workdir import runs
from jaxmem.workdir.storage_faults import brief, names_in


class Tracker:
    """Building one checks `config.wandb`. If that is None, it does nothing."""

    def __init__(self, config: ConfigDict) -> None:
        self._arguments = plain(engine_value(config, "wandb"))
        self._run: Any = None
        if self._arguments is None:
            return
        if not isinstance(self._arguments, dict):
            raise UserError('wandb must be None or a dict, such as dict(project="mine").')
        try:
            from wandb import init
        except ImportError:
            raise UserError("The key wandb needs a package: pip install wandb") from None
        self._init = init
        known = inspect.signature(init).parameters
        for key in self._arguments.keys() - known.keys():
            raise unknown("argument of wandb.init", key, known)

    @contextlib.contextmanager
    def recording(self, workdir: epath.Path, resumed: bool) -> Iterator[None]:
        """Opens the record. A resumed run finds its id in the workdir."""
        if self._arguments is not None and hosts.leads():
            with self._tolerated():
                self._open(workdir, resumed)
        run = self._run  # A later failure clears the attribute, but the record must still end.
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            if run:
                with self._tolerated():
                    run.finish(exit_code=exit_code)

    def _open(self, workdir: epath.Path, resumed: bool) -> None:
        file = workdir / "wandb_id"
        config = runs.stored_config(workdir) | {"wandb": None}
        known = resumed and file.name in names_in(workdir)
        local_workdir = None if runs.in_bucket(workdir) else str(workdir)
        defaults = dict(
            id=file.read_text() if known else secrets.token_hex(4),
            name=workdir.name,
            dir=os.getenv("WANDB_DIR") or local_workdir,
            resume="allow",
            reinit="create_new",
            allow_val_change=True,
        )
        config |= self._arguments.get("config") or {}
        self._run = self._init(**defaults | self._arguments | {"config": config})
        runs.write_atomically(file, self._run.id)

    def log(self, line: Mapping[str, Any]) -> None:
        """Takes a whole line of metrics.jsonl, because a step cannot be added to later."""
        if self._run:
            with self._tolerated():
                metrics = {name: x for name, x in line.items() if name != "step" and x is not None}
                self._run.log(metrics, step=line["step"], commit=True)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logging.getLogger(__name__).warning(
                "Weights & Biases failed, and the run goes on without it: %s", brief(error)
            )
