"""Position embeddings for the longer texts that the zero-shot pipeline of `transformers` makes.

It pads SigLIP's texts to 64 tokens and never cuts CLIP's, whatever the tokenizer's limit is.
"""

import logging

import numpy as np
from jaxtyping import Float

_SIGLIP_PIPELINE_LENGTH = 64


def for_pipeline(
    trained: Float[np.ndarray, "1 max_len width"],
    earlier: Float[np.ndarray, "1 length width"] | None,
    clip: bool,
) -> Float[np.ndarray, "1 new_length width"]:
    """Returns the run's positions and then further ones, which no text of its own length meets.

    They are those that the run cut from `earlier`, the table of the model that it started from.
    Without one, SigLIP's last position is repeated.
    """
    _, max_len, width = trained.shape
    if earlier is not None and earlier.shape[1] >= max_len and earlier.shape[2] == width:
        further = earlier[:, max_len:].astype(trained.dtype)
    else:
        count = 0 if clip else max(_SIGLIP_PIPELINE_LENGTH - max_len, 0)
        further = np.repeat(trained[:, -1:], count, axis=1)
    table = np.concatenate([trained, further], axis=1)
    if clip:
        return table
    table[:, -1] = trained[:, -1]  # The position at which it pools.
    if max_len != _SIGLIP_PIPELINE_LENGTH:
        logging.getLogger(__name__).warning(
            "The zero-shot pipeline of transformers pads SigLIP's texts to %d tokens, and this "
            "model was trained on %d, so its scores there are approximate. For the exact ones, "
            'call the processor with padding="max_length", truncation=True.',
            _SIGLIP_PIPELINE_LENGTH,
            max_len,
        )
    return table
