"""Reads what several trainers' configs share: sizes of transformers and images, and costs."""

from ml_collections import ConfigDict

from jaxmem.config import limits
from jaxmem.config.keys import size
from jaxmem.config.levers import offloaded
from jaxmem.config.values import checked
from jaxmem.errors import UserError, unknown
from jaxmem.models import Compute, patches
from jaxmem.models.transformer import VARIANTS
from jaxmem.trainer import Batch

__all__ = [
    "EPSILON",
    "IMAGE_KEYS",
    "SIZE_KEYS",
    "check_heads",
    "check_tokens",
    "compute",
    "grid",
    "image_shape",
    "patch_size",
    "resolution",
    "sizes",
]

SIZE_KEYS = {
    "width": size(None, limits.WIDTH),
    "depth": size(None, limits.DEPTH),
    "mlp_dim": size(None, limits.WIDTH),
    "num_heads": size(None, limits.WIDTH),
}
"""None leaves a size to `variant`."""
EPSILON = {"siglip": 1e-6, "clip": 1e-5}
"""The epsilon of each form's layer norms."""
IMAGE_KEYS = {"variant": "B/16", **SIZE_KEYS, "patch_size": None, "res": None}


def compute(config: ConfigDict) -> Compute:
    """Returns the settings that a model itself must honour."""
    offload = "activations" in offloaded(config)
    remat = "full" if offload else config.memory.remat  # Fetching is slower than recomputing.
    return Compute(config.dtype, remat, config.memory.attention, offload)


def _tower(model: ConfigDict, name: str) -> tuple[ConfigDict, str]:
    """Returns a tower's keys and their prefix. A model of one tower may have them at its top."""
    return (model[name], f"model.{name}") if name in model else (model, "model")


def sizes(model: ConfigDict, name: str = "image") -> tuple[int, int, int, int]:
    """Returns the width, depth, MLP width and heads of a tower."""
    tower, where = _tower(model, name)
    variant, _, _ = tower.variant.partition("/")
    values = [tower[key] for key in SIZE_KEYS]
    if variant in VARIANTS:
        values = [own or default for own, default in zip(values, VARIANTS[variant], strict=True)]
    elif variant or not all(values):
        raise unknown(f"{where}.variant", variant, VARIANTS)
    width, depth, mlp_dim, heads = values
    check_heads(name if name in model else "", width, heads)
    return width, depth, mlp_dim, heads


def check_heads(name: str, width: int, heads: int) -> None:
    """Refuses a number of heads that does not divide the width. `name` is the tower's, if any."""
    if width % heads:
        key = f"model.{name}.num_heads" if name else "model.num_heads"
        divisors = (n for n in range(1, width + 1) if width % n == 0)
        nearest = min(divisors, key=lambda n: abs(n - heads))
        raise UserError(f"{key}={heads} must divide the width, {width}. Use {nearest}.")


def check_tokens(model: ConfigDict, batch: Batch) -> None:
    """Refuses ids beyond the text tower's table, which a lookup would turn into NaN."""
    highest = batch["labels"].max()
    if highest >= model.text.vocab_size:
        raise UserError(
            f"The tokenizer in input.pp gave the id {highest}, but model.text.vocab_size is "
            f"{model.text.vocab_size}. Set it to the size of the tokenizer's vocabulary."
        )


def resolution(model: ConfigDict, default: int = 224) -> tuple[int, int]:
    """Returns the height and width of the input images."""
    image, where = _tower(model, "image")
    return _pair(f"{where}.res", default if image.res is None else image.res)


def patch_size(model: ConfigDict) -> tuple[int, int]:
    """Returns the height and width of a patch."""
    image, where = _tower(model, "image")
    if image.patch_size is not None:
        patch = _pair(f"{where}.patch_size", image.patch_size)
    else:
        _, _, number = image.variant.partition("/")
        if not number.isdecimal():
            raise UserError(f"{where}.variant={image.variant!r} needs a patch size, as in B/16.")
        patch = _pair(f"The patch size in {where}.variant", int(number))
    if any(p > side for p, side in zip(patch, resolution(model), strict=True)):
        raise UserError(
            f"Patches of {patch} do not fit {where}.res={resolution(model)}. "
            f"Lower {where}.patch_size."
        )
    return patch


def grid(model: ConfigDict) -> tuple[int, int]:
    """Returns the rows and columns of an image's patches."""
    height, width = resolution(model)
    patch_height, patch_width = patch_size(model)
    return height // patch_height, width // patch_width


def image_shape(model: ConfigDict) -> tuple[int, int, int]:
    """Returns the shape of one input: a picture, or with `max_patches` a list of patches."""
    image, _ = _tower(model, "image")
    if image.get("max_patches"):
        height, width = patch_size(model)
        return image.max_patches, height * width + patches.MARKS, 3
    return *resolution(model), 3


def _pair(key: str, value: object) -> tuple[int, int]:
    """Reads a size that is one number, or a height and a width."""
    both = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    height, width = (checked(key, side, size(1, limits.SIDE)) for side in both)
    return height, width
