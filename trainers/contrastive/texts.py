"""The captions or prompts that an evaluator embeds."""

import logging
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import parse_pp
from jaxmem.evaluators import Feed, Model


def wording(text: str) -> str:
    """Returns the same for texts that differ only in letter case and spacing."""
    return " ".join(text.casefold().split())


class Texts:
    """Texts with their tokens. Those with the same tokens are embedded once, so they tie exactly.

    It warns if the model cannot tell texts apart that are worded differently.
    """

    def __init__(
        self, name: str, texts: Sequence[tuple[str, np.ndarray]], batch_size: int, mesh: Mesh
    ) -> None:
        tokens = np.stack([row for _, row in texts])
        distinct, firsts, self._places = np.unique(
            tokens, axis=0, return_index=True, return_inverse=True
        )
        examples = [{"labels": row} for row in distinct]
        self._feed = Feed(examples, parse_pp(""), ["labels"], batch_size, mesh)

        words = [text for text, _ in texts]
        twins = [(words[firsts[place]], words[i]) for i, place in enumerate(self._places)]
        confused = [(first, text) for first, text in twins if wording(first) != wording(text)]
        if confused:
            logging.getLogger("jaxmem").warning(
                "evals.%s: %d of %d texts have the same tokens as another, as when they are cut to "
                "max_len=%d. They tie, and the first wins. Two of them are %.200r and %.200r.",
                name,
                len(confused),
                len(texts),
                tokens.shape[-1],
                *confused[0],
            )

    def embed(self, model: Model) -> np.ndarray:
        """Returns the embedding of each text, on the host."""
        return self._feed.embed(model, "text").astype(np.float32, copy=False)[self._places]
