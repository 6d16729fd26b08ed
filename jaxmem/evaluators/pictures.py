"""Grids of pictures in the workdir."""

import math
import os
from collections.abc import Sequence

import numpy as np
from etils import epath

from jaxmem.data import encode_png
from jaxmem.evaluators.base import Model
from jaxmem.runtime import hosts

_GAP = 2
_LEAST_SIDE = 64


def write_grid(model: Model, name: str, rows: Sequence[Sequence[np.ndarray]]) -> None:
    """Writes uint8 RGB pictures of one size to `pictures/NAME-STEP.png`, from the first host.

    Without a workdir, that folder is in the current one.
    """
    if not hosts.leads():
        return
    pictures = np.asarray(rows)
    height, width = pictures.shape[2:4]
    zoom = math.ceil(_LEAST_SIDE / max(height, width))
    pictures = pictures.repeat(zoom, axis=2).repeat(zoom, axis=3)
    gap = [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)]
    spaced = np.pad(pictures, gap, constant_values=255)
    grid = np.vstack([np.hstack(row) for row in spaced])
    png = encode_png(grid[:-_GAP, :-_GAP])
    folder = epath.Path(model.workdir or os.getcwd()) / "pictures"
    folder.mkdir(exist_ok=True)
    (folder / f"{name.replace('/', '_')}-{model.step:07}.png").write_bytes(png)
