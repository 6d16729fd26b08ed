"""The image tower of a model that open_clip saved, without its projection."""

from typing import Any

import numpy as np

from jaxmem.weights import Repo, names, open_clip, split_pp


def _model_of(found: open_clip.Architecture) -> dict[str, Any]:
    image = {key: x for key, x in found.model["image"].items() if key != "patch_dropout"}
    return image | dict(pre_norm=found.model["form"] == "clip")


def describe(repo: Repo) -> dict[str, Any]:
    """Returns the config values of the tower and of its preprocessing."""
    config = open_clip.find_config(repo)
    model = _model_of(open_clip.architecture(config, str(repo)))
    height, width = np.resize(model["res"], 2).tolist()
    pp, _ = split_pp(open_clip.inference_pp(config, (height, width), str(repo)))
    return dict(model=model, input=dict(pp=pp))


def read(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the arrays under our names, and what `released.read` tells of them."""
    found = open_clip.architecture(open_clip.find_config(repo), str(repo))
    visual = {name: x for name, x in repo.tensors().items() if name.startswith("visual.")}
    arrays = {
        name.removeprefix("img/"): x
        for name, x in open_clip.read(found, visual).items()
        if not name.startswith("img/head/")
    }
    return arrays, dict(model=_model_of(found), class_names=[], qkv_bias=True, antialias=True)
