"""The folder of a run."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.load import override, plain
from jaxmem.errors import UserError


def fresh_name(config_spec: str) -> str:
    """Returns a folder under runs/ that no other run has."""
    name = Path(config_spec.partition(".py:")[0]).name.removesuffix(".py")
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def locate(path: str) -> epath.Path:
    """Returns the absolute path of a local folder, or that of a bucket."""
    return epath.Path(path if "://" in path else Path(path).expanduser().resolve())


@contextlib.contextmanager
def prepare(path: str) -> Iterator[epath.Path]:
    """Gives a folder that can be written. One made for a run that never starts is removed."""
    workdir = locate(path)
    try:
        existed = workdir.exists()
        workdir.mkdir(parents=True, exist_ok=True)
        probe = workdir / f".probe-{secrets.token_hex(4)}"
        probe.write_text("")
        probe.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot write to the workdir {path}: {error.strerror or error}. "
            "Give another --workdir."
        ) from error
    except ImportError as error:
        raise UserError(f"The workdir {path} needs a package: {error}") from error
    try:
        yield workdir
    finally:
        if not existed and not (workdir / "config.json").exists():
            workdir.rmtree(missing_ok=True)


def write_atomically(path: epath.Path, text: str) -> None:
    """Leaves either the old text or the new, whenever the process dies."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text)
    draft.replace(path)


def write_config(workdir: epath.Path, config: Any) -> None:
    """Records the complete config."""
    text = json.dumps(plain(config), indent=2, sort_keys=True, default=_describe)
    write_atomically(workdir / "config.json", text + "\n")


def read_config(workdir: epath.Path) -> ConfigDict:
    """Returns the config of the run in `workdir`."""
    try:
        return override(json.loads((workdir / "config.json").read_text()), {})
    except (OSError, json.JSONDecodeError) as error:
        raise UserError(f"{workdir} is not the workdir of a training run: {error}") from error


def _describe(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist") and not callable(value)
        else getattr(value, "__name__", str(value))
    )
