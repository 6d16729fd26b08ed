"""Image towers that other libraries saved. Each layout has a module with `describe` and `read`."""

from types import ModuleType
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem.weights import Repo, names

from . import hf, open_clip_tower, timm_folder

_READERS = {"transformers": hf, "timm": timm_folder, "open_clip": open_clip_tower}
_WRAPPER = "timm_wrapper"  # The `model_type` of a timm model that `transformers` has saved.
_CLASSES = ("SiglipForImageClassification", "CLIPForImageClassification")
KNOWN = (*hf.TYPES, *_CLASSES, _WRAPPER, "timm", "open_clip")
"""The layouts, model types and classes that `describe` takes."""


def _reader(repo: Repo) -> ModuleType:
    repo.expect(*_READERS)
    if repo.layout == "transformers" and repo.json().get("model_type") == _WRAPPER:
        return timm_folder
    return _READERS[repo.layout]


def describe(source: str) -> dict[str, Any]:
    """Returns the config values of a model, of its classes and of its preprocessing."""
    repo = Repo(source)
    return _reader(repo).describe(repo)


def read(model: ConfigDict, repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the arrays that `model` uses under our names, and what is known of them.

    That is their `model` keys, their `class_names`, whether their attention has a `qkv_bias`, and
    whether their library resizes positions with `antialias`.
    """
    arrays, known = _reader(repo).read(repo)
    used = {
        "MAPHead_0/": model.pool_type == "map",
        "pre_logits/": model.rep_size,
        "projection/": model.proj_dim,
        "Transformer/encoder_norm/": model.final_norm != "none",
    }
    unused = tuple(start for start, is_used in used.items() if not is_used)
    arrays = {name: x for name, x in arrays.items() if not name.startswith(unused)}
    if not known["qkv_bias"]:
        arrays = _zero_biases(known["model"]) | arrays
    return arrays, known


def _zero_biases(model: dict[str, Any]) -> names.Arrays:
    """Returns biases that change nothing, for the queries, keys and values of all blocks."""
    shape = model["depth"], model["num_heads"], model["width"] // model["num_heads"]
    attention = "Transformer/encoderblock/MultiHeadDotProductAttention_0"
    parts = "query", "key", "value"
    return {f"{attention}/{part}/bias": np.zeros(shape, np.float32) for part in parts}
