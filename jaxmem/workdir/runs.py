"""Finds a run's workdir, and writes and reads its config.json."""

import json
import re
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath import backend
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem._released import upgraded
from jaxmem.config.load import override, plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.workdir.storage_faults import names_in

EARLIER_CONFIG = "run_config.json"
"""In a checkpoint from before the latest resume, the config.json under which it was saved."""


def absolute(path: str) -> epath.Path:
    """Returns the absolute path of a local file or folder, or that of one in a bucket."""
    return epath.Path(path if "://" in path else Path(path).expanduser().resolve())


def locate(path: str) -> epath.Path:
    """Returns the path of a workdir, which Orbax needs to be local or in Google Cloud Storage."""
    if path.startswith("gs://"):
        try:
            listings = backend.fsspec_backend.fs(path).dircache
        except ImportError:
            raise UserError(f"{path} needs the extra gcs: pip install 'jaxmem[gcs]'") from None
        listings.use_listings_cache = False  # It would hide what TensorStore and other hosts write.
        listings.clear()
    elif "://" in path:
        raise UserError(f"A workdir cannot be at {path}. Give a local or mounted folder, or gs://.")
    return absolute(path)


def in_bucket(path: epath.Path) -> bool:
    """A bucket has no locks, and can neither append to a file nor rename a folder at one stroke."""
    return "://" in str(path)


def write_atomically(path: epath.Path, text: str) -> None:
    """Leaves either the old text or the new, whenever the process dies."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text)
    draft.replace(path)


def write_config(workdir: epath.Path, config: Any) -> None:
    """Records the complete config."""
    write_atomically(workdir / "config.json", json.dumps(_as_json(config), indent=2) + "\n")


def read_config(
    workdir: epath.Path, trainer: str | None = None, step: int | None = None
) -> ConfigDict:
    """Returns the config of the run in `workdir`, with the user's `trainer` if one is given.

    It runs no file that only the workdir names. Such a run's values stay as they were stored.

    With a `step`, it is the config under which that checkpoint was saved. Give one wherever
    weights are read, because a resume may have changed the config since even the newest.
    """
    values = stored_config(workdir, step)
    values["trainer"] = trainer or plugins.vetted(values["trainer"])
    untrusted = values["trainer"].startswith(plugins.UNTRUSTED)
    return ConfigDict(values).lock() if untrusted else override(values, {})


def differences(
    workdir: epath.Path, config: ConfigDict, ignored: str, step: int | None = None
) -> str:
    """Lists the keys in which `config` is not the run's, except those that match `ignored`."""
    old = trees.flatten(_as_json(read_config(workdir, step=step)), ".")
    new = trees.flatten(_as_json(config), ".")
    return "".join(
        f"\n  {key}: was {old.get(key)!r}, is {new.get(key)!r}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not re.fullmatch(ignored, key)
    )


def stored_config(workdir: epath.Path, step: int | None = None) -> dict[str, Any]:
    """Returns the values of `read_config` unchecked, or raises if `workdir` is not a run's."""
    file = workdir / "config.json"
    checkpoint = workdir / "checkpoints" / str(step)
    if step and EARLIER_CONFIG in names_in(checkpoint):
        file = checkpoint / EARLIER_CONFIG
    try:
        values = json.loads(file.read_text(), object_hook=upgraded)
    except (OSError, ValueError) as error:
        raise UserError(f"{workdir} is not the workdir of a training run: {error}") from error
    if not isinstance(values, dict) or not isinstance(values.get("trainer"), str):
        raise UserError(f"{workdir} has the config.json of something else. Give another --workdir.")
    return values


def _as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(plain(config), sort_keys=True, default=_describe))


def _describe(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist") and not callable(value)
        else getattr(value, "__name__", str(value))
    )
