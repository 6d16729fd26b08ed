"""Holds a config's evaluators to the data that its run has trained on."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data.splits import Data, for_evaluator, leak
from jaxmem.errors import UserError
from jaxmem.workdir import runs
from jaxmem.workdir.anchoring import anchored, is_same_source
from jaxmem.workdir.checkpoint import saved_steps

_CHOOSING_KEYS = ("split", "holdout", "image_key")
"""Beside migrated ones, the keys of `input.data` that decide which examples are held out."""


def trained_on(
    workdir: epath.Path, step: int, config: ConfigDict, is_copy: bool = False
) -> list[dict[str, Any]]:
    """Returns each `input.data` that the run has had up to that checkpoint.

    The run's data counts as being where `config` has it, if both spell its path alike, as in a
    project that was copied whole, or if the caller knows that it `is_copy`.
    """
    latest = runs.stored_data(workdir, step)
    entries = [x for x in runs.read_origin(workdir, step).earlier_data if x != latest] + [latest]
    path = config.input.data.path
    if not is_copy and path != runs.stored_config(workdir, step)["input"]["data"]["path"]:
        return entries
    place = anchored({"path": path}, [Path.cwd()])
    return [x | place if x["path"] == latest["path"] else x for x in entries]


def behind_model_init(config: ConfigDict) -> list[dict[str, Any]]:
    """Returns what the run that `model_init` names has trained on, if it names a workdir."""
    source = config.model_init
    if not isinstance(source, str) or source.endswith(".npz"):
        return []
    if not (source.startswith("gs://") or Path(source, "metrics.jsonl").expanduser().is_file()):
        return []
    workdir = runs.locate(source)
    steps = saved_steps(workdir)
    return trained_on(workdir, steps[-1], config) if steps else []


def refuse(config: ConfigDict, trained: Sequence[Data]) -> None:
    """Raises if an evaluator would by mistake score examples of the `trained` data."""
    for name, entry in plain(config.evals).items():
        data = entry.get("data") if isinstance(entry, dict) else None
        if not isinstance(data, dict):
            continue
        data = for_evaluator(plain(config.input.data), data)
        for train_data in trained:
            cause = leak(train_data, data)
            if cause:
                switch = f"--config.evals.{name}=None switches this evaluator off."
                raise UserError(f"evals.{name}: {cause} {switch}")


def with_runs_holdout(
    workdir: epath.Path, config: ConfigDict, step: int, overridden: Collection[str]
) -> ConfigDict:
    """Returns the config that holds out what the run did, unless the user has said otherwise."""
    stored, given = runs.stored_data(workdir, step), plain(config.input.data)
    if not (given["name"] or given["path"]):
        keys = list(stored)
    elif is_same_source(stored, given):
        keys = list(_CHOOSING_KEYS)
    else:
        return config
    changes = {
        f"input.data.{key}": stored[key]
        for key in keys
        if stored.get(key) and stored[key] != given[key] and f"input.data.{key}" not in overridden
    }
    for key, value in changes.items():
        logging.getLogger(__name__).info("%s is %s, as in the run.", key, value)
    return override(config, changes)
