"""Between `pp` strings and Hugging Face's image processors."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo, write_json
from jaxmem.weights import saved_pp

_log = logging.getLogger(__name__)
_METHODS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_FILES = ("preprocessor_config.json", "processor_config.json")
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]

# A processor's file may leave out whatever is the default of its class.
_STEPS = dict(do_resize=True, do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
_SQUASH = dict(size=224, crop_size=224, do_center_crop=False, image_mean=0.5, image_std=0.5)
_CLIP = dict(
    size={"shortest_edge": 224},
    crop_size=224,
    do_center_crop=True,
    resample=3,
    image_mean=CLIP_MEAN,
    image_std=CLIP_STD,
)
_CLASSES: dict[str, dict[str, Any]] = {
    "Beit": _SQUASH | dict(resample=3),
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "DeiT": _SQUASH | dict(resample=3, size=256, do_center_crop=True),
    "Siglip": _SQUASH | dict(resample=3),
    "Siglip2": _SQUASH | dict(resample=2, max_num_patches=256, patch_size=16),
    "ViT": _SQUASH | dict(resample=2),
}
_CLASS_OF_MODEL = dict(
    clip="CLIP", dinov2="Bit", ijepa="ViT", siglip="Siglip", siglip2="Siglip2", vit="ViT"
)
_KNOWN_SWITCHES = {*_STEPS, "do_center_crop", "do_convert_rgb", "do_reduce_labels"}


def image_pp(repo: Repo, *, crops: bool = False, resample: int = 3) -> str:
    """Returns the ops of a model's image processor, or refuses one that has steps of its own.

    Args:
        repo: The model.
        crops: Whether a processor of an unknown class crops the centre unless told otherwise.
        resample: Pillow's number for how such a processor resizes unless told otherwise.
    """
    stored = _stored_settings(repo.with_any(*_FILES))
    name = _class_name(stored, repo)
    defaults = _CLASSES.get(name, dict(do_center_crop=crops, crop_size=224, resample=resample))
    config: dict[str, Any] = _STEPS | defaults | stored
    if config.get("use_square_size") and defaults is _CLIP:
        config["size"] = dict(height=224, width=224)
    budget = config.pop("max_num_patches") if name == "Siglip2" else None
    _check_settings(config, f"The {name}ImageProcessor of {repo.source}")

    ops = ["decode"]
    if config["do_resize"]:
        size = config["size"]
        how = f"method={_METHODS[config['resample']]!r},antialias=True"
        if isinstance(size, int) and defaults["do_center_crop"] and name != "DeiT":
            size = {"shortest_edge": size}
        if budget is not None:
            ops.append(f"resize_to_patches({budget},{config['patch_size']},{how})")
        elif isinstance(size, dict) and size.get("shortest_edge"):
            ops.append(f"resize_small({size['shortest_edge']},{how})")
        else:
            ops.append(f"resize({_sides(size)},{how})")
    if config["do_center_crop"]:
        ops.append(f"central_crop({_sides(config['crop_size'])})")
    scale = config["rescale_factor"] if config["do_rescale"] else 1
    ops.append(f"value_range(0,{255 * scale:.9g})")
    if config["do_normalize"]:
        ops.append(f"normalize({config['image_mean']},{config['image_std']})")
    return "|".join(ops)


def _stored_settings(repo: Repo) -> dict[str, Any]:
    """Returns the image processor's settings. As in `transformers`, the newer file wins."""
    settings = None
    if repo.find_optional("processor_config.json"):
        settings = repo.json("processor_config.json").get("image_processor")
    if settings is None:
        settings = repo.json("preprocessor_config.json")
    # A null switches a step off. Elsewhere it stands for the default.
    return {key: x for key, x in settings.items() if x is not None or key.startswith("do_")}


def _class_name(stored: Mapping[str, Any], repo: Repo) -> str:
    """Returns the start of the name of the processor's class, such as "CLIP"."""
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    if not name:
        model = repo.json()
        family = str(model.get("model_type")).partition("_")[0]
        name = model.get("image_processor_type") or _CLASS_OF_MODEL.get(family, "")
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)


def _check_settings(config: Mapping[str, Any], processor: str) -> None:
    remedy = "Save a CLIP, SigLIP or ViT image processor with the model."
    needed = ["size"] if config["do_resize"] else []
    if config["do_normalize"]:
        needed += ["image_mean", "image_std"]
    missing = [key for key in needed if key not in config]
    if missing:
        raise UserError(f"{processor} does not give its {', '.join(missing)}. {remedy}")

    switches = {key for key, value in config.items() if key.startswith("do_") and value}
    unusual = sorted(switches - _KNOWN_SWITCHES)
    unusual += [key for key in ("crop_pct", "max_num_patches", "size_divisor") if config.get(key)]
    if config["do_resize"] and isinstance(config["size"], dict):
        sides = sorted(key for key, value in config["size"].items() if value)
        if sides not in (["shortest_edge"], ["height", "width"]):
            unusual.append(f"size={config['size']}")
    if unusual:
        raise UserError(f"{processor} has {', '.join(unusual)}, which jaxmem lacks. {remedy}")
    if config["resample"] not in _METHODS:
        raise UserError(
            f"{processor} has resample={config['resample']}, which jaxmem lacks. "
            f"It has {', '.join(f'{number} ({name})' for number, name in _METHODS.items())}."
        )


