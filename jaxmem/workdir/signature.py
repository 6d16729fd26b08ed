"""start_signature.json, which tells whether `model_init` still holds what a run started from.

It has a few numbers of each array, and no checksum, because positions that are interpolated on
another machine may round otherwise.
"""

import json

import numpy as np
from etils import epath

from jaxmem import trees
from jaxmem.trainer import Variables
from jaxmem.workdir.runs import write_atomically
from jaxmem.workdir.storage_faults import names_in, reported

Signature = dict[str, list[float]]
"""The mean and some evenly spaced entries of each array, by name."""
_FILE = "start_signature.json"
_ENTRIES = 7
_TOLERANCE = 1e-6


def of(given: Variables) -> Signature:
    """Returns the signature of the NumPy arrays among the variables. The others are None."""
    signature = {}
    for name, x in trees.flatten(given._asdict()).items():
        if x is not None and x.size:
            places = np.linspace(0, x.size - 1, _ENTRIES).astype(int)
            entries = x.flat[places].astype(np.float64)
            signature[name] = [float(x.mean(dtype=np.float64)), *entries.tolist()]
    return signature


def write(workdir: epath.Path, signature: Signature) -> None:
    write_atomically(workdir / _FILE, json.dumps(signature) + "\n")


def read(workdir: epath.Path) -> Signature | None:
    """Returns the run's signature, or None if an earlier release started it."""
    if _FILE not in names_in(workdir):
        return None
    with reported(f"read {workdir / _FILE}", "Restore or remove that file."):
        return dict(json.loads((workdir / _FILE).read_text()))


def changed(old: Signature, new: Signature) -> list[str]:
    """Returns the names of the arrays that differ, or that only one of the two has."""

    def agree(name: str) -> bool:
        allowed = _TOLERANCE * np.abs(old[name]).max()
        return np.allclose(old[name], new[name], rtol=0, atol=allowed)

    same = set(filter(agree, old.keys() & new.keys()))
    return sorted((old.keys() | new.keys()) - same)
