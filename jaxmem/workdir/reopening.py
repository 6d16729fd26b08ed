"""Gives a command the config that a workdir stores, in place of a --config."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins, registry
from jaxmem.workdir import exact_values, runs
from jaxmem.workdir.anchoring import anchored
from jaxmem.workdir.storage_faults import names_in

_log = logging.getLogger(__name__)


def reopen(workdir: epath.Path, overrides: Mapping[str, Any], step: int = 0) -> ConfigDict:
    """Returns the stored config with `overrides`, as `load_config` would return the run's file.

    It runs no code that only the workdir names, and refuses a config that needs such code.

    Args:
        workdir: The run's folder.
        overrides: Values by dotted key. Their paths start at the working directory.
        step: The checkpoint whose config is wanted, or 0 for the latest config.
    """
    if runs.CONFIG not in names_in(workdir):
        raise UserError(
            f"{workdir} holds no run, so there is no stored config. Give the --workdir of a "
            "training run, or a --config."
        )
    origin = runs.read_origin(workdir, step)
    stored = runs.stored_config(workdir, step)
    values = exact_values.restored(stored, exact_values.decoded(origin.values))
    values = _from_here(values, runs.located(values, workdir, step))

    values["trainer"] = overrides.get("trainer") or _trusted_trainer(values["trainer"], workdir)
    for entry in _evaluator_files(values).values():
        entry["type"] = plugins.vetted(entry["type"])
    values = plain(runs.checked_config(values, overrides))
    _load_evaluators(values, workdir)
    _refuse_lost_values(values, workdir)
    _refuse_unregistered(values, origin.registered, workdir)
    return ConfigDict(values, type_safe=False)


def _from_here(values: dict[str, Any], meant: dict[str, Any]) -> dict[str, Any]:
    """Returns the values with paths that mean here what they meant where the run started."""
    shown = trees.flatten(exact_values.as_json(meant), ".")
    here = trees.flatten(exact_values.as_json(anchored(values, [Path.cwd()])), ".")
    if shown == here:
        return values
    for key, value in shown.items():
        if value != here[key]:
            _log.info("%s is %s", key, value)
    return meant


def _trusted_trainer(stored: str, workdir: epath.Path) -> str:
    if plugins.vetted(stored).startswith(plugins.UNTRUSTED):
        raise UserError(
            f"The run in {workdir} has a trainer of its own, and a workdir may not run code. "
            f"If you trust that code, add --trainer {shlex.quote(str(stored))}"
        )
    return str(stored)


def _evaluator_files(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the entries of `evals` whose type is the path of a file."""
    evals = values["evals"] if isinstance(values.get("evals"), dict) else {}
    entries = {name: entry for name, entry in evals.items() if isinstance(entry, dict)}
    return {name: entry for name, entry in entries.items() if Path(str(entry.get("type"))).suffix}


def _load_evaluators(values: dict[str, Any], workdir: epath.Path) -> None:
    """Runs the files that the user has named, which may register ops, and refuses any other."""
    for name, entry in _evaluator_files(values).items():
        path = str(entry["type"])
        if path.startswith(plugins.UNTRUSTED):
            flag = shlex.quote(f"--config.evals.{name}.type={path.removeprefix(plugins.UNTRUSTED)}")
            raise UserError(
                f"The run in {workdir} has an evaluator of its own, and a workdir may not run "
                f"code. Switch it off with --config.evals.{name}=None, or if you trust that "
                f"code, add {flag}"
            )
        if Path(path).expanduser().is_file():
            plugins.load(Path(path).expanduser(), "build")


def _refuse_lost_values(values: dict[str, Any], workdir: epath.Path) -> None:
    keys = list(exact_values.lost_keys(values))
    if keys:
        raise UserError(
            f"{workdir} could store only a description of {', '.join(keys)}. Give the run's "
            f"--config, or the value as --config.{keys[0]}=VALUE."
        )


def _refuse_unregistered(
    values: dict[str, Any], registered: Mapping[str, str], workdir: epath.Path
) -> None:
    """Otherwise a shipped op of the same name would silently take the place of the user's."""
    for name in runs.names_used(values, registered):
        if name not in registry.by_users:
            raise UserError(
                f"The run in {workdir} uses {name!r} from {registered[name]}, and a workdir may "
                "not run code. Give the run's --config."
            )
