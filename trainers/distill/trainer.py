"""BK-SDM: a U-Net with blocks removed learns the noise, its teacher's output and its features."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import Lever, Number
from jaxmem.errors import UserError
from jaxmem.models import STACKED, Keys
from jaxmem.trainer import Batch, Clock, Context, Loss, Mean, Trainer, Variables

from . import pipeline_export, pipelines
from .diffusion import MODEL_KEYS, Diffusion
from .unet import UNITS, UNet, student_params

# isort: split
from . import evaluators  # noqa: F401  They register.

KEYS = {
    "model": MODEL_KEYS,
    "loss": {"denoising": Number(1.0), "output": Number(1.0), "feature": Number(1.0)},
    "memory": {"vae_chunk": Lever(Number(1, low=1), "images in one pass of the VAE")},
    "ema_decay": Number(0.9999, high=1),
}
MOMENTA = ["ema_decay"]
DESCRIBERS = {"diffusers": lambda source: {"model": pipelines.describe(source)}}

export_hf = pipeline_export.write


def _error(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns each example's mean squared error."""
    return jnp.square(a.astype(jnp.float32) - b.astype(jnp.float32)).mean(axis=(1, 2, 3))


def build(config: ConfigDict) -> Trainer:
    model = Diffusion(config.model, model_keys.compute(config), config.memory.vae_chunk)
    student = model.student
    has_teacher = config.model.student != "none"
    distils = has_teacher and bool(config.loss.output or config.loss.feature)
    if not (distils or config.loss.denoising):
        raise UserError("No term of the loss is left. Set loss.denoising above 0.")

    def init(key: jax.Array) -> Variables:
        frozen = model.init(key)
        teacher = frozen["teacher"] if has_teacher else frozen.pop("teacher")
        params = student_params(teacher, student.size, model.teacher.size)
        frozen = jax.tree.map(lambda x: x.astype(config.dtype), frozen)
        return Variables(params, {"ema": params}, frozen)

    def bind(unet: UNet, params: trees.Tree, ctx: Context) -> Callable[..., Any]:
        return functools.partial(unet.apply, {"params": params}, gather=ctx.gather)

    def errors(
        params: trees.Tree,
        frozen: trees.Tree,
        batch: Batch,
        keys: Keys,
        ctx: Context,
        compare: bool,
    ) -> dict[str, jax.Array]:
        """Returns each term of the loss for each example. `compare` adds the teacher's two."""
        noisy, timestep, noise = model.corrupt(frozen, batch["image"], keys)
        inputs = noisy, timestep, model.embed(frozen, batch["labels"], ctx.gather)
        guess, features = bind(student, params, ctx)(*inputs)
        terms = {"denoising": _error(guess, noise)}
        if compare:
            taught, wanted = bind(model.teacher, frozen["teacher"], ctx)(*inputs)
            terms["output"] = _error(guess, taught)
            by_map = [_error(features[name], wanted[name]) for name in student.matched]
            terms["feature"] = jnp.stack(by_map).sum(axis=0)
        return terms

    def forward(variables: Variables, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
        return errors(variables.params, variables.frozen, batch, ctx.keys, ctx, distils)

    def loss(variables: Variables, terms: dict[str, jax.Array], batch: Batch, ctx: Context) -> Loss:
        count = len(batch["image"])
        total = jnp.stack([config.loss[name] * term for name, term in terms.items()]).sum()
        metrics = {f"loss/{name}": Mean(term.sum(), count) for name, term in terms.items()}
        return Loss(Mean(total, count), metrics)

    def update_ema(variables: Variables, clock: Clock) -> Variables:
        rate = jnp.maximum(1 - config.ema_decay, 9 / (clock.step + 10))
        rate = jnp.where(clock.step, rate, 1)  # The first step copies the weights.
        ema = optax.incremental_update(variables.params, variables.state["ema"], rate)
        return variables._replace(state={"ema": ema})

    def ema_errors(variables: Variables, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
        keys = jax.vmap(jax.random.key)(batch["seed"])
        return errors(variables.state["ema"], variables.frozen, batch, keys, ctx, has_teacher)

    def samples(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        """Returns each prompt's pictures from the same noise: the teacher's, then the EMA's."""
        frozen = variables.frozen
        noise = model.noise(jax.vmap(jax.random.key)(batch["seed"]))
        texts = model.embed(frozen, jnp.concatenate([batch["empty"], batch["labels"]]), ctx.gather)
        unets = [bind(model.teacher, frozen["teacher"], ctx)] if has_teacher else []
        unets.append(bind(student, variables.state["ema"], ctx))
        guidance = batch["guidance"][0]
        steps = batch["steps"][0]
        latents = [model.sample(unet, noise, texts, guidance, steps) for unet in unets]
        pictures = model.decode(frozen, jnp.stack(latents, axis=1).reshape(-1, *model.latent_shape))
        return pictures.reshape(len(noise), len(unets), *pictures.shape[1:])

    return Trainer(
        example={
            "image": jax.ShapeDtypeStruct((*model.resolution, 3), jnp.uint8),
            "labels": jax.ShapeDtypeStruct((config.model.text.max_len,), jnp.int32),
        },
        init=init,
        forward=forward,
        loss=loss,
        stacked=STACKED,
        layered=f"{STACKED}|(?!vae/){UNITS}",
        after_update=update_ema,
        load_pretrained=functools.partial(pipelines.load, config.model),
        without_init="the teacher is random" if has_teacher else "",
        check_batch=functools.partial(model_keys.check_tokens, config.model),
        predict={"errors": ema_errors, "samples": samples},
    )