def _sides(size: int | list[int] | dict[str, int]) -> int | list[int] | tuple[int, int]:
    return (size["height"], size["width"]) if isinstance(size, dict) else size


def write_processor(
    spec: str,
    res: tuple[int, int],
    folder: Path,
    *,
    cropping: str = "CLIP",
    resizing: str = "ViT",
    **settings: str,
) -> None:
    """Writes the preprocessor_config.json of a `pp` string into `folder`.

    Args:
        spec: Preprocessing with nothing random, as `inference_pp` returns it.
        res: The height and width that the model takes.
        folder: The export.
        cropping: The start of the name of the processor's class, if it crops the centre.
        resizing: The same, if it only resizes.
        **settings: Further entries of the file.
    """
    config = image_processor(spec, res)
    family = cropping if config["do_center_crop"] else resizing
    if "max_num_patches" in config:
        family = "Siglip2"
    config["image_processor_type"] = f"{family}ImageProcessor"
    write_json(folder / "preprocessor_config.json", config | settings)


def image_processor(spec: str, res: tuple[int, int]) -> dict[str, Any]:
    """Returns the preprocessor_config.json of a `pp` string, without `image_processor_type`."""
    calls = saved_pp.calls(spec, "image")
    if not calls:
        raise UserError("The run does not say how to prepare an image. Use --format npz.")
    height, width = res
    size = dict(height=height, width=width)
    config: dict[str, Any] = dict(size=size, resample=2, do_center_crop=False)
    is_naflex = any(call.name == "resize_to_patches" for call in calls)
    for call in resizing_first(calls, res):
        if is_naflex and call.name in ("resize", "resize_small", "central_crop"):
            raise UserError(f"NaFlex's image processor cannot do {call}. Use --format npz.")
        if call.name in ("resize", "resize_small"):
            config |= _resize_settings(call, res)
        elif call.name == "resize_to_patches":
            sizes = dict(max_num_patches=call.size, patch_size=call.options["patch_size"])
            config = sizes | dict(resample=_resample(call), do_center_crop=False)
        elif call.name == "central_crop":
            if call.size is not None and _height_and_width(call.size) == res:
                config |= dict(do_center_crop=True, crop_size=size)
                if call.options["rounding"] != "down":
                    _log.warning(
                        "Hugging Face's processors round a crop's margin down, unlike %s. So some "
                        "images are cropped one pixel further up or to the left there.",
                        call,
                    )
            else:
                _log.warning(
                    "Hugging Face's processors crop only to the model's size, so %s is left out.",
                    call,
                )
        elif call.name != "decode" and not call.definition.scales:
            raise UserError(f"Hugging Face's image processors cannot do {call}. Use --format npz.")
    mean, std = mean_and_std(calls)
    return config | dict(
        do_convert_rgb=True,
        do_resize=True,
        do_rescale=True,
        rescale_factor=1 / 255,
        do_normalize=True,
        image_mean=mean,
        image_std=std,
    )


def mean_and_std(calls: list[saved_pp.Call]) -> tuple[list[float], list[float]]:
    """Returns the normalisation of pixels from 0 to 1 that equals all ops that scale an image."""
    ends = np.repeat(np.array([0.0, 255.0]), 3).reshape(2, 1, 3)  # A black pixel and a white one.
    for call in calls:
        if call.definition.scales:
            ends = call.definition.build(call.args, call.kwargs).transform(ends)
    black, white = ends[:, 0].astype(float)
    std = 1 / (white - black)
    return (-black * std).round(8).tolist(), std.round(8).tolist()


def resizing_first(calls: list[saved_pp.Call], res: tuple[int, int]) -> list[saved_pp.Call]:
    """Rewrites `central_crop|resize(n)` in the order that a processor has, with the same view."""
    height, width = res
    for i, (crop, resize) in enumerate(itertools.pairwise(calls)):
        is_pair = (crop.name, resize.name) == ("central_crop", "resize")
        if is_pair and crop.size is None and height == width:
            how = f"{resize.options['method']!r},{resize.options['antialias']}"
            pair = saved_pp.calls(f"resize_small({height},{how})|central_crop({height})", "image")
            return [*calls[:i], *pair, *calls[i + 2 :]]
    return calls


def _resample(call: saved_pp.Call) -> int:
    """Returns Pillow's number for the method of a resize."""
    numbers = {name: number for number, name in _METHODS.items()}
    method = call.options["method"]
    if method not in numbers:
        raise UserError(f"Hugging Face's image processors cannot do {call}.")
    if not call.options["antialias"] and method != "nearest":
        _log.warning(
            "Hugging Face's processors antialias and %s does not, so embeddings of "
            "resized images will differ a little.",
            call,
        )
    return numbers[method]


def _resize_settings(call: saved_pp.Call, res: tuple[int, int]) -> dict[str, Any]:
    """Returns a processor's `resample`, and its `size` where that is not the model's."""
    settings: dict[str, Any] = dict(resample=_resample(call))
    if call.name == "resize_small":
        settings["size"] = dict(shortest_edge=call.size)
    elif _height_and_width(call.size) != res:
        height, width = _height_and_width(call.size)
        settings["size"] = dict(height=height, width=width)
    return settings


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width
