"""BERT, RoBERTa and ViT as `transformers` saves them, each as the start of one tower."""

from collections.abc import Mapping
from typing import Any

from jaxmem.errors import UserError
from jaxmem.weights import Repo, hf_towers, names
from jaxmem.weights.names import Link

_TEXT_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
_POSITIONS = "embeddings.position_embeddings"
_OLD_NORM_NAMES = {".gamma": ".weight", ".beta": ".bias"}


def read(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the tower's parameters without any head, and the `model` keys that describe it."""
    found = repo.json().get("model_type")
    if found in _TEXT_TYPES:
        return _read_bert(repo)
    if found == "vit":
        return _read_vit(repo)
    raise UserError(
        f"{repo} is a model of type {found!r}, which jaxmem cannot read as a tower. Give SigLIP "
        "or CLIP, or for one tower BERT, RoBERTa, XLM-RoBERTa or ViT."
    )


def _read_bert(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    config = repo.json()
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(
            f"{repo} is a decoder or has relative positions. Give an encoder with absolute ones."
        )
    shared = hf_towers.vit_keys(config)  # BERT's config has the same names and defaults.
    text = {key: shared[key] for key in (*hf_towers.SIZES, "activation", "epsilon")}
    # RoBERTa numbers its positions from the one after its padding id.
    first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
    text["form"] = "bert"
    text["vocab_size"] = config.get("vocab_size", 30_522)
    text["max_len"] = config.get("max_position_embeddings", 512) - first
    tensors = {}
    for name, x in names.trimmed(repo.tensors(), ("bert.", "roberta.")).items():
        stem, dot, leaf = name.rpartition(".")
        if name.startswith(("embeddings.", "encoder.")) and leaf != "token_type_ids":
            tensors[stem + _OLD_NORM_NAMES.get(dot + leaf, dot + leaf)] = x
    return names.read(_bert_links(text, first), tensors), dict(form="siglip", text=text)


def _bert_links(text: Mapping[str, Any], first_position: int) -> list[Link]:
    found = [
        Link("txt/Embed_0/embedding", "embeddings.word_embeddings.weight"),
        Link("txt/segment_embedding", "embeddings.token_type_embeddings.weight", lambda x: x[0]),
        names.batched("txt/pos_embedding", f"{_POSITIONS}.weight", slice(first_position, None)),
        *names.norm("txt/pre_norm", "embeddings.LayerNorm"),
    ]
    for i in range(text["depth"]):
        block = f"txt/Encoder_0/encoderblock_{i}"
        layer = f"encoder.layer.{i}"
        parts = "self.query", "self.key", "self.value", "output.dense"
        linears = (f"{layer}.attention.{part}" for part in parts)
        found += [
            *names.attention(f"{block}/MultiHeadDotProductAttention_0", linears, text["num_heads"]),
            *names.norm(f"{block}/LayerNorm_0", f"{layer}.attention.output.LayerNorm"),
            *names.dense(f"{block}/MlpBlock_0/Dense_0", f"{layer}.intermediate.dense"),
            *names.dense(f"{block}/MlpBlock_0/Dense_1", f"{layer}.output.dense"),
            *names.norm(f"{block}/LayerNorm_1", f"{layer}.output.LayerNorm"),
        ]
    return found


def _read_vit(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    image = hf_towers.vit_keys(repo.json()) | dict(pool_type="tok")
    links = [
        Link("img/cls", "embeddings.cls_token"),
        Link("img/cls_position", _POSITIONS, lambda x: x[:, :1]),
        Link("img/pos_embedding", _POSITIONS, lambda x: x[:, 1:]),
        *hf_towers.vit_links(image, "img/"),
    ]
    unused = "classifier.", "pooler.", "decoder.", "embeddings.mask_token"
    arrays = names.read(links, names.trimmed(repo.tensors(), ["vit."], unused))
    if arrays.keys() >= {"img/cls", "img/cls_position"}:  # Else `names.fill` says what is missing.
        arrays["img/cls"] = arrays["img/cls"].astype("float32") + arrays.pop("img/cls_position")
    return arrays, dict(form="siglip", image=image)
