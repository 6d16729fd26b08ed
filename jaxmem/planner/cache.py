"""Remembers compiles on disk, by the program that was compiled."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jax.stages import Traced

from jaxmem.planner import compilers
from jaxmem.planner.compiled.footprint import lower
from jaxmem.planner.timing import calibration
from jaxmem.runtime.devices import cache_folder

_ENVIRONMENT = ("XLA_", "LIBTPU_INIT_ARGS", "JAX_")


def fingerprint(traced: Traced) -> str:
    """Returns a digest of what the compiler would be given: operations, shapes and constants.

    So it follows whatever a trainer's program depends on, be that code, a file or the environment.
    """
    return hashlib.sha256(lower(traced).as_text().encode()).hexdigest()


class Cache:
    """JSON files of results, valid while the compilers, their flags and jaxmem's source stay.

    A new calibration also ends their validity, since they hold predicted times.
    The caller must put the `fingerprint` of each program in the key.
    """

    def __init__(self) -> None:
        self._folder = cache_folder() / "plans"
        self._source = _own_source()

    def _path(self, key: object) -> Path:
        flags = {name: x for name, x in os.environ.items() if name.startswith(_ENVIRONMENT)}
        identity = [key, compilers.versions(), flags, self._source, calibration.stored()]
        text = json.dumps(identity, sort_keys=True, default=repr)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()}.json"

    def get(self, key: object) -> dict[str, Any] | None:
        """Returns what was put under `key`, or None."""
        try:
            return json.loads(self._path(key).read_text())
        except (OSError, ValueError):
            return None

    def put(self, key: object, value: dict[str, Any]) -> None:
        """Stores `value` if it can. A cache that cannot be written only costs time."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(key).write_text(json.dumps(value))


@functools.cache
def _own_source() -> str:
    """Returns a digest of the code that chooses the compiler's options and reads its results."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
