"""Writes a classifier as a folder that AutoModelForImageClassification loads."""

import logging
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

from . import hf, timm_export, vit

_CLASSES = {
    "vit": "ViT",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
    "siglip": "Siglip",
    "clip": "CLIP",
}


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the weights, their config with the class names, and the image processor."""
    model = vit.model_of(config)
    arrays = trees.flatten(variables.params)
    keys = model.to_dict() | hf_towers.image_sizes(model)
    if model.posemb == "sincos2d":
        arrays["pos_embedding"] = sincos2d(model_keys.grid(model), keys["width"])[None]
    pp = inference_pp(plain(config))
    classes = [str(name) for name in config.class_names or range(len(arrays["head/bias"]))]
    labels = "multi" if config.loss == "sigmoid_xent" else "single"
    problem = dict(problem_type=f"{labels}_label_classification")

    form = _form(model)
    obstacles = _obstacles(form, keys)
    if timm_export.EVEN in pp and timm_export.can_write(model):
        obstacles.append("a processor that rounds a crop's margin as timm does")
    if obstacles:
        lack = f"No classifier of transformers has {', or '.join(obstacles)}"
        if not timm_export.can_write(model):
            raise UserError(f"{lack}, and timm cannot build this one either. Use --format npz.")
        logging.getLogger("jaxmem").warning("%s, so the export needs timm to load.", lack)
        timm_export.write(model, pp, arrays, problem | dict(label_names=classes), folder)
        return

    write_processor(pp, model_keys.resolution(model), folder, cropping="Bit")
    model_type = "dinov2_with_registers" if form == "dinov2" and model.registers else form
    settings = dict(
        model_type=model_type,
        architectures=[f"{_CLASSES[model_type]}ForImageClassification"],
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
    )
    write_json(folder / "config.json", settings | problem | _tower(form, keys))
    prefix = "vision_model" if form in ("siglip", "clip") else model_type
    tensors = {
        name if name.startswith("classifier.") else f"{prefix}.{name}": x.astype(np.float32)
        for name, x in _tensors(form, keys, arrays).items()
    }
    write_tensors(folder / "model.safetensors", tensors)


def _form(model: ConfigDict) -> str:
    """Returns the architecture of `transformers` that is nearest to this model."""
    if model.pre_norm:
        return "clip"
    if model.pool_type not in ("tok", "tok_gap"):
        return "siglip"
    needs_dinov2 = model.layer_scale or model.registers or model.activation == "swiglu"
    return "dinov2" if needs_dinov2 or model.pool_type == "tok_gap" else "vit"


def _obstacles(form: str, keys: dict[str, Any]) -> list[str]:
    """Returns what the architecture `form` lacks to compute what the model does."""
    fixed = dict(registers=0, final_norm="before_pool", layer_scale=0) | hf.HEADS[form]
    if form == "dinov2":
        fixed = dict(final_norm="before_pool")
    beside = "beside model.pre_norm" if form == "clip" else "beside this pooling"
    found = [f"model.{key}" for key in ("rep_size", "proj_dim") if keys[key]]
    if keys["pool_type"] != fixed.get("pool_type", keys["pool_type"]):
        pool = f"model.pool_type={keys['pool_type']}"
        return [*found, f"{pool} {beside}" if form == "clip" else pool]
    found += [f"model.{key}={keys[key]} {beside}" for key, x in fixed.items() if keys[key] != x]
    if form != "dinov2" and keys["activation"] == "swiglu":
        found.append(f"SwiGLU {beside}")
    if form != "vit" and any(isinstance(keys[key], list) for key in ("res", "patch_size")):
        found.append(f"images or patches that are not square {beside}")
    if form == "dinov2" and not _mlp_ratio(keys):
        found.append(f"an MLP that is no multiple of the width {beside}")
    return found


def _mlp_ratio(keys: dict[str, Any]) -> int | None:
    """Returns the whole number from which DINOv2 derives this MLP's width, if there is one."""
    for ratio in range(1, 2 * keys["mlp_dim"] // keys["width"] + 1):
        hidden = ratio * keys["width"]
        if keys["activation"] == "swiglu":
            hidden = hf.swiglu_width(hidden)
        if hidden == keys["mlp_dim"]:
            return ratio
    return None


def _tower(form: str, keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of config.json that describe the tower."""
    is_gated = keys["activation"] == "swiglu"
    named = keys | dict(activation="gelu") if is_gated else keys  # SwiGLU ignores `hidden_act`.
    tower = hf_towers.tower_config(named, hf_towers.IMAGE_KEYS, clip=False)
    if form == "siglip":
        return dict(vision_config=tower | dict(vision_use_head=False))
    if form == "clip":
        return dict(vision_config=tower)
    if form == "dinov2":
        del tower["intermediate_size"]
        tower |= dict(mlp_ratio=_mlp_ratio(keys), use_swiglu_ffn=is_gated)
    if keys["registers"]:
        tower["num_register_tokens"] = keys["registers"]
    return tower


def _tensors(form: str, keys: dict[str, Any], arrays: names.Arrays) -> names.Arrays:
    """Returns their tensors. Those that our model lacks get values that change nothing."""
    width = keys["width"]
    links = hf.links(form, keys)
    extra = {}
    if form == "clip":
        arrays["cls"] = arrays["registers"]
        arrays["cls_pos_embedding"] = np.zeros((1, 1, width))
        arrays["Transformer/encoder_norm/scale"] = np.ones(width)
        arrays["Transformer/encoder_norm/bias"] = np.zeros(width)
    if form in ("vit", "dinov2"):  # Our class token has taken in its position.
        arrays["pos_embedding"] = np.pad(arrays["pos_embedding"], ((0, 0), (1, 0), (0, 0)))
        links = [link for link in links if link.ours != "cls_pos_embedding"]
    if form == "dinov2":
        head = arrays["head/kernel"]
        arrays["head/kernel"] = np.pad(head, ((0, 2 * width - len(head)), (0, 0)))
        for n in (0, 1):
            name = f"Transformer/encoderblock/layer_scale_{n}"
            arrays.setdefault(name, np.ones((keys["depth"], width)))
        extra["embeddings.mask_token"] = np.zeros((1, width))
    return names.write(links, arrays) | extra
