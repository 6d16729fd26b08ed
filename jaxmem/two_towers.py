"""The `model` keys of an image-text model, and the towers that they describe."""

from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.defaults import Number, choice
from jaxmem.config.values import checked
from jaxmem.errors import UserError, unknown
from jaxmem.models.layers import Compute
from jaxmem.models.towers import ImageTower, TextTower
from jaxmem.models.transformer import ACTIVATIONS, VARIANTS, Transformer

_SIZES = ("width", "depth", "mlp_dim", "num_heads")
_TOWER_KEYS = {
    **dict.fromkeys(_SIZES, Number(0)),  # 0 leaves it to `variant`.
    "activation": choice("default", *ACTIVATIONS),
    "dropout": Number(0.0, high=1),
    "posemb_std": Number(0.0),
}
MODEL_KEYS = {
    "form": choice("siglip", "clip"),
    "image": {
        "variant": "B/16",
        **_TOWER_KEYS,
        "patch_size": None,
        "res": None,
        "patch_dropout": Number(0.0, high=1),
        "pool_type": choice("default", "map", "gap", "tok"),
    },
    "text": {
        "variant": "B",
        **_TOWER_KEYS,
        "vocab_size": Number(32_000, low=1),
        "max_len": Number(16, low=1),
        "pool_type": choice("default", "last", "first", "mean", "eot"),
    },
    "out_dim": None,
    "temperature_init": Number(10.0, low=1e-6),
    "temperature_max": Number(0.0),
    "bias_init": Number(-10.0, low=-1e6),
}


def pair(key: str, value: Any) -> tuple[int, int]:
    """Reads a size that is one number, or a height and a width."""
    both = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    height, width = (checked(key, side, Number(1, low=1)) for side in both)
    return height, width


def resolution(model: ConfigDict) -> tuple[int, int]:
    """Returns the height and width of the input images."""
    return pair("model.image.res", 224 if model.image.res is None else model.image.res)


def grid(model: ConfigDict) -> tuple[int, int]:
    """Returns the rows and columns of an image's patches."""
    (height, width), (p, q) = resolution(model), _patch_size(model.image)
    return height // p, width // q


def towers(model: ConfigDict, compute: Compute) -> tuple[ImageTower, TextTower]:
    """Returns the towers of `config.model`."""
    clip = model.form == "clip"
    image, text = (_transformer(model, name, compute) for name in ("image", "text"))
    patch_size = _patch_size(model.image)
    if any(p > side for p, side in zip(patch_size, resolution(model), strict=True)):
        raise UserError(
            f"Patches of {patch_size} do not fit model.image.res={resolution(model)}. "
            "Lower model.image.patch_size."
        )
    if 0 < model.temperature_max < 1:
        raise UserError(
            "model.temperature_max limits the multiplier of the cosine, as CLIP's 100 does. "
            f"Give at least 1, not {model.temperature_max}, or 0 for no limit."
        )
    # CLIP projects both towers to the text width; SigLIP projects the text to the image width.
    out = _or_default(model.out_dim, text.width if clip else (None, image.width))
    out = out if isinstance(out, list | tuple) and len(out) == 2 else (out, out)
    image_out, text_out = (checked("model.out_dim", dim, Number(0)) or None for dim in out)
    if (image_out or image.width) != (text_out or text.width):
        raise UserError(
            f"model.out_dim={model.out_dim} gives embeddings of widths {image_out or image.width} "
            f"and {text_out or text.width}. Make them equal, as with (None, {image.width})."
        )
    image_pool = _or_default(model.image.pool_type, "tok" if clip else "map")
    text_pool = _or_default(model.text.pool_type, "eot" if clip else "last")
    return (
        ImageTower(
            image,
            patch_size,
            image_pool,
            image_out,
            clip,
            model.image.patch_dropout,
            model.image.posemb_std,
        ),
        TextTower(text, model.text.vocab_size, text_pool, text_out, clip, model.text.posemb_std),
    )


def _or_default(value: Any, default: Any) -> Any:
    return default if value in ("default", None) else value


def _patch_size(image: ConfigDict) -> tuple[int, int]:
    if image.patch_size is not None:
        return pair("model.image.patch_size", image.patch_size)
    side = image.variant.partition("/")[2]
    if not side.isdecimal():
        raise UserError(f"model.image.variant={image.variant!r} needs a patch size, as in B/16.")
    return pair("The patch size in model.image.variant", int(side))


def _transformer(model: ConfigDict, name: str, compute: Compute) -> Transformer:
    tower, clip = model[name], model.form == "clip"
    variant = tower.variant.partition("/")[0]
    given = [tower[key] for key in _SIZES]
    if variant not in VARIANTS and (variant or not all(given)):
        raise unknown(f"model.{name}.variant", variant, VARIANTS)
    width, depth, mlp_dim, heads = (
        size or default for size, default in zip(given, VARIANTS.get(variant, given), strict=True)
    )
    if width % heads:
        nearest = min(
            (n for n in range(1, width + 1) if not width % n), key=lambda n: abs(n - heads)
        )
        raise UserError(
            f"model.{name}.num_heads={heads} must divide the width, {width}. Use {nearest}."
        )
    return Transformer(
        width,
        depth,
        mlp_dim,
        heads,
        activation=_or_default(tower.activation, "gelu" if clip else "gelu_tanh"),
        epsilon=1e-5 if clip else 1e-6,
        dropout=tower.dropout,
        compute=compute,
    )
