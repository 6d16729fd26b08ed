"""SigLIP and CLIP: two towers, and a loss over all pairs of the global batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import LOSS_LEVERS, Number, choice, limits
from jaxmem.data import Example, Source, parse_pp
from jaxmem.losses import distillation_loss, sigmoid_loss, softmax_loss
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
    teaching,
    turns,
    two_towers,
)

# isort: split
from . import benchmark, retrieval, zeroshot  # noqa: F401  They register their evaluators.
from .peft_links import hf_links  # noqa: F401  It is a hook.

KEYS = {
    "model": two_towers.MODEL_KEYS,
    "model_load": model_init.LOAD_KEYS,
    "teacher": None,
    "teacher_config": None,  # A run records it.
    "loss": {
        "kind": choice("sigmoid", "softmax"),
        "duplicates": choice("negative", "ignore"),
        "negatives": Number(0, high=limits.DEPTH),
        "distill": Number(1.0),
        "teacher_temperature": Number(0.0),  # 0 keeps its own.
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
export_hf = hf_export.write
export_open_clip = open_clip_layout.write
translate_big_vision = ported.translate

Extend = Callable[..., Example]
Embeddings = tuple[jax.Array, ...]
"""Those of the images and of the texts, and then any teacher's."""


def before_export_open_clip(config: ConfigDict, variables: Variables, logged: Any) -> Variables:
    bert.refuse_export(config)
    return bias.restored(config, variables, logged)


def overrides_from_data(config: ConfigDict, source: Source | None) -> dict[str, Any]:
    negatives.check_data(config, source)
    return {"teacher_config": teaching.recorded(config)}


def build(config: ConfigDict) -> Trainer:
    model = config.model
    sigmoid = config.loss.kind == "sigmoid"
    naflex.check(config)
    image_tower, text_tower = two_towers.towers(model, model_keys.compute(config))
    teacher = teaching.Teacher(config) if config.teacher else None
    ids = duplicates.IDS if config.loss.duplicates == "ignore" else {}
    watch = duplicates.Watch()
    example = {
        "image": jax.ShapeDtypeStruct(model_keys.image_shape(model), jnp.uint8),
        "labels": jax.ShapeDtypeStruct((model.text.max_len,), jnp.int32),
        **ids,
        **negatives.entries(config),
        **(teacher.entries if teacher else {}),
    }

    def init(key: jax.Array) -> Variables:
        params = two_towers.init(model, image_tower, text_tower, key)
        if sigmoid:
            params["b"] = jnp.full(1, model.bias_init, jnp.float32)
        return Variables(params, state={}, frozen={"teacher": teacher.init()} if teacher else {})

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

    def forward(variables: Variables, batch: Batch, ctx: Context) -> Embeddings:
        taught = teacher.embed(variables.frozen["teacher"], batch, ctx) if teacher else ()
        params = dict(variables.params)
        if turns.image_is_larger(model, image_tower, text_tower, 1 + config.loss.negatives):
            zimg, params["txt"] = turns.after(embed_image(variables, batch, ctx), params["txt"])
            ztxt = embed_all_texts(variables._replace(params=params), batch, ctx)
        else:
            ztxt, params["img"] = turns.after(embed_all_texts(variables, batch, ctx), params["img"])
            zimg = embed_image(variables._replace(params=params), batch, ctx)
        # In float16, the gradients of most negative pairs would round to zero.
        dtype = "float32" if config.dtype == "float16" else config.dtype
        return tuple(z.astype(dtype) for z in (zimg, ztxt, *taught))

    def levers(ctx: Context) -> dict[str, Any]:
        chosen = dict(collective=config.loss.collective, backward=config.loss.backward)
        return dict(chosen, tile=config.loss.tile or None, axis_name=ctx.axis_name)

    def loss(variables: Variables, outputs: Embeddings, batch: Batch, ctx: Context) -> Loss:
        scalars: dict[str, Any] = {"temperature": jnp.exp(variables.params["t"][0])}
        if sigmoid:
            scalars["bias"] = variables.params["b"][0]
        zimg, texts = outputs
        ztxt, hard = negatives.split(texts, batch)
        contrastive_loss = sigmoid_loss if sigmoid else softmax_loss
        own_ids = tuple(batch[name] for name in ids)
        value, stats = contrastive_loss(
            zimg, ztxt, **scalars, **hard, **levers(ctx), ids=own_ids, with_stats=True
        )
        return Loss(Mean(value), {name: Mean(x) for name, x in (scalars | stats).items()})

    def taught_loss(variables: Variables, outputs: Embeddings, batch: Batch, ctx: Context) -> Loss:
        zimg, texts, *taught = outputs
        own = loss(variables, (zimg, texts), batch, ctx)
        ztxt, _ = negatives.split(texts, batch)
        student = zimg, ztxt, jnp.exp(variables.params["t"][0])
        its_own = jnp.exp(variables.frozen["teacher"]["t"][0])
        target = *taught, config.loss.teacher_temperature or its_own
        term = distillation_loss(*student, *target, **levers(ctx))
        terms = {"loss/contrastive": own.value, "loss/distillation": Mean(term)}
        return Loss(Mean(own.value.total + config.loss.distill * term), {**own.metrics, **terms})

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
        loss=taught_loss if teacher else loss,
        couples_examples=True,
        stacked=STACKED,
        layered=STACKED,
        uses_run_stack=True,
        after_update=clamp_temperature if model.temperature_max else None,
        load_pretrained=functools.partial(model_init.load, config),
        load_teacher=teacher.load if teacher else None,
        heads=model_init.new_parameters(config),
        extend_example=_extender(config, teacher),
        check_batch=check_batch,
        predict={"image": embed_image, "text": embed_text},
    )


def _extender(config: ConfigDict, teacher: teaching.Teacher | None) -> Extend | None:
    """Returns what makes the entries that an example needs besides those of `input.pp`."""
    parts: list[Extend] = []
    if config.loss.duplicates == "ignore":
        stored_image = parse_pp(config.input.pp).origin("image") or "image"
        parts.append(functools.partial(duplicates.identify, stored_image))
    if config.loss.negatives:
        parts.append(negatives.Drawer(config))
    if teacher:
        parts.append(teacher.prepare)
    return functools.partial(_extend, parts) if parts else None


def _extend(
    parts: Sequence[Extend],
    stored: Example,
    example: Example,
    rng: np.random.Generator | None = None,
) -> Example:
    return {name: x for part in parts for name, x in part(stored, example, rng).items()}
