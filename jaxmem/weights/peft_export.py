"""Writes a LoRA run as an adapter that `peft` puts on the model that the run started from.

The run's whole export says what the result must be. Each of its tensors is left to the base model,
reached by an adapter, or else stored whole, so the two cannot differ unnoticed.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.runtime.hub import Repo, write_json, write_tensors
from jaxmem.step import lora
from jaxmem.weights import names, saved
from jaxmem.weights.names import Arrays
from jaxmem.weights.pretrained import split_source

_log = logging.getLogger(__name__)
_HEAD = "classifier."
"""Starts the names of the only tensors that the base may lack, or have in another shape."""
_CONVENTIONS = ("activation", "epsilon", "num_heads", "depth")
"""Model keys that no shape gives away."""
_ATTENTION_NAMES = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}
_LOADED_NAMES = {
    "vit": _ATTENTION_NAMES
    | {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"},
    "dinov2": _ATTENTION_NAMES,
    "dinov2_with_registers": _ATTENTION_NAMES,
}
"""By `model_type`, what `transformers` 5 renames on loading. An adapter has the new names."""


class _Factors(NamedTuple):
    """A weight's change is alpha / rank · b @ a, with PyTorch's axes."""

    a: np.ndarray
    b: np.ndarray


def base_of(config: ConfigDict) -> Repo:
    """Returns the model that a run's adapters are for, or refuses a run that has none."""
    if not lora.is_wanted(config):
        raise _refusal("it did not set lora.rank, so it has no adapters")
    init = plain(config)["model_init"]
    specs = init.values() if isinstance(init, Mapping) else [init]
    sources = sorted({split_source(spec)[0] for spec in specs if spec})
    if len(sources) != 1:
        raise _refusal(f"its model_init names {' and '.join(sources) or 'no model'}")
    (source,) = sources
    needed = "and peft needs a whole model of transformers as the base"
    if saved.kind(source) != "hf":
        raise _refusal(f"it started from the {saved.kind(source)} {source}, {needed}")
    try:
        base = Repo(source)
        layout = "PEFT" if base.base() else base.layout
    except UserError as error:
        raise _refusal(f"its base model cannot be read: {str(error).rstrip('.')}") from error
    if layout != "transformers" or base.weights_file:
        what = "is a single file" if base.weights_file else f"has the layout of {layout}"
        raise _refusal(f"it started from {source}, which {what}, {needed}")
    return base


def write(config: ConfigDict, params: trees.Tree, base: Repo, folder: Path) -> None:
    """Turns the run's `--format hf` in `folder` into an adapter, with its processor and tokenizer.

    Args:
        config: The run's.
        params: With their adapters, not merged.
        base: From `base_of`.
        folder: Local. Its config.json stays only if the base's lacks something, such as classes.
    """
    export = Repo(str(folder))
    if export.layout != "transformers":
        raise _refusal("transformers has no such model")
    model_type = export.json()["model_type"]
    has_own_config = _check_model(export, base, config.trainer)
    wanted = export.tensors()
    wanted = {name: x for name, x in wanted.items() if not name.endswith("mask_token")}  # Unused.
    given = _counterparts(wanted, base)
    links = plugins.trainer_module(config.trainer).hf_links(export)
    factors = _factors(links, params, wanted)
    adapted, whole = _sorted_out(wanted, given, factors, lora.scale(config.lora))
    _write_adapter(config, base, model_type, adapted, whole, wanted, folder)
    (folder / "model.safetensors").unlink()
    if has_own_config:
        _log.warning(
            "The base model's config lacks this run's classes or text length. Load the base with "
            "config=AutoConfig.from_pretrained(the adapter's folder)."
        )
    else:
        (folder / "config.json").unlink()
    if config.get("frozen_dtype") == "bfloat16":
        _log.warning(
            "The run rounded its frozen weights to bfloat16, and the base model has them as they "
            "were. So results differ by that rounding. --format hf is exact."
        )


def _write_adapter(
    config: ConfigDict,
    base: Repo,
    model_type: str,
    adapted: dict[str, _Factors],
    whole: set[str],
    wanted: Arrays,
    folder: Path,
) -> None:
    """Writes peft's two files.

    A layer without an adapter that has a `whole` tensor is one of `modules_to_save`, which peft
    swaps for a copy. Any other such tensor, like a temperature, it loads into the base.
    """
    modules = {_layer_of(name, wanted) for name in whole} - {""} - adapted.keys()
    tensors = {}
    for name, x in wanted.items():
        layer = _layer_of(name, wanted)
        if name in whole and layer in adapted:
            tensors[f"{layer}.base_layer{name.removeprefix(layer)}"] = x
        elif name in whole or layer in modules:
            tensors[name] = x
    for layer, (a, b) in adapted.items():
        tensors[f"{layer}.lora_A.weight"] = a
        tensors[f"{layer}.lora_B.weight"] = b
    tensors = {f"base_model.model.{_loaded(k, model_type)}": x for k, x in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors)

    settings = dict(
        peft_type="LORA",
        base_model_name_or_path=base.source,
        inference_mode=True,
        r=config.lora.rank,
        lora_alpha=config.lora.alpha or config.lora.rank,
        target_modules=sorted(_loaded(layer, model_type) for layer in adapted),
        modules_to_save=sorted(_loaded(module, model_type) for module in modules) or None,
    )
    write_json(folder / "adapter_config.json", settings)


