"""The folder of a run."""

import contextlib
import fcntl
import importlib
import json
import logging
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath
from ml_collections import ConfigDict

from jaxmem import hosts, trees
from jaxmem.config.load import override, plain
from jaxmem.errors import UserError

_NFS_CACHE_SECONDS = 65


def fresh_name(config_spec: str) -> str:
    """Returns a folder under runs/ that no other run has."""
    name = Path(config_spec.partition(".py:")[0]).name.removesuffix(".py")
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def locate(path: str) -> epath.Path:
    """Returns the absolute path of a local folder, or that of a bucket."""
    return epath.Path(path if "://" in path else Path(path).expanduser().resolve())


@contextlib.contextmanager
def prepare(path: str) -> Iterator[epath.Path]:
    """Gives a folder that no other run is using. One made for a run that never starts is removed.

    All hosts call it together.
    """
    token = secrets.randbits(31) + 1
    with contextlib.ExitStack() as stack:
        try:
            if hosts.leads():
                _claim(locate(path), path, token, stack)
        except UserError:
            hosts.everyone(0)
            raise
        if not (token := hosts.everyone(token)[0][0]):
            raise UserError(f"Process 0 cannot use the workdir {path}, and says why.")
        workdir = locate(path)  # Only now, or NFS would remember that it does not exist.
        _await(workdir / f".probe-{token}", path)
        hosts.everyone(token)
        if hosts.leads():
            (workdir / f".probe-{token}").unlink()
        yield workdir


def _await(probe: epath.Path, path: str) -> None:
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while not probe.exists():
        if time.monotonic() > deadline:
            raise UserError(f"All hosts must see the same {path}. Give a shared --workdir.")
        time.sleep(1)


def _claim(workdir: epath.Path, path: str, token: int, stack: contextlib.ExitStack) -> None:
    def remove_if_unused() -> None:
        if not (workdir / "config.json").exists():
            workdir.rmtree(missing_ok=True)

    try:
        existed = workdir.exists()
        if (workdir / "config.json").exists():
            _stored(workdir)  # Never overwrite the config.json of something else.
        if path.startswith("s3://"):
            importlib.import_module("boto3")  # TensorBoard's events go through it.
        if path.startswith("gs://"):
            importlib.import_module("google.cloud.storage")
        workdir.mkdir(parents=True, exist_ok=True)
        if "://" not in path:
            _lock(stack.enter_context(Path(workdir, ".lock").open("a")), path)  # noqa: SIM115
        if not existed:
            stack.callback(remove_if_unused)
        (workdir / f".probe-{token}").write_text("")
    except OSError as error:
        raise UserError(
            f"Cannot write to the workdir {path}: {error.strerror or error}. "
            "Mend that, or give another --workdir."
        ) from error
    except ImportError as error:
        raise UserError(f"The workdir {path} needs a package: {error}") from error


def _lock(file: IO[str], path: str) -> None:
    """The system lifts the lock when the process ends, however it does."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"The workdir {path} is in use by another run. Stop that, or give another --workdir."
        ) from None
    except OSError:
        logging.getLogger(__name__).warning("%s has no locks to keep a second run out.", path)


def write_atomically(path: epath.Path, text: str) -> None:
    """Leaves either the old text or the new, whenever the process dies."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text)
    draft.replace(path)


def write_config(workdir: epath.Path, config: Any) -> None:
    """Records the complete config."""
    write_atomically(workdir / "config.json", json.dumps(_as_json(config), indent=2) + "\n")


def read_config(workdir: epath.Path) -> ConfigDict:
    """Returns the config of the run in `workdir`."""
    return override(_stored(workdir), {})


def differences(workdir: epath.Path, config: ConfigDict, ignored: str) -> str:
    """Lists the keys in which `config` is not the run's, except those that match `ignored`."""
    old, new = (trees.flatten(x, ".") for x in (_as_json(read_config(workdir)), _as_json(config)))
    return "".join(
        f"\n  {key}: was {old.get(key)!r}, is {new.get(key)!r}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not re.fullmatch(ignored, key)
    )


def _stored(workdir: epath.Path) -> dict[str, Any]:
    try:
        values = json.loads((workdir / "config.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{workdir} is not the workdir of a training run: {error}") from error
    if not isinstance(values, dict) or "trainer" not in values:
        raise UserError(f"{workdir} has the config.json of something else. Give another --workdir.")
    return values


def _as_json(config: Any) -> dict[str, Any]:
    values = json.loads(json.dumps(plain(config), sort_keys=True, default=_describe))
    if (file := Path(values["trainer"]).expanduser()).is_file() and file.suffix:
        values["trainer"] = str(file.resolve())  # So that the run opens from any directory.
    return values


def _describe(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist") and not callable(value)
        else getattr(value, "__name__", str(value))
    )
