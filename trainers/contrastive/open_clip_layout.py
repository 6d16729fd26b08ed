"""Models as open_clip saves them, in and out."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.errors import UserError
from jaxmem.models import Compute
from jaxmem.trainer import Variables
from jaxmem.weights import Repo, inference_pp, names, open_clip

from . import two_towers


def describe(source: str) -> dict[str, Any]:
    """Returns the config values of the model and of its preprocessing."""
    config = open_clip.find_config(Repo(source))
    found = open_clip.architecture(config, source)
    height, width = np.resize(found.model["image"]["res"], 2).tolist()
    pp = open_clip.inference_pp(config, (height, width), source)
    loss = dict(kind="sigmoid" if found.has_logit_bias else "softmax")
    return dict(model=found.model, loss=loss, input=dict(pp=pp))


def read(model: ConfigDict | None, repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the parameters by big_vision's names, and the config values known of them.

    A checkpoint without a config is read as the one that the run's `model` keys describe.
    """
    try:
        found = open_clip.architecture(open_clip.find_config(repo), str(repo))
        recorded = dict(model=found.model)
    except open_clip.NoConfig as missing:
        if model is None:
            raise
        found = _assumed(model, repo, missing)
        recorded = {}
    tensors = repo.tensors()
    found = found._replace(has_logit_bias="logit_bias" in tensors)  # `--siglip` may have added it.
    arrays = open_clip.read(found, tensors)
    if arrays.keys().isdisjoint({"img/embedding/kernel", "txt/Embed_0/embedding"}):
        raise UserError(
            f"{repo} has the layout of open_clip, but neither of the towers that its config "
            "describes. Save the whole model's state_dict there."
        )
    return arrays, recorded


def _assumed(model: ConfigDict, repo: Repo, missing: UserError) -> open_clip.Architecture:
    try:
        found = open_clip.architecture(_config_of(model, logit_bias=False), str(repo))
    except UserError:
        raise missing from None
    image, text = (found.model[name] for name in ("image", "text"))
    logging.getLogger(__name__).warning(
        "No config of open_clip's was found for %s, so it is read as your model keys say: with %d "
        "and %d heads, and the activations %s and %s, for images and texts. Its arrays cannot "
        "confirm those, nor input.pp.",
        repo,
        image["num_heads"],
        text["num_heads"],
        image["activation"],
        text["activation"],
    )
    return found


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes a folder that open_clip loads as `local-dir:FOLDER`."""
    params = trees.flatten(variables.params)
    theirs = _config_of(config.model, logit_bias="b" in params)
    open_clip.write_folder(theirs, params, inference_pp(plain(config)), folder)


def _config_of(model: ConfigDict, logit_bias: bool) -> open_clip.Config:
    if model.image.max_patches:
        raise UserError(
            "open_clip's layout is for a fixed resolution. For NaFlex, use --format hf."
        )
    image, text = two_towers.towers(model, Compute())
    res = model_keys.resolution(model)
    return open_clip.config_of(image, text, res, model.text.max_len, logit_bias)
