"""Reads big_vision's two-tower configs."""

import re
from typing import Any

from jaxmem.errors import UserError, unknown
from jaxmem.weights import kind

_ONLY_VALUE = {
    "model_name": "proj.image_text.two_towers",
    "image_model": "vit",
    "text_model": "proj.image_text.text_transformer",
    "head_zeroinit": False,
    "posemb": "learn",
    "rep_size": False,
}
_BERT_VARIANTS = {"base": "B", "large": "L"}
_BERT_IDS = 30_522
_BERT_BASE = "google-bert/bert-base-uncased"
_TENSORFLOW_BERTS = {  # The same models, on Hugging Face.
    "gs://vit_models/lit/bert/uncased_L-12_H-768_A-12": _BERT_BASE,
    "gs://vit_models/lit/bert/uncased_L-uncased_L-24_H-1024_A-16": "google-bert/bert-large-uncased",
}
_THEIR_VOCABULARY = re.compile(rf"""["']({"|".join(_TENSORFLOW_BERTS)})/vocab\.txt["']""")


def translate(config: dict[str, Any]) -> list[str]:
    """Replaces their keys in place, and returns those that it removes as having no effect.

    It is called before the overrides are applied, and again after.
    """
    model = _section(config, "model")
    if model.get("text_model") == "proj.flaxformer.bert":
        del model["text_model"]
        model["text"] = _bert_keys(_section(model, "text"))
    elif _section(model, "text").get("form") == "bert":  # An override may have named another BERT.
        _use_hugging_face(config)
    towers = _section(model, "image"), _section(model, "text")
    for scope in config, model, *towers:
        for key, only in _ONLY_VALUE.items():
            value = scope.pop(key, None)
            if value not in (only, None):
                raise UserError(
                    f"{key}={value!r} has no equivalent. Use {only!r}, "
                    "or set trainer to your own file."
                )
        if not scope.get("model_load", True):
            del scope["model_load"]
    if model.get("bias_init", 0) is None:
        if _section(config, "loss").get("kind") != "softmax":
            raise UserError("model.bias_init=None needs loss.kind='softmax'. Or give a number.")
        del model["bias_init"]
    dropped = []
    for name, entry in _evaluators(config).items():
        if entry.get("type") == "proj.image_text.retrieval":
            _translate_retrieval(entry, _section(_section(config, "input"), "data"))
            if entry.pop("cache_final", None) is not None:
                dropped.append(f"evals.{name}.cache_final")
    return dropped


def _bert_keys(text: dict[str, Any]) -> dict[str, Any]:
    """Returns `model.text` with the values that flaxformer's BERT of that `config` has."""
    size = str(text.pop("config", "base"))
    if size not in _BERT_VARIANTS:
        raise unknown("model.text.config", size, _BERT_VARIANTS)
    return dict(form="bert", variant=_BERT_VARIANTS[size], vocab_size=_BERT_IDS, dropout=0.1) | text


def _use_hugging_face(config: dict[str, Any]) -> None:
    """Replaces big_vision's TensorFlow BERT, and its vocabulary by that of the run's BERT."""
    init = _section(config, "model_init")
    key = "txt" if "txt" in init else "text"
    source = str(init.get(key) or "")
    if source in _TENSORFLOW_BERTS:
        source = init[key] = _TENSORFLOW_BERTS[source]

    def vocabulary(match: re.Match[str]) -> str:
        if source and kind(source) == "hf":
            return repr(source)
        if source and config["model"]["text"].get("vocab_size") != _BERT_IDS:
            raise UserError(
                f"{source} has another vocabulary than {match[0]}. Give its own as vocab_path, in "
                "input.pp and in each evaluator's pp_txt."
            )
        return repr(_BERT_BASE)

    for section in _section(config, "input"), *_evaluators(config).values():
        for name in "pp", "pp_txt":
            if isinstance(section.get(name), str):
                section[name] = _THEIR_VOCABULARY.sub(vocabulary, section[name])


def _translate_retrieval(entry: dict[str, Any], trained: dict[str, Any]) -> None:
    if "pp_img" in entry:  # It gets decoded images there.
        pp = str(entry.pop("pp_img"))
        entry["pp"] = pp if pp.startswith("decode") else f"decode|{pp}"
    data: dict[str, Any] = {key: entry.pop(key) for key in ("split", "data_dir") if key in entry}
    if "dataset" in entry:
        data = dict(name=entry.pop("dataset"), split="test") | data
    if "txt_name" in entry:
        feature = entry.pop("txt_name")
        data["caption_key"] = "/".join(feature) if isinstance(feature, list | tuple) else feature
    data = _section(entry, "data") | data
    if trained.get("data_dir") and data.get("name") and data["name"] == trained.get("name"):
        data.setdefault("data_dir", trained["data_dir"])
    if data:
        entry["data"] = data


def _evaluators(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: x for name, x in _section(config, "evals").items() if isinstance(x, dict)}


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return parent[key] if isinstance(parent.get(key), dict) else {}
