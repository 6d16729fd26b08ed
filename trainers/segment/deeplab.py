"""A dilated ResNet of bottleneck blocks, and DeepLabv3's head (arXiv 1706.05587)."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmem.batch_norm import SyncBatchNorm
from jaxmem.models import Compute, Keys, dropout

NORMS = ("sync", "local", "flax_sync")
_BLOCKS_IN_A_REMAT = 8
"""Each remat keeps its input, and holds all that it recomputes at once. Eight balances the two."""


@dataclasses.dataclass(frozen=True)
class Mode:
    """How the layers run. Outside training, the norms use their running statistics."""

    compute: Compute
    norm: str = "sync"
    axis_name: str | None = None
    training: bool = False


class ConvNorm(nn.Module):
    """A convolution that keeps the size at stride 1, BatchNorm, and an optional ReLU."""

    mode: Mode
    width: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    relu: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mode = self.mode
        x = nn.Conv(
            self.width,
            kernel_size=(self.size, self.size),
            strides=self.stride,
            padding=self.size // 2 * self.dilation,
            kernel_dilation=self.dilation,
            use_bias=False,
            dtype=mode.compute.dtype,
            name="conv",
        )(x)
        batch_norm = SyncBatchNorm if mode.norm == "sync" else nn.BatchNorm
        x = batch_norm(
            use_running_average=not mode.training,
            momentum=0.9,
            dtype=mode.compute.dtype,
            axis_name=None if mode.norm == "local" else mode.axis_name,
            name="norm",
        )(x)
        return nn.relu(x) if self.relu else x


class Bottleneck(nn.Module):
    """A residual block whose output is four times `width`."""

    mode: Mode
    width: int
    stride: int
    dilation: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layer = functools.partial(ConvNorm, self.mode)
        y = layer(self.width, name="layer0")(x)
        y = layer(self.width, 3, self.stride, self.dilation, name="layer1")(y)
        y = layer(4 * self.width, relu=False, name="layer2")(y)
        if self.stride > 1 or x.shape != y.shape:
            x = layer(4 * self.width, 1, self.stride, relu=False, name="shortcut")(x)
        return nn.relu(x + y)


class Stage(nn.Module):
    """Blocks of one width. The first has the stride, and the dilation of the stage before."""

    mode: Mode
    width: int
    depth: int
    stride: int
    first_dilation: int
    dilation: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def blocks(stage: Stage, x: jax.Array, first: int) -> jax.Array:
            for i in range(first, min(first + _BLOCKS_IN_A_REMAT, self.depth)):
                stride = self.stride if i == 0 else 1
                dilation = self.first_dilation if i == 0 else self.dilation
                block = Bottleneck(
                    self.mode, self.width, stride, dilation, parent=stage, name=f"block{i}"
                )
                x = block(x)
            return x

        for first in range(0, self.depth, _BLOCKS_IN_A_REMAT):
            x = self.mode.compute.lifted(functools.partial(blocks, first=first))(self, x)
        return x


class ResNet(nn.Module):
    """Once the map is `output_stride` times smaller than the image, dilation replaces strides."""

    mode: Mode
    depths: tuple[int, ...]
    width: int = 64
    output_stride: int = 8

    @nn.compact
    def __call__(self, image: Float[Array, "batch height across 3"]) -> jax.Array:
        def stem(resnet: ResNet, x: jax.Array) -> jax.Array:
            x = ConvNorm(self.mode, self.width, 7, 2, parent=resnet, name="stem")(x)
            return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

        x = self.mode.compute.lifted(stem)(self, image)
        dilation = 1
        for i, depth in enumerate(self.depths):
            width = self.width * 2**i
            undilated_stride = 4 * 2**i  # From the image to this stage, in a plain ResNet.
            before = dilation
            dilation = max(1, undilated_stride // self.output_stride)
            stride = 2 if i > 0 and dilation == 1 else 1
            x = Stage(self.mode, width, depth, stride, before, dilation, name=f"stage{i}")(x)
        return x


class Head(nn.Module):
    """Parallel branches at several `rates` and over the whole map, then a classifier."""

    mode: Mode
    classes: int
    width: int = 256
    rates: tuple[int, ...] = (12, 24, 36)
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x: jax.Array, keys: Keys) -> jax.Array:
        def logits(head: Head, x: jax.Array, keys: Keys) -> jax.Array:
            layer = functools.partial(ConvNorm, self.mode, self.width, parent=head)
            branches = [layer(name="branch0")(x)]
            for i, rate in enumerate(self.rates, 1):
                branches.append(layer(3, dilation=rate, name=f"branch{i}")(x))
            pooled = layer(name="pooled")(x.mean((1, 2), jnp.float32, keepdims=True))
            x = jnp.concatenate([*branches, jnp.broadcast_to(pooled, branches[0].shape)], axis=-1)
            x = layer(name="project")(x)
            x = dropout(x, self.dropout, keys)
            x = layer(3, name="refine")(x)
            return nn.Conv(self.classes, (1, 1), dtype=x.dtype, parent=head, name="classifier")(x)

        return self.mode.compute.lifted(logits)(self, x, keys)


class DeepLab(nn.Module):
    """Returns logits at the backbone's resolution."""

    backbone: ResNet
    head: Head

    def __call__(
        self, image: Float[Array, "batch height across 3"], keys: Keys = None
    ) -> jax.Array:
        return self.head(self.backbone(image), keys)


def upsampled(logits: jax.Array, sides: tuple[int, int]) -> jax.Array:
    """Interpolates linearly between the pixels' centres, to float32 [batch, class, height, width].

    With the classes last, as `jax.image.resize` would leave them, XLA fails to tile the matmuls.
    """

    def weights(old: int, new: int) -> np.ndarray:
        places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        return np.maximum(1 - abs(places[:, None] - np.arange(old)), 0).astype(np.float32)

    rows, columns = map(weights, logits.shape[1:3], sides)
    tall = jnp.einsum("bhwc,yh->bcyw", logits.astype(jnp.float32), rows, precision="highest")
    return jnp.einsum("bcyw,xw->bcyx", tall, columns, precision="highest")
