"""`lr_layer_decay`, as in BEiT and timm: a lower learning rate for each layer further down."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmem.errors import UserError
from jaxmem.step.rules import stack_of

_EMBEDDING = r"(?i)(.*/)?([^/]*embed[^/]*|cls|cls_token|mask_token|registers|pre_norm)(/.*)?"
"""The parameters that come before a tower's first layer."""


def factors(decay: float, params: Mapping[str, Any], stacked: str) -> dict[str, np.ndarray]:
    """Returns what multiplies each parameter's rate. For a stacked one, there is one a layer.

    In a tower of depth D, layer i has decay ** (D - i), and the embeddings decay ** (D + 1).
    All other parameters, such as heads and a temperature, have 1.
    """
    if not 0 < decay <= 1:
        raise UserError(f"lr_layer_decay is above 0 and at most 1, which is none, not {decay}.")
    found = {name: np.array(1.0) for name in params}
    if decay == 1:
        return found
    layers = {name: x for name, x in params.items() if re.fullmatch(stacked, name)}
    if not layers:
        raise UserError(
            "lr_layer_decay needs a stack of layers, and this model trains none. Leave it at 1, "
            "and give lower rates with lr_mults."
        )
    depths = {stack_of(name, stacked): x.shape[0] for name, x in layers.items()}
    for name, x in params.items():
        if name in layers:
            from_top = np.arange(x.shape[0], 0, -1)
            found[name] = decay ** from_top.reshape(-1, *[1] * (x.ndim - 1))
        elif re.fullmatch(_EMBEDDING, name):
            found[name] = np.array(decay ** (_depth_above(name, depths) + 1))
    return found


def _depth_above(name: str, depths: Mapping[str, int]) -> int:
    """Returns the depth of the stack whose name starts most like an embedding's."""
    nearest = max(depths, key=lambda stack: len(posixpath.commonpath([name, stack])))
    return depths[nearest]
