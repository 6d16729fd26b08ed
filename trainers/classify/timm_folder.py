"""A ViT in a folder as timm saves it: its config.json, its preprocessing and its head."""

import math
from collections.abc import Mapping
from typing import Any

from jaxmem.errors import UserError
from jaxmem.weights import Repo, names, timm

_PREPROCESSING: dict[str, Any] = dict(  # What timm takes where `pretrained_cfg` is silent.
    input_size=(3, 224, 224),
    interpolation="bicubic",
    crop_pct=0.875,
    crop_mode="center",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
_METHODS = ("bicubic", "bilinear", "nearest")


def _settings(repo: Repo) -> dict[str, Any]:
    """Returns config.json, with its `pretrained_cfg` at the top as the oldest files have it."""
    if repo.weights_file and not repo.find("config.json"):
        raise UserError(
            f"{repo} holds a model of timm, but no config.json beside it says which. Load it in "
            "timm, and write a folder with timm.models.save_for_hf(model, folder)."
        )
    config = repo.json()
    entries = [*config.get("pretrained_cfg", {}).items(), *config.items()]
    settings = _PREPROCESSING | {key: x for key, x in entries if x is not None}
    arguments = dict(settings.get("model_args", {}))
    if settings.get("global_pool"):
        arguments.setdefault("global_pool", settings["global_pool"])
    if settings.get("fixed_input_size"):
        size = arguments.setdefault("img_size", settings["input_size"][1:])
        settings["input_size"] = (3, size, size) if isinstance(size, int) else (3, *size)
    return settings | dict(model_args=arguments)


def _tower(repo: Repo, settings: Mapping[str, Any]) -> dict[str, Any]:
    return timm.tower_keys(str(settings.get("architecture")), settings["model_args"], str(repo))


def model_of(tower: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `model` keys of a tower that `timm.tower_keys` has described."""
    theirs = ("class_token", "no_embed_class", "qkv_bias")
    model = {key: x for key, x in tower.items() if key not in theirs}
    if tower["class_token"] and tower["pool_type"] != "tok":
        model["registers"] += 1  # A class token that is left out of the pooling is a register.
    return model


def _class_names(settings: Mapping[str, Any]) -> list[str]:
    """Returns a name for each class, or none. A class that a mapping skips has its number."""
    count = settings.get("num_classes", 0)
    given = settings.get("label_names") or settings.get("labels") or ()
    if isinstance(given, dict):
        given = [given.get(str(number), number) for number in range(count)]
    return list(map(str, given)) if len(given) == count else []


def describe(repo: Repo) -> dict[str, Any]:
    """Returns the config values of the model, of its classes and of its preprocessing."""
    settings = _settings(repo)
    _, height, width = settings["input_size"]
    res = height if height == width else (height, width)
    several = settings.get("problem_type") == "multi_label_classification"
    return dict(
        model=model_of(_tower(repo, settings)) | dict(res=res),
        num_classes=settings.get("num_classes") or None,
        class_names=_class_names(settings),
        loss="sigmoid_xent" if several else "softmax_xent",
        input=dict(pp=_pp(settings, str(repo))),
    )


def _pp(settings: Mapping[str, Any], source: str) -> str:
    """Returns the ops of timm's transform for evaluation."""
    _, height, width = settings["input_size"]
    share, mode, method = (settings[key] for key in ("crop_pct", "crop_mode", "interpolation"))
    fits = mode == "border" or (mode == "center" and height != width)
    obstacles = {
        f"interpolation={method!r}": method not in _METHODS,
        f"crop_mode={mode!r}": mode not in ("center", "squash", "border"),
        f"crop_pct={share}": not 0 < share <= 1,
        f"crop_pct={share} beside crop_mode={mode!r} at {height} × {width}": fits and share < 1,
    }
    found = ", ".join(name for name, present in obstacles.items() if present)
    if found:
        raise UserError(
            f"The pretrained_cfg of {source} has {found}, which jaxmem lacks. Change that in its "
            "config.json, or give the model as the model_init of a config with its own input.pp."
        )
    mean, std = list(settings["mean"]), list(settings["std"])
    scaled = math.floor(height / share), math.floor(width / share)
    crop = f"central_crop({(height, width)},rounding='even')"
    if fits:
        side = "longest" if mode == "border" else "shortest"
        framing = f"resize_to_fit({scaled},{side!r},{method!r},{[round(255 * x) for x in mean]})"
    elif mode == "center":
        framing = f"resize_small({scaled[0]},{method!r},True)|{crop}"
    elif share < 1:
        framing = f"resize({scaled},{method!r},True)|{crop}"
    else:
        framing = f"resize({scaled},{method!r},True)"
    return f"decode|{framing}|value_range(0,1)|normalize({mean},{std})"


def read(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    """Returns the arrays under our names, and what `released.read` tells of them."""
    settings = _settings(repo)
    tower = _tower(repo, settings)
    tensors = names.trimmed(repo.tensors(), ["timm_model."])
    arrays = names.read(timm.links(tower) + names.dense("head", "head"), tensors)
    return arrays, dict(
        model=model_of(tower),
        class_names=_class_names(settings),
        qkv_bias=tower["qkv_bias"],
        antialias=True,
    )
