"""I-JEPA: from a context block, predict what an EMA encoder sees in the target blocks."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, limits, size
from jaxmem.errors import UserError
from jaxmem.models import STACKED, Transformer
from jaxmem.trainer import Batch, Clock, Context, Loss, Mean, Sum, Trainer, Variables

from . import hf
from .block_masks import BlockMasks
from .models import INITS, PatchEncoder, Predictor, sincos_positions

KEYS = {
    "model": {
        "image": model_keys.IMAGE_KEYS | {"epsilon": Number(1e-6)},
        "predictor": {
            "width": Number(384, low=4, high=limits.WIDTH),
            "depth": size(12, limits.DEPTH),
            "num_heads": Number(0),
        },
    },
    "mask": {
        "enc_mask_scale": (0.85, 1.0),
        "pred_mask_scale": (0.15, 0.2),
        "aspect_ratio": (0.75, 1.5),
        "num_pred_masks": size(4, 100),
        "min_keep": Number(10),
        "group_size": size(128, limits.WIDTH),
        "reach_edges": False,
    },
    "ema_momentum": (0.996, 1.0),
}
MOMENTA = ["ema_momentum"]
DESCRIBERS = {"ijepa": hf.describe}

export_hf = hf.write


def _transformers(config: ConfigDict) -> tuple[Transformer, Transformer]:
    """Returns the blocks of the encoder and of the predictor."""
    width, depth, mlp_dim, heads = model_keys.sizes(config.model, "image")
    predictor = config.model.predictor
    predictor_heads = predictor.num_heads or heads
    model_keys.check_heads("predictor", predictor.width, predictor_heads)
    if width % 4 or predictor.width % 4:
        raise UserError("The widths in model must be multiples of 4, for the position embeddings.")
    make = functools.partial(
        Transformer,
        activation="gelu",
        epsilon=config.model.image.epsilon,
        inits=INITS,
        compute=model_keys.compute(config),
    )
    return (
        make(width, depth, mlp_dim, heads),
        make(predictor.width, predictor.depth, 4 * predictor.width, predictor_heads),
    )


def build(config: ConfigDict) -> Trainer:
    grid = model_keys.grid(config.model)
    momentum = config.ema_momentum
    if len(momentum) != 2 or not all(isinstance(m, int | float) and 0 <= m <= 1 for m in momentum):
        raise UserError(f"ema_momentum must be (first, last), each from 0 to 1, not {momentum}.")
    masks = BlockMasks(grid, **config.mask)
    encoder_spec, predictor_spec = _transformers(config)
    encoder = PatchEncoder(encoder_spec, model_keys.patch_size(config.model))
    predictor = Predictor(predictor_spec, masks.caps.packed)
    example = {
        "image": jax.ShapeDtypeStruct((*model_keys.resolution(config.model), 3), jnp.uint8),
        "context": jax.ShapeDtypeStruct((masks.caps.context,), jnp.int32),
        "targets": jax.ShapeDtypeStruct((masks.num_pred_masks, masks.caps.target), jnp.int32),
        "overflow": jax.ShapeDtypeStruct((), jnp.int32),
    }

    def init(key: jax.Array) -> Variables:
        one = {name: jnp.zeros((1, *x.shape), x.dtype) for name, x in example.items()}
        frozen = {
            "encoder_positions": jnp.asarray(sincos_positions(grid, encoder_spec.width)),
            "predictor_positions": jnp.asarray(sincos_positions(grid, predictor_spec.width)),
        }
        keys = jax.random.split(key)
        image = one["image"].astype(jnp.float32)
        z, encoder_variables = encoder.init_with_output(
            keys[0], image, frozen["encoder_positions"], one["context"]
        )
        predictor_variables = predictor.init(
            keys[1], z, frozen["predictor_positions"], one["context"], one["targets"]
        )
        params = {
            "encoder": encoder_variables["params"],
            "predictor": predictor_variables["params"],
        }
        state = {"encoder": params["encoder"], "overflows": jnp.zeros(())}
        return Variables(params, state, frozen)

    def encode(
        variables: Variables, batch: Batch, ctx: Context, context: jax.Array | None = None
    ) -> jax.Array:
        """Runs the trained encoder on the context, or the EMA encoder on the whole image."""
        params = variables.state["encoder"] if context is None else variables.params["encoder"]
        image = batch["image"].astype(config.dtype)
        positions = variables.frozen["encoder_positions"]
        z = encoder.apply({"params": params}, image, positions, context, gather=ctx.gather)
        return jnp.asarray(z)

    def forward(variables: Variables, batch: Batch, ctx: Context) -> tuple[jax.Array, jax.Array]:
        """Returns the predicted target blocks, and what the EMA encoder sees in every patch."""
        seen = encode(variables, batch, ctx).astype(jnp.float32)
        predicted = predictor.apply(
            {"params": variables.params["predictor"]},
            encode(variables, batch, ctx, batch["context"]),
            variables.frozen["predictor_positions"],
            batch["context"],
            batch["targets"],
            gather=ctx.gather,
        )
        return jnp.asarray(predicted), jax.nn.standardize(seen, epsilon=1e-5)

    def loss(
        variables: Variables, outputs: tuple[jax.Array, jax.Array], batch: Batch, ctx: Context
    ) -> Loss:
        predicted, seen = outputs
        targets = batch["targets"]
        wanted = jax.vmap(lambda patches, places: patches[places])(seen, targets)
        errors = optax.huber_loss(predicted.astype(jnp.float32), wanted).mean(axis=-1)
        valid = targets >= 0
        pooled = seen.mean(axis=1)
        n = len(targets)
        new_overflows = config.input.batch_size * batch["overflow"].mean()
        overflows = variables.state["overflows"] + new_overflows
        metrics = {
            "mask/context_length": Mean((batch["context"] >= 0).sum(), n),
            "mask/target_length": Mean(valid.sum(), n * masks.num_pred_masks),
            "mask/overflows": Mean(overflows),
            "pooled": Mean(pooled.sum(axis=0), n),
            "pooled_squared": Mean((pooled**2).sum(axis=0), n),
        }
        value = Mean(jnp.where(valid, errors, 0).sum(), valid.sum())
        return Loss(value, metrics, state={"overflows": Sum(batch["overflow"].sum())})

    def with_spread(means: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Adds how much the targets differ between images, which a collapse takes to zero."""
        rest = dict(means)
        variance = rest.pop("pooled_squared") - rest.pop("pooled") ** 2
        return rest | {"feature_spread": jnp.sqrt(jnp.maximum(variance.mean(), 0))}

    def update_target(variables: Variables, clock: Clock) -> Variables:
        first, last = momentum
        rate = (1 - first) + clock.progress * (first - last)
        ema = optax.incremental_update(
            variables.params["encoder"], variables.state["encoder"], rate
        )
        return variables._replace(state=variables.state | {"encoder": ema})

    def pooled_features(variables: Variables, batch: Batch, ctx: Context) -> jax.Array:
        return encode(variables, batch, ctx).mean(axis=1, dtype=jnp.float32)

    return Trainer(
        example=example,
        init=init,
        forward=forward,
        loss=loss,
        stacked=STACKED,
        layered=STACKED,
        uses_run_stack=True,
        heads="predictor/.*",
        after_update=update_target,
        finish_metrics=with_spread,
        load_pretrained=functools.partial(hf.load, config.model),
        extend_batch=masks.sample,
        predict={"image": pooled_features},
    )
