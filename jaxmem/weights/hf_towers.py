"""Our towers as `transformers` saves them: their sizes, and the names of their arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.errors import UserError, unknown
from jaxmem.model_keys import EPSILON
from jaxmem.weights import names
from jaxmem.weights.names import Link

__all__ = [
    "ACTIVATIONS",
    "IMAGE_KEYS",
    "SIZES",
    "TEXT_KEYS",
    "encoder_links",
    "image_sizes",
    "map_links",
    "mlp_links",
    "text_links",
    "tower_config",
    "tower_keys",
    "vit_keys",
    "vit_links",
]

ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "quick_gelu": "quick_gelu"}
SIZES = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "mlp_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
}
IMAGE_KEYS = SIZES | {"res": "image_size", "patch_size": "patch_size"}
TEXT_KEYS = SIZES | {"vocab_size": "vocab_size", "max_len": "max_position_embeddings"}

# A config.json leaves out whatever has its default value.
_BASE = dict(width=768, depth=12, mlp_dim=3072, num_heads=12)
_VIT = _BASE | dict(res=224, patch_size=16)
_DEFAULTS = {
    ("siglip", "image"): _VIT,
    ("siglip", "text"): _BASE | dict(vocab_size=32_000, max_len=64),
    ("clip", "image"): _VIT | dict(patch_size=32),
    ("clip", "text"): _BASE
    | dict(width=512, mlp_dim=2048, num_heads=8, vocab_size=49_408, max_len=77),
}
_HIDDEN_ACT = {"siglip": "gelu_pytorch_tanh", "clip": "quick_gelu"}


def tower_keys(form: str, tower: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `model.image` or `model.text`, from that tower's part of a config.json."""
    keys = IMAGE_KEYS if tower == "image" else TEXT_KEYS
    values = _read_keys(config, keys, _DEFAULTS[form, tower], _HIDDEN_ACT[form])
    epsilon = EPSILON[form]
    found = config.get("layer_norm_eps", epsilon)
    if not np.isclose(found, epsilon, atol=0):
        raise UserError(f"config.json has layer_norm_eps={found}, but {form} here has {epsilon}.")
    return values


def vit_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `IMAGE_KEYS`, "activation" and "epsilon" of a config.json like ViTModel's."""
    values = _read_keys(config, IMAGE_KEYS, _VIT, "gelu")
    return values | {"epsilon": config.get("layer_norm_eps", 1e-12)}


def _read_keys(
    config: Mapping[str, Any], keys: Mapping[str, str], defaults: Mapping[str, int], hidden_act: str
) -> dict[str, Any]:
    hidden_act = config.get("hidden_act", hidden_act)
    if hidden_act not in ACTIVATIONS:
        raise unknown("hidden_act in config.json:", hidden_act, ACTIVATIONS)
    values = {ours: config.get(theirs, defaults[ours]) for ours, theirs in keys.items()}
    return values | {"activation": ACTIVATIONS[hidden_act]}


def image_sizes(model: ConfigDict) -> dict[str, Any]:
    """Returns the `IMAGE_KEYS` of `config.model`. Equal sides are one number, others a list."""
    values: dict[str, Any] = dict(zip(SIZES, model_keys.sizes(model), strict=True))
    sides = {"res": model_keys.resolution(model), "patch_size": model_keys.patch_size(model)}
    for key, (height, width) in sides.items():
        values[key] = height if height == width else [height, width]
    return values


def tower_config(tower: Mapping[str, Any], keys: Mapping[str, str], clip: bool) -> dict[str, Any]:
    """Returns one tower's part of a config.json.

    `tower` has the `keys` and "activation". Without an "epsilon", that is CLIP's or SigLIP's.
    """
    activations = {ours: theirs for theirs, ours in ACTIVATIONS.items()}
    config = {theirs: tower[ours] for ours, theirs in keys.items()}
    config["hidden_act"] = activations[tower["activation"]]
    config["layer_norm_eps"] = tower.get("epsilon", EPSILON["clip" if clip else "siglip"])
    return config


