"""SigLIP and CLIP: two towers, and a loss over all pairs of the global batch."""

import functools
import math

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import LOSS_LEVERS, choice
from jaxmem.data import parse_pp
from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.models import STACKED, fold, l2_normalize
from jaxmem.trainer import Batch, Clock, Context, Loss, Mean, Trainer, Variables

from . import (
    bert,
    bias,
    duplicates,
    hf,
    hf_export,
    model_init,
    naflex,
    npz,
    open_clip_layout,
    ported,
    turns,
    two_towers,
)

# isort: split
from . import benchmark, retrieval, zeroshot  # noqa: F401  They register their evaluators.
from .peft_links import hf_links  # noqa: F401  It is a hook.

KEYS = {
    "model": two_towers.MODEL_KEYS,
    "model_load": model_init.LOAD_KEYS,
    "loss": {
        "kind": choice("sigmoid", "softmax"),
        "duplicates": choice("negative", "ignore"),
        **LOSS_LEVERS,
    },
}
MODEL_NAMES = ["proj.image_text.two_towers"]
DESCRIBERS = {
    "siglip": hf.describe,
    "siglip2": hf.describe,
    "clip": hf.describe,
    "npz": npz.describe,
    "open_clip": open_clip_layout.describe,
}

before_export_hf = bias.with_bias
before_export_open_clip = bert.refuse_export
export_hf = hf_export.write
export_open_clip = open_clip_layout.write
translate_big_vision = ported.translate


def build(config: ConfigDict) -> Trainer:
    model = config.model
    sigmoid = config.loss.kind == "sigmoid"
    naflex.check(config)
    image_tower, text_tower = two_towers.towers(model, model_keys.compute(config))
    ids = duplicates.IDS if config.loss.duplicates == "ignore" else {}
    stored_image = parse_pp(config.input.pp).origin("image") or "image"
    watch = duplicates.Watch()
    example = {
        "image": jax.ShapeDtypeStruct(model_keys.image_shape(model), jnp.uint8),
        "labels": jax.ShapeDtypeStruct((model.text.max_len,), jnp.int32),
        **ids,
    }

    def init(key: jax.Array) -> Variables:
        image_key, text_key = jax.random.split(key)
        image = jnp.zeros((1, *example["image"].shape))
        tokens = jnp.zeros((1, model.text.max_len), jnp.int32)
        params = {
            "img": image_tower.init(image_key, image)["params"],
            "txt": text_tower.init(text_key, tokens)["params"],
            "t": jnp.full(1, math.log(model.temperature_init), jnp.float32),
        }
        if sigmoid:
            params["b"] = jnp.full(1, model.bias_init, jnp.float32)
        return Variables(params, state={}, frozen={})

    def embed_image(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        params = {"params": variables.params["img"]}
        image = batch["image"].astype(config.dtype)
        z = image_tower.apply(params, image, keys=fold(ctx.keys, 0), gather=ctx.gather)
        return l2_normalize(jnp.asarray(z))

    def embed_text(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        params = {"params": variables.params["txt"]}
        z = text_tower.apply(params, batch["labels"], keys=fold(ctx.keys, 1), gather=ctx.gather)
        return l2_normalize(jnp.asarray(z))

    def forward(variables: Variables, batch: Batch, ctx: Context) -> tuple[jax.Array, jax.Array]:
        params = dict(variables.params)
        if turns.image_is_larger(model, image_tower, text_tower):
            zimg, params["txt"] = turns.after(embed_image(variables, batch, ctx), params["txt"])
            ztxt = embed_text(variables._replace(params=params), batch, ctx)
        else:
            ztxt, params["img"] = turns.after(embed_text(variables, batch, ctx), params["img"])
            zimg = embed_image(variables._replace(params=params), batch, ctx)
        # In float16, the gradients of most negative pairs would round to zero.
        dtype = "float32" if config.dtype == "float16" else config.dtype
        return zimg.astype(dtype), ztxt.astype(dtype)

    def loss(
        variables: Variables, outputs: tuple[jax.Array, jax.Array], batch: Batch, ctx: Context
    ) -> Loss:
        scalars = {"temperature": jnp.exp(variables.params["t"][0])}
        if sigmoid:
            scalars["bias"] = variables.params["b"][0]
        zimg, ztxt = outputs
        contrastive_loss = sigmoid_loss if sigmoid else softmax_loss
        value, stats = contrastive_loss(
            zimg,
            ztxt,
            **scalars,
            ids=tuple(batch[name] for name in ids),
            axis_name=ctx.axis_name,
            collective=config.loss.collective,
            backward=config.loss.backward,
            tile=config.loss.tile or None,
            with_stats=True,
        )
        return Loss(Mean(value), {name: Mean(x) for name, x in (scalars | stats).items()})

    def clamp_temperature(variables: Variables, clock: Clock) -> Variables:
        t = jnp.clip(variables.params["t"], 0, math.log(model.temperature_max))
        return variables._replace(params=variables.params | {"t": t})

    def check_batch(batch: Batch) -> None:
        model_keys.check_tokens(model, batch)
        bert.check_padding(model.text.form, config.input.pp)
        if not ids:
            watch(batch)

    return Trainer(
        example=example,
        init=init,
        forward=forward,
        loss=loss,
        couples_examples=True,
        stacked=STACKED,
        layered=STACKED,
        uses_run_stack=True,
        after_update=clamp_temperature if model.temperature_max else None,
        load_pretrained=functools.partial(model_init.load, config),
        heads=model_init.new_parameters(config),
        extend_example=functools.partial(duplicates.identify, stored_image) if ids else None,
        check_batch=check_batch,
        predict={"image": embed_image, "text": embed_text},
    )
