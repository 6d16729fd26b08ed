"""`pp` ops that rearrange an example's entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmem import trees
from jaxmem.config import limits
from jaxmem.data.pp.registry import Op, Transform, register, require_names, require_size
from jaxmem.errors import UserError


@register("keep")
def keep(*keys: str) -> Transform:
    """Drops all other entries."""
    require_names(*keys)
    return lambda example, rng: {key: example[key] for key in keys if key in example}


@register("copy")
def copy(inkey: str, outkey: str) -> Op:
    """Gives an entry a second name."""
    require_names(inkey, outkey)
    return Op("copy", lambda value, rng: value, inkey, outkey)


@register("drop")
def drop(*keys: str) -> Transform:
    """Drops these entries."""
    require_names(*keys)
    return lambda example, rng: {key: x for key, x in example.items() if key not in keys}


@register("setdefault")
def setdefault(key: str, value: Any) -> Transform:
    """Adds an entry to the examples that lack it."""
    require_names(key)
    return lambda example, rng: {key: value, **example}


@register("flatten")
def flatten() -> Transform:
    """Lifts nested entries to the top, under names such as "captions/text"."""
    return lambda example, rng: trees.flatten(example)


@register("choice", inkey="caption")
def choice(n: int | str = "single", fewer_ok: bool = False) -> Transform:
    """Picks one item of a list, or a list of `n` different ones. A lone text is a list of one."""
    if n != "single" and not (isinstance(n, int) and n > 0):
        raise ValueError(f'n is "single" or a positive integer, not {n!r}.')
    wanted = n if isinstance(n, int) else 1
    fewest = 1 if fewer_ok else wanted

    def transform(value: Any, rng: np.random.Generator) -> Any:
        is_list = isinstance(value, list | tuple) or np.ndim(value) > 0
        items = value if is_list else [value]
        if len(items) < fewest:
            raise UserError(f"The pp op choice needs {wanted} items, but got {len(items)}.")
        chosen = [items[i] for i in rng.permutation(len(items))[:wanted]]
        return chosen[0] if n == "single" else chosen

    return transform


@register("onehot")
def onehot(
    depth: int,
    key: str = "labels",
    key_result: str | None = None,
    multi: bool = True,
    on: float = 1.0,
    off: float = 0.0,
) -> Op:
    """Turns labels into float32 rows of length `depth`; with `multi`, several into one row."""
    require_names(key, key_result or key)
    require_size("depth", depth, limits.VOCABULARY)

    def transform(labels: Any, rng: np.random.Generator) -> np.ndarray:
        hot = np.asarray(labels)[..., None] == np.arange(depth)
        if not hot.any(-1).all():
            raise UserError(f"onehot({depth}) needs labels from 0 to {depth - 1}, not {labels!r}.")
        if multi:
            hot = hot.reshape(-1, depth).any(0)
        return np.where(hot, on, off).astype(np.float32)

    return Op("onehot", transform, key, key_result or key)


@register("reshape", inkey="image")
def reshape(new_shape: Sequence[int]) -> Transform:
    """Gives an entry another shape."""

    def transform(value: Any, rng: np.random.Generator) -> np.ndarray:
        try:
            return np.reshape(value, new_shape)
        except (TypeError, ValueError) as error:
            raise UserError(f"In the pp op reshape: {error}") from None

    return transform


@register("squeeze_last_dim", inkey="image")
def squeeze_last_dim() -> Transform:
    """Removes a last axis of length one."""
    return lambda value, rng: np.squeeze(value, -1)
