"""Writes an image-text model as a folder that `transformers` loads."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import hub, tower_keys, trees, two_towers
from jaxmem.config.load import plain
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.errors import UserError
from jaxmem.models.layers import Compute
from jaxmem.tower_keys import EPSILON
from jaxmem.trainer import Variables
from jaxmem.weights import hf_towers, names, preprocessing, processors, tokenizer_json

_log = logging.getLogger(__name__)


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the weights, their config, the image processor and the tokenizer."""
    model, pp = _complete(config.model), preprocessing.for_inference(plain(config))
    clip, arrays = model["form"] == "clip", trees.flatten(variables.params)
    name = "CLIP" if clip else "Siglip"
    processor = processors.image_processor(pp, tower_keys.resolution(config.model))
    kind = "CLIP" if processor["do_center_crop"] else "Siglip"
    processor |= dict(
        image_processor_type=f"{kind}ImageProcessor", processor_class=f"{name}Processor"
    )
    hub.write_json(folder / "preprocessor_config.json", processor)
    special_ids = write_tokenizer(pp, folder)

    image = tower_config(model["image"], hf_towers.IMAGE_KEYS, clip)
    text = tower_config(model["text"], hf_towers.TEXT_KEYS, clip) | special_ids
    settings = dict(model_type=model["form"], architectures=[f"{name}Model"], torch_dtype="float32")
    if clip:
        for section in (settings, image, text):
            section["projection_dim"] = model["out_dim"]
        text["eos_token_id"] = 2  # To `transformers`, this means pooling at the highest id.
        if "b" in arrays:
            _log.warning("CLIPModel has no logit bias, so b is left out. No ranking changes.")
    else:
        text["projection_size"] = model["out_dim"]
        arrays.setdefault("b", np.zeros(1, np.float32))
    hub.write_json(folder / "config.json", settings | dict(vision_config=image, text_config=text))
    hub.write_tensors(folder / "model.safetensors", names.write(hf_towers.links(model), arrays))


def _complete(model: ConfigDict) -> dict[str, Any]:
    """Returns the keys that `hf_towers.model_keys` would, if `transformers` has such a model."""
    image, text = two_towers.towers(model, Compute())
    res, clip = tower_keys.resolution(model), model.form == "clip"
    pools = ("tok", "eot") if clip else ("map", "last")
    needs = {
        "square images and patches": len(set(res)) == len(set(image.patch_size)) == 1,
        f"the pool types {' and '.join(pools)}": (image.pool_type, text.pool_type) == pools,
        "a text projection": bool(text.out_dim),
        f"{'an' if clip else 'no'} image projection": bool(image.out_dim) == clip,
    }
    if lacking := [need for need, met in needs.items() if not met]:
        raise UserError(f"transformers' {model.form} needs {', '.join(lacking)}. Use --format npz.")
    image_keys, text_keys = (
        {key: getattr(spec, key) for key in (*hf_towers.SIZES, "activation")}
        for spec in (image.spec, text.spec)
    )
    return dict(
        form=model.form,
        image=image_keys | dict(res=res[0], patch_size=image.patch_size[0]),
        text=text_keys | dict(vocab_size=text.vocab_size, max_len=model.text.max_len),
        out_dim=text.out_dim,
    )


def tower_config(tower: Mapping[str, Any], keys: Mapping[str, str], clip: bool) -> dict[str, Any]:
    """Returns one tower's part of a config.json."""
    activations = {ours: theirs for theirs, ours in hf_towers.ACTIVATIONS.items()}
    epsilon = EPSILON["clip" if clip else "siglip"]
    rest = dict(hidden_act=activations[tower["activation"]], layer_norm_eps=epsilon)
    return {theirs: tower[ours] for ours, theirs in keys.items()} | rest


def write_tokenizer(pp: str, folder: Path) -> dict[str, Any]:
    """Writes a tokenizer that gives the ids that the run saw, and returns its special ids."""
    calls = {call.name: call.options for call in preprocessing.calls(pp, "labels")}
    if "tokenize" not in calls or calls.keys() - {"tokenize", "lower"}:
        raise UserError(
            f"A Hugging Face tokenizer cannot do what {', '.join(calls) or 'this pp'} does to a "
            "text. Use --format npz."
        )
    options = calls["tokenize"]
    tokenizer, lower = load_tokenizer(options["model"]), options["lower"] or "lower" in calls
    pad = tokenizer.pad_id if options["pad_value"] is None else options["pad_value"]
    if options["eos"] == "none":
        raise UserError('Exported tokenizers add the end token, unlike eos="none". Use npz.')
    settings = tokenizer.settings
    if settings.get("tokenizer_class") == "SiglipTokenizer":
        (folder / "spiece.model").write_bytes(tokenizer.backend.serialized_model_proto())
        settings = {**settings, "pad_token": tokenizer.backend.id_to_piece(pad)}
    else:
        settings = tokenizer_json.write(options["model"], lower, pad, folder)
    # The towers attend to padding, so the tokenizer must not offer a mask.
    ours = dict(model_input_names=["input_ids"], padding_side="right", do_lower_case=lower)
    ours["model_max_length"] = options["max_len"]
    hub.write_json(folder / "tokenizer_config.json", {**settings, **ours})
    return dict(bos_token_id=None, eos_token_id=tokenizer.eos_id, pad_token_id=pad)
