"""Writes two towers as a folder that open_clip loads as `local-dir:FOLDER`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.errors import UserError
from jaxmem.models import ImageTower, TextTower, Transformer
from jaxmem.runtime.hub import write_json, write_tensors
from jaxmem.weights import timm
from jaxmem.weights.open_clip import arrays, preprocessing
from jaxmem.weights.open_clip.architecture import architecture
from jaxmem.weights.open_clip.configs import FILE, TIMM_FOLDER, Config

_log = logging.getLogger(__name__)
_OWN_TRUNK = f"local-dir:{TIMM_FOLDER}"
_SIGLIPS = {  # The sizes for which timm has a name, with their resolutions.
    "vit_base_patch16": (224, 256, 384, 512),
    "vit_base_patch32": (256,),
    "vit_large_patch16": (256, 384, 512),
    "vit_so400m_patch14": (224, 378, 384),
    "vit_so400m_patch16": (256, 384, 512),
    "vit_giantopt_patch16": (256, 384),
}
_TEXT_POOLS = {"eot": "argmax", "first": "first", "last": "last"}


def write_folder(config: Config, params: Mapping[str, np.ndarray], pp: str, folder: Path) -> None:
    """Writes the weights, their config and the tokenizer.

    Args:
        config: As `config_of` returns it.
        params: Flat, under big_vision's names.
        pp: Preprocessing with nothing random, as `jaxmem.weights.inference_pp` returns it.
        folder: The export.
    """
    model_cfg = dict(config.model_cfg)
    text = model_cfg["text_cfg"]
    ignores_padding = text["pool_type"] == "argmax" and not text["no_causal_mask"]
    model_cfg["text_cfg"] = text | preprocessing.write_tokenizer(pp, folder, ignores_padding)
    height, width = np.resize(model_cfg["vision_cfg"]["image_size"], 2).tolist()
    preprocess_cfg = preprocessing.image_settings(pp, (height, width))
    write_json(folder / FILE, dict(model_cfg=model_cfg, preprocess_cfg=preprocess_cfg))
    if config.timm:
        (folder / TIMM_FOLDER).mkdir()
        write_json(folder / TIMM_FOLDER / "config.json", config.timm)
    tensors = arrays.write(architecture(config, "The run"), params, model_cfg["custom_text"])
    write_tensors(folder / "open_clip_model.safetensors", tensors)


def point_at(draft: Path, target: str) -> None:
    """Tells an export where it will be, if timm has to find the image tower's sizes in it."""
    stored = json.loads((draft / FILE).read_bytes()) if (draft / FILE).exists() else {}
    vision = stored.get("model_cfg", {}).get("vision_cfg", {})
    if vision.get("timm_model_name") == _OWN_TRUNK:
        vision["timm_model_name"] = f"local-dir:{target}/{TIMM_FOLDER}"
        write_json(draft / FILE, stored)
        _log.warning(
            "timm has no name for this image tower, so %s has the path of its sizes as "
            "timm_model_name. If you move the folder, correct that path for open_clip.",
            FILE,
        )


def config_of(
    image: ImageTower, text: TextTower, res: tuple[int, int], max_len: int, logit_bias: bool
) -> Config:
    """Returns the config from which open_clip builds these towers, or refuses them."""
    own_vit = image.clip
    quick_gelu = text.spec.activation == "quick_gelu"
    needs = {"the text pool type eot, first or last": text.pool_type in _TEXT_POOLS}
    if own_vit:
        pools_as_theirs = (image.pool_type, image.registers) in (("tok", 0), ("gap", 1))
        is_image_quick = image.spec.activation == "quick_gelu"
        needs |= {
            "the image pool type tok, or gap with one register": pools_as_theirs,
            "an image projection": bool(image.out_dim),
            "a final norm": image.final_norm != "none",
            "quick_gelu in both towers or in neither": is_image_quick == quick_gelu,
        }
    else:
        needs["the epsilon 1e-6 or 1e-5 in the image tower"] = image.spec.epsilon in timm.BY_EPSILON
    lacking = [need for need, met in needs.items() if not met]
    if lacking:
        raise UserError(f"open_clip needs {', and '.join(lacking)}. Use --format npz.")

    vision, timm_config = (_own_vision(image), {}) if own_vit else _timm_vision(image, res)
    model_cfg = dict(
        embed_dim=image.out_dim or image.spec.width,
        quick_gelu=quick_gelu,
        custom_text=not own_vit,
        vision_cfg=vision | dict(image_size=_sides(res)),
        text_cfg=_text(text) | dict(context_length=max_len),
    )
    if logit_bias:
        model_cfg["init_logit_bias"] = -10
    return Config(model_cfg, timm=timm_config)


