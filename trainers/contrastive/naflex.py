"""NaFlex: an image keeps its aspect ratio, within a budget of `model.image.max_patches`."""

from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.data import parse_pp
from jaxmem.errors import UserError


def check(config: ConfigDict) -> None:
    """Refuses an `input.pp` that does not make what the image tower takes."""
    image = config.model.image
    budget = image.max_patches
    height, width = model_keys.patch_size(config.model)
    if budget and height != width:
        raise UserError(
            f"model.image.max_patches needs square patches, not {height} × {width}. Give "
            "model.image.patch_size one number."
        )
    if budget and image.patch_dropout:
        raise UserError(
            "model.image.patch_dropout does not work with model.image.max_patches. Set it to 0, "
            "and lower max_patches instead."
        )
    pipeline = parse_pp(config.input.pp)
    made = pipeline.patches("image")
    if budget and pipeline.origin("image") and made != (budget, height):
        raise UserError(
            f"model.image.max_patches={budget} needs resize_to_patches({budget},{height}) as the "
            f"last resize of input.pp, which is {config.input.pp}. Change one of them. "
            "siglip_finetune.py:max_patches=N sets both."
        )
    if made and not budget:
        raise UserError(
            "model.image.max_patches=0 stands for a fixed resolution, but input.pp has "
            f"resize_to_patches. Set it to {made[0]}, or use resize in place of that op. "
            "siglip_finetune.py:max_patches=N sets both."
        )
