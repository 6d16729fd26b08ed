"""A diffusion's noise schedule, and the DDIM sampler (arXiv 2010.02502)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The square root of β rises linearly: diffusers' `scaled_linear`."""

    steps: int
    beta_start: float
    beta_end: float

    def levels(self, timestep: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Returns the factors of the signal and the noise, shaped to multiply a batch of maps."""
        betas = np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.steps) ** 2
        kept = np.cumprod(1 - betas)
        signal, noise = (jnp.float32(np.sqrt(x))[timestep] for x in (kept, 1 - kept))
        return signal.reshape(-1, 1, 1, 1), noise.reshape(-1, 1, 1, 1)

    def add_noise(self, clean: jax.Array, noise: jax.Array, timestep: jax.Array) -> jax.Array:
        signal, spread = self.levels(timestep)
        return signal * clean + spread * noise

    def ddim(
        self,
        predict: Callable[[jax.Array, int | jax.Array], jax.Array],
        noise: jax.Array,
        count: jax.Array | int,
        clip: bool,
    ) -> jax.Array:
        """Denoises in `count` steps, spaced as in Stable Diffusion's DDIMScheduler.

        Args:
            predict: Gives the noise in a batch at a timestep.
            noise: Where to start.
            count: At most half of `steps`.
            clip: Whether the clean signal lies in [-1, 1], as pixels do.
        """
        stride = self.steps // count

        def step(done: int | jax.Array, x: jax.Array) -> jax.Array:
            timestep = (count - 1 - done) * stride + 1
            signal, spread = self.levels(timestep)
            guess = predict(x, timestep)
            clean = (x - spread * guess) / signal
            if clip:
                clean = clean.clip(-1, 1)
            return self.add_noise(clean, guess, jnp.maximum(timestep - stride, 0))

        return lax.fori_loop(0, count, step, noise)
