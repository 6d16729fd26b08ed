"""Position embeddings for the longer texts that the zero-shot pipeline of `transformers` makes.

It pads SigLIP's texts to 64 tokens and never cuts CLIP's, whatever the tokenizer's limit is.
"""

import logging

import numpy as np
from jaxtyping import Float

from . import model_init

_PIPELINE_LENGTHS = {"siglip": 64, "clip": 77}


def for_pipeline(
    trained: Float[np.ndarray, "1 max_len width"], form: str, init: model_init.Init
) -> Float[np.ndarray, "1 new_length width"]:
    """Returns the run's positions, followed by more for texts that are longer than the run's."""
    max_len = trained.shape[1]
    length = _PIPELINE_LENGTHS[form]
    table = trained
    if max_len < length:
        earlier = model_init.starting_text_positions(init)
        is_uncut = earlier is not None and earlier.shape == trained.shape
        if is_uncut and model_init.starts_from_transformers(init):
            return trained  # It keeps the architecture that it had there.
        table = np.concatenate([trained, _further(trained, earlier, form)], axis=1)
    if form == "siglip" and max_len != length:
        logging.getLogger(__name__).warning(
            "The zero-shot pipeline of transformers pads SigLIP's texts to %d tokens, and this "
            "model was trained on %d, so its scores there are approximate. For the exact ones, "
            'call the processor with padding="max_length", truncation=True.',
            length,
            max_len,
        )
    return table


def _further(
    trained: Float[np.ndarray, "1 max_len width"], earlier: np.ndarray | None, form: str
) -> Float[np.ndarray, "1 further width"]:
    """Returns the positions that the run cut from `earlier`, and for SigLIP enough to reach 64."""
    _, max_len, width = trained.shape
    cut = trained[:, :0]
    if earlier is not None and earlier.shape[2] == width:
        cut = earlier[:, max_len:].astype(trained.dtype)
    if form == "clip":
        return cut
    # Most texts have only padding in the last quarter. Copies of the pooled position would change
    # the embeddings far more than copies of those before it.
    count = _PIPELINE_LENGTHS[form] - max_len - 1
    padding = np.arange(max_len * 3 // 4 - 1, max_len - 1)
    between = np.concatenate([cut, trained[:, np.resize(padding, count)]], axis=1)[:, :count]
    return np.concatenate([between, trained[:, -1:]], axis=1)  # It pools at the last.