def _sides(pair: tuple[int, int]) -> int | list[int]:
    height, width = pair
    return height if height == width else [height, width]


def _blocks(spec: Transformer) -> dict[str, Any]:
    ratio = timm.mlp_ratio(spec.width, spec.mlp_dim)
    cfg: dict[str, Any] = dict(width=spec.width, layers=spec.depth, mlp_ratio=ratio)
    if spec.activation == "gelu_tanh":
        cfg["act_kwargs"] = dict(approximate="tanh")
    if spec.epsilon != 1e-5:
        cfg["norm_kwargs"] = dict(eps=spec.epsilon)
    if spec.layer_scale:
        cfg["ls_init_value"] = spec.layer_scale
    return cfg


def _text(text: TextTower) -> dict[str, Any]:
    cfg = _blocks(text.spec) | dict(
        heads=text.spec.num_heads,
        vocab_size=text.vocab_size,
        pool_type=_TEXT_POOLS[text.pool_type],
        no_causal_mask=not (text.clip or text.spec.causal),
        proj_bias=not text.clip,
    )
    return cfg if text.out_dim else cfg | dict(proj_type="none")


def _own_vision(image: ImageTower) -> dict[str, Any]:
    return _blocks(image.spec) | dict(
        head_width=image.spec.width // image.spec.num_heads,
        patch_size=_sides(image.patch_size),
        pool_type="tok" if image.pool_type == "tok" else "avg",
        final_ln_after_pool=image.final_norm == "after_pool",
    )


def _timm_vision(image: ImageTower, res: tuple[int, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `vision_cfg`, and timm's config.json where no name stands for the tower."""
    spec = image.spec
    pool = timm.POOLS[image.pool_type]
    args = dict(
        embed_dim=spec.width,
        depth=spec.depth,
        num_heads=spec.num_heads,
        mlp_ratio=timm.mlp_ratio(spec.width, spec.mlp_dim),
        patch_size=_sides(image.patch_size),
        img_size=_sides(res),
        act_layer=spec.activation,
        init_values=spec.layer_scale or None,
        global_pool=pool,
        class_token=image.pool_type == "tok",
        reg_tokens=image.registers,
        no_embed_class=image.pool_type == "tok" or image.registers > 0,
        pre_norm=False,
        final_norm=image.final_norm != "none",
        fc_norm=image.final_norm == "after_pool",
    )
    base = timm.BY_EPSILON[spec.epsilon]
    name = _siglip_name(timm.tower_keys(base, args, "The run's image tower"))
    vision: dict[str, Any] = dict(
        timm_model_name=name or _OWN_TRUNK, timm_pool=pool, timm_proj="none"
    )
    if image.out_dim:
        vision |= dict(timm_proj="linear", timm_proj_bias=True)
    if name:
        return vision, {}
    return vision, dict(architecture=base, model_args=args, pretrained_cfg={})


def _siglip_name(tower: Mapping[str, Any]) -> str | None:
    """Returns timm's name for a tower, if it has the sizes of a released SigLIP."""
    for size, resolutions in _SIGLIPS.items():
        for res in resolutions:
            name = f"{size}_siglip_{res}"
            named = timm.tower_keys(name, {}, name)
            if named == tower:
                return name
            # A name lets the export be moved. With SigLIP B/16's released weights, the two
            # activations give embeddings whose cosine is 0.99998.
            if size == "vit_base_patch16" and named | dict(activation="gelu_tanh") == tower:
                _log.warning(
                    "timm's %s has the exact GELU, where the run had its approximation by tanh. "
                    "So images' embeddings differ slightly, as in open_clip's own SigLIP.",
                    name,
                )
                return name
    return None
