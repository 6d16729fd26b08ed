"""SigLIP and CLIP as `transformers` saves them: their sizes, and the names of their arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmem.data import load_tokenizer, parse_pp
from jaxmem.errors import UserError
from jaxmem.weights import Repo, hf_towers, image_pp, names
from jaxmem.weights.names import Link

TRAINED_LENGTH = "trained_length"
"""In an export's `text_config`, the run's `max_len` where it has more positions than that."""


def model_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config.model`, from a config.json."""
    is_naflex = config.get("model_type") == "siglip2"  # At a fixed resolution, that is "siglip".
    form = "siglip" if is_naflex else config.get("model_type")
    if form not in ("siglip", "clip"):
        raise UserError(
            f"A model of type {form!r} has no image and text towers that jaxmem can read. "
            "Give SigLIP, SigLIP 2 or CLIP."
        )
    image, text = (
        (config.get(f"{name}_config") or {}) | (config.get(f"{name}_config_dict") or {})
        for name in ("vision", "text")
    )
    model: dict[str, Any] = {
        "form": form,
        "image": hf_towers.tower_keys(form, "image", image),
        "text": hf_towers.tower_keys(form, "text", text),
    }
    model["text"]["max_len"] = text.get(TRAINED_LENGTH) or model["text"]["max_len"]
    if is_naflex:
        model["image"] |= _naflex_keys(image.get("num_patches", 256), model["image"]["patch_size"])
    if form == "clip":
        return model | {"out_dim": config.get("projection_dim", 512), "temperature_max": 100.0}
    return model | {"out_dim": (None, text.get("projection_size") or model["text"]["width"])}


def _naflex_keys(positions: int, patch_size: int) -> dict[str, int]:
    """`res` gives the size of the table of positions. Only the processor knows the budget."""
    side = math.isqrt(positions)
    if side * side != positions:
        raise UserError(f"config.json has num_patches={positions}, but it must be a square number.")
    return dict(res=side * patch_size, max_patches=positions)


def describe(source: str) -> dict[str, Any]:
    """Returns the config values of the model and of its processor."""
    repo = Repo(source)
    config = repo.json()
    model = model_of(config)
    clip, tokenizer = model["form"] == "clip", load_tokenizer(repo.source)
    pools_at_highest = (config.get("text_config") or {}).get("eos_token_id") == 2
    if clip and not pools_at_highest and tokenizer.eos_id != tokenizer.size - 1:
        raise UserError(
            f"CLIP's text is pooled at the highest token id, but {repo.source} has tokens after "
            f"its end token, {tokenizer.eos_id}. Give a model without added tokens."
        )
    for key in ("padding_side", "truncation_side"):
        if tokenizer.settings.get(key) == "left":
            raise UserError(
                f"The tokenizer of {repo.source} has {key}=left, but jaxmem pads and cuts a text "
                "at its end. If the model was trained so, correct its tokenizer_config.json."
            )
    is_naflex = "max_patches" in model["image"]
    # `transformers` lower-cases NaFlex's texts, unless the tokenizer insists on another class.
    lower = tokenizer.lower or (is_naflex and "auto_map" not in tokenizer.settings)
    text = f"tokenize({model['text']['max_len']},{repo.source!r},lower={lower})"
    pp = f"{image_pp(repo)}|{text}"
    patches = parse_pp(pp).patches("image")
    if bool(patches) != is_naflex:
        raise UserError(
            f"Only one of the model and the image processor of {repo.source} is NaFlex's. Save "
            "the model's own processor with it."
        )
    if patches:
        model["image"]["max_patches"], _ = patches
    loss = dict(kind="softmax" if clip else "sigmoid")
    return dict(model=model, loss=loss, input=dict(pp=pp))


def read(repo: Repo) -> names.Arrays:
    """Returns a model's parameters by big_vision's names."""
    return names.read(links(model_of(repo.json())), repo.tensors())


def links(model: Mapping[str, Any]) -> list[Link]:
    """Links all arrays of the model that these complete `model` keys describe."""
    image = model["image"]
    clip = model["form"] == "clip"
    embeddings = "vision_model.embeddings"
    positions = f"{embeddings}.position_embedding.weight"
    shared = [
        *hf_towers.text_links(model["text"], "txt/", "text_model."),
        *_patch_links(image, f"{embeddings}.patch_embedding", bias=not clip),
        *hf_towers.encoder_links(image, "img/Transformer", "vision_model.", "post_layernorm"),
    ]
    if clip:
        return [
            *shared,
            Link("img/cls", f"{embeddings}.class_embedding", lambda x: x[None, None], np.ravel),
            names.batched("img/cls_pos_embedding", positions, slice(1)),
            names.batched("img/pos_embedding", positions, slice(1, None)),
            *names.norm("img/pre_norm", "vision_model.pre_layrnorm"),  # Their spelling.
            *names.dense("img/head", "visual_projection", bias=False),
            *names.dense("txt/head", "text_projection", bias=False),
            Link("t", "logit_scale", np.ravel, np.squeeze),
        ]
    return [
        *shared,
        names.batched("img/pos_embedding", positions),
        *hf_towers.map_links(image, "img/MAPHead_0", "vision_model.head"),
        *names.dense("txt/head", "text_model.head"),
        Link("t", "logit_scale"),
        Link("b", "logit_bias"),
    ]


def _patch_links(image: Mapping[str, Any], theirs: str, bias: bool) -> list[Link]:
    """Links the patch embedding to a `Conv2d`, or for NaFlex to a `Linear`."""
    if "max_patches" not in image:
        return names.conv("img/embedding", theirs, bias)
    side = image["patch_size"]
    kernel = Link(
        "img/embedding/kernel",
        f"{theirs}.weight",
        read=lambda x: x.T.reshape(side, side, -1, len(x)),
        write=lambda x: x.reshape(-1, x.shape[-1]).T,
    )
    return [kernel, Link("img/embedding/bias", f"{theirs}.bias")]
