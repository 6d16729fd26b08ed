"""The data files of an installed open_clip. It is not imported, so it needs no PyTorch."""

import importlib.util
from pathlib import Path

INSTALL = "pip install --no-deps open_clip_torch"


def find(name: str) -> Path | None:
    """Returns the path of a file in the package, or None if either is missing."""
    package = importlib.util.find_spec("open_clip")
    if not package or not package.origin:
        return None
    path = Path(package.origin).parent / name
    return path if path.is_file() else None
