"""SigLIP and CLIP: two towers, and a loss over all pairs of the global batch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import LOSS_LEVERS, Number, choice, limits
from jaxmem.data import Example, parse_pp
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
    negatives,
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
        "negatives": Number(0, high=limits.DEPTH),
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
overrides_from_data = negatives.check_data
translate_big_vision = ported.translate


def build(config: ConfigDict) -> Trainer:
    model = config.model
    sigmoid = config.loss.kind == "sigmoid"
    naflex.check(config)
    image_tower, text_tower = two_towers.towers(model, model_keys.compute(config))
    ids = duplicates.IDS if config.loss.duplicates == "ignore" else {}
    stored_image = parse_pp(config.input.pp).origin("image") or "image"
    identify = functools.partial(duplicates.identify, stored_image) if ids else None
    draw_negatives = negatives.Drawer(config) if config.loss.negatives else None
    extend = functools.partial(_extend, identify, draw_negatives)
    watch = duplicates.Watch()
    example = {
        "image": jax.ShapeDtypeStruct(model_keys.image_shape(model), jnp.uint8),
        "labels": jax.ShapeDtypeStruct((model.text.max_len,), jnp.int32),
        **ids,
        **negatives.entries(config),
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

    def embed_tokens(
        variables: Variables, tokens: jax.Array, keys: jax.Array | None, ctx: Context
    ) -> jax.Array:
        params = {"params": variables.params["txt"]}
        z = text_tower.apply(params, tokens, keys=keys, gather=ctx.gather)
        return l2_normalize(jnp.asarray(z))

    def embed_text(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        return embed_tokens(variables, batch["labels"], fold(ctx.keys, 1), ctx)

    def embed_all_texts(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        """Embeds the captions and any negatives in one pass, which `negatives.split` undoes."""
        if not config.loss.negatives:
            return embed_text(variables, batch, ctx)
        z = embed_tokens(variables, *negatives.with_captions(batch, ctx.keys), ctx)
        return z.reshape(len(batch["labels"]), -1, z.shape[-1])

    def forward(variables: Variables, batch: Batch, ctx: Context) -> tuple[jax.Array, jax.Array]:
        params = dict(variables.params)
        if turns.image_is_larger(model, image_tower, text_tower, 1 + config.loss.negatives):
            zimg, params["txt"] = turns.after(embed_image(variables, batch, ctx), params["txt"])
            ztxt = embed_all_texts(variables._replace(params=params), batch, ctx)
        else:
            ztxt, params["img"] = turns.after(embed_all_texts(variables, batch, ctx), params["img"])
            zimg = embed_image(variables._replace(params=params), batch, ctx)
        # In float16, the gradients of most negative pairs would round to zero.
        dtype = "float32" if config.dtype == "float16" else config.dtype
        return zimg.astype(dtype), ztxt.astype(dtype)

    def loss(
        variables: Variables, outputs: tuple[jax.Array, jax.Array], batch: Batch, ctx: Context
    ) -> Loss:
        scalars: dict[str, Any] = {"temperature": jnp.exp(variables.params["t"][0])}
        if sigmoid:
            scalars["bias"] = variables.params["b"][0]
        zimg, texts = outputs
        ztxt, hard = negatives.split(texts, batch)
        contrastive_loss = sigmoid_loss if sigmoid else softmax_loss
        value, stats = contrastive_loss(
            zimg,
            ztxt,
            **scalars,
            **hard,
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
        if config.loss.negatives:
            model_keys.check_tokens(model, {"labels": batch["negatives"]})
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
        extend_example=extend if identify or draw_negatives else None,
        check_batch=check_batch,
        predict={"image": embed_image, "text": embed_text},
    )


def _extend(
    identify: Callable[[Example, Example], Example] | None,
    draw_negatives: negatives.Drawer | None,
    stored: Example,
    example: Example,
    rng: np.random.Generator,
) -> Example:
    """Returns the entries that an example needs besides those of `input.pp`."""
    entries = identify(stored, example) if identify else {}
    if draw_negatives:
        entries |= draw_negatives(stored, example, rng)
    return entries
