"""Reads open_clip's `model_cfg` as our `model` keys. Each entry is honoured, or refused by name."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmem.errors import UserError
from jaxmem.weights import hf_towers, timm
from jaxmem.weights.open_clip.configs import Config

_REMEDY = (
    "Of open_clip's models, jaxmem reads those with a plain ViT, its own or timm's, and its own "
    "text transformer, such as ViT-B-32 and ViT-B-16-SigLIP."
)

# The entries of each section, with open_clip's defaults.
_MODEL: dict[str, Any] = dict(
    embed_dim=None,
    vision_cfg=None,
    text_cfg=None,
    quick_gelu=False,
    init_logit_scale=math.log(1 / 0.07),
    init_logit_bias=None,
)
_BLOCKS: dict[str, Any] = dict(
    layers=12, mlp_ratio=4.0, ls_init_value=None, act_kwargs=None, norm_kwargs=None
)
_VISION = _BLOCKS | dict(
    width=768,
    head_width=64,
    patch_size=16,
    image_size=224,
    patch_dropout=0.0,
    no_ln_pre=False,
    final_ln_after_pool=False,
    pool_type="tok",
    pos_embed_type="learnable",
    timm_model_name=None,
    timm_pool="avg",
    timm_proj="linear",
    timm_proj_bias=False,
    timm_drop=0.0,
    timm_drop_path=None,
)
TEXT: dict[str, Any] = _BLOCKS | dict(
    width=512,
    heads=8,
    context_length=77,
    vocab_size=49_408,
    pool_type="argmax",
    eos_id=2,
    no_causal_mask=False,
    proj_bias=False,
    proj_type="linear",
    hf_tokenizer_name=None,
    tokenizer_kwargs=None,
)
_LACKING = {  # Entries that must be off, and what they would switch on.
    "multimodal_cfg": "CoCa's decoder",
    "attentional_pool": "CoCa's attentional pooler",
    "embed_cls": "CoCa's class token",
    "hf_model_name": "a text tower from transformers",
    "tokenizer_mode": "a special mode of the tokenizer",
    "qk_norm": "norms of queries and keys",
    "scaled_cosine_attn": "cosine attention",
    "scale_heads": "a factor for each head",
    "scale_attn_inner": "a norm inside attention",
    "scale_attn": "a norm after attention",
    "scale_fc": "a norm inside the MLP",
}
_WITHOUT_EFFECT = {
    # These change only the form of the arrays or of the outputs.
    *("custom_text", "nonscalar_logit_scale", "block_type", "output_dict", "output_tokens"),
    # Saved weights replace what these would load.
    *("timm_model_pretrained", "hf_model_pretrained"),
    # These belong to a part in `_LACKING`.
    *("attn_pooler_queries", "attn_pooler_heads", "hf_proj_type", "hf_pooler_type", "pad_id"),
    "final_ln_after_pool",  # open_clip reads it only in `vision_cfg`.
}
_ONLY = {  # The values that are built.
    "vision_cfg.pool_type": ("tok", "avg"),
    "vision_cfg.pos_embed_type": ("learnable", "sin_cos_2d"),
    "vision_cfg.timm_pool": ("token", "avg", "map", "", None),
    "vision_cfg.timm_proj": ("linear", "none", "", None),
    "text_cfg.pool_type": ("argmax", "eos", "first", "last"),
    "text_cfg.proj_type": ("linear", "none"),
}


class Architecture(NamedTuple):
    """A model of open_clip's.

    Attributes:
        model: The contrastive trainer's `model` keys for it.
        trunk: Its image tower as `timm.tower_keys` returns it, or None for open_clip's own ViT.
        image_head: The name of the image tower's projection. It is empty if there is none.
        image_bias: Whether that projection has a bias.
        text_bias: Whether the text's has one.
        has_logit_bias: Whether it has the bias of the sigmoid loss.
    """

    model: dict[str, Any]
    trunk: dict[str, Any] | None
    image_head: str
    image_bias: bool
    text_bias: bool
    has_logit_bias: bool


def architecture(config: Config, source: str) -> Architecture:
    """Returns the model that open_clip builds from a config. `source` names it in messages."""
    try:
        return _architecture(config, source)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise UserError(
            f"The open_clip config of {source} lacks a value, or has one of the wrong kind: "
            f"{error}. Correct it."
        ) from None


def _architecture(config: Config, source: str) -> Architecture:
    cfg = _section("model_cfg", config.model_cfg, _MODEL, source)
    vision = _section("vision_cfg", cfg["vision_cfg"], _VISION, source)
    text = _section("text_cfg", cfg["text_cfg"], TEXT, source)
    if not cfg["embed_dim"]:
        raise KeyError("embed_dim")

    if vision["timm_model_name"]:
        trunk = _trunk(vision, config.timm, source)
        image = _timm_image(trunk)
        is_clip = trunk["pre_norm"]
        heads = {"linear": "visual.head.proj", "none": ""}
        image_head = heads.get(vision["timm_proj"], "visual.trunk.head")
        image_bias = vision["timm_proj_bias"] if vision["timm_proj"] == "linear" else image_head
        if is_clip and image_bias:
            raise _lacks(source, "a projection with a bias, after a ViT with pre_norm")
    else:
        trunk = None
        image = _own_image(vision, cfg["quick_gelu"], source)
        is_clip = not vision["no_ln_pre"]
        image_head = "visual.proj"
        image_bias = False

    has_text_head = text["proj_type"] != "none"
    text_bias = has_text_head and text["proj_bias"]
    model = dict(
        form="clip" if is_clip else "siglip",
        image=image | dict(res=_sides(vision["image_size"]), patch_dropout=vision["patch_dropout"]),
        text=_text(text, cfg["quick_gelu"], source),
        out_dim=tuple(cfg["embed_dim"] if head else None for head in (image_head, has_text_head)),
        temperature_init=math.exp(cfg["init_logit_scale"]),
        temperature_max=100.0 if is_clip else 0.0,  # SigLIP's released temperatures are higher.
    )
    has_logit_bias = cfg["init_logit_bias"] is not None
    if has_logit_bias:
        model["bias_init"] = float(cfg["init_logit_bias"])
    return Architecture(model, trunk, image_head, bool(image_bias), text_bias, has_logit_bias)


def _section(
    name: str, given: Mapping[str, Any], defaults: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """Returns a section with its defaults, after checking each of its entries."""
    for key, value in given.items():
        entry = f"{name}.{key}"
        if key in _LACKING:
            if value:
                raise _lacks(source, f"{_LACKING[key]} ({entry})")
        elif key not in defaults and key not in _WITHOUT_EFFECT:
            raise _lacks(source, f"the entry {entry}")
        elif entry in _ONLY and value not in _ONLY[entry]:
            raise _lacks(source, f"{entry}={value!r}")
    return {**defaults, **given}


def _lacks(source: str, what: str) -> UserError:
    return UserError(f"{source} is open_clip's, with {what}, which jaxmem lacks. {_REMEDY}")


def _sides(size: int | list[int]) -> int | tuple[int, ...]:
    sides = tuple(size) if isinstance(size, list | tuple) else (size,)
    return sides[0] if len(set(sides)) == 1 else sides


def _blocks(name: str, tower: Mapping[str, Any], quick_gelu: bool, source: str) -> dict[str, Any]:
    """Returns the keys that open_clip's own two transformers have in common."""
    act = dict(tower["act_kwargs"] or {})
    norm = dict(tower["norm_kwargs"] or {})
    activation = "gelu_tanh" if act.pop("approximate", "none") == "tanh" else "gelu"
    epsilon = float(norm.pop("eps", 1e-5))
    if act or norm:
        raise _lacks(source, f"{', '.join(act | norm)} in {name}'s act_kwargs or norm_kwargs")
    has_layer_scale = tower["ls_init_value"] is not None
    return dict(
        width=tower["width"],
        depth=tower["layers"],
        mlp_dim=int(tower["width"] * tower["mlp_ratio"]),
        activation="quick_gelu" if quick_gelu else activation,
        epsilon=epsilon,
        # Here 0 would mean that there is none.
        layer_scale=float(tower["ls_init_value"] or 1e-12) if has_layer_scale else 0.0,
    )


