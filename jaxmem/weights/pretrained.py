"""Reads the weights that `model_init` names, whatever kind they are."""

import re
from collections.abc import Callable
from typing import Any

from etils import epath

from jaxmem import trees
from jaxmem.runtime.hub import Repo
from jaxmem.weights import saved
from jaxmem.weights.names import Arrays

Pretrained = tuple[Arrays, dict[str, Any]]


def split_source(spec: str) -> tuple[str, str]:
    """Returns the source and the subtree in `./x.npz:img`. Without a subtree, that is empty.

    Neither `gs://bucket/x.npz` nor a folder with a colon in its name is split.
    """
    match = re.fullmatch(r"(.+):(\w[\w/]*)", spec)
    if not match or epath.Path(spec).expanduser().exists():
        return spec, ""
    source, subtree = match.groups()
    return source, subtree


def read_pretrained(source: str, read_hf: Callable[[Repo], Pretrained]) -> Pretrained:
    """Returns flat parameters under big_vision's names, and the config values known of them.

    Args:
        source: A workdir, a .npz, or a Hugging Face id or folder.
        read_hf: Returns the same pair for a Hugging Face model, whose names only a method knows.
    """
    if saved.kind(source) == "hf":
        return read_hf(Repo(source))
    return trees.flatten(saved.read_run(source).params), saved.run_config(source)
