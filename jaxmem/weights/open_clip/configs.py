"""Finds the config of open_clip's weights: in their folder, or among the settings of their run."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.errors import UserError
from jaxmem.runtime import open_clip_files
from jaxmem.runtime.hub import Repo, split_scheme

FILE = "open_clip_config.json"
TIMM_FOLDER = "image_tower"
"""Where an export keeps timm's config.json, for an image tower that timm has no name for."""

_VIT_NAME = re.compile(r"ViT-(S|M|B|L|H|g|bigG)-(14|16|32)(?:-(\d{3}))?(-quickgelu)?")
_VITS = {  # Of the image tower: width, layers, head width, MLP ratio. Of the text: width, layers.
    "S": (384, 12, 64, 4, 384, 12),
    "M": (512, 12, 64, 4, 512, 12),
    "B": (768, 12, 64, 4, 512, 12),
    "L": (1024, 24, 64, 4, 768, 12),
    "H": (1280, 32, 80, 4, 1024, 24),
    "g": (1408, 40, 88, 4.3637, 1024, 24),
    "bigG": (1664, 48, 104, 4.9231, 1280, 32),
}
_HALVES = dict(mean=0.5, std=0.5)
_TAGS: dict[str, dict[str, Any]] = {  # What `--pretrained TAG` presets. The first match applies.
    "webli": _HALVES | dict(resize_mode="squash"),
    "laion2b_s32b_b82k": _HALVES,
    "dfn5b": dict(resize_mode="squash"),
    r"openai|(laion|datacomp|commonpool|dfn2b|metaclip_)\w*": {},
}
_FORCED = {  # Flags of a run, and the entries of `model_cfg` that they replace.
    "force_image_size": ("vision_cfg", "image_size"),
    "force_patch_dropout": ("vision_cfg", "patch_dropout"),
    "force_context_length": ("text_cfg", "context_length"),
}


class Config(NamedTuple):
    """What open_clip needs to build a model and prepare its input.

    Attributes:
        model_cfg: That entry of open_clip_config.json.
        preprocess_cfg: The same.
        timm: timm's config.json, where `timm_model_name` is a folder or an id, not an architecture.
        home: The folder or id that may hold the tokenizer.
    """

    model_cfg: Mapping[str, Any]
    preprocess_cfg: Mapping[str, Any] = {}
    timm: Mapping[str, Any] = {}
    home: Repo | None = None


class NoConfig(UserError):
    """Nothing beside a file of weights says which model they belong to."""

    def __init__(self, repo: Repo, cause: str) -> None:
        super().__init__(
            f"{repo} has the layout of open_clip, and its arrays do not tell the number of heads, "
            f"the activation or the preprocessing. {cause} Put the model's {FILE} beside it, or "
            "give it as the model_init of a config that has its model keys and input.pp."
        )


def find_config(repo: Repo) -> Config:
    """Returns the config of a folder or an id, or of one checkpoint such as `epoch_3.pt`."""
    if not repo.weights_file or repo.find(FILE):
        return _stored(repo)
    folder = Path(repo.source)
    run = folder.parent if folder.name == "checkpoints" else folder
    if (run / FILE).is_file():
        return _stored(Repo(str(run)))
    params = _read_params(run / "params.txt")
    if "model" not in params:
        raise NoConfig(repo, f"There is no params.txt of its run in {run}.")
    return _with_flags(_named(str(params["model"]), params, repo), params)


def _stored(repo: Repo) -> Config:
    stored = repo.json(FILE)
    if "vision_cfg" in stored:  # A copy of one of open_clip's model_configs.
        stored = dict(model_cfg=stored)
    model_cfg = stored.get("model_cfg")
    preprocess_cfg = stored.get("preprocess_cfg") or {}
    is_whole = isinstance(model_cfg, dict) and all(
        isinstance(model_cfg.get(tower), dict) for tower in ("vision_cfg", "text_cfg")
    )
    if not is_whole or not isinstance(preprocess_cfg, dict):
        raise UserError(
            f"The {FILE} of {repo.source} needs a model_cfg with a vision_cfg and a text_cfg, and "
            "may have a preprocess_cfg. Each is a JSON object."
        )
    assert model_cfg
    return Config(model_cfg, preprocess_cfg, _timm_config(model_cfg, repo), repo)


