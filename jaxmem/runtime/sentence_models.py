"""Tells whether a model of sentence-transformers embeds as the model inside it does."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxmem.errors import UserError

SETTINGS_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")
_MODELS = ("CLIPModel", "Transformer")
_WITHOUT_EFFECT = ("Normalize", "Dropout")
_OPTIONS = ("truncate_dim", "processing_kwargs", "query_expansion")


def model_folder(modules: Sequence[Mapping[str, Any]]) -> str:
    """Returns the subfolder of the model that a modules.json lists first. It may be empty."""
    return str(modules[0].get("path") or "").strip("/")


def check(modules: Sequence[Mapping[str, Any]], settings: Mapping[str, Any], source: str) -> None:
    """Refuses what changes the embeddings. `settings` holds the entries of `SETTINGS_FILES`."""
    first, *later = (str(x.get("type")).removeprefix("sentence_transformers.") for x in modules)
    changes = [f"the module {name}" for name in later if _class(name) not in _WITHOUT_EFFECT]
    if _class(first) not in _MODELS:
        changes.insert(0, f"the module {first}")
    changes += [f"{key}={settings[key]}" for key in _OPTIONS if settings.get(key)]
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    if prompt:
        changes.append(f"the default prompt {prompt!r}")
    for modality, way in (settings.get("modality_config") or {}).items():
        if way.get("method_output_name") not in (None, "pooler_output"):
            changes.append(f"{way['method_output_name']} as the output for {modality}")
    if changes:
        raise UserError(
            f"{source} is a model of sentence-transformers with {' and '.join(changes)}, which "
            "jaxmem lacks. Give a CLIP or SigLIP with no more than Normalize after it. For the "
            "model inside, give a copy of its folder without modules.json."
        )


def _class(name: str) -> str:
    return name.rpartition(".")[2]
