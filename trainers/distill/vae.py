"""Stable Diffusion's autoencoder. It is only ever run forwards, so it has no remat."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmem.models import Compute

from . import blocks as blocks


class _Half(nn.Module):
    """What the encoder and the decoder share.

    Attributes:
        widths: Those of the encoder's stages. Each but the last halves the image.
        units: Residual blocks in an encoder stage. A decoder stage has one more.
        groups: Of each GroupNorm.
        channels: Of the latent.
    """

    widths: tuple[int, ...]
    units: int
    groups: int
    channels: int
    compute: Compute

    def _residual(self, name: str, width: int, x: jax.Array) -> jax.Array:
        return blocks.Residual(width, self.groups, 1e-6, self.compute, name=name)(x)

    def _middle(self, x: jax.Array) -> jax.Array:
        x = self._residual("mid_block.resnets.0", x.shape[-1], x)
        name = "mid_block.attentions.0."
        y = blocks.GroupNorm(self.groups, 1e-6, silu=False, name=f"{name}group_norm")(x)
        x += blocks.attention(y, y, 1, self.compute, name, bias=True)
        return self._residual("mid_block.resnets.1", x.shape[-1], x)

    def _output(self, width: int, x: jax.Array) -> jax.Array:
        x = blocks.GroupNorm(self.groups, 1e-6, name="conv_norm_out")(x)
        return blocks.Conv(width, self.compute, name="conv_out")(x)


class VaeEncoder(_Half):
    """Returns the mean and the standard deviation of an image's latent, in float32."""

    @nn.compact
    def __call__(self, image: Float[Array, "batch height across 3"]) -> tuple[jax.Array, jax.Array]:
        x = blocks.Conv(self.widths[0], self.compute, name="conv_in")(image)
        for level, width in enumerate(self.widths):
            for i in range(self.units):
                x = self._residual(f"down_blocks.{level}.resnets.{i}", width, x)
            if level < len(self.widths) - 1:
                name = f"down_blocks.{level}.downsamplers.0.conv"
                x = blocks.Conv(width, self.compute, name=name, stride=2, pad=(0, 1))(x)
        x = self._output(2 * self.channels, self._middle(x))
        x = blocks.dense(2 * self.channels, self.compute, "quant_conv")(x)
        mean, log_variance = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return mean, jnp.exp(log_variance.clip(-30, 20) / 2)


class VaeDecoder(_Half):
    """Returns a latent's image, with values from about -1 to 1."""

    @nn.compact
    def __call__(self, latent: Float[Array, "batch height across channels"]) -> jax.Array:
        x = blocks.dense(self.channels, self.compute, "post_quant_conv")(latent)
        x = self._middle(blocks.Conv(self.widths[-1], self.compute, name="conv_in")(x))
        for level, width in enumerate(self.widths[::-1]):
            for i in range(self.units + 1):
                x = self._residual(f"up_blocks.{level}.resnets.{i}", width, x)
            if level < len(self.widths) - 1:
                name = f"up_blocks.{level}.upsamplers.0.conv"
                x = blocks.Conv(width, self.compute, name=name)(blocks.doubled(x))
        return self._output(3, x)
