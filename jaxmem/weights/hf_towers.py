"""SigLIP and CLIP as `transformers` saves them: their sizes, and the names of their arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmem import trees
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.errors import UserError, unknown
from jaxmem.hub import Repo
from jaxmem.tower_keys import EPSILON
from jaxmem.weights import names, processors
from jaxmem.weights.names import Link

ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "quick_gelu": "quick_gelu"}
SIZES = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "mlp_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
}
IMAGE_KEYS = SIZES | {"res": "image_size", "patch_size": "patch_size"}
TEXT_KEYS = SIZES | {"vocab_size": "vocab_size", "max_len": "max_position_embeddings"}
# A config.json leaves out whatever has its default value. These are in the order of the keys.
_DEFAULTS = {
    ("siglip", "image"): (768, 12, 3072, 12, 224, 16),
    ("siglip", "text"): (768, 12, 3072, 12, 32_000, 64),
    ("clip", "image"): (768, 12, 3072, 12, 224, 32),
    ("clip", "text"): (512, 12, 2048, 8, 49_408, 77),
}
_ATTENTION = "MultiHeadDotProductAttention_0"


def tower_keys(form: str, tower: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `model.image` or `model.text`, from that tower's part of a config.json."""
    keys = IMAGE_KEYS if tower == "image" else TEXT_KEYS
    activation, epsilon = "quick_gelu" if form == "clip" else "gelu_pytorch_tanh", EPSILON[form]
    if (activation := config.get("hidden_act", activation)) not in ACTIVATIONS:
        raise unknown("hidden_act in config.json:", activation, ACTIVATIONS)
    if not np.isclose(found := config.get("layer_norm_eps", epsilon), epsilon, atol=0):
        raise UserError(f"config.json has layer_norm_eps={found}, but {form} here has {epsilon}.")
    pairs = zip(keys.items(), _DEFAULTS[form, tower], strict=True)
    values = {ours: config.get(theirs, default) for (ours, theirs), default in pairs}
    return values | {"activation": ACTIVATIONS[activation]}


def model_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config.model`, from a config.json."""
    if (form := config.get("model_type")) not in ("siglip", "clip"):
        raise UserError(
            f"A model of type {form!r} has no image and text towers that jaxmem can read. "
            "Give SigLIP, SigLIP 2 at a fixed resolution (not NaFlex), or CLIP."
        )
    image, text = (
        (config.get(f"{name}_config") or {}) | (config.get(f"{name}_config_dict") or {})
        for name in ("vision", "text")
    )
    model: dict[str, Any] = {
        "form": form,
        "image": tower_keys(form, "image", image),
        "text": tower_keys(form, "text", text),
    }
    if form == "clip":
        return model | {"out_dim": config.get("projection_dim", 512), "temperature_max": 100.0}
    return model | {"out_dim": (None, text.get("projection_size") or model["text"]["width"])}


def describe(repo: Repo) -> dict[str, Any]:
    """Returns the config values of the model and of its processor."""
    config = repo.json()
    model = model_keys(config)
    clip, tokenizer = model["form"] == "clip", load_tokenizer(repo.source)
    pools_at_highest = (config.get("text_config") or {}).get("eos_token_id") == 2
    if clip and not pools_at_highest and tokenizer.eos_id != tokenizer.size - 1:
        raise UserError(
            f"CLIP's text is pooled at the highest token id, but {repo.source} has tokens after "
            f"its end token, {tokenizer.eos_id}. Give a model without added tokens."
        )
    text = f"tokenize({model['text']['max_len']},{repo.source!r},lower={tokenizer.lower})"
    pp = f"{processors.image_pp(repo, crops=clip)}|{text}"
    loss = dict(kind="softmax" if clip else "sigmoid")
    return dict(trainer="contrastive", model=model, loss=loss, input=dict(pp=pp))


def read(repo: Repo) -> names.Arrays:
    """Returns a model's parameters by big_vision's names."""
    return names.read(links(model_keys(repo.json())), repo.tensors())


def read_clip_text(repo: Repo) -> tuple[dict[str, Any], trees.Tree]:
    """Returns the `model.text` keys and `TextTower` parameters of a `CLIPTextModel` alone."""
    text = tower_keys("clip", "text", repo.json())
    tensors = {k.removeprefix("text_model."): x for k, x in repo.tensors().items()}
    return text, trees.unflatten(names.read(text_links(text, "", ""), tensors))


def text_links(text: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """Links a `TextTower` without its projection. The prefixes end in their separators."""
    return [
        Link(f"{ours}Embed_0/embedding", f"{theirs}embeddings.token_embedding.weight"),
        names.batched(f"{ours}pos_embedding", f"{theirs}embeddings.position_embedding.weight"),
        *_encoder(text, f"{ours}Encoder_0", theirs, "final_layer_norm"),
    ]


def links(model: Mapping[str, Any]) -> list[Link]:
    """Links all arrays of the model that these complete `model` keys describe."""
    image, clip, embeddings = model["image"], model["form"] == "clip", "vision_model.embeddings"
    positions = f"{embeddings}.position_embedding.weight"
    shared = [
        *text_links(model["text"], "txt/", "text_model."),
        *names.conv("img/embedding", f"{embeddings}.patch_embedding", bias=not clip),
        *_encoder(image, "img/Transformer", "vision_model.", "post_layernorm"),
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
        *_map_head(image, "img/MAPHead_0", "vision_model.head"),
        *names.dense("txt/head", "text_model.head"),
        Link("t", "logit_scale"),
        Link("b", "logit_bias"),
    ]


def _encoder(tower: Mapping[str, Any], ours: str, theirs: str, final_norm: str) -> list[Link]:
    found = names.norm(f"{ours}/encoder_norm", f"{theirs}{final_norm}")
    for i in range(tower["depth"]):
        block, layer = f"{ours}/encoderblock_{i}", f"{theirs}encoder.layers.{i}"
        linears = (f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
        found += names.attention(f"{block}/{_ATTENTION}", linears, tower["num_heads"])
        found += names.norm(f"{block}/LayerNorm_0", f"{layer}.layer_norm1")
        found += names.norm(f"{block}/LayerNorm_1", f"{layer}.layer_norm2")
        found += _mlp(block, layer)
    return found


def _mlp(ours: str, theirs: str) -> list[Link]:
    return [
        *names.dense(f"{ours}/MlpBlock_0/Dense_0", f"{theirs}.mlp.fc1"),
        *names.dense(f"{ours}/MlpBlock_0/Dense_1", f"{theirs}.mlp.fc2"),
    ]


def _map_head(image: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """PyTorch's own attention keeps the query, key and value in one array, one after another."""
    linears = ("0", "1", "2", f"{theirs}.attention.out_proj")
    found = names.attention(f"{ours}/{_ATTENTION}", linears, image["num_heads"])
    for i, link in enumerate(found[:6]):
        part, leaf = link.theirs.split(".")
        rows = slice(int(part) * image["width"], (int(part) + 1) * image["width"])
        found[i] = dataclasses.replace(link, theirs=f"{theirs}.attention.in_proj_{leaf}", rows=rows)
    return [
        *found,
        Link(f"{ours}/probe", f"{theirs}.probe"),
        *names.norm(f"{ours}/LayerNorm_0", f"{theirs}.layernorm"),
        *_mlp(ours, theirs),
    ]
