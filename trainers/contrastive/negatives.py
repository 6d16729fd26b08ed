"""Hard negatives: from the stored examples, through the text tower, to the loss's arguments."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem.config import plain
from jaxmem.data import Example, HardNegatives, Source, parse_pp
from jaxmem.errors import UserError
from jaxmem.trainer import Batch

from . import duplicates


def entries(config: ConfigDict) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of what `Drawer` adds to an example."""
    count = config.loss.negatives
    if not count:
        return {}
    shapes = {
        "negatives": jax.ShapeDtypeStruct((count, config.model.text.max_len), np.int32),
        "negative_mask": jax.ShapeDtypeStruct((count,), np.bool_),
    }
    if config.loss.duplicates == "ignore":
        caption_id = duplicates.IDS["caption_id"]
        shapes["negative_ids"] = caption_id.update(shape=(count, *caption_id.shape))
    return shapes


def check_data(config: ConfigDict, source: Source | None) -> None:
    """Refuses training data that cannot give the negatives."""
    if source is None:
        return
    data = plain(config.input.data)
    if config.loss.negatives:
        if not parse_pp(config.input.pp).only("labels").calls:
            raise UserError("loss.negatives needs an input.pp that tokenizes the captions.")
        HardNegatives(data).check(source, config.seed)
    elif data.get("negative_key"):
        logging.getLogger("jaxmem").warning(
            "The hard negatives in %r are not used, as loss.negatives is 0. "
            "--config.loss.negatives=1 trains on one for each example.",
            data["negative_key"],
        )


class Drawer:
    """Chooses and tokenizes each example's negatives, in the loader."""

    def __init__(self, config: ConfigDict) -> None:
        self._count = config.loss.negatives
        self._with_ids = config.loss.duplicates == "ignore"
        self._negatives = HardNegatives(plain(config.input.data))
        self._tokenizer = parse_pp(config.input.pp).only("labels")
        self._caption_key = self._tokenizer.origin("labels") or "caption"

    def __call__(self, stored: Example, example: Example, rng: np.random.Generator) -> Example:
        """Returns the `entries`. Masked places repeat the caption, which any tower can embed."""
        if "labels" not in example:
            return {}  # The loop says what input.pp lacks.
        caption = np.asarray(example["labels"])
        texts = self._negatives.of(stored)
        chosen: list[np.ndarray] = []
        for place in rng.permutation(len(texts)):
            as_caption = stored | {self._caption_key: texts[place]}
            tokens = self._tokenizer.host(as_caption, rng)["labels"]
            if not np.array_equal(tokens, caption):
                chosen.append(tokens)
            if len(chosen) == self._count:
                break
        padded = np.stack(chosen + [caption] * (self._count - len(chosen)))
        drawn = {"negatives": padded, "negative_mask": np.arange(self._count) < len(chosen)}
        if self._with_ids:
            drawn["negative_ids"] = np.stack([duplicates.id_of(tokens) for tokens in padded])
        return drawn


def with_captions(batch: Batch, keys: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    """Returns rows of tokens, each caption followed by its negatives, and a key for each row.

    `keys` are the examples'. A caption gets the key that it has in a run without negatives.
    """
    texts = jnp.concatenate([batch["labels"][:, None], batch["negatives"]], axis=1)
    _, count, length = texts.shape
    if keys is not None:
        numbers = jnp.tile(1 + jnp.arange(count), len(texts))
        keys = jax.vmap(jax.random.fold_in)(jnp.repeat(keys, count), numbers)
    return texts.reshape(-1, length), keys


def split(ztxt: jax.Array, batch: Batch) -> tuple[jax.Array, dict[str, Any]]:
    """Returns the captions' embeddings, and the losses' arguments for the negatives, if any.

    With negatives, `ztxt` is (examples, 1 + negatives, width), in the order of `with_captions`.
    """
    if ztxt.ndim == 2:
        return ztxt, {}
    arguments: dict[str, Any] = {
        "negatives": jax.lax.collapse(ztxt[:, 1:], 0, 2),
        "negative_mask": batch["negative_mask"].reshape(-1),
    }
    if "negative_ids" in batch:  # They have a caption's id, but no image's.
        arguments["negative_ids"] = None, jax.lax.collapse(batch["negative_ids"], 0, 2)
    return ztxt[:, 0], arguments
