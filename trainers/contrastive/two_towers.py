"""The `model` keys of an image-text model, and the towers that they describe."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, checked, choice, limits, size
from jaxmem.errors import UserError
from jaxmem.models import ACTIVATIONS, BertTower, Compute, ImageTower, TextTower, Transformer
from jaxmem.trees import Tree

_TOWER_KEYS = {
    "activation": choice("default", *ACTIVATIONS),
    "dropout": Number(0.0, high=1),
    "posemb_std": Number(0.0),
    "epsilon": Number(0.0),  # 0 leaves it to the form.
    "layer_scale": Number(0.0),
}
MODEL_KEYS = {
    "form": choice("siglip", "clip"),
    "image": {
        **model_keys.IMAGE_KEYS,
        **_TOWER_KEYS,
        "max_patches": Number(0, high=limits.WIDTH),  # 0 is a fixed resolution.
        "patch_dropout": Number(0.0, high=1),
        "pool_type": choice("default", "map", "gap", "tok"),
        "registers": Number(0, high=limits.WIDTH),
        "final_norm": choice("before_pool", "after_pool", "none"),
    },
    "text": {
        "variant": "B",
        "form": choice("default", "siglip", "clip", "bert"),
        "causal": False,  # CLIP's form always is.
        **model_keys.SIZE_KEYS,
        **_TOWER_KEYS,
        "vocab_size": size(32_000, limits.VOCABULARY),
        "max_len": size(16, limits.WIDTH),
        "pool_type": choice("default", "last", "first", "mean", "eot"),
    },
    "out_dim": None,
    "temperature_init": Number(10.0, low=1e-6),
    "temperature_max": Number(0.0),
    "bias_init": Number(-10.0, low=-1e6),
}
_EPSILON = model_keys.EPSILON | {"bert": 1e-12}


def own_keys(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a saved `model` section says of the towers, without any other keys."""
    return {key: value for key, value in model.items() if key in MODEL_KEYS}


def towers(model: ConfigDict, compute: Compute) -> tuple[ImageTower, TextTower]:
    """Returns the towers of `config.model`."""
    clip = model.form == "clip"
    clip_text = _form(model, "text") == "clip"
    image, text = (_transformer(model, name, compute) for name in ("image", "text"))
    patch_size = model_keys.patch_size(model)
    if 0 < model.temperature_max < 1:
        raise UserError(
            "model.temperature_max limits the multiplier of the cosine, as CLIP's 100 does. "
            f"Give at least 1, not {model.temperature_max}, or 0 for no limit."
        )
    image_out, text_out = _out_dims(model, image.width, text.width)
    image_tower = ImageTower(
        image,
        patch_size,
        pool_type=_or_default(model.image.pool_type, "tok" if clip else "map"),
        out_dim=image_out,
        clip=clip,
        patch_dropout=model.image.patch_dropout,
        posemb_std=model.image.posemb_std,
        registers=model.image.registers,
        final_norm=model.image.final_norm,
        flexible_grid=model_keys.grid(model) if model.image.max_patches else None,
    )
    if _form(model, "text") == "bert":
        return image_tower, _bert_tower(model.text, text, text_out)
    text_tower = TextTower(
        text,
        model.text.vocab_size,
        pool_type=_or_default(model.text.pool_type, "eot" if clip_text else "last"),
        out_dim=text_out,
        clip=clip_text,
        posemb_std=model.text.posemb_std,
    )
    return image_tower, text_tower


def init(model: ConfigDict, image: ImageTower, text: TextTower, key: jax.Array) -> Tree:
    """Returns the first parameters of the towers, and `t`, the logarithm of the temperature."""
    image_key, text_key = jax.random.split(key)
    pixels = jnp.zeros((1, *model_keys.image_shape(model)))
    tokens = jnp.zeros((1, model.text.max_len), jnp.int32)
    return {
        "img": image.init(image_key, pixels)["params"],
        "txt": text.init(text_key, tokens)["params"],
        "t": jnp.full(1, math.log(model.temperature_init), jnp.float32),
    }


def _bert_tower(text: ConfigDict, spec: Transformer, out_dim: int | None) -> BertTower:
    pool_type = _or_default(text.pool_type, "first")
    if pool_type not in ("first", "mean"):
        raise UserError(f"model.text.form=bert takes the pool_type first or mean, not {pool_type}.")
    if text.layer_scale:
        raise UserError("model.text.form=bert has no layer scale. Set model.text.layer_scale=0.")
    return BertTower(spec, text.vocab_size, pool_type, out_dim, posemb_std=text.posemb_std)


def _out_dims(
    model: ConfigDict, image_width: int, text_width: int
) -> tuple[int | None, int | None]:
    """Returns the width of each tower's projection, or None for a tower without one."""
    # CLIP projects both towers to the text width; SigLIP projects the text to the image width.
    out = _or_default(model.out_dim, text_width if model.form == "clip" else (None, image_width))
    if not (isinstance(out, list | tuple) and len(out) == 2):
        out = out, out
    image_out, text_out = (
        checked("model.out_dim", dim, Number(0, high=limits.WIDTH)) or None for dim in out
    )
    if (image_out or image_width) != (text_out or text_width):
        raise UserError(
            f"model.out_dim={model.out_dim} gives embeddings of widths {image_out or image_width} "
            f"and {text_out or text_width}. Make them equal, as with (None, {image_width})."
        )
    return image_out, text_out


def _or_default(value: Any, default: Any) -> Any:
    return default if value in ("default", None) else value


def _form(model: ConfigDict, name: str) -> str:
    return _or_default(model.text.form, model.form) if name == "text" else model.form


def _transformer(model: ConfigDict, name: str, compute: Compute) -> Transformer:
    tower = model[name]
    form = _form(model, name)
    clip = form == "clip"
    return Transformer(
        *model_keys.sizes(model, name),
        activation=_or_default(tower.activation, "gelu_tanh" if form == "siglip" else "gelu"),
        epsilon=tower.epsilon or _EPSILON[form],
        causal=name == "text" and (clip or tower.causal),
        layer_scale=tower.layer_scale,
        dropout=tower.dropout,
        compute=compute,
    )
