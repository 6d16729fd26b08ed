"""Writes an image-text model as a folder that `transformers` loads."""

import logging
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
    image_processor,
    inference_pp,
    names,
    write_json,
    write_tensors,
    write_tokenizer,
)

from . import hf, text_positions, two_towers

_log = logging.getLogger(__name__)


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the weights, their config, the image processor and the tokenizer."""
    model, pp = _complete(config.model), inference_pp(plain(config))
    clip, arrays = model["form"] == "clip", trees.flatten(variables.params)
    name = "CLIP" if clip else "Siglip"
    processor = image_processor(pp, model_keys.resolution(config.model))
    crop = "CLIP" if processor["do_center_crop"] else "Siglip"
    processor |= dict(
        image_processor_type=f"{crop}ImageProcessor", processor_class=f"{name}Processor"
    )
    write_json(folder / "preprocessor_config.json", processor)
    special_ids = write_tokenizer(pp, folder)

    image = hf_towers.tower_config(model["image"], hf_towers.IMAGE_KEYS, clip)
    text = hf_towers.tower_config(model["text"], hf_towers.TEXT_KEYS, clip) | special_ids
    init = plain(config)["model_init"]
    positions = text_positions.for_pipeline(arrays["txt/pos_embedding"], model["form"], init)
    if positions.shape[1] > model["text"]["max_len"]:
        arrays["txt/pos_embedding"] = positions
        text["max_position_embeddings"] = positions.shape[1]
        text[hf.TRAINED_LENGTH] = model["text"]["max_len"]
    settings = dict(model_type=model["form"], architectures=[f"{name}Model"], torch_dtype="float32")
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


def _complete(model: ConfigDict) -> dict[str, Any]:
    """Returns the keys that `hf.model_of` would, if `transformers` has such a model."""
    image, text = two_towers.towers(model, Compute())
    res, clip = model_keys.resolution(model), model.form == "clip"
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
