"""big_vision's released SigLIP files, which record no config."""

import math
from collections.abc import Mapping
from typing import Any

from jaxmem import trees
from jaxmem.errors import UserError
from jaxmem.weights import read_run

_TOKENIZERS = {32_000: ("c4_en", 1), 256_000: ("gemma", 0)}  # By vocabulary: name, padding.


def describe(path: str) -> dict[str, Any]:
    """Returns the config values that the shapes of the arrays imply."""
    try:
        return _implied({k: x.shape for k, x in trees.flatten(read_run(path).params).items()})
    except KeyError as error:
        raise UserError(f"{path} is not a SigLIP checkpoint: it has no {error}.") from None


def _implied(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    def sizes(encoder: str) -> dict[str, Any]:
        block = f"{encoder}/encoderblock"
        depth, width, mlp_dim = shapes[f"{block}/MlpBlock_0/Dense_0/kernel"]
        heads = shapes[f"{block}/MultiHeadDotProductAttention_0/query/kernel"][2]
        return dict(width=width, depth=depth, mlp_dim=mlp_dim, num_heads=heads)

    if len(shapes["img/embedding/kernel"]) == 2:
        raise UserError(
            "jaxmem does not read big_vision's NaFlex files. Give the same model from Hugging "
            "Face, such as google/siglip2-base-patch16-naflex."
        )
    patch = shapes["img/embedding/kernel"][0]
    side = math.isqrt(shapes["img/pos_embedding"][1])
    res = 384 if (patch, side) == (14, 27) else patch * side  # So400m/14 ignores its last 6 pixels.
    if "img/MAPHead_0/probe" in shapes:
        pool = "map"
    elif "img/cls" in shapes:
        pool = "tok"
    else:
        pool = "gap"
    vocab_size = shapes["txt/Embed_0/embedding"][0]
    max_len = shapes["txt/pos_embedding"][1]
    pp = f"decode|resize({res})|value_range(-1,1)"
    if vocab_size in _TOKENIZERS:
        tokenizer, pad = _TOKENIZERS[vocab_size]
        pp += f"|tokenize({max_len},{tokenizer!r},pad_value={pad})"
    model = dict(
        form="siglip",
        image=sizes("img/Transformer") | dict(patch_size=patch, res=res, pool_type=pool),
        text=sizes("txt/Encoder_0") | dict(vocab_size=vocab_size, max_len=max_len),
        out_dim=[shapes.get(f"{tower}/head/kernel", (0, 0))[1] for tower in ("img", "txt")],
    )
    loss = dict(kind="sigmoid" if "b" in shapes else "softmax")
    return dict(model=model, loss=loss, input=dict(pp=pp))
