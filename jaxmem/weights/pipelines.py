"""Stable Diffusion as diffusers saves it: its sizes, and the names of its arrays."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import tower_keys, trees
from jaxmem.config.load import plain
from jaxmem.errors import UserError
from jaxmem.hub import Repo
from jaxmem.models.unet import student_params
from jaxmem.runs import locate, read_config
from jaxmem.trainer import Variables
from jaxmem.weights import hf_towers, names, sources

STEM = "diffusion_pytorch_model"
_SUPPORTED = (
    "jaxmem distils a StableDiffusionPipeline with the architecture of Stable Diffusion 1.x, at "
    "any widths. SD 2, SDXL, SD 3 and inpainting models are not supported."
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
    layers_per_block=2,
    mid_block_scale_factor=1,
    mid_block_type="UNetMidBlock2DCrossAttn",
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


def block_types(stages: int, attended: int) -> dict[str, list[str]]:
    """Returns diffusers' names for a U-Net whose outermost `attended` stages have attention."""
    kinds = ["CrossAttn"] * attended + [""] * (stages - attended)
    return dict(
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in kinds[::-1]],
    )


def describe(source: str) -> dict[str, Any]:
    """Returns the `model` keys of a pipeline, from its JSON files alone."""
    repo = Repo(source)
    if not repo.find("model_index.json"):
        raise UserError(f"{source} has no model_index.json, so it is no pipeline. {_SUPPORTED}")
    if (kind := repo.json("model_index.json").get("_class_name")) != "StableDiffusionPipeline":
        raise UserError(f"{source} is a {kind}. {_SUPPORTED}")
    unet, vae = (repo / "unet").json(), (repo / "vae").json()
    noise = (repo / "scheduler").json("scheduler_config.json")
    model = {
        name: {ours: config.get(*theirs) for ours, theirs in keys.items()}
        for name, config, keys in (
            ("unet", unet, UNET_KEYS),
            ("vae", vae, VAE_KEYS),
            ("noise", noise, NOISE_KEYS),
        )
    }
    if not all(isinstance(model[name]["widths"], list | tuple) for name in ("unet", "vae")):
        raise UserError(f"{source} has no list of block_out_channels. {_SUPPORTED}")
    stages, heads = len(model["unet"]["widths"]), np.ravel(model["unet"]["num_heads"]).tolist()
    model["unet"]["num_heads"] = heads[0]
    fixed = _UNET_FIXED | block_types(stages, stages - 1)
    fixed |= dict.fromkeys(("in_channels", "out_channels"), model["vae"]["channels"])
    if len(set(heads)) > 1:
        fixed["attention_head_dim"] = heads[0]
    noise.setdefault("beta_schedule", "linear")
    for config, wanted in (unet, fixed), (vae, _VAE_FIXED), (noise, _NOISE_FIXED):
        for key, value in wanted.items():
            if config.get(key, value) != value:
                raise UserError(f"{source} has {key}={config[key]!r}, not {value!r}. {_SUPPORTED}")
    for name in "unet", "vae":
        model[name]["widths"] = tuple(model[name]["widths"])
    sides = np.multiply(unet.get("sample_size") or 64, 2 ** (len(model["vae"]["widths"]) - 1))
    text = hf_towers.tower_keys("clip", "text", (repo / "text_encoder").json())
    return model | dict(text=text, image=dict(res=sides.tolist()))


def links(arrays: Mapping[str, Any], prefix: str = "") -> list[names.Link]:
    """Links the flat parameters of a U-Net, or of the VAE half whose names start with `prefix`."""
    found = []
    for name, x in arrays.items():
        module, _, leaf = name.rpartition("/")
        theirs = ("" if module.endswith("quant_conv") else prefix) + module.replace("/", ".")
        if leaf == "scale":
            found += names.norm(module, theirs)
        elif leaf == "kernel":
            pointwise = module.endswith(("proj_in", "proj_out", "conv_shortcut", "quant_conv"))
            link = (
                names.conv_out_first
                if x.ndim == 4
                else names.pointwise
                if pointwise
                else names.dense
            )
            found += link(module, theirs, f"{module}/bias" in arrays)
    return found


def load(model: ConfigDict, variables: Variables, source: Any) -> Variables:
    """Takes the teacher and the frozen networks from a pipeline, or from a run's EMA."""
    if not isinstance(source, str) or sources.kind(source) == "npz":
        raise UserError(f"model_init here is a diffusers pipeline or a workdir, not {source!r}.")
    like = {"teacher": variables.params} | variables.frozen
    if sources.kind(source) == "workdir":
        arrays = _read_run(model, source)
    else:
        _check_keys(model, describe(source), source)
        arrays = _read_pipeline(Repo(source), like)
    found = names.fill(like, arrays, source)
    params = student_params(found["teacher"], "full" if model.student == "none" else model.student)
    return Variables(params, {"ema": params}, {name: found[name] for name in variables.frozen})


def _check_keys(model: ConfigDict, theirs: Mapping[str, Any], source: str) -> None:
    """Shapes alone would not show other heads, groups, scales or noise."""

    def settings(model: Mapping[str, Any]) -> dict[str, Any]:
        sizes = tower_keys.sizes(ConfigDict({"text": {"variant": "", **model["text"]}}), "text")
        text = model["text"] | dict(zip(tower_keys.SIZE_KEYS, sizes, strict=True), variant="")
        return trees.flatten({k: model[k] for k in ("unet", "vae", "noise")} | {"text": text}, ".")

    ours = settings(plain(model))
    if wrong := {key: x for key, x in settings(theirs).items() if x != ours[key]}:
        raise UserError(
            f"{source} has other sizes than the config. configs/distill_sd14.py:teacher=PIPELINE "
            "takes a pipeline's own, or set:"
            + "".join(f"\n  model.{k}={x}" for k, x in wrong.items())
        )


def _read_run(model: ConfigDict, source: str) -> names.Arrays:
    from jaxmem.engine.checkpoint import read_variables  # Orbax takes seconds to import.

    config = read_config(locate(source))
    if config.trainer != "distill" or config.model.student not in ("none", "full"):
        raise UserError(f"{source} is no teacher. Train one with model.student=none.")
    _check_keys(model, plain(config.model), source)
    saved = read_variables(locate(source))[1]
    return trees.flatten(saved.frozen | {"teacher": saved.state["ema"]})


def _read_pipeline(repo: Repo, like: trees.Tree) -> names.Arrays:
    unet = names.read(links(trees.flatten(like["teacher"])), (repo / "unet").tensors(STEM))
    tensors = {_modern(name): x for name, x in (repo / "vae").tensors(STEM).items()}
    vae = names.read(vae_links(like["vae"]), tensors)
    return trees.flatten(
        dict(teacher=unet, vae=vae, text=hf_towers.read_clip_text(repo / "text_encoder")[1])
    )


def vae_links(vae: trees.Tree) -> Iterable[names.Link]:
    """Links both halves, under `encoder/` and `decoder/`."""
    for half, params in vae.items():
        yield from names.prefixed(f"{half}/", links(trees.flatten(params), f"{half}."))


def _modern(name: str) -> str:
    """The released VAE's attention has older names."""
    return re.sub(r"(?<=attentions\.0\.)\w+", lambda old: _OLD_ATTENTION.get(old[0], old[0]), name)