def _timm_config(model_cfg: Mapping[str, Any], repo: Repo) -> dict[str, Any]:
    name = str(model_cfg["vision_cfg"].get("timm_model_name"))
    scheme, place = split_scheme(name)
    if not scheme:
        return {}
    own = f"{TIMM_FOLDER}/config.json"
    if Path(place).name == TIMM_FOLDER and repo.find(own):  # An export, which may have moved.
        return repo.json(own)
    return Repo(name).json()


def _read_params(path: Path) -> dict[str, Any]:
    """Returns the flags that open_clip's training wrote down, one `name: value` to a line."""
    if not path.is_file():
        return {}
    params: dict[str, Any] = {}
    for line in path.read_text(errors="replace").splitlines():
        name, _, text = line.partition(": ")
        params[name] = text
        with contextlib.suppress(ValueError, SyntaxError, TypeError):  # Texts have no quotes.
            params[name] = ast.literal_eval(text)
    return params


def _named(name: str, params: Mapping[str, Any], repo: Repo) -> Config:
    """Returns the config that `--model` and `--pretrained` stand for."""
    scheme, _ = split_scheme(name)
    if scheme:
        try:
            return _stored(Repo(name))
        except UserError as error:
            raise NoConfig(repo, f"Its params.txt names {name}. {error}") from None
    model_cfg = _built_in(name.replace("/", "-"))
    if not model_cfg:
        raise NoConfig(
            repo,
            f"Its params.txt names {name}, which jaxmem knows only if an installed open_clip ships "
            f"it (`{open_clip_files.INSTALL}`).",
        )
    tag = str(params.get("pretrained") or "").lower().replace("-", "_")
    presets = [preset for pattern, preset in _TAGS.items() if re.fullmatch(pattern, tag)]
    is_tag = re.fullmatch(r"\w+", tag)  # Else it is empty, or the path of a file.
    if is_tag and not presets:
        raise NoConfig(repo, f"Its run took the preprocessing of the tag {tag}, unknown here.")
    return Config(model_cfg, presets[0] if presets else {}, _timm_config(model_cfg, repo), repo)


def _built_in(name: str) -> dict[str, Any] | None:
    """Returns one of open_clip's model_configs. The usual ViTs need no installed open_clip."""
    installed = open_clip_files.find(f"model_configs/{name}.json")
    if installed:
        return json.loads(installed.read_bytes())
    match = _VIT_NAME.fullmatch(name)
    if not match:
        return None
    size, patch, res, quick_gelu = match.groups()
    width, layers, head_width, mlp_ratio, text_width, text_layers = _VITS[size]
    vision = dict(width=width, layers=layers, head_width=head_width, mlp_ratio=mlp_ratio)
    return dict(
        embed_dim=text_width,
        quick_gelu=bool(quick_gelu),
        vision_cfg=vision | dict(patch_size=int(patch), image_size=int(res or 224)),
        text_cfg=dict(width=text_width, heads=text_width // 64, layers=text_layers),
    )


def _with_flags(config: Config, params: Mapping[str, Any]) -> Config:
    """Applies the flags with which a run changed its model or its preprocessing."""
    given = {name: value for name, value in params.items() if value is not None}
    model_cfg = dict(config.model_cfg)
    for flag, (tower, key) in _FORCED.items():
        if flag in given:
            model_cfg[tower] = model_cfg[tower] | {key: given[flag]}
    if given.get("force_quick_gelu"):
        model_cfg["quick_gelu"] = True
    if given.get("siglip"):
        model_cfg["init_logit_bias"] = -10
    preprocess_cfg = dict(config.preprocess_cfg)
    for key in ("mean", "std", "interpolation", "resize_mode"):
        if f"image_{key}" in given:
            preprocess_cfg[key] = given[f"image_{key}"]
    return config._replace(model_cfg=model_cfg, preprocess_cfg=preprocess_cfg)
