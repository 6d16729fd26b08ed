"""Adapts a pretrained text tower's position embeddings to another `max_len`."""

import logging
import re
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from jaxmem.config import plain
from jaxmem.weights import names

_log = logging.getLogger(__name__)
_POSITIONS = "txt/pos_embedding"
_KEPT = 20
"""Long-CLIP leaves this many positions as they are: most captions are short, and trained them."""


def fit(
    arrays: names.Arrays, max_len: int, trained: int | None, pools_last: bool, frozen: bool
) -> None:
    """Cuts or interpolates the text's positions in `arrays`, if it has any, to `max_len`.

    Args:
        arrays: The saved parameters.
        max_len: The run's length.
        trained: The length at which they were trained, if they record it.
        pools_last: Whether the tower pools its last position, as SigLIP does.
        frozen: Whether the run leaves the tower as it is.
    """
    positions = arrays.get(_POSITIONS)
    if positions is None or positions.ndim != 3:
        return
    count = positions.shape[1]
    trained = trained or count
    if pools_last and max_len != trained:
        _warn_of_new_length(trained, max_len, frozen)
    if max_len > count:
        _log.info("Interpolating the text's %d position embeddings to %d.", count, max_len)
        arrays[_POSITIONS] = stretched(positions, max_len, pools_last)
    elif max_len < count:
        _log.info("Keeping %d of the text's %d position embeddings.", max_len, count)
        # It keeps the position at which it was trained to pool.
        last = trained - 1 if pools_last else max_len - 1
        arrays[_POSITIONS] = positions[:, [*range(max_len - 1), last]]


def stretched(
    positions: Float[np.ndarray, "1 count width"], length: int, pools_last: bool
) -> Float[np.ndarray, "1 length width"]:
    """Keeps the first positions and interpolates the others linearly, as Long-CLIP does.

    That goes a little beyond the last position. With `pools_last` it ends there instead.
    """
    table = positions[0].astype(np.float32)
    count = len(table)
    kept = min(_KEPT, count // 2)
    end = count - 1 if pools_last else count
    places = np.r_[np.arange(kept), np.linspace(kept, end, length - kept, endpoint=pools_last)]
    above = np.minimum(places.astype(int) + 1, count - 1)
    below = np.maximum(above - 1, 0)
    share = (places - below).astype(np.float32)[:, None]
    return ((1 - share) * table[below] + share * table[above])[None]


def is_frozen(schedule: object, parameters: Iterable[str], depth: int) -> bool:
    """Whether `config.schedule` freezes all of these parameters, in each of `depth` layers."""
    rules = plain(schedule)
    if not isinstance(rules, list | tuple):
        return False

    def is_trained(name: str, layer: int) -> bool:
        spellings = name, name.replace("encoderblock/", f"encoderblock_{layer}/")
        for regex, options in rules:
            if any(re.fullmatch(regex, spelling) for spelling in spellings):
                return options is not None
        return False

    return not any(is_trained(name, layer) for name in parameters for layer in range(depth))


def _warn_of_new_length(trained: int, max_len: int, frozen: bool) -> None:
    remedy = "It must be retrained at this length before its embeddings are as good."
    if frozen:
        remedy = (
            "It must be retrained, but the schedule FREEZES it, so its embeddings will stay "
            f"worse. Train it, or go back to max_len={trained}."
        )
    _log.warning(
        "The text tower was trained on %d tokens and pools the last, so max_len=%d changes the "
        "embedding of every text. %s",
        trained,
        max_len,
        remedy,
    )
