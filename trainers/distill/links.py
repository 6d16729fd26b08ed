"""The names and shapes that diffusers gives the arrays of a U-Net and a VAE."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmem import trees
from jaxmem.weights.names import Link

_POINTWISE = ("proj_in", "proj_out", "conv_shortcut", "quant_conv")
"""Dense layers here, and 1×1 convolutions there."""


def links(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[Link]:
    """Links the flat parameters of a U-Net, or of the VAE half whose names start with `prefix`."""
    for name, x in arrays.items():
        module, _, leaf = name.rpartition("/")
        theirs = module.replace("/", ".")
        if not module.endswith("quant_conv"):  # There it is outside both halves.
            theirs = prefix + theirs
        theirs += ".bias" if leaf == "bias" else ".weight"
        if leaf != "kernel":
            yield Link(name, theirs)
        elif x.ndim == 4:  # Ours are [out, height, width, in].
            yield Link(name, theirs, lambda x: np.moveaxis(x, 1, 3), lambda x: np.moveaxis(x, 3, 1))
        elif module.endswith(_POINTWISE):
            yield Link(name, theirs, lambda x: x.squeeze((2, 3)).T, lambda x: x.T[..., None, None])
        else:
            yield Link(name, theirs, np.transpose, np.transpose)


def vae_links(vae: trees.Tree) -> Iterator[Link]:
    """Links both halves, under `encoder/` and `decoder/`."""
    for half, params in vae.items():
        for link in links(trees.flatten(params), f"{half}."):
            yield dataclasses.replace(link, ours=f"{half}/{link.ours}")
