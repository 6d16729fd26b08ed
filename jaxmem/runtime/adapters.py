"""Merges a LoRA adapter, as `peft` saves it, into the weights that it adapts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime import mapped

_Tensors = Mapping[str, np.ndarray]
_PART = re.compile(r"(.+)\.(lora_\w+(?:\.bias)?)(?:\.weight)?")
"""Splits a name into the layer's, and that of one part of its adapter."""
_HEAD = "classifier."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights` that leave the base model as it is, unlike PiSSA's."""
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_SAVED_NAMES = {
    r"(?<!encoder\.)\blayers\.": "encoder.layer.",
    r"\battention\.q_proj": "attention.attention.query",
    r"\battention\.k_proj": "attention.attention.key",
    r"\battention\.v_proj": "attention.attention.value",
    r"\battention\.o_proj": "attention.output.dense",
}
_SAVED_MLP_NAMES = {r"\bmlp\.fc1": "intermediate.dense", r"\bmlp\.fc2": "output.dense"}
"""`transformers` 5 renames a ViT's layers on loading, and an adapter has those names."""


def check(config: Mapping[str, Any], source: str) -> None:
    """Refuses an adapter_config.json that describes anything but a sum of weights and a change."""
    others = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type") != "LORA":
        others = [f"peft_type={config.get('peft_type')}"]
    elif config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append(f"init_lora_weights={config['init_lora_weights']}")
    if others:
        raise _refusal(source, f"it has {', '.join(others)}")


def with_head(config: Mapping[str, Any], adapter: _Tensors) -> dict[str, Any]:
    """Returns the base model's config.json, made to fit any classifier that `adapter` holds whole.

    An adapter does not record the names of its classes. Those of the base stay if they are as many.
    """
    head = _plainly_named(adapter).get(f"{_HEAD}weight")
    if head is None:
        return dict(config)
    classes = config.get("architectures") or ["Model"]
    classes = [re.sub(r"(Model|For[A-Z]\w+)$", "ForImageClassification", x) for x in classes]
    labels = config.get("id2label") or {}
    if len(labels) != len(head):
        labels = {str(number): f"LABEL_{number}" for number in range(len(head))}
    return dict(config, architectures=classes, id2label=labels)


def _plainly_named(adapter: _Tensors) -> dict[str, np.ndarray]:
    """Drops what `peft` adds to names, and the untrained copies that its older versions save."""
    wrappers = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save)\.")
    return {wrappers.sub("", k): x for k, x in adapter.items() if ".original_module." not in k}


def merge(
    weights: _Tensors, adapter: _Tensors, config: Mapping[str, Any], source: str
) -> dict[str, np.ndarray]:
    """Returns `weights` with the changes of `adapter`, whose adapter_config.json is `config`.

    The changed arrays wait in a temporary file, as the others do in theirs.
    """
    merged = dict(weights)
    layers: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, x in _plainly_named(adapter).items():
        part = _PART.fullmatch(name)
        if part:
            layer, part_name = part.groups()
            layers[layer][part_name] = x
        elif name.startswith(_HEAD):  # The base model may have none.
            merged[name] = x
        else:  # It was trained whole, as a bias may be.
            merged[_saved_name(name, weights, source)] = x
    try:
        return merged | mapped.set_aside(_changed(merged, layers, config, source))
    except OSError as error:
        raise UserError(
            f"Cannot merge the adapter {source}: {error}. Set TMPDIR to a folder with room for the "
            "layers that it changes."
        ) from error


def _changed(
    weights: _Tensors, layers: Mapping[str, _Tensors], config: Mapping[str, Any], source: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the new value of each array that the adapted `layers` have."""
    for layer, stored in layers.items():
        name = _saved_name(f"{layer}.weight", weights, source)
        parts = {part: mapped.loaded(x, np.float32) for part, x in stored.items()}
        try:
            yield name, _adapted(mapped.loaded(weights[name], np.float32), layer, parts, config)
            if "lora_B.bias" in parts:
                bias = name.removesuffix("weight") + "bias"
                scale = _scale(layer, len(parts["lora_A"]), config)
                yield bias, weights[bias] + scale * parts["lora_B.bias"]
        except (KeyError, ValueError) as error:
            raise _refusal(source, f"its arrays for {layer} do not fit that layer") from error


def _adapted(
    weight: np.ndarray, layer: str, parts: _Tensors, config: Mapping[str, Any]
) -> np.ndarray:
    """Returns the float32 weight of a linear layer, a convolution or an embedding."""
    is_table = "lora_embedding_A" in parts
    stem = "lora_embedding" if is_table else "lora"
    a, b = parts[f"{stem}_A"], parts[f"{stem}_B"]
    if is_table:
        weight = weight.T
    total = b.reshape(len(weight), len(a)) @ a.reshape(len(a), -1)
    total *= _scale(layer, len(a), config)
    total += weight.reshape(total.shape)
    if config.get("use_dora"):  # DoRA learns the length of each row apart from its direction.
        lengths = parts["lora_magnitude_vector"].reshape(-1, 1)
        total *= lengths / np.linalg.norm(total, axis=1, keepdims=True)
    return total.T if is_table else total.reshape(weight.shape)


def _scale(layer: str, rank: int, config: Mapping[str, Any]) -> float:
    alpha = config.get("lora_alpha", 8)
    for pattern, own_alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            alpha = own_alpha
            break
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _saved_name(name: str, weights: _Tensors, source: str) -> str:
    """Returns the name under which the base model's files have one of its parameters."""
    spellings = [name]
    for renames in (_SAVED_NAMES, _SAVED_MLP_NAMES):
        spelling = spellings[-1]
        for loaded, saved in renames.items():
            spelling = re.sub(loaded, saved, spelling)
        spellings.append(spelling)
    for spelling in spellings:
        # A model with a head has its tower under a prefix, such as `vit.`, and a bare one does not.
        bare = spelling.partition(".")[2]
        found = [key for key in (spelling, bare) if key in weights]
        found = found or [key for key in weights if key.partition(".")[2] == spelling]
        if len(found) == 1:
            return found[0]
    raise _refusal(source, f"its base model has no {name}")


def _refusal(source: str, reason: str) -> UserError:
    return UserError(
        f"{source} holds a PEFT adapter that jaxmem cannot merge: {reason}. Save the result of "
        "peft's merge_and_unload() in a new folder, and give that."
    )
