"""Finds a run's workdir, and writes and reads its config."""

import dataclasses
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath
from etils.epath import backend
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import base_config, declared_keys
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins, registry
from jaxmem.workdir import exact_values, migrations, tokenizer_copies
from jaxmem.workdir.anchoring import anchored
from jaxmem.workdir.exact_values import as_json
from jaxmem.workdir.storage_faults import names_in, reported

CONFIG = "config.json"
ORIGIN = "config_origin.json"
_EARLIER = "run_"
"""Starts the names of the copies of those two in a checkpoint from before the latest resume."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """What config.json lacks to stand in for the command that wrote it.

    Attributes:
        directory: Where the config's relative paths start.
        values: The config with its types, from `exact_values.encoded`.
        registered: The file of each op, source and evaluator that the user's code supplied.
        earlier_data: Each `input.data` that the run trained on under an earlier config.
        token: Tells this start of the run from any other.
        tokenizers: For each tokenizer that the config names, where the workdir has a copy.
    """

    directory: str = ""
    values: Any = None
    registered: dict[str, str] = dataclasses.field(default_factory=dict)
    earlier_data: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    token: str = ""
    tokenizers: dict[str, str] = dataclasses.field(default_factory=dict)


def absolute(path: str) -> epath.Path:
    """Returns the absolute path of a local file or folder, or that of one in a bucket."""
    return epath.Path(path if "://" in path else Path(path).expanduser().resolve())


def locate(path: str) -> epath.Path:
    """Returns the path of a workdir, which Orbax needs to be local or in Google Cloud Storage."""
    if path.startswith("gs://"):
        try:
            listings = backend.fsspec_backend.fs(path).dircache
        except ImportError:
            raise UserError(f"{path} needs a package: pip install gcsfs") from None
        listings.use_listings_cache = False  # It would hide what TensorStore and other hosts write.
        listings.clear()
    elif "://" in path:
        raise UserError(f"A workdir cannot be at {path}. Give a local or mounted folder, or gs://.")
    return absolute(path)


def in_bucket(path: epath.Path) -> bool:
    """Whether it is in a bucket, which cannot lock, append, or rename a folder atomically."""
    return "://" in str(path)


def write_atomically(path: epath.Path, text: str) -> None:
    """Leaves either the old text or the new, whenever the process dies."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text)
    draft.replace(path)


def write_config(
    workdir: epath.Path, config: Any, earlier_data: Sequence[Mapping[str, Any]] = ()
) -> str:
    """Records the complete config and its `Origin`, and returns the origin's token."""
    values = plain(config)
    origin = Origin(
        directory=os.getcwd(),
        values=exact_values.encoded(values),
        registered={x: registry.by_users[x] for x in names_used(values, registry.by_users)},
        earlier_data=as_json(list(earlier_data)),
        token=secrets.token_hex(8),
        tokenizers=tokenizer_copies.store(workdir, values),
    )
    write_atomically(workdir / ORIGIN, json.dumps(dataclasses.asdict(origin)) + "\n")
    write_atomically(workdir / CONFIG, json.dumps(as_json(values), indent=2) + "\n")
    return origin.token


