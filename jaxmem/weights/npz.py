"""big_vision's checkpoints: arrays by name in a .npz file."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxmem import trees
from jaxmem.errors import UserError
from jaxmem.runtime import mapped
from jaxmem.trainer import Variables
from jaxmem.weights import names
from jaxmem.workdir.migrations import upgraded

_UNREADABLE = (OSError, ValueError, EOFError, ImportError, zipfile.BadZipFile, zlib.error)


def read(path: str) -> Variables:
    """Returns a file's arrays. The layers are stacked, whether or not they are so in the file."""
    try:
        with epath.Path(path).expanduser().open("rb") as file, zipfile.ZipFile(file) as archive:
            members = sorted(archive.infolist(), key=lambda x: -x.file_size)  # Each is copied.
            arrays = {x.filename.removesuffix(".npy"): _array(archive.open(x)) for x in members}
    except _UNREADABLE as error:
        raise UserError(f"Cannot read {path} as a .npz of plain arrays: {error}") from error
    names.stack_in_place(arrays)
    params = names.under("params", arrays) or names.under("opt/target", arrays)
    if not params:  # The file holds nothing else.
        return Variables(trees.unflatten(arrays), state={}, frozen={})
    return Variables(
        trees.unflatten(params),
        state=trees.unflatten(names.under("state", arrays)),
        frozen=trees.unflatten(names.under("frozen", arrays)),
    )


def _array(npy: IO[bytes]) -> np.ndarray:
    x = np.lib.format.read_array(npy, allow_pickle=False)
    if x.dtype == "V2":  # NumPy saves bfloat16 as two raw bytes.
        x = x.view(jnp.bfloat16)
    return mapped.loaded(x, x.dtype)


def write(path: Path, variables: Variables, described: Mapping[str, Any]) -> None:
    """Writes one entry for each layer, and `described` as the zip's comment, which NumPy skips."""
    arrays: dict[str, Any] = names.unstack(trees.flatten(variables._asdict()))
    with path.open("wb") as file:
        np.savez(file, **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = json.dumps(described).encode()


def description(path: str) -> dict[str, Any]:
    """Returns the config values that `write` recorded. Other files have none."""
    try:
        with epath.Path(path).expanduser().open("rb") as file, zipfile.ZipFile(file) as archive:
            text = archive.comment
            return json.loads(text, object_hook=upgraded) if text.startswith(b"{") else {}
    except _UNREADABLE as error:
        raise UserError(f"Cannot read {path} as a .npz of plain arrays: {error}") from error
