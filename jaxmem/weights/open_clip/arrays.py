"""The names of open_clip's arrays, which serve for reading and for writing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmem.weights import names, timm
from jaxmem.weights.names import Arrays, Link
from jaxmem.weights.open_clip.architecture import Architecture

_BUFFERS = ("input_resolution", "context_length", "vocab_size", "attn_mask")
"""What OpenAI's checkpoints, and older ones of open_clip, hold beside the parameters."""


def read(model: Architecture, tensors: Mapping[str, np.ndarray]) -> Arrays:
    """Returns the parameters by big_vision's names, from those of `CLIP` or `CustomTextCLIP`."""
    arrays = names.read(_links(model), names.trimmed(tensors, ["text."], unused=_BUFFERS))
    _join_tokens(model, arrays)
    for layer in _layers_without_bias(model):
        kernel = arrays.get(f"{layer}/kernel")
        if kernel is not None:
            is_stacked = "/encoderblock/" in layer  # The axes are depth, input, head and channel.
            shape = (len(kernel), *kernel.shape[2:]) if is_stacked else kernel.shape[-1:]
            arrays.setdefault(f"{layer}/bias", np.zeros(shape, np.float32))
    return arrays


def write(model: Architecture, arrays: Mapping[str, np.ndarray], custom_text: bool) -> Arrays:
    """Undoes `read`, for a model as `config_of` describes it."""
    complete = dict(arrays)
    image = model.model["image"]
    if not model.trunk and image["registers"]:
        complete["img/cls"] = complete.pop("img/registers")
        complete["img/cls_pos_embedding"] = np.zeros_like(complete["img/cls"])
    return names.write(_links(model, "text." if custom_text else ""), complete)


def _links(model: Architecture, text_prefix: str = "") -> list[Link]:
    text = model.model["text"]
    found = [
        *_image_links(model),
        Link("txt/Embed_0/embedding", f"{text_prefix}token_embedding.weight"),
        names.batched("txt/pos_embedding", f"{text_prefix}positional_embedding"),
        *_block_links(text, "txt/Encoder_0", f"{text_prefix}transformer"),
        *names.norm("txt/Encoder_0/encoder_norm", f"{text_prefix}ln_final"),
        Link("t", "logit_scale", np.ravel, np.squeeze),
    ]
    if model.text_bias:
        found += names.dense("txt/head", f"{text_prefix}text_projection")
    elif model.model["out_dim"][1]:
        found.append(Link("txt/head/kernel", f"{text_prefix}text_projection"))
    if model.has_logit_bias:
        found.append(Link("b", "logit_bias", np.ravel, np.squeeze))
    return found


def _image_links(model: Architecture) -> list[Link]:
    if model.trunk:
        found = timm.links(model.trunk, "img/", "visual.trunk.")
        if model.image_head:
            found += names.dense("img/head", model.image_head, model.image_bias)
        return found
    image = model.model["image"]
    norms_last = image["final_norm"] == "after_pool"
    final_norm = "img/pooled_norm" if norms_last else "img/Transformer/encoder_norm"
    found = [
        *names.conv("img/embedding", "visual.conv1", bias=False),
        Link("img/cls", "visual.class_embedding", lambda x: x[None, None], np.ravel),
        names.batched("img/cls_pos_embedding", "visual.positional_embedding", slice(1)),
        names.batched("img/pos_embedding", "visual.positional_embedding", slice(1, None)),
        *_block_links(image, "img/Transformer", "visual.transformer"),
        *names.norm(final_norm, "visual.ln_post"),
        Link("img/head/kernel", model.image_head),
    ]
    if model.model["form"] == "clip":
        found += names.norm("img/pre_norm", "visual.ln_pre")
    return found


def _block_links(tower: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    found = []
    for i in range(tower["depth"]):
        block = f"{ours}/encoderblock_{i}"
        layer = f"{theirs}.resblocks.{i}"
        found += _attention_links(tower, f"{block}/MultiHeadDotProductAttention_0", f"{layer}.attn")
        for n, linear in enumerate(("c_fc", "c_proj")):
            found += names.norm(f"{block}/LayerNorm_{n}", f"{layer}.ln_{n + 1}")
            found += names.dense(f"{block}/MlpBlock_0/Dense_{n}", f"{layer}.mlp.{linear}")
            if tower["layer_scale"]:
                found.append(Link(f"{block}/layer_scale_{n}", f"{layer}.ls_{n + 1}.gamma"))
    return found


def _attention_links(tower: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """Links PyTorch's `MultiheadAttention`, which has its query, key and value in one array."""
    joined = f"{theirs}.in_proj"
    linears = (joined, joined, joined, f"{theirs}.out_proj")
    found = names.attention(ours, linears, tower["num_heads"])
    width = tower["width"]
    for i, link in enumerate(found[:6]):  # A kernel and a bias for each of the three.
        start = i // 2 * width
        name = link.theirs.replace(f"{joined}.", f"{joined}_")
        found[i] = dataclasses.replace(link, theirs=name, rows=slice(start, start + width))
    return found


def _join_tokens(model: Architecture, arrays: Arrays) -> None:
    """Gives the tokens before the patches the parameters that our image tower has for them."""
    pools_token = model.model["image"]["pool_type"] == "tok"
    keeps_position = pools_token and model.model["form"] == "clip"
    if keeps_position and "img/cls" in arrays:
        arrays.setdefault("img/cls_pos_embedding", np.zeros_like(arrays["img/cls"]))
    for token in ("img/registers",) if keeps_position else ("img/registers", "img/cls"):
        if token in arrays and f"{token}_pos_embedding" in arrays:
            position = arrays.pop(f"{token}_pos_embedding")
            arrays[token] = np.add(arrays[token], position, dtype=np.float32)
    if not pools_token and "img/cls" in arrays:
        tokens = [arrays.pop(name) for name in ("img/cls", "img/registers") if name in arrays]
        arrays["img/registers"] = np.concatenate(tokens, axis=1, dtype=np.float32)


def _layers_without_bias(model: Architecture) -> list[str]:
    """Returns the layers that have a bias only here. It starts at zero."""
    keys = model.model
    layers = []
    if keys["form"] != "clip" and not model.trunk:
        layers.append("img/embedding")
    if keys["form"] != "clip" and not model.image_bias:
        layers.append("img/head")
    if keys["text"]["form"] != "clip" and not model.text_bias:
        layers.append("txt/head")
    if model.trunk and not model.trunk["qkv_bias"]:
        attention = "img/Transformer/encoderblock/MultiHeadDotProductAttention_0"
        layers += [f"{attention}/{part}" for part in ("query", "key", "value")]
    return layers
