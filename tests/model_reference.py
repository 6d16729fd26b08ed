"""The towers written out layer by layer, with no Flax and no scan. `xp` is NumPy or jax.numpy."""

import jax
import numpy as np
from scipy import special


def norm(p, x, clip):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return centred / (variance + (1e-5 if clip else 1e-6)) ** 0.5 * p["scale"] + p["bias"]


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def mlp(xp, p, x, clip):
    x = dense(p["Dense_0"], x)
    erf = special.erf if xp is np else jax.scipy.special.erf
    gate = erf(x / 2**0.5) if clip else xp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    return dense(p["Dense_1"], x * (1 + gate) / 2)


def attention(xp, p, x, context, causal=False):
    q, k, v = (
        xp.einsum("btw,whd->bhtd", source, p[name]["kernel"]) + p[name]["bias"][:, None]
        for name, source in (("query", x), ("key", context), ("value", context))
    )
    weights = xp.exp(q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5)
    weights = xp.tril(weights) if causal else weights
    y = weights / weights.sum(-1, keepdims=True) @ v
    return xp.einsum("bhtd,hdw->btw", y, p["out"]["kernel"]) + p["out"]["bias"]


def encoder(xp, p, x, clip, causal=False):
    for index in range(len(p["encoderblock"]["LayerNorm_0"]["scale"])):
        layer = jax.tree.map(lambda stacked, index=index: stacked[index], p["encoderblock"])
        y = norm(layer["LayerNorm_0"], x, clip)
        x = x + attention(xp, layer["MultiHeadDotProductAttention_0"], y, y, causal)
        x = x + mlp(xp, layer["MlpBlock_0"], norm(layer["LayerNorm_1"], x, clip), clip)
    return norm(p["encoder_norm"], x, clip)


def image_tower(xp, p, image, clip=False):
    kernel = p["embedding"]["kernel"]
    high, wide = kernel.shape[:2]
    patches = [
        image[:, top : top + high, left : left + wide]
        for top in range(0, image.shape[1] - high + 1, high)
        for left in range(0, image.shape[2] - wide + 1, wide)
    ]
    x = xp.einsum("tbpqc,pqcw->btw", xp.stack(patches), kernel)
    x = x + p["embedding"].get("bias", 0) + p["pos_embedding"]
    if clip:
        token = xp.repeat(p["cls"] + p["cls_pos_embedding"], len(x), axis=0)
        x = norm(p["pre_norm"], xp.concatenate([token, x], axis=1), clip)
        return dense(p["head"], encoder(xp, p["Transformer"], x, clip)[:, 0])
    x = encoder(xp, p["Transformer"], x, clip)
    if "MAPHead_0" not in p:
        return x.mean(1)
    head = p["MAPHead_0"]
    probe = xp.repeat(head["probe"], len(x), axis=0)
    x = attention(xp, head["MultiHeadDotProductAttention_0"], probe, x)[:, 0]
    return x + mlp(xp, head["MlpBlock_0"], norm(head["LayerNorm_0"], x, clip), clip)


def text_tower(xp, p, tokens, clip=False):
    x = p["Embed_0"]["embedding"][tokens] + p["pos_embedding"]
    x = encoder(xp, p["Encoder_0"], x, clip, causal=clip)
    return dense(p["head"], x[np.arange(len(x)), tokens.argmax(1) if clip else -1])
