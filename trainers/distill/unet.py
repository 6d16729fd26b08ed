"""Stable Diffusion 1's U-Net, and BK-SDM's students of it (arXiv 2305.15798)."""

import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmem import trees
from jaxmem.models import Compute, Gather, run_layer

from . import blocks as blocks

SIZES = ("full", "base", "small", "tiny")
"""Each lacks all that those before it lack."""
UNITS = r".*\.(resnets|attentions)\.\d+/.*"
"""Matches the parameters that are gathered a unit at a time."""


class UNet(nn.Module):
    """Predicts the noise in a latent. Also returns the feature maps that distillation matches.

    Attributes:
        widths: Those of the full U-Net's stages. All but the last have attention.
        heads: Of each attention.
        groups: Of each GroupNorm.
        size: `full` is the original. `base` has one unit fewer in each stage, `small` also lacks
            the middle block, and `tiny` also the innermost stages.
    """

    widths: tuple[int, ...]
    heads: int
    groups: int
    compute: Compute
    size: str = "full"

    @property
    def stages(self) -> tuple[int, ...]:
        return self.widths[:-1] if self.size == "tiny" else self.widths

    @property
    def units(self) -> int:
        """The number of residual blocks in a down stage. An up stage has one more."""
        return 2 if self.size == "full" else 1

    @property
    def has_middle(self) -> bool:
        return self.size in ("full", "base")

    @property
    def matched(self) -> list[str]:
        """The features that are compared with the teacher's. Numbers count from the outside."""
        names = [f"{side}{i}" for side in ("down", "up") for i in range(len(self.stages))]
        if self.size == "tiny":  # Its last down stage lacks the teacher's downsampling.
            names[len(self.stages) - 1] = "last_attention"
        return names

    @nn.compact
    def __call__(
        self,
        latent: Float[Array, "batch height across channels"],
        timestep: Int[Array, " batch"],
        text: Float[Array, "batch tokens width"],
        *,
        gather: Gather = None,
    ) -> tuple[Float[Array, "batch height across channels"], dict[str, jax.Array]]:
        compute = self.compute
        last = len(self.stages) - 1
        time = _time_features(timestep, self.widths[0])
        time = blocks.dense(4 * self.widths[0], compute, "time_embedding.linear_1")(time)
        time = blocks.dense(time.shape[-1], compute, "time_embedding.linear_2")(nn.silu(time))
        time = nn.silu(time)

        def residual(
            name: str, width: int, x: jax.Array, skip: jax.Array | None = None
        ) -> jax.Array:
            layer = blocks.Residual(width, self.groups, 1e-5, compute, parent=None)
            return run_layer(self, name, layer, x, time, skip, gather=gather, compute=compute)

        def attention(name: str, x: jax.Array) -> jax.Array:
            layer = blocks.CrossAttention(self.heads, self.groups, compute, parent=None)
            return run_layer(self, name, layer, x, text, gather=gather, compute=compute)

        x = blocks.Conv(self.widths[0], compute, name="conv_in")(latent)
        skips = [x]
        features = {}
        for level, width in enumerate(self.stages):
            stage = f"down_blocks.{level}"
            for i in range(self.units):
                x = residual(f"{stage}.resnets.{i}", width, x)
                if level < len(self.widths) - 1:
                    features["last_attention"] = attention(f"{stage}.attentions.{i}", x)
                    x += features["last_attention"]
                skips.append(x)
            if level < last:
                x = blocks.Conv(width, compute, name=f"{stage}.downsamplers.0.conv", stride=2)(x)
                skips.append(x)
            features[f"down{level}"] = x
        if self.has_middle:
            x = residual("mid_block.resnets.0", x.shape[-1], x)
            x += attention("mid_block.attentions.0", x)
            x = residual("mid_block.resnets.1", x.shape[-1], x)
        for level, width in reversed(list(enumerate(self.stages))):
            stage = f"up_blocks.{last - level}"
            for i in range(self.units + 1):
                x = residual(f"{stage}.resnets.{i}", width, x, skips.pop())
                if level < len(self.widths) - 1:
                    x += attention(f"{stage}.attentions.{i}", x)
            if level > 0:
                x = blocks.doubled(x)
                x = blocks.Conv(width, compute, name=f"{stage}.upsamplers.0.conv")(x)
            features[f"up{level}"] = x
        x = blocks.GroupNorm(self.groups, 1e-5, name="conv_norm_out")(x)
        return blocks.Conv(latent.shape[-1], compute, name="conv_out")(x), features


def _time_features(timestep: jax.Array, width: int) -> jax.Array:
    angles = timestep[:, None] * 10_000.0 ** -(jnp.arange(width // 2) / (width // 2))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)


def student_params(teacher: Mapping[str, Any], size: str, teacher_size: str = "full") -> trees.Tree:
    """Returns the teacher's parameters that a student keeps, under the student's names."""
    if size == teacher_size:
        return dict(teacher)
    innermost = max(int(name.split(".")[1]) for name in teacher if name.startswith("down_blocks"))
    units = r"(down|up)_blocks\.\d+\.(resnets|attentions)\.1"
    dropped = [units] if teacher_size == "full" else []
    if size != "base":
        dropped.append("mid_block.*")
    if size == "tiny":
        dropped.append(
            rf"(down_blocks\.({innermost}|{innermost - 1}\.downsamplers)|up_blocks\.0)\..*"
        )

    def renamed(name: str) -> str:
        if not name.startswith("up_blocks"):
            return name
        _, stage, kind, unit, *rest = name.split(".")
        if size == "tiny":  # It lacks the first up stage.
            stage = str(int(stage) - 1)
        if unit != "0":  # The teacher's last unit takes the place of its middle one.
            unit = "1"
        return ".".join(["up_blocks", stage, kind, unit, *rest])

    return {renamed(k): x for k, x in teacher.items() if not re.fullmatch("|".join(dropped), k)}
