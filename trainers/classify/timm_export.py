"""Writes a classifier in timm's layout, which `transformers` also loads if timm is installed."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.errors import UserError
from jaxmem.weights import image_processor, names, timm, write_json, write_tensors

EVEN = "'even'"
"""Marks the `central_crop` in an `inference_pp` that rounds its margin as timm does."""
_METHODS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


def _architecture(model: ConfigDict) -> str | None:
    """Returns a name that gives what `model_args` cannot: the MLP's kind and the norms' epsilon."""
    if model.activation == "swiglu":
        is_built = model.epsilon == 1e-6 and model.pool_type != "map"
        return "vit_giant_patch14_dinov2" if is_built else None
    return timm.BY_EPSILON.get(model.epsilon)


def can_write(model: ConfigDict) -> bool:
    """Whether timm's VisionTransformer can compute what this model does."""
    has_more_layers = model.rep_size or model.proj_dim
    return model.pool_type in timm.POOLS and not has_more_layers and bool(_architecture(model))


def write(
    model: ConfigDict, pp: str, arrays: names.Arrays, entries: dict[str, Any], folder: Path
) -> None:
    """Writes the weights, and a config.json that also has these further `entries`."""
    architecture = str(_architecture(model))
    arguments = _model_args(model)
    config = dict(
        architecture=architecture,
        num_classes=len(arrays["head/bias"]),
        model_args=arguments,
        pretrained_cfg=_pretrained_cfg(pp, model_keys.resolution(model)),
    )
    write_json(folder / "config.json", config | entries)
    if "cls_pos_embedding" in arrays:
        arrays = arrays | {"cls": arrays["cls"] + arrays["cls_pos_embedding"]}
    links = timm.links(timm.tower_keys(architecture, arguments, str(folder)))
    tensors = names.write(links + names.dense("head", "head"), arrays)
    write_tensors(
        folder / "model.safetensors", {name: x.astype(np.float32) for name, x in tensors.items()}
    )


def _model_args(model: ConfigDict) -> dict[str, Any]:
    width, depth, mlp_dim, heads = model_keys.sizes(model)
    is_gated = model.activation == "swiglu"
    hidden = 2 * mlp_dim if is_gated else mlp_dim
    arguments = dict(
        img_size=model_keys.resolution(model),
        patch_size=model_keys.patch_size(model),
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=timm.mlp_ratio(width, hidden),
        init_values=model.layer_scale,
        global_pool=timm.POOLS[model.pool_type],
        class_token=model.pool_type == "tok",
        reg_tokens=model.registers,
        no_embed_class=True,
        pre_norm=model.pre_norm,
        final_norm=model.final_norm != "none",
        fc_norm=model.final_norm == "after_pool",
    )
    return arguments if is_gated else arguments | dict(act_layer=model.activation)


def _pretrained_cfg(pp: str, res: tuple[int, int]) -> dict[str, Any]:
    """Returns the settings from which timm builds the transform that `pp` is."""
    # `image_processor` would warn that `transformers` rounds a crop otherwise, but timm does not.
    processor = image_processor(pp.replace(EVEN, "'down'"), res)
    if processor["do_center_crop"] and EVEN not in pp:
        logging.getLogger("jaxmem").warning(
            "timm rounds a crop's margin to an even number, so it crops some images one pixel "
            "further on. To train alike, give central_crop the argument rounding='even'."
        )
    size = processor["size"]
    keeps_shape = "shortest_edge" in size
    scaled = [size["shortest_edge" if keeps_shape else side] for side in ("height", "width")]
    share = math.floor(1e6 * res[0] / scaled[0]) / 1e6  # timm divides by it and rounds down.
    if [math.floor(side / share) for side in res] != scaled:
        raise UserError(f"timm cannot resize to {size} and then crop {res}. Use --format npz.")
    return dict(
        input_size=(3, *res),
        fixed_input_size=True,
        interpolation=_METHODS[processor["resample"]],
        crop_pct=share,
        crop_mode="center" if keeps_shape else "squash",
        mean=processor["image_mean"],
        std=processor["image_std"],
        first_conv="patch_embed.proj",
        classifier="head",
    )
