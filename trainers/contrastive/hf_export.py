"""Writes an image-text model as a folder that `transformers` loads."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.errors import UserError
from jaxmem.models import Compute
from jaxmem.trainer import Variables
from jaxmem.weights import (
    hf_towers,
    inference_pp,
    names,
    write_json,
    write_processor,
    write_tensors,
    write_tokenizer,
)

from . import bert, hf, text_positions, two_towers

_log = logging.getLogger(__name__)
_CLASSES = {"siglip": "Siglip", "clip": "CLIP"}


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the weights, their config, the image processor and the tokenizer."""
    bert.refuse_export(config)
    model = _complete(config.model)
    arrays = trees.flatten(variables.params)
    clip = model["form"] == "clip"
    is_naflex = "max_patches" in model["image"]
    name = "Siglip2" if is_naflex else _CLASSES[model["form"]]
    pp = inference_pp(plain(config))
    res = model_keys.resolution(config.model)
    write_processor(pp, res, folder, resizing="Siglip", processor_class=f"{name}Processor")
    special_ids = write_tokenizer(pp, folder)

    image = hf_towers.tower_config(model["image"], hf_towers.IMAGE_KEYS, clip)
    text = hf_towers.tower_config(model["text"], hf_towers.TEXT_KEYS, clip) | special_ids
    if is_naflex:
        del image["image_size"]
        image["num_patches"] = math.prod(model_keys.grid(config.model))
        _overrule_naflex_processor(model, folder)
    init = plain(config)["model_init"]
    positions = text_positions.for_pipeline(arrays["txt/pos_embedding"], model["form"], init)
    if positions.shape[1] > model["text"]["max_len"]:
        arrays["txt/pos_embedding"] = positions
        text["max_position_embeddings"] = positions.shape[1]
        text[hf.TRAINED_LENGTH] = model["text"]["max_len"]
    settings = dict(model_type=name.lower(), architectures=[f"{name}Model"], torch_dtype="float32")
    if clip:
        for section in (settings, image, text):
            section["projection_dim"] = model["out_dim"]
        text["eos_token_id"] = 2  # To `transformers`, this means pooling at the highest id.
        if "b" in arrays:
            _log.warning("CLIPModel has no logit bias, so b is left out. No ranking changes.")
    else:
        text["projection_size"] = model["out_dim"]
    write_json(folder / "config.json", settings | dict(vision_config=image, text_config=text))
    write_tensors(folder / "model.safetensors", names.write(hf.links(model), arrays))


def _overrule_naflex_processor(model: dict[str, Any], folder: Path) -> None:
    """Makes `Siglip2Processor` follow the run. Only the tokenizer's file outranks its defaults."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    settings["max_num_patches"] = model["image"]["max_patches"]
    settings["patch_size"] = model["image"]["patch_size"]
    settings["max_length"] = model["text"]["max_len"]
    is_siglip2s = settings.get("eos_token") == "<eos>" and settings["do_lower_case"]
    if not is_siglip2s:
        # Without such an entry, `transformers` 5 reads any vocabulary as SigLIP 2's tokenizer.
        name = settings["tokenizer_class"]
        settings["auto_map"] = {"AutoTokenizer": [name, name]}
    write_json(path, settings)


def _complete(model: ConfigDict) -> dict[str, Any]:
    """Returns the keys that `hf.model_of` would, if `transformers` has such a model."""
    image, text = two_towers.towers(model, Compute())
    res = model_keys.resolution(model)
    clip = model.form == "clip"
    pools = ("tok", "eot") if clip else ("map", "last")
    epsilon = model_keys.EPSILON[model.form]
    projection = "an" if clip else "no"
    needs = {
        "square images and patches": len(set(res)) == len(set(image.patch_size)) == 1,
        f"the pool types {' and '.join(pools)}": (image.pool_type, text.pool_type) == pools,
        "a text projection": bool(text.out_dim),
        f"a model.out_dim with {projection} image projection": bool(image.out_dim) == clip,
        "a text tower of the model's form": text.clip == text.spec.causal == clip,
        f"the epsilon {epsilon}": image.spec.epsilon == text.spec.epsilon == epsilon,
        "no layer scale": not image.spec.layer_scale and not text.spec.layer_scale,
        "a fixed resolution": not (clip and model.image.max_patches),
        "no registers": not image.registers,
        "a norm before pooling": image.final_norm == "before_pool",
    }
    lacking = [need for need, met in needs.items() if not met]
    if lacking:
        formats = "npz" if model.image.max_patches else "npz or open_clip"
        raise UserError(
            f"transformers' {model.form} needs {', '.join(lacking)}. Use --format {formats}."
        )
    image_keys = hf_towers.image_sizes(model) | dict(activation=image.spec.activation)
    if model.image.max_patches:
        image_keys["max_patches"] = model.image.max_patches
    text_keys: dict[str, Any] = dict(
        zip(hf_towers.SIZES, model_keys.sizes(model, "text"), strict=True)
    )
    text_keys |= dict(vocab_size=text.vocab_size, max_len=model.text.max_len)
    return dict(
        form=model.form,
        image=image_keys,
        text=text_keys | dict(activation=text.spec.activation),
        out_dim=text.out_dim,
    )