def names_used(values: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Returns those of the `names` that stand as a word in some value of a plain config."""
    text = " ".join(map(str, trees.flatten(values).values()))
    return [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]


def keep_config(workdir: epath.Path, steps: Iterable[int]) -> None:
    """Copies the config into those of these checkpoints that have none, before it is replaced."""
    present = names_in(workdir)
    texts = {name: (workdir / name).read_text() for name in (ORIGIN, CONFIG) if name in present}
    for step in steps:
        checkpoint = workdir / "checkpoints" / str(step)
        if _EARLIER + CONFIG not in names_in(checkpoint):
            for name, text in texts.items():
                write_atomically(checkpoint / (_EARLIER + name), text)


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
    if values["trainer"].startswith(plugins.UNTRUSTED):
        return ConfigDict(values).lock()
    return checked_config(values, {})


def checked_config(stored: dict[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns stored values as a complete config. It runs their trainer, so trust that first."""
    if declared_keys(stored["trainer"]) is None:
        stored = migrations.with_own_keys(stored)
    return override(stored, overrides)


def stored_config(workdir: epath.Path, step: int | None = None) -> dict[str, Any]:
    """Returns the values of `read_config` unchecked, or raises if `workdir` is not a run's."""
    try:
        text = _file(workdir, CONFIG, step).read_text()
        values = json.loads(text, object_hook=migrations.upgraded)
    except (OSError, ValueError) as error:
        raise UserError(f"{workdir} is not the workdir of a training run: {error}") from error
    if not isinstance(values, dict) or not isinstance(values.get("trainer"), str):
        raise UserError(f"{workdir} has the config.json of something else. Give another workdir.")
    if "evals" in values:  # An evaluator with a batch_size looks like `input`.
        values["evals"] = migrations.upgraded_evals(
            json.loads(text)["evals"], values.get("input", {})
        )
    return values


def read_origin(workdir: epath.Path, step: int | None = None) -> Origin:
    """Returns the origin of `stored_config`. It is empty if an earlier release wrote that."""
    file = _file(workdir, ORIGIN, step)
    if file.name not in names_in(file.parent):
        return Origin()
    with reported(f"read {file}", "Try again. If that lasts, restore or remove that file."):
        return Origin(**json.loads(file.read_text()))


def _file(workdir: epath.Path, name: str, step: int | None) -> epath.Path:
    """Returns the checkpoint's own copy of a config file if it has one, else the workdir's."""
    checkpoint = workdir / "checkpoints" / str(step)
    if step and _EARLIER + CONFIG in names_in(checkpoint):
        return checkpoint / (_EARLIER + name)
    return workdir / name


def start_folders(workdir: epath.Path, step: int | None = None) -> list[Path]:
    """Returns where the stored config's relative paths may start, the likeliest first."""
    directory = read_origin(workdir, step).directory
    if os.path.isdir(directory):
        return [Path(directory)]
    above = [] if in_bucket(workdir) else Path(workdir).parents  # As a project is above its runs/.
    return [Path.cwd(), *above]


def located(values: dict[str, Any], workdir: epath.Path, step: int | None = None) -> dict[str, Any]:
    """Returns a run's plain config with paths that hold anywhere, and tokenizers that exist."""
    values = anchored(values, start_folders(workdir, step))
    return tokenizer_copies.with_copies(values, workdir, read_origin(workdir, step).tokenizers)


def stored_data(workdir: epath.Path, step: int | None = None) -> dict[str, Any]:
    """Returns the run's `input.data`, with absolute paths."""
    data = stored_config(workdir, step)["input"]["data"]
    return anchored(data, start_folders(workdir, step))


class Change(NamedTuple):
    """A key whose value is not the run's. `earlier` is `old`, with paths that hold anywhere."""

    key: str
    old: Any
    new: Any
    earlier: Any

    def __str__(self) -> str:
        return f"\n  {self.key}: was {self.old!r}, is {self.new!r}"


def changes(
    workdir: epath.Path, config: ConfigDict, ignored: str, step: int | None = None
) -> list[Change]:
    """Returns the keys in which `config` is not the run's, except those that match `ignored`.

    Two paths to one place, each from its own working directory, are no difference.
    """
    stored = as_json(read_config(workdir, step=step))
    given = as_json(config)
    old = trees.flatten(stored, ".")
    new = trees.flatten(given, ".")
    if stored["trainer"].startswith(plugins.UNTRUSTED):  # It lacks the keys of later releases.
        defaults = trees.flatten(as_json(base_config(trainer=config.trainer)), ".")
        old = {key: x for key, x in defaults.items() if key in new} | old
    old_places = trees.flatten(located(stored, workdir, step), ".")
    new_places = trees.flatten(anchored(given, [Path.cwd()]), ".")
    return [
        Change(key, old.get(key), new.get(key), old_places.get(key))
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
        and old_places.get(key) != new_places.get(key)
        and not re.fullmatch(ignored, key)
    ]


def differences(
    workdir: epath.Path, config: ConfigDict, ignored: str, step: int | None = None
) -> str:
    """Lists the `changes`, each on a new line."""
    return "".join(map(str, changes(workdir, config, ignored, step)))
