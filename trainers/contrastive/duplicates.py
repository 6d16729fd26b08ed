"""Examples that share a caption or an image: their ids for the loss, or else a warning."""

import collections
import hashlib
import logging
import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxmem import trees
from jaxmem.data import Example
from jaxmem.errors import UserError
from jaxmem.trainer import Batch

IDS = {name: jax.ShapeDtypeStruct((2,), np.uint32) for name in ("image_id", "caption_id")}
"""64 bits each: with batches of four million, a false match comes once in a million steps."""

_MANY_SHARE = 0.005
"""The share of repeated pairs that earns a warning. Data with 200 captions has it."""
_MANY_PAIRS = 20
"""Fewer repeated pairs than this may be chance."""
_ROWS_WATCHED = 256
_PAIRS_WATCHED = 100_000


def identify(image_key: str, stored: Example, example: Example, rng: object) -> Example:
    """Returns the `IDS`: of the image as it is stored under `image_key`, and of the tokens."""
    image = trees.flatten(stored).get(image_key)
    if image is None:
        raise UserError(
            f"loss.duplicates=ignore tells images apart by the stored {image_key!r}, but the data "
            f"has only {sorted(stored)}. Make input.pp read the image with inkey=."
        )
    return {"image_id": id_of(image), "caption_id": id_of(example.get("labels", b""))}


def id_of(value: bytes | np.ndarray) -> np.ndarray:
    """Returns the id of a stored image, or of a text's tokens."""
    data = value if isinstance(value, bytes) else np.asarray(value).tobytes()
    return np.frombuffer(hashlib.sha256(data).digest(), "<u4", count=2)


class Watch:
    """Looks at the first batches, and warns once if many pairs have the same tokens or pixels."""

    def __init__(self) -> None:
        self._pairs = 0
        self._repeated = 0
        self._warned = False

    def __call__(self, batch: Batch) -> None:
        if self._warned or self._pairs > _PAIRS_WATCHED or jax.process_index() != 0:
            return
        texts, images = (
            [hash(row.tobytes()) for row in batch[key][:_ROWS_WATCHED]]
            for key in ("labels", "image")
        )
        self._pairs += math.comb(len(texts), 2)
        both = list(zip(texts, images, strict=True))
        self._repeated += _equal_pairs(texts) + _equal_pairs(images) - _equal_pairs(both)
        if self._repeated >= max(_MANY_PAIRS, _MANY_SHARE * self._pairs):
            self._warned = True
            logging.getLogger("jaxmem").warning(
                "%.1f%% of the pairs in a batch share a caption or an image, and the loss pushes "
                "them apart. --config.loss.duplicates=ignore leaves them out.",
                100 * self._repeated / self._pairs,
            )


def _equal_pairs(values: Sequence[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in collections.Counter(values).values())