def _own_image(vision: Mapping[str, Any], quick_gelu: bool, source: str) -> dict[str, Any]:
    if isinstance(vision["layers"], list | tuple):
        raise _lacks(source, f"a ResNet (vision_cfg.layers={vision['layers']})")
    if vision["pos_embed_type"] != "learnable":
        _note_training(source, "has fixed positions for its patches, which training here learns")
    takes_mean = vision["pool_type"] == "avg"
    # Around the choice of one token, the order of the norm makes no difference.
    norms_last = takes_mean and vision["final_ln_after_pool"]
    return _blocks("vision_cfg", vision, quick_gelu, source) | dict(
        num_heads=vision["width"] // vision["head_width"],
        patch_size=_sides(vision["patch_size"]),
        pool_type="gap" if takes_mean else "tok",
        registers=1 if takes_mean else 0,  # The class token, which the mean leaves out.
        final_norm="after_pool" if norms_last else "before_pool",
    )


def _trunk(vision: Mapping[str, Any], stored: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the ViT that open_clip has timm build. `stored` is timm's config.json, if any."""
    name = stored.get("architecture") or vision["timm_model_name"]
    args = stored.get("model_args") or {}
    pool = vision["timm_pool"]
    if vision["timm_proj"] == "linear":  # It changes the pooling after the norm has been placed.
        has_fc_norm = timm.tower_keys(name, args, source)["final_norm"] == "after_pool"
        args = args | dict(fc_norm=has_fc_norm)
    elif pool == "":
        raise _lacks(source, "no pooling (vision_cfg.timm_pool='')")
    trunk = timm.tower_keys(name, args | dict(global_pool=pool) if pool else args, source)
    if trunk["activation"] == "swiglu":
        raise _lacks(source, f"SwiGLU in the image tower of an image-text model ({name})")
    for key in ("timm_drop", "timm_drop_path"):
        if vision[key]:
            _note_training(source, f"has {key}={vision[key]}, which training here leaves out")
    return trunk


def _timm_image(trunk: Mapping[str, Any]) -> dict[str, Any]:
    shared = ("activation", "epsilon", "layer_scale", "pool_type", "registers", "final_norm")
    image = {key: trunk[key] for key in (*hf_towers.IMAGE_KEYS, *shared)}
    if trunk["class_token"] and trunk["pool_type"] != "tok":
        image["registers"] += 1  # A class token that is not pooled is a register.
    return image


def _text(text: Mapping[str, Any], quick_gelu: bool, source: str) -> dict[str, Any]:
    pool = text["pool_type"]
    if pool == "eos" and text["eos_id"] != text["vocab_size"] - 1:
        raise _lacks(source, "text_cfg.pool_type='eos' and an eos_id that is not the highest id")
    is_causal = not text["no_causal_mask"]
    is_clip = is_causal and not text["proj_bias"]
    return _blocks("text_cfg", text, quick_gelu, source) | dict(
        form="clip" if is_clip else "siglip",
        causal=is_causal and not is_clip,
        num_heads=text["heads"],
        vocab_size=text["vocab_size"],
        max_len=text["context_length"],
        pool_type="eot" if pool in ("argmax", "eos") else pool,
    )


def _note_training(source: str, difference: str) -> None:
    logging.getLogger(__name__).warning("%s %s. Its embeddings are the same.", source, difference)
