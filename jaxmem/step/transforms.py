"""The Optax transforms that `optax_name` may name, big_vision's own among them."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmem.config.keys import Number
from jaxmem.config.values import checked
from jaxmem.errors import UserError, unknown

_UNSUITED = r".*(learning_rate|schedule|linesearch|polyak|lbfgs)"


def _adafactor(
    min_dim_size_to_factor: int = 32,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    beta2_cap: float = 0.999,
    clipping_threshold: float | None = None,
    momentum: float | None = 0.9,
    dtype_momentum: str = "bfloat16",
    eps: float = 1e-30,
) -> optax.GradientTransformation:
    def beta2(step: jax.Array, exponent: float) -> jax.Array:
        return jnp.minimum(1 - (jnp.float32(step) + 1) ** -exponent, beta2_cap)

    stages = [
        optax.scale_by_factored_rms(
            True, decay_rate, decay_offset, min_dim_size_to_factor, eps, decay_rate_fn=beta2
        )
    ]
    if clipping_threshold:
        stages.append(optax.clip_by_block_rms(clipping_threshold))
    if momentum:
        stages.append(optax.ema(momentum, debias=False, accumulator_dtype=dtype_momentum))
    return optax.chain(*stages)


def _momentum_hp(
    momentum: float = 0.9, dtype: str = "bfloat16", nesterov: bool = False
) -> optax.GradientTransformation:
    return optax.trace(momentum, nesterov, dtype)


def make(name: str, options: Mapping[str, Any]) -> optax.GradientTransformation:
    """Returns the transform of that name. It has no learning rate, which `Optimizer` applies."""
    makers: dict[str, Callable[..., optax.GradientTransformation]] = {
        "big_vision.scale_by_adafactor": _adafactor,
        "big_vision.momentum_hp": _momentum_hp,
        "big_vision.sgd": optax.identity,
        "identity": optax.identity,
        "trace": optax.trace,
    }
    for key in dir(optax):
        if key.startswith("scale_by_") and not re.fullmatch(_UNSUITED, key):
            makers[key] = getattr(optax, key)
    if name in ("adam", "adamw"):
        raise UserError(
            f"optax_name={name!r} brings its own learning rate. Use 'scale_by_adam', "
            "with wd_mode='adamw' for AdamW's decay."
        )
    if name not in makers:
        raise unknown("value of optax_name", name, makers)
    accepted = inspect.signature(makers[name]).parameters
    for key, value in options.items():
        if key not in accepted:
            raise unknown(f"key of optax for {name}:", key, accepted)
        if key in ("b1", "b2"):
            checked(f"optax.{key}", value, Number(0.9, high=1))
    try:
        transform = makers[name](**options)
        # Optax looks at most of its options only when it is traced.
        jax.eval_shape(
            lambda x: transform.update(x, transform.init(x), x),
            jax.ShapeDtypeStruct((2, 2), jnp.float32),
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"optax={dict(options)} does not suit {name}: {error}") from error
    return transform