def text_links(text: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """Links a `TextTower` without its projection. The prefixes end in their separators."""
    return [
        Link(f"{ours}Embed_0/embedding", f"{theirs}embeddings.token_embedding.weight"),
        names.batched(f"{ours}pos_embedding", f"{theirs}embeddings.position_embedding.weight"),
        *encoder_links(text, f"{ours}Encoder_0", theirs, "final_layer_norm"),
    ]


def encoder_links(tower: Mapping[str, Any], ours: str, theirs: str, final_norm: str) -> list[Link]:
    """Links an `Encoder`. Their prefix ends in its separator."""
    found = names.norm(f"{ours}/encoder_norm", f"{theirs}{final_norm}")
    for i in range(tower["depth"]):
        block = f"{ours}/encoderblock_{i}"
        layer = f"{theirs}encoder.layers.{i}"
        linears = (f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
        found += names.attention(
            f"{block}/MultiHeadDotProductAttention_0", linears, tower["num_heads"]
        )
        found += names.norm(f"{block}/LayerNorm_0", f"{layer}.layer_norm1")
        found += names.norm(f"{block}/LayerNorm_1", f"{layer}.layer_norm2")
        found += mlp_links(block, layer)
    return found


def mlp_links(ours: str, theirs: str) -> list[Link]:
    """Links the MLP of a block."""
    return [
        *names.dense(f"{ours}/MlpBlock_0/Dense_0", f"{theirs}.mlp.fc1"),
        *names.dense(f"{ours}/MlpBlock_0/Dense_1", f"{theirs}.mlp.fc2"),
    ]


def map_links(image: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """Links SigLIP's attention pooling, which has its query, key and value in one array."""
    joined = f"{theirs}.attention.in_proj"
    linears = (joined, joined, joined, f"{theirs}.attention.out_proj")
    width = image["width"]
    rows = {
        "query": slice(0, width),
        "key": slice(width, 2 * width),
        "value": slice(2 * width, 3 * width),
    }
    attention = names.attention(
        f"{ours}/MultiHeadDotProductAttention_0", linears, image["num_heads"]
    )
    found = []
    for link in attention:
        *_, part, _ = link.ours.split("/")
        if part in rows:
            name = link.theirs.replace(f"{joined}.", f"{joined}_")
            link = dataclasses.replace(link, theirs=name, rows=rows[part])
        found.append(link)
    return [
        *found,
        Link(f"{ours}/probe", f"{theirs}.probe"),
        *names.norm(f"{ours}/LayerNorm_0", f"{theirs}.layernorm"),
        *mlp_links(ours, theirs),
    ]


def vit_links(tower: Mapping[str, Any], ours: str, *, dinov2: bool = False) -> list[Link]:
    """Links the patch embedding and the `Encoder` of a ViTModel, or of a Dinov2Model."""
    found = [
        *names.conv(f"{ours}embedding", "embeddings.patch_embeddings.projection"),
        *names.norm(f"{ours}Transformer/encoder_norm", "layernorm"),
    ]
    norms = ("norm1", "norm2") if dinov2 else ("layernorm_before", "layernorm_after")
    mlp = ("mlp.fc1", "mlp.fc2") if dinov2 else ("intermediate.dense", "output.dense")
    parts = "attention.query", "attention.key", "attention.value", "output.dense"
    for i in range(tower["depth"]):
        block = f"{ours}Transformer/encoderblock_{i}"
        layer = f"encoder.layer.{i}"
        linears = (f"{layer}.attention.{part}" for part in parts)
        found += names.attention(
            f"{block}/MultiHeadDotProductAttention_0", linears, tower["num_heads"]
        )
        for n in (0, 1):
            found += names.norm(f"{block}/LayerNorm_{n}", f"{layer}.{norms[n]}")
            found += names.dense(f"{block}/MlpBlock_0/Dense_{n}", f"{layer}.{mlp[n]}")
            if dinov2:
                found += [Link(f"{block}/layer_scale_{n}", f"{layer}.layer_scale{n + 1}.lambda1")]
    return found
