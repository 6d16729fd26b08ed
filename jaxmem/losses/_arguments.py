"""Checks the losses' arrays, and puts hard negatives behind the texts as further columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmem.errors import UserError
from jaxmem.losses._tiles import Arrays, Identities

Ids = ArrayLike | tuple[ArrayLike, ...] | None
NegativeIds = ArrayLike | tuple[ArrayLike | None, ...] | None


class Examples(NamedTuple):
    """Images and their texts. Each array has a row for each example."""

    x: jax.Array
    y: jax.Array
    ids: Arrays = ()


class Negatives(NamedTuple):
    """Texts that match no image. Each array has a row for each text.

    Attributes:
        y: Their embeddings.
        mask: Which rows hold a text, or None if all do.
        ids: One entry for each of the examples' ids, which is None if they have no such id.
    """

    y: jax.Array
    mask: jax.Array | None
    ids: tuple[jax.Array | None, ...]

    def padded(self, multiple: int) -> "Negatives":
        """Adds masked rows until their number is a multiple of this."""
        missing = -len(self.y) % multiple
        if not missing:
            return self

        def pad(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))

        mask = jnp.ones(len(self.y), bool) if self.mask is None else self.mask
        return jax.tree.map(pad, self._replace(mask=mask))

    def texts(self) -> jax.Array:
        """Returns how many texts there are."""
        return jnp.float32(len(self.y) if self.mask is None else self.mask.sum())


def examples(zimg: Any, ztxt: Any, ids: Ids = None, names: str = "zimg and ztxt") -> Examples:
    """Returns these arguments as arrays, with both embeddings in one floating dtype."""
    if zimg.ndim != 2 or zimg.shape != ztxt.shape or not len(zimg):
        raise UserError(
            f"{names} must have one shape, (examples on this device, width), "
            f"but they have {zimg.shape} and {ztxt.shape}."
        )
    dtype = jnp.result_type(zimg, ztxt, float)
    words = tuple(_words("ids", x, len(zimg), "examples") for x in _as_tuple(ids))
    return Examples(jnp.asarray(zimg, dtype), jnp.asarray(ztxt, dtype), words)


def negatives(of: Examples, y: Any, mask: ArrayLike | None, ids: NegativeIds) -> Negatives | None:
    """Returns these arguments as arrays that go with the examples, or None without negatives."""
    if y is None:
        if mask is not None or _as_tuple(ids):
            raise UserError("negative_mask and negative_ids describe negatives, so give those too.")
        return None
    width = of.y.shape[1]
    if y.ndim != 2 or y.shape[1] != width:
        raise UserError(f"negatives must have the shape (count, {width}), not {y.shape}.")
    if not len(y):
        return None
    if mask is not None and jnp.shape(mask) != (len(y),):
        raise UserError(f"negative_mask must have the shape ({len(y)},), not {jnp.shape(mask)}.")
    given = _as_tuple(ids) or (None,) * len(of.ids)
    words = tuple(x if x is None else _words("negative_ids", x, len(y), "negatives") for x in given)
    if len(words) != len(of.ids) or not all(map(_can_be_compared, words, of.ids)):
        raise UserError(
            "negative_ids needs an entry for each array of ids: None, or integers with that "
            "array's dtype and number of words."
        )
    mask = None if mask is None else jnp.asarray(mask, bool)
    return Negatives(jnp.asarray(y, of.y.dtype), mask, words)


def scalar(name: str, value: ArrayLike) -> jax.Array:
    """Returns one number as a float32 without axes."""
    if jnp.size(value) != 1:
        raise UserError(f"{name} must be one number, but its shape is {jnp.shape(value)}.")
    return jnp.asarray(value, jnp.float32).reshape(())


def columns(examples: Examples, negatives: Negatives | None) -> tuple[jax.Array, Identities]:
    """Returns one device's texts and then its negatives, and the ids that leave pairs out."""
    if negatives is None:
        return examples.y, Identities(examples.ids, examples.ids)
    y = negatives.y
    row_ids, column_ids = [], []
    for own, theirs in zip(examples.ids, negatives.ids, strict=True):
        if theirs is None:  # One more word tells them from all examples.
            own = jnp.pad(own, [(0, 0), (0, 1)])
            theirs = jnp.ones((len(y), own.shape[1]), own.dtype)
        row_ids.append(own)
        column_ids.append(jnp.concatenate([own, theirs]))
    if negatives.mask is not None:  # A masked row has the id 0, as every image has.
        y = jnp.where(negatives.mask[:, None], y, 0)
        is_text = jnp.pad(negatives.mask, (len(examples.y), 0), constant_values=True)
        row_ids.append(jnp.zeros((len(examples.x), 1), jnp.int32))
        column_ids.append(is_text.astype(jnp.int32)[:, None])
    return jnp.concatenate([examples.y, y]), Identities(tuple(row_ids), tuple(column_ids))


def _as_tuple(ids: NegativeIds) -> tuple[Any, ...]:
    if ids is None:
        return ()
    return ids if isinstance(ids, tuple) else (ids,)


def _words(name: str, ids: ArrayLike, count: int, things: str) -> jax.Array:
    """Returns the ids as a matrix, with a row of integers for each of `count` things."""
    ids = jnp.asarray(ids)
    if ids.shape[:1] != (count,) or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(
            f"{name} must be integers with a row for each of the {count} {things} on this device, "
            f"or a tuple of such arrays, not {ids.dtype}{list(ids.shape)}."
        )
    return ids.reshape(count, -1)


def _can_be_compared(theirs: jax.Array | None, own: jax.Array) -> bool:
    return theirs is None or (theirs.dtype, theirs.shape[1]) == (own.dtype, own.shape[1])
