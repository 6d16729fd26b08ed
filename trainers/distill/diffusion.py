"""The `model` keys of a text-to-image diffusion model, and the networks that they describe."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import Number, checked, choice, limits, size
from jaxmem.errors import UserError
from jaxmem.models import (
    ACTIVATIONS,
    Compute,
    Gather,
    Keys,
    TextTower,
    Transformer,
    fold,
    init_at_once,
)

from .noise import Schedule
from .unet import SIZES, UNet
from .vae import VaeDecoder, VaeEncoder

MODEL_KEYS = {  # The defaults are Stable Diffusion 1's.
    "student": choice(*SIZES[1:], "full", "none"),
    "teacher": choice(*SIZES),
    "image": {"res": None},
    "unet": {
        "widths": (320, 640, 1280, 1280),
        "num_heads": size(8, limits.WIDTH),
        "groups": size(32, limits.WIDTH),
    },
    "vae": {
        "widths": (128, 256, 512, 512),
        "units": size(2, limits.DEPTH),
        "groups": size(32, limits.WIDTH),
        "channels": size(4, limits.WIDTH),
        "scale": Number(0.18215, low=1e-6),
    },
    "text": {
        "variant": "B",
        **model_keys.SIZE_KEYS,
        "activation": choice("quick_gelu", *(x for x in ACTIVATIONS if x != "quick_gelu")),
        "vocab_size": size(49_408, limits.VOCABULARY),
        "max_len": size(77, limits.WIDTH),
    },
    "noise": {
        "steps": Number(1000, low=2, high=limits.WIDTH),
        "beta_start": Number(0.00085, low=1e-9, high=1),
        "beta_end": Number(0.012, low=1e-9, high=1),
    },
}


def student_size(model: ConfigDict) -> str:
    """Returns the size of the U-Net that is trained, which lacks whatever its teacher lacks."""
    return max(model.teacher, model.student.replace("none", "full"), key=SIZES.index)


class Diffusion:
    """The teacher, the U-Net that is trained, and the frozen networks around them.

    Without `model.vae.widths` there is no autoencoder, and the latents are the pixels.

    Attributes:
        latent_shape: The height, width and channels of one example's latent.
    """

    def __init__(self, model: ConfigDict, compute: Compute, vae_chunk: int = 1) -> None:
        unet, vae, text = model.unet, model.vae, model.text
        widths = _widths(model, "unet")
        vae_widths = _widths(model, "vae")
        if len(widths) < 2 or widths[0] % 2:
            raise UserError(
                f"model.unet.widths needs two stages or more, the first even: {widths}."
            )
        if student_size(model) == "tiny" and widths[-1] != widths[-2]:
            raise UserError(
                f"The tiny student needs the last two model.unet.widths equal: {widths}."
            )
        for width in widths:
            model_keys.check_heads("unet", width, unet.num_heads)
        self.teacher = UNet(widths, unet.num_heads, unet.groups, compute, model.teacher)
        self.student = self.teacher.clone(size=student_size(model))
        self.schedule = Schedule(**model.noise)
        spec = Transformer(
            *model_keys.sizes(model, "text"),
            activation=text.activation,
            epsilon=model_keys.EPSILON["clip"],
            compute=compute,
        )
        self.text = TextTower(spec, text.vocab_size, pool_type="none", clip=True)
        self.encoder = VaeEncoder(vae_widths, vae.units, vae.groups, vae.channels, compute)
        self.decoder = VaeDecoder(vae_widths, vae.units, vae.groups, vae.channels, compute)
        self.has_vae = bool(vae_widths)
        self._scale = vae.scale
        self._chunk = vae_chunk
        self._tokens = text.max_len
        self._dtype = compute.dtype

        self.resolution = model_keys.resolution(model, 512)
        shrink = 2 ** max(len(vae_widths) - 1, 0)
        unit = shrink * 2 ** (len(widths) - 1)
        if any(side % unit for side in self.resolution):
            raise UserError(
                f"This U-Net takes sides that are multiples of {unit}, not "
                f"model.image.res={model.image.res}. "
                f"Use {max(1, round(self.resolution[0] / unit)) * unit}."
            )
        height, width = (side // shrink for side in self.resolution)
        self.latent_shape = height, width, vae.channels if self.has_vae else 3

    def init(self, key: jax.Array) -> trees.Tree:
        """Returns random float32 parameters of `teacher`, `text` and `vae`."""
        keys = jax.random.split(key, 4)
        latent = jnp.zeros((1, *self.latent_shape))
        tokens = jnp.zeros((1, self._tokens), int)
        text, text_variables = self.text.init_with_output(keys[0], tokens)

        def start(module: nn.Module, key: jax.Array, *inputs: jax.Array) -> trees.Tree:
            return init_at_once(module, key, *inputs, variance=1 / 3, out_first=True)["params"]

        teacher = start(self.teacher, keys[1], latent, jnp.zeros(1, int), text)
        params = {"text": text_variables["params"], "teacher": teacher}
        if self.has_vae:
            params["vae"] = {
                "encoder": start(self.encoder, keys[2], jnp.zeros((1, *self.resolution, 3))),
                "decoder": start(self.decoder, keys[3], latent),
            }
        return params

    def embed(self, frozen: trees.Tree, tokens: jax.Array, gather: Gather) -> jax.Array:
        """Returns the text encoder's last hidden states."""
        return jnp.asarray(self.text.apply({"params": frozen["text"]}, tokens, gather=gather))

    def encode(self, frozen: trees.Tree, image: jax.Array, keys: Keys) -> jax.Array:
        """Draws a float32 latent for each image."""
        if not self.has_vae:
            return image.astype(jnp.float32)
        mean, spread = self._in_chunks(self.encoder, frozen["vae"]["encoder"], image)
        return (mean + spread * self.noise(keys)) * self._scale

    def decode(self, frozen: trees.Tree, latent: jax.Array) -> jax.Array:
        """Returns uint8 images."""
        if self.has_vae:
            latent = self._in_chunks(self.decoder, frozen["vae"]["decoder"], latent / self._scale)
        return (127.5 * (latent.astype(jnp.float32).clip(-1, 1) + 1)).round().astype(jnp.uint8)

    def _in_chunks(self, half: nn.Module, params: trees.Tree, x: jax.Array) -> Any:
        """Applies a half of the VAE to a few images at a time: its maps are the largest of all."""
        count = max(n for n in range(1, min(self._chunk, len(x)) + 1) if not len(x) % n)
        chunks = x.astype(self._dtype).reshape(-1, count, *x.shape[1:])
        results = lax.map(functools.partial(half.apply, {"params": params}), chunks)
        return jax.tree.map(lambda y: y.reshape(len(x), *y.shape[2:]), results)

    def noise(self, keys: Keys) -> jax.Array:
        """Returns standard normal noise, in the shape of a latent, for each example."""
        return jax.vmap(lambda key: jax.random.normal(key, self.latent_shape))(keys)

    def corrupt(
        self, frozen: trees.Tree, image: jax.Array, keys: Keys
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns noisy latents, their timesteps, and the noise."""
        draw = jax.vmap(lambda key: jax.random.randint(key, (), 0, self.schedule.steps))
        timestep = draw(fold(keys, 0))
        noise = self.noise(fold(keys, 1))
        clean = self.encode(frozen, image, fold(keys, 2))
        return self.schedule.add_noise(clean, noise, timestep), timestep, noise

    def sample(
        self,
        denoise: Callable[..., Any],
        noise: jax.Array,
        texts: jax.Array,
        guidance: jax.Array,
        steps: jax.Array,
    ) -> jax.Array:
        """Returns latents by DDIM. `texts` has the empty caption's rows, then the prompts'."""

        def guided(x: jax.Array, timestep: int | jax.Array) -> jax.Array:
            both, _ = denoise(jnp.concatenate([x, x]), jnp.full(2 * len(x), timestep), texts)
            free, prompted = jnp.split(both.astype(jnp.float32), 2)
            return free + guidance * (prompted - free)

        return self.schedule.ddim(guided, noise, steps, clip=not self.has_vae)


def _widths(model: ConfigDict, name: str) -> tuple[int, ...]:
    key = f"model.{name}.widths"
    widths = tuple(checked(key, x, size(1, limits.WIDTH)) for x in model[name].widths)
    if any(width % model[name].groups for width in widths):
        raise UserError(f"model.{name}.groups={model[name].groups} must divide each of {widths}.")
    return widths
