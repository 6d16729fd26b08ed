"""Writes a distilled model as a folder that diffusers loads."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.models import Compute
from jaxmem.trainer import Variables
from jaxmem.weights import (
    Repo,
    hf_towers,
    inference_pp,
    names,
    write_json,
    write_tensors,
    write_tokenizer,
)

from . import pipelines
from .diffusion import Diffusion
from .links import links, vae_links


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the EMA student in float32, with the text encoder, tokenizer, scheduler and VAE."""
    model = plain(config.model)
    networks = Diffusion(config.model, Compute())
    unet = networks.student
    height, width, channels = networks.latent_shape

    sizes = zip(model_keys.SIZE_KEYS, model_keys.sizes(config.model, "text"), strict=True)
    text = model["text"] | dict(sizes)
    (folder / "tokenizer").mkdir()
    pp = inference_pp(plain(config))
    settings = write_tokenizer(pp, folder / "tokenizer")
    settings |= hf_towers.tower_config(text, hf_towers.TEXT_KEYS, clip=True)
    settings |= dict(model_type="clip_text_model", architectures=["CLIPTextModel"])
    text_links = hf_towers.text_links(text, "", "text_model.")
    _write_network(folder / "text_encoder", settings, "model", text_links, variables.frozen["text"])

    settings = _theirs(model["unet"] | dict(widths=unet.stages), pipelines.UNET_KEYS)
    settings |= pipelines.blocks(unet) | dict(
        _class_name="UNet2DConditionModel",
        cross_attention_dim=text["width"],
        in_channels=channels,
        out_channels=channels,
        sample_size=height if height == width else [height, width],
    )
    ema = variables.state["ema"]
    _write_network(folder / "unet", settings, pipelines.STEM, links(trees.flatten(ema)), ema)

    (folder / "scheduler").mkdir()
    settings = _theirs(model["noise"], pipelines.NOISE_KEYS) | dict(
        _class_name="DDIMScheduler",
        beta_schedule="scaled_linear",
        clip_sample=not networks.has_vae,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    write_json(folder / "scheduler" / "scheduler_config.json", settings)

    if not networks.has_vae:
        logging.getLogger(__name__).warning(
            "A model without a VAE makes no StableDiffusionPipeline. Load its parts by subfolder."
        )
        return
    stages = len(model["vae"]["widths"])
    vae = variables.frozen["vae"]
    settings = _theirs(model["vae"], pipelines.VAE_KEYS) | dict(
        _class_name="AutoencoderKL",
        down_block_types=["DownEncoderBlock2D"] * stages,
        up_block_types=["UpDecoderBlock2D"] * stages,
        sample_size=max(networks.resolution),
    )
    _write_network(folder / "vae", settings, pipelines.STEM, vae_links(vae), vae)
    tokenizer = Repo(str(folder / "tokenizer")).json("tokenizer_config.json")["tokenizer_class"]
    index = dict(
        _class_name="StableDiffusionPipeline",
        feature_extractor=[None, None],
        requires_safety_checker=False,
        safety_checker=[None, None],
        scheduler=["diffusers", "DDIMScheduler"],
        text_encoder=["transformers", "CLIPTextModel"],
        tokenizer=["transformers", tokenizer],
        unet=["diffusers", "UNet2DConditionModel"],
        vae=["diffusers", "AutoencoderKL"],
    )
    write_json(folder / "model_index.json", index)


def _write_network(
    folder: Path,
    settings: dict[str, Any],
    stem: str,
    linked: Iterable[names.Link],
    params: trees.Tree,
) -> None:
    folder.mkdir()
    write_json(folder / "config.json", settings)
    arrays = {name: np.asarray(x, np.float32) for name, x in trees.flatten(params).items()}
    write_tensors(folder / f"{stem}.safetensors", names.write(linked, arrays))


def _theirs(values: Mapping[str, Any], keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {theirs: values[ours] for ours, (theirs, _) in keys.items()}
