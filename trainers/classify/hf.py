"""ViT, DINOv2 and SigLIP's image tower as `transformers` saves them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem.errors import UserError
from jaxmem.weights import Repo, hf_towers, image_pp, names
from jaxmem.weights.names import Link

TYPES = ("vit", "dinov2", "dinov2_with_registers", "siglip", "siglip_vision_model")
"""The values of `model_type` that are read, or refused with a reason."""
POOLS = {"vit": "tok", "dinov2": "tok_gap", "siglip": "gap"}
"""What the head of each form sees in `transformers`."""

_DEFAULTS: dict[str, dict[str, Any]] = {  # Those of a config.json, where they are not ViT's.
    "vit": {},
    "dinov2": dict(layer_norm_eps=1e-6, patch_size=14, mlp_ratio=4),
    "siglip": dict(hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6),
}
_PREFIXES = ("vit.", "dinov2.", "vision_model.")
_UNUSED = ("text_model.", "logit_", "embeddings.mask_token")


def _model_of(repo: Repo) -> tuple[str, dict[str, Any]]:
    """Returns the form, and the `model` keys. A model without a head pools as `pooler_output`."""
    config = repo.json()
    found: Any = config.get("model_type")
    if found not in TYPES:
        raise UserError(
            f"{repo.source} is a model of type {found!r}. A classifier starts from ViT, DINOv2, "
            "SigLIP, or SigLIP 2 at a fixed resolution (not NaFlex)."
        )
    form = found.partition("_")[0]
    tower = _DEFAULTS[form] | (config.get("vision_config") or config)
    lacking = {
        "register tokens": found == "dinov2_with_registers",
        "a SwiGLU MLP": tower.get("use_swiglu_ffn"),
        "attention without biases": not tower.get("qkv_bias", True),
    }
    parts = " and ".join(part for part, present in lacking.items() if present)
    if parts:
        raise UserError(
            f"{repo.source} has {parts}, which the classifier lacks. Give another model, such as "
            "facebook/dinov2-large."
        )
    model = hf_towers.vit_keys(tower) | dict(pool_type=POOLS[form])
    if form == "dinov2":
        model["mlp_dim"] = int(model["width"] * tower["mlp_ratio"])
        model["layer_scale"] = tower.get("layerscale_value") or 1.0
    if not _class_names(config) and tower.get("vision_use_head", True):
        model["pool_type"] = "map" if form == "siglip" else "tok"
    return form, model


def _class_names(config: Mapping[str, Any]) -> list[str]:
    if not any(x.endswith("ForImageClassification") for x in config.get("architectures") or ()):
        return []
    labels = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    return [str(labels[number]) for number in sorted(labels, key=int)]


def describe(source: str) -> dict[str, Any]:
    """Returns the config values of the model, of its classes and of its processor."""
    repo = Repo(source)
    form, model = _model_of(repo)
    pp = image_pp(repo)
    if form == "dinov2":  # It takes any size, and its processor's is not that of its positions.
        del model["res"]
    config = repo.json()
    classes = _class_names(config)
    several = config.get("problem_type") == "multi_label_classification"
    return dict(
        model=model,
        num_classes=len(classes) or None,
        class_names=classes,
        loss="sigmoid_xent" if several else "softmax_xent",
        input=dict(pp=pp),
    )


def read(model: ConfigDict, repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the arrays that `model` uses under our names, and their `model` and `class_names`."""
    form, saved = _model_of(repo)
    tensors = names.trimmed(repo.tensors(), _PREFIXES, _UNUSED)
    arrays = names.read(links(form, saved) + _poolers(saved), tensors)
    used = {"MAPHead_0": model.pool_type == "map", "pre_logits": model.rep_size}
    arrays = {name: x for name, x in arrays.items() if used.get(name.partition("/")[0], True)}
    if "cls" in arrays:  # Our class token takes in its position.
        arrays["cls"] = arrays["cls"] + arrays.pop("cls_position", np.zeros(())).astype(np.float32)
    return arrays, dict(model=saved, class_names=_class_names(repo.json()))


def links(form: str, model: Mapping[str, Any]) -> list[Link]:
    """Links a classifier, without the prefix that `transformers` puts before the tower's names."""
    head = names.dense("head", "classifier")
    if form == "siglip":
        return [
            *names.conv("embedding", "embeddings.patch_embedding"),
            names.batched("pos_embedding", "embeddings.position_embedding.weight"),
            *hf_towers.encoder_links(model, "Transformer", "", "post_layernorm"),
            *head,
        ]
    positions = "embeddings.position_embeddings"
    return [
        Link("cls", "embeddings.cls_token"),
        Link("cls_position", positions, lambda x: x[:, :1]),
        Link("pos_embedding", positions, lambda x: x[:, 1:]),
        *hf_towers.vit_links(model, "", dinov2=form == "dinov2"),
        *head,
    ]


def _poolers(model: Mapping[str, Any]) -> list[Link]:
    """Links what gives `pooler_output`, which no classifier of `transformers` uses."""
    attention = hf_towers.map_links(model, "MAPHead_0", "head")
    return attention + names.dense("pre_logits", "pooler.dense")
