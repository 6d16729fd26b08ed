"""Reads the weights that `model_init` names, whatever kind they are."""

import re
from collections.abc import Callable
from typing import Any

from etils import epath

from jaxmem import trees
from jaxmem.runtime.hub import Repo, split_scheme
from jaxmem.weights import saved
from jaxmem.weights.names import Arrays

Pretrained = tuple[Arrays, dict[str, Any]]
Reader = Callable[[Repo], Pretrained]


def split_source(spec: str) -> tuple[str, str]:
    """Returns the source and the subtree in `./x.npz:img`. Without a subtree, that is empty.

    Neither `gs://bucket/x.npz` nor a folder with a colon in its name is split.
    """
    scheme, rest = split_scheme(spec)
    match = re.fullmatch(r"(.+):(\w[\w/]*)", rest)
    if not match or epath.Path(rest).expanduser().exists():
        return spec, ""
    source, subtree = match.groups()
    return scheme + source, subtree


def read_pretrained(source: str, read_hf: Reader, **others: Reader) -> Pretrained:
    """Returns flat parameters under big_vision's names, and the config values known of them.

    Args:
        source: A workdir, a .npz, a Hugging Face id or folder, or a file of PyTorch's weights.
        read_hf: Returns the same pair for a model of `transformers`. A method knows its names.
        **others: Readers of other layouts, such as `open_clip` and `timm`. The rest are refused.
    """
    if saved.kind(source) == "hf":
        repo = Repo(source)
        readers = {"transformers": read_hf} | others
        repo.expect(*readers)
        return readers[repo.layout](repo)
    return trees.flatten(saved.read_run(source).params), saved.run_config(source)
