"""I-JEPA's multi-block masks, padded to shapes that never change."""

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jaxmem.errors import UserError

Shape = tuple[int, int]
Range = tuple[float, float]
_OVERFLOW = 1e-6
"""The caps leave about this chance that a group's context is too long for them."""
_REDRAWS = 50
_SIMULATED_IMAGES = 4096
_MAX_PATCHES = 128 * 128


class Caps(NamedTuple):
    """The most patches in a context, in one target block, and in the two together."""

    context: int
    target: int
    packed: int


@dataclasses.dataclass(frozen=True)
class BlockMasks:
    """The sampler. Its fields are the `mask.*` keys, and the grid of patches.

    Each step draws one shape for all targets and one for all contexts. Each image then gets its own
    places, and its context loses the targets' patches. All contexts in a group of `group_size`
    images are cut to the shortest, as the original does within each device's batch.
    """

    grid: Shape
    enc_mask_scale: Range = (0.85, 1.0)
    pred_mask_scale: Range = (0.15, 0.2)
    aspect_ratio: Range = (0.75, 1.5)
    num_pred_masks: int = 4
    min_keep: int = 10
    group_size: int = 128
    reach_edges: bool = False

    def __post_init__(self) -> None:
        if math.prod(self.grid) > _MAX_PATCHES:
            raise UserError(
                f"A grid of {self.grid} has more than {_MAX_PATCHES:,} patches. "
                "Lower model.image.res, or raise model.image.patch_size."
            )
        _check_range("enc_mask_scale", self.enc_mask_scale, most=1)
        _check_range("pred_mask_scale", self.pred_mask_scale, most=1)
        _check_range("aspect_ratio", self.aspect_ratio, most=math.inf)
        remedy = f"Lower mask.min_keep={self.min_keep}, or use more patches than {self.grid}."
        for target in self._target_shapes:
            patches = math.prod(target)
            if patches <= self.min_keep:
                raise UserError(
                    f"mask.pred_mask_scale gives targets of {patches} patches. {remedy}"
                )
            for context in self._context_shapes:
                largest_context, _ = self._farthest_apart(context, target)
                left = largest_context.sum()
                if left <= self.min_keep:
                    raise UserError(
                        f"A {target} target leaves at most {left} patches of a {context} context. "
                        f"{remedy} Or change the scales."
                    )

    @property
    def _room(self) -> Shape:
        """The rows and columns that blocks may cover. The original never uses the last ones."""
        rows, columns = self.grid
        return self.grid if self.reach_edges else (rows - 1, columns - 1)

    def _shape(self, u: float, scale: Range, aspect: Range = (1, 1)) -> Shape:
        """Returns a block's shape. As in the original, one draw `u` sets scale and aspect alike."""
        patches = int(math.prod(self.grid) * _between(scale, u))
        ratio = _between(aspect, u)
        height, width = round((patches * ratio) ** 0.5), round((patches / ratio) ** 0.5)
        rows, columns = self._room
        return min(height, rows), min(width, columns)

    def _shapes(self, scale: Range, aspect: Range = (1, 1)) -> dict[Shape, float]:
        """Returns every shape that can be drawn, with its probability."""
        counts = collections.Counter(self._shape(u, scale, aspect) for u in self._draws)
        return {shape: count / len(self._draws) for shape, count in counts.items()}

    @functools.cached_property
    def _draws(self) -> list[float]:
        """Steps draw from this fine grid, so that every shape that can occur is known."""
        return ((np.arange(2000) + 0.5) / 2000).tolist()

    @functools.cached_property
    def _target_shapes(self) -> dict[Shape, float]:
        return self._shapes(self.pred_mask_scale, self.aspect_ratio)

    @functools.cached_property
    def _context_shapes(self) -> dict[Shape, float]:
        return self._shapes(self.enc_mask_scale)

    def _blocks(self, shape: Shape, top: np.ndarray, left: np.ndarray) -> np.ndarray:
        """Returns a flat boolean mask for each of these top left corners."""
        height, width = shape
        rows = np.arange(self.grid[0]) - top[..., None]
        columns = np.arange(self.grid[1]) - left[..., None]
        down = (rows >= 0) & (rows < height)
        across = (columns >= 0) & (columns < width)
        return (down[..., None] & across[..., None, :]).reshape(*top.shape, -1)

    def _farthest_apart(self, context: Shape, target: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Returns the masks of a context and a target in opposite corners."""
        block = self._blocks(target, *np.subtract(self._room, target))
        return self._blocks(context, np.array(0), np.array(0)) & ~block, block

    def _place(
        self, context: Shape, target: Shape, images: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Returns boolean masks. Where too little context remains, all blocks are drawn again.

        Images that keep failing get `_farthest_apart`. Their share is the last value returned.
        """

        def anywhere(shape: Shape, *count: int) -> np.ndarray:
            places = (
                rng.integers(room - side + 1, size=count)
                for room, side in zip(self._room, shape, strict=True)
            )
            return self._blocks(shape, *places)

        fixed_context, fixed_target = self._farthest_apart(context, target)
        contexts = np.tile(fixed_context, (images, 1))
        targets = np.tile(fixed_target, (images, self.num_pred_masks, 1))
        todo = np.arange(images)
        for _ in range(_REDRAWS):
            blocks = anywhere(target, len(todo), self.num_pred_masks)
            rest = anywhere(context, len(todo)) & ~blocks.any(axis=1)
            good = rest.sum(axis=1) > self.min_keep
            contexts[todo[good]] = rest[good]
            targets[todo[good]] = blocks[good]
            todo = todo[~good]
            if not len(todo):
                break
        return contexts, targets, len(todo) / images

    @functools.cached_property
    def caps(self) -> Caps:
        """The static lengths, from a seeded simulation of single images.

        A group's context exceeds a length only if those of all its images do.
        """
        rng = np.random.default_rng(0)
        bins = 2 * math.prod(self.grid) + 1

        def chance_beyond(lengths: np.ndarray) -> np.ndarray:
            """Returns, for each length, the chance that a whole group exceeds it."""
            share = np.bincount(lengths, minlength=bins).cumsum() / len(lengths)
            return (1 - share) ** self.group_size

        context_beyond = np.zeros(bins)
        packed_beyond = np.zeros(bins)
        for target, p in self._target_shapes.items():
            for context, q in self._context_shapes.items():
                contexts, _, stuck = self._place(context, target, _SIMULATED_IMAGES, rng)
                if stuck > 0.01:
                    raise UserError(
                        f"{self.num_pred_masks} targets of {target} rarely leave more than "
                        f"mask.min_keep={self.min_keep} patches of context. Lower it, "
                        "mask.num_pred_masks or mask.pred_mask_scale."
                    )
                lengths = contexts.sum(axis=1)
                context_beyond += p * q * chance_beyond(lengths)
                packed_beyond += p * q * chance_beyond(lengths + math.prod(target))
        longest_target = max(map(math.prod, self._target_shapes))
        context_cap = int(np.argmax(context_beyond <= _OVERFLOW))
        packed = int(np.argmax(packed_beyond <= _OVERFLOW))
        return Caps(context_cap, longest_target, max(packed, longest_target + self.min_keep + 1))

    def sample(self, seed: int, step: int, places: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the masks at these places of a step's global batch, as patch indices.

        Padding is -1. It follows the `context` and precedes each block of `targets`.
        `overflow` is 1 where the caps cut more.
        """
        u, v = np.random.default_rng([seed, step]).choice(self._draws, 2)
        target = self._shape(u, self.pred_mask_scale, self.aspect_ratio)
        context = self._shape(v, self.enc_mask_scale)
        size = math.prod(target)
        caps = self.caps
        out = {
            "context": np.full((len(places), caps.context), -1, np.int32),
            "targets": np.full((len(places), self.num_pred_masks, caps.target), -1, np.int32),
            "overflow": np.zeros(len(places), np.int32),
        }
        groups, members = np.divmod(places, self.group_size)
        for group in np.unique(groups):  # Drawn whole, though a host or the batch may end inside.
            rng = np.random.default_rng([seed, step, group + 1])
            here = groups == group
            contexts, targets, _ = self._place(context, target, self.group_size, rng)
            shortest = contexts.sum(axis=1).min()
            kept = min(shortest, caps.context, caps.packed - size)
            out["context"][here, :kept] = _indices(contexts[members[here]], kept)
            out["targets"][here, :, -size:] = _indices(targets[members[here]], size)
            out["overflow"][here] = kept < shortest
        return out


def _check_range(key: str, ends: Range, most: float) -> None:
    numeric = len(ends) == 2 and all(isinstance(x, int | float) for x in ends)
    if not (numeric and 0 < ends[0] <= ends[1] <= most):
        raise UserError(f"mask.{key} must be (low, high) in (0, {most}], not {ends}.")


def _between(ends: Range, share: float) -> float:
    low, high = ends
    return low + share * (high - low)


def _indices(masks: np.ndarray, count: int) -> np.ndarray:
    """Returns the first patches of each mask, row by row."""
    return np.argsort(~masks, axis=-1, kind="stable")[..., :count]
