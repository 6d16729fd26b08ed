"""Stable Diffusion as diffusers saves it: its sizes, and reading its weights."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.errors import UserError
from jaxmem.models import Compute
from jaxmem.trainer import Variables
from jaxmem.weights import Repo, hf_towers, kind, names, read_run, run_config

from .diffusion import student_size
from .links import links, vae_links
from .unet import UNet, student_params

STEM = "diffusion_pytorch_model"
_SUPPORTED = (
    "jaxmem takes a StableDiffusionPipeline with the architecture of Stable Diffusion 1.x or of a "
    "BK-SDM student, at any widths. SD 2, SDXL, SD 3 and inpainting models are not supported."
)
_UNET_FIXED = dict(  # diffusers' defaults, and the only values that are built here.
    act_fn="silu",
    attention_type="default",
    center_input_sample=False,
    conv_in_kernel=3,
    conv_out_kernel=3,
    downsample_padding=1,
    dual_cross_attention=False,
    flip_sin_to_cos=True,
    freq_shift=0,
    mid_block_scale_factor=1,
    norm_eps=1e-5,
    only_cross_attention=False,
    resnet_time_scale_shift="default",
    time_embedding_type="positional",
    transformer_layers_per_block=1,
    use_linear_projection=False,
    **dict.fromkeys(("addition_embed_type", "class_embed_type", "encoder_hid_dim")),
    **dict.fromkeys(("time_cond_proj_dim", "time_embedding_act_fn", "timestep_post_act")),
)
_VAE_FIXED = dict(act_fn="silu", in_channels=3, shift_factor=None, latents_mean=None)
_NOISE_FIXED = dict(
    beta_schedule="scaled_linear",
    prediction_type="epsilon",
    rescale_betas_zero_snr=False,
    trained_betas=None,
)
VAE_KEYS = dict(  # Each key's name there, and its default.
    widths=("block_out_channels", (64,)),
    units=("layers_per_block", 1),
    groups=("norm_num_groups", 32),
    channels=("latent_channels", 4),
    scale=("scaling_factor", 0.18215),
)
UNET_KEYS = dict(
    widths=("block_out_channels", (320, 640, 1280, 1280)),
    num_heads=("attention_head_dim", 8),  # Misnamed there: it counts the heads.
    groups=("norm_num_groups", 32),
)
NOISE_KEYS = dict(
    steps=("num_train_timesteps", 1000),
    beta_start=("beta_start", 1e-4),
    beta_end=("beta_end", 0.02),
)
_OLD_ATTENTION = dict(query="to_q", key="to_k", value="to_v", proj_attn="to_out.0")


def blocks(unet: UNet) -> dict[str, Any]:
    """Returns the keys with which diffusers says what blocks a U-Net has."""
    innermost = len(unet.widths) - 1  # It has no attention.
    kinds = ["CrossAttn" if level < innermost else "" for level in range(len(unet.stages))]
    return dict(
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in kinds[::-1]],
        layers_per_block=unet.units,
        mid_block_type="UNetMidBlock2DCrossAttn" if unet.has_middle else None,
    )


def _size(unet: Mapping[str, Any]) -> str:
    """Returns the only one of our sizes that diffusers' config can describe."""
    if unet.get("layers_per_block") != 1:
        return "full"
    if unet.get("mid_block_type", "default") is not None:
        return "base"
    down_blocks = unet.get("down_block_types")
    return "tiny" if down_blocks and "DownBlock2D" not in down_blocks else "small"


