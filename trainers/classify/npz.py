"""The short names of big_vision's released ViT files, and the older names of their arrays."""

import math
import re

from jaxmem.weights import names

_AUGREG = {
    "Ti/16": "none-wd_0.03",
    "S/32": "none-wd_0.1",
    "S/16": "light1-wd_0.03",
    "B/32": "light1-wd_0.1",
    "B/16": "medium1-wd_0.1",
    "B/8": "medium2-wd_0.1",
    "L/16": "strong1-wd_0.1",
}
SHORT_NAMES = {
    **{
        f"howto-i21k-{variant}": f"gs://vit_models/augreg/{variant.replace('/', '_')}"
        f"-i21k-300ep-lr_0.001-aug_{recipe}-do_0.0-sd_0.0.npz"
        for variant, recipe in _AUGREG.items()
    },
    **{f"i1k-s16-{n}ep": f"gs://big_vision/vit_s16_i1k_{n}ep.npz" for n in (90, 150, 300)},
}
_OLD_NAMES = {
    r"^Transformer/(posembed_input/)?pos_embedding": "pos_embedding",
    r"MultiHeadDotProductAttention_1/": "MultiHeadDotProductAttention_0/",
    r"LayerNorm_2/": "LayerNorm_1/",
    r"MlpBlock_3/": "MlpBlock_0/",
}
"""Before Linen, Flax numbered all of a block's layers in one row."""


def modernised(arrays: names.Arrays) -> names.Arrays:
    """Returns the arrays of any age under today's names. A class token takes in its position."""
    for old, new in _OLD_NAMES.items():
        arrays = {re.sub(old, new, name): x for name, x in arrays.items()}
    positions = arrays.get("pos_embedding")
    if "cls" in arrays and positions is not None and positions.ndim == 3:
        count = positions.shape[1]
        if count == math.isqrt(count) ** 2 + 1:  # A square grid, after the class token.
            arrays["cls"] = arrays["cls"] + positions[:, :1]
            arrays["pos_embedding"] = positions[:, 1:]
    return arrays