def _check_model(export: Repo, base: Repo, trainer: str) -> bool:
    """Refuses a base that computes something else, and returns whether any other key differs."""
    our_type, their_type = (x.json().get("model_type", "") for x in (export, base))
    if our_type != their_type.removesuffix("_vision_model"):
        raise _refusal(f"to transformers it is a {our_type}, but {base} is a {their_type}")
    ours, theirs = (trees.flatten(saved.describe(x.source, trainer), ".") for x in (export, base))
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    for key in sorted(differing):
        if key.endswith(_CONVENTIONS):
            raise _refusal(f"it has {key}={ours.get(key)}, but {base} has {theirs.get(key)}")
    return bool(differing - {"input.pp", "model.image.max_patches"})  # The processor has those.


def _counterparts(wanted: Arrays, base: Repo) -> Arrays:
    """Returns the base's tensors under the export's names. Only a head may be left out."""
    tensors = base.tensors()
    found = {}
    for name, x in wanted.items():
        theirs = tensors.get(_spelling(name, tensors))
        if theirs is not None and theirs.shape == x.shape:
            found[name] = theirs
        elif not name.startswith(_HEAD):
            shape = "none" if theirs is None else theirs.shape
            raise _refusal(
                f"its {name} has the shape {x.shape}, but {base} has {shape}. An adapter cannot "
                "change the resolution, the number of text positions or any other size"
            )
    return found


def _spelling(name: str, tensors: Arrays) -> str:
    """Returns a tensor's name among `tensors`, with or without a tower's prefix such as `vit.`."""
    for spelling in (name, name.partition(".")[2]):
        if spelling in tensors:
            return spelling
    return next((key for key in tensors if key.partition(".")[2] == name), "")


def _factors(
    links: Iterable[names.Link], params: trees.Tree, wanted: Arrays
) -> dict[str, _Factors]:
    """Returns the adapters that change anything, by the name of their weight.

    Those in a `MultiheadAttention`, such as SigLIP's pooling, are left out. Its query, key and
    value are one weight, and peft before 0.22 applies the adapter of its output twice.
    """
    adapters = lora.adapters(names.unstack(trees.flatten(params)))
    factors = {}
    for link in links:
        if link.ours in adapters:
            a, b = adapters[link.ours]
            name = _spelling(link.theirs, wanted)
            if b.any() and name == f"{_layer_of(name, wanted)}.weight":
                factors[name] = _Factors(a.T, b.T)
    return factors


def _layer_of(name: str, tensors: Arrays) -> str:
    """Returns the layer that a tensor belongs to, or nothing for one like a class token."""
    owner = name.rpartition(".")[0]
    attention = owner.removesuffix(".out_proj")
    if f"{attention}.in_proj_weight" in tensors:
        return attention
    return owner if f"{owner}.weight" in tensors else ""


def _sorted_out(
    wanted: Arrays, given: Arrays, factors: dict[str, _Factors], scale: float
) -> tuple[dict[str, _Factors], set[str]]:
    """Returns the adapters that give the wanted weights, by layer, and what to store whole."""
    whole = {
        name
        for name, x in wanted.items()
        if name not in given or not _reaches(x, given[name], factors.get(name), scale)
    }
    kept = {name: x for name, x in factors.items() if name not in whole}
    sizes = {name: x.size for name, x in wanted.items() if not name.startswith(_HEAD)}
    if 2 * sum(sizes.get(name, 0) for name in whole) > sum(sizes.values()):
        raise _refusal(
            "most of its weights differ from the base model's by more than adapters. It trained "
            "them whole, or the base has been replaced since"
        )
    if not kept:
        raise _refusal("none of its adapters changes the base model")
    for name in (*kept, *whole):
        if re.search(r"\.weights_(in|out)\.", name):
            raise _refusal(f"it changes {name}, a SwiGLU that transformers splits on loading")
    return {name.removesuffix(".weight"): x for name, x in kept.items()}, whole


def _reaches(wanted: np.ndarray, given: np.ndarray, factors: _Factors | None, scale: float) -> bool:
    """Whether a tensor of the base, perhaps rounded by `frozen_dtype`, gives the wanted one."""
    starts = (given.astype(dtype).astype(np.float32) for dtype in ("float32", "bfloat16"))
    if factors is None:
        return any(np.array_equal(start, wanted) for start in starts)
    change = scale * factors.b @ factors.a
    if change.shape != wanted.shape:
        return False
    rounding = 1e-5 * np.abs(wanted).max()
    return any(np.abs(start + change - wanted).max() <= rounding for start in starts)


def _loaded(name: str, model_type: str) -> str:
    for saved_part, loaded_part in _LOADED_NAMES.get(model_type, {}).items():
        name = name.replace(saved_part, loaded_part)
    return name


def _refusal(reason: str) -> UserError:
    return UserError(
        f"This run cannot be written as an adapter: {reason}. Use --format hf for the whole model."
    )
