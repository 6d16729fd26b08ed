"""ViT, DINOv2, and the image towers of SigLIP and CLIP, as `transformers` saves them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmem.errors import UserError
from jaxmem.weights import Repo, hf_towers, image_pp, names
from jaxmem.weights.names import Link

TYPES = (
    "vit",
    "dinov2",
    "dinov2_with_registers",
    "siglip",
    "siglip_vision_model",
    "clip",
    "clip_vision_model",
)
"""The values of `model_type` that are read."""
HEADS: dict[str, dict[str, Any]] = {
    "vit": dict(pool_type="tok"),
    "dinov2": dict(pool_type="tok_gap"),
    "siglip": dict(pool_type="gap"),
    "clip": dict(pool_type="gap", registers=1, final_norm="none"),
}
"""What the head of each form sees. A class token that is left out of the mean is a register."""

_DEFAULTS: dict[str, dict[str, Any]] = {  # Those of a config.json, where they are not ViT's.
    "vit": {},
    "dinov2": dict(layer_norm_eps=1e-6, patch_size=14, mlp_ratio=4),
    "dinov2_with_registers": dict(patch_size=16, num_register_tokens=4),
    "siglip": dict(hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6),
    "clip": dict(hidden_act="quick_gelu", layer_norm_eps=1e-5, patch_size=32),
}
_PREFIXES = ("vit.", "dinov2.", "dinov2_with_registers.", "vision_model.")
_UNUSED = ("text_model.", "text_projection.", "logit_", "embeddings.mask_token")
_PROJECTING = {"CLIPModel", "CLIPVisionModelWithProjection"}


def _model_of(repo: Repo) -> tuple[str, dict[str, Any]]:
    """Returns the form, and the `model` keys. A model without a head pools as `pooler_output`."""
    config = repo.json()
    found: Any = config.get("model_type")
    if found not in TYPES:
        raise UserError(
            f"{repo.source} is a model of type {found!r}. A classifier starts from ViT, DINOv2, "
            "CLIP, SigLIP, or SigLIP 2 at a fixed resolution (not NaFlex)."
        )
    form = found.partition("_")[0]
    stored = config.get("vision_config_dict") or config.get("vision_config") or config
    tower = _DEFAULTS[form] | _DEFAULTS.get(found, {}) | stored
    model = hf_towers.vit_keys(tower)
    if form == "dinov2":
        model["mlp_dim"] = int(model["width"] * tower["mlp_ratio"])
        model["layer_scale"] = tower.get("layerscale_value") or 1.0
        if tower.get("use_swiglu_ffn"):
            model |= dict(activation="swiglu", mlp_dim=swiglu_width(model["mlp_dim"]))
    if found == "dinov2_with_registers":
        model["registers"] = tower["num_register_tokens"]
    if form == "clip":
        model["pre_norm"] = True
    if _PROJECTING.intersection(config.get("architectures") or ()):
        model["proj_dim"] = config.get("projection_dim", 512)
    if _class_names(config) or not tower.get("vision_use_head", True):
        return form, model | HEADS[form]
    return form, model | dict(pool_type="map" if form == "siglip" else "tok")


def swiglu_width(plain: int) -> int:
    """Returns the width of the SwiGLU that DINOv2 has in place of an MLP of the width `plain`."""
    return (2 * plain // 3 + 7) // 8 * 8


def _class_names(config: Mapping[str, Any]) -> list[str]:
    if not any(x.endswith("ForImageClassification") for x in config.get("architectures") or ()):
        return []
    labels = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    return [str(labels[number]) for number in sorted(labels, key=int)]


def describe(repo: Repo) -> dict[str, Any]:
    """Returns the config values of the model, of its classes and of its processor."""
    form, model = _model_of(repo)
    pp = image_pp(repo, crops=form == "clip")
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


def read(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the arrays under our names, and what `released.read` tells of them."""
    form, model = _model_of(repo)
    config = repo.json()
    tensors = names.trimmed(repo.tensors(), _PREFIXES, _UNUSED)
    arrays = names.read(links(form, model) + _poolers(model), tensors)
    return arrays, dict(
        model=model,
        class_names=_class_names(config),
        qkv_bias=config.get("qkv_bias", True),
        antialias=config["model_type"] == "dinov2_with_registers",
    )


def links(form: str, model: Mapping[str, Any]) -> list[Link]:
    """Links a classifier, without the prefix that `transformers` puts before the tower's names."""
    head = names.dense("head", "classifier")
    if form in ("vit", "dinov2"):
        return _vit_links(form, model) + head
    positions = "embeddings.position_embedding.weight"
    found = names.conv("embedding", "embeddings.patch_embedding", bias=form == "siglip")
    if form == "siglip":
        found.append(names.batched("pos_embedding", positions))
    else:
        found += [
            Link("cls", "embeddings.class_embedding", lambda x: x[None, None], lambda x: x[0, 0]),
            names.batched("cls_pos_embedding", positions, slice(1)),
            names.batched("pos_embedding", positions, slice(1, None)),
            *names.norm("pre_norm", "pre_layrnorm"),
        ]
    return found + hf_towers.encoder_links(model, "Transformer", "", "post_layernorm") + head


def _vit_links(form: str, model: Mapping[str, Any]) -> list[Link]:
    positions = "embeddings.position_embeddings"
    found = [
        Link("cls", "embeddings.cls_token"),
        Link("cls_pos_embedding", positions, lambda x: x[:, :1]),
        Link("pos_embedding", positions, lambda x: x[:, 1:]),
        *hf_towers.vit_links(model, "", dinov2=form == "dinov2"),
    ]
    if model.get("registers"):
        found.append(Link("registers", "embeddings.register_tokens"))
    return list(map(_gated, found)) if model["activation"] == "swiglu" else found


def _gated(link: Link) -> Link:
    """Gives the layers of an MLP the names that they have in DINOv2's SwiGLU."""
    name = link.theirs.replace(".fc1.", ".weights_in.").replace(".fc2.", ".weights_out.")
    return dataclasses.replace(link, theirs=name)


def _poolers(model: Mapping[str, Any]) -> list[Link]:
    """Links what gives an embedding, which no classifier of `transformers` uses."""
    return [
        *hf_towers.map_links(model, "MAPHead_0", "head"),
        *names.dense("pre_logits", "pooler.dense"),
        *names.dense("projection", "visual_projection", bias=False),
    ]
