"""Writes a classifier as a folder that AutoModelForImageClassification loads."""

from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.errors import UserError
from jaxmem.models import sincos2d
from jaxmem.trainer import Variables
from jaxmem.weights import (
    hf_towers,
    inference_pp,
    names,
    write_json,
    write_processor,
    write_tensors,
)

from . import hf, vit

_CLASSES = {"vit": "ViT", "dinov2": "Dinov2", "siglip": "Siglip"}


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the weights, their config with the class names, and the image processor."""
    model = vit.model_of(config)
    arrays = trees.flatten(variables.params)
    keys = hf_towers.image_sizes(model)
    form = _form(model, keys)
    pp = inference_pp(plain(config))
    write_processor(pp, model_keys.resolution(model), folder, cropping="Bit")

    classes = config.class_names or [str(n) for n in range(len(arrays["head/bias"]))]
    labels = "multi" if config.loss == "sigmoid_xent" else "single"
    settings = dict(
        model_type=form,
        architectures=[f"{_CLASSES[form]}ForImageClassification"],
        id2label=dict(enumerate(map(str, classes))),
        label2id={str(name): number for number, name in enumerate(classes)},
        problem_type=f"{labels}_label_classification",
    )
    write_json(folder / "config.json", settings | _tower(form, model, keys))

    if model.posemb == "sincos2d":
        arrays["pos_embedding"] = sincos2d(model_keys.grid(model), keys["width"])[None]
    write_tensors(folder / "model.safetensors", _tensors(form, keys, arrays))


def _form(model: ConfigDict, keys: dict[str, Any]) -> str:
    """Returns the architecture that computes what this model does."""
    form = {pool: form for form, pool in hf.POOLS.items()}.get(model.pool_type)
    if form == "vit" and model.layer_scale:
        form = "dinov2"
    oblong = form != "vit" and any(isinstance(keys[key], list) for key in ("res", "patch_size"))
    beside = f"beside model.pool_type={model.pool_type}"
    obstacles = {
        f"model.pool_type={model.pool_type}": not form,
        "model.rep_size": model.rep_size,
        f"model.layer_scale {beside}": form == "siglip" and model.layer_scale,
        f"images or patches that are not square {beside}": form and oblong,
        f"an MLP that is no multiple of the width {beside}": (
            form == "dinov2" and keys["mlp_dim"] % keys["width"]
        ),
    }
    found = ", or ".join(name for name, present in obstacles.items() if present)
    if found:
        raise UserError(f"No classifier of transformers has {found}. Use --format npz.")
    return str(form)


def _tower(form: str, model: ConfigDict, keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of config.json that describe the tower."""
    keys = keys | dict(activation=model.activation, epsilon=model.epsilon)
    tower = hf_towers.tower_config(keys, hf_towers.IMAGE_KEYS, clip=False)
    if form == "dinov2":
        tower["mlp_ratio"] = tower.pop("intermediate_size") // keys["width"]
    return dict(vision_config=tower | dict(vision_use_head=False)) if form == "siglip" else tower


def _tensors(form: str, keys: dict[str, Any], arrays: names.Arrays) -> names.Arrays:
    """Returns their tensors. Those that our model lacks get values that change nothing."""
    width = keys["width"]
    extra = {}
    if form != "siglip":  # Our class token has taken in its position.
        arrays["pos_embedding"] = np.pad(arrays["pos_embedding"], ((0, 0), (1, 0), (0, 0)))
    if form == "dinov2":
        head = arrays["head/kernel"]
        arrays["head/kernel"] = np.pad(head, ((0, 2 * width - len(head)), (0, 0)))
        for n in (0, 1):
            name = f"Transformer/encoderblock/layer_scale_{n}"
            arrays.setdefault(name, np.ones((keys["depth"], width)))
        extra["embeddings.mask_token"] = np.zeros((1, width))
    links = [link for link in hf.links(form, keys) if link.ours != "cls_position"]
    prefix = "vision_model" if form == "siglip" else form
    return {
        name if name.startswith("classifier.") else f"{prefix}.{name}": x.astype(np.float32)
        for name, x in (names.write(links, arrays) | extra).items()
    }