def _ours(config: Mapping[str, Any], keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {ours: config.get(theirs, default) for ours, (theirs, default) in keys.items()}


def _require(config: Mapping[str, Any], wanted: Mapping[str, Any], source: str) -> None:
    """Refuses a config that gives one of these keys another value."""
    for key, value in wanted.items():
        if config.get(key, value) != value:
            raise UserError(f"{source} has {key}={config[key]!r}, not {value!r}. {_SUPPORTED}")


def describe(source: str) -> dict[str, Any]:
    """Returns the `model` keys of a pipeline, from its JSON files alone."""
    repo = Repo(source)
    if not repo.find("model_index.json"):
        raise UserError(f"{source} has no model_index.json, so it is no pipeline. {_SUPPORTED}")
    pipeline = repo.json("model_index.json").get("_class_name")
    if pipeline != "StableDiffusionPipeline":
        raise UserError(f"{source} is a {pipeline}. {_SUPPORTED}")
    unet = (repo / "unet").json()
    vae = (repo / "vae").json()
    noise = (repo / "scheduler").json("scheduler_config.json")
    model = dict(
        unet=_ours(unet, UNET_KEYS), vae=_ours(vae, VAE_KEYS), noise=_ours(noise, NOISE_KEYS)
    )
    if not all(isinstance(model[name]["widths"], list | tuple) for name in ("unet", "vae")):
        raise UserError(f"{source} has no list of block_out_channels. {_SUPPORTED}")
    size = _size(unet)
    heads = np.ravel(model["unet"]["num_heads"]).tolist()  # One number, or one for each stage.
    widths = tuple(model["unet"]["widths"])
    if size == "tiny":
        widths += widths[-1:]  # The stage that it lacks.
    model["unet"].update(widths=widths, num_heads=heads[0])
    model["vae"]["widths"] = tuple(model["vae"]["widths"])
    fixed = _UNET_FIXED | blocks(UNet(widths, heads[0], model["unet"]["groups"], Compute(), size))
    fixed |= dict.fromkeys(("in_channels", "out_channels"), model["vae"]["channels"])
    if len(set(heads)) > 1:
        fixed["attention_head_dim"] = heads[0]
    noise.setdefault("beta_schedule", "linear")
    _require(unet, fixed, source)
    _require(vae, _VAE_FIXED, source)
    _require(noise, _NOISE_FIXED, source)
    shrink = 2 ** (len(model["vae"]["widths"]) - 1)
    sides = np.multiply(unet.get("sample_size") or 64, shrink)
    text = hf_towers.tower_keys("clip", "text", (repo / "text_encoder").json())
    return model | dict(teacher=size, text=text, image=dict(res=sides.tolist()))


def load(model: ConfigDict, variables: Variables, init: object) -> Variables:
    """Takes the teacher and the frozen networks from a pipeline, or from a run's EMA.

    The student starts from the teacher's weights, unless `init` is `dict(teacher=, student=)`.
    """
    parts: Mapping[str, Any] = init if isinstance(init, Mapping) else {"teacher": init}
    has_roles = set(parts) in ({"teacher"}, {"teacher", "student"})
    if not has_roles or not all(isinstance(x, str) and kind(x) != "npz" for x in parts.values()):
        raise UserError(
            "model_init here is a diffusers pipeline, a workdir, or dict(teacher=..., "
            f"student=...) of those, not {init!r}."
        )
    size = student_size(model)
    if model.student not in (size, "full", "none"):
        logging.getLogger(__name__).warning("The teacher is %s, so the student is too.", size)
    found = _read(model, parts, "teacher", {"teacher": variables.params} | variables.frozen)
    if "student" in parts:
        params = _read(model, parts, "student", {"teacher": variables.params})["teacher"]
    else:
        params = student_params(found["teacher"], size, model.teacher)
    return Variables(params, {"ema": params}, {name: found[name] for name in variables.frozen})


def _read(model: ConfigDict, parts: Mapping[str, str], role: str, like: trees.Tree) -> trees.Tree:
    """Returns the networks that `like` names. A source's U-Net is under "teacher" in any role."""
    source = parts[role]
    if kind(source) == "workdir":
        arrays = _read_run(model, source, role)
    else:
        _check_keys(model, describe(source), source, role)
        arrays = _read_pipeline(Repo(source), like)
    if role == "student":  # A run also holds frozen networks, which come from the teacher.
        arrays = {name: x for name, x in arrays.items() if name.partition("/")[0] in like}
    return names.fill(like, arrays, source)


def _check_keys(model: ConfigDict, theirs: Mapping[str, Any], source: str, role: str) -> None:
    """Refuses a source with other `model` keys. Shapes would not show heads, scales or noise."""

    def settings(model: Mapping[str, Any]) -> dict[str, Any]:
        sizes = model_keys.sizes(ConfigDict({"text": {"variant": "", **model["text"]}}), "text")
        text = model["text"] | dict(zip(model_keys.SIZE_KEYS, sizes, strict=True), variant="")
        return trees.flatten({k: model[k] for k in ("unet", "vae", "noise")} | {"text": text}, ".")

    ours = settings(plain(model)) | {"teacher": model.teacher, "student": student_size(model)}
    found = settings(theirs) | {role: theirs["teacher"]}
    wrong = {key: x for key, x in found.items() if x != ours[key]}
    if wrong:
        raise UserError(
            f"{source} has other sizes than the config. configs/distill_sd14.py:{role}=PIPELINE "
            "takes a pipeline's own, or set:"
            + "".join(f"\n  model.{k}={x}" for k, x in wrong.items())
        )


def _read_run(model: ConfigDict, source: str, role: str) -> names.Arrays:
    theirs = run_config(source).get("model", {})
    if "unet" not in theirs:
        raise UserError(f"{source} is no {role}. Give a run that trained a U-Net.")
    theirs = {"teacher": "full"} | theirs
    _check_keys(model, theirs | {"teacher": student_size(ConfigDict(theirs))}, source, role)
    saved = read_run(source)
    return trees.flatten(saved.frozen | {"teacher": saved.state["ema"]})


def _read_pipeline(repo: Repo, like: trees.Tree) -> names.Arrays:
    unet = names.read(links(trees.flatten(like["teacher"])), (repo / "unet").tensors(STEM))
    if "text" not in like:
        return trees.flatten(dict(teacher=unet))
    tensors = {_modern(name): x for name, x in (repo / "vae").tensors(STEM).items()}
    vae = names.read(vae_links(like["vae"]), tensors)
    encoder = repo / "text_encoder"
    text_links = hf_towers.text_links(hf_towers.tower_keys("clip", "text", encoder.json()), "", "")
    tensors = names.trimmed(encoder.tensors(), ["text_model."])
    return trees.flatten(dict(teacher=unet, vae=vae, text=names.read(text_links, tensors)))


def _modern(name: str) -> str:
    """Returns today's name of a VAE's array. The released VAE's attention has older ones."""
    return re.sub(r"(?<=attentions\.0\.)\w+", lambda old: _OLD_ATTENTION.get(old[0], old[0]), name)
