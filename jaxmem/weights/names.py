"""Translates arrays between jaxmem's names and shapes and PyTorch's, in both directions."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxmem import trees
from jaxmem.errors import UserError, unknown
from jaxmem.runtime import mapped

__all__ = [
    "Arrays",
    "Link",
    "attention",
    "batched",
    "conv",
    "dense",
    "fill",
    "modernised",
    "norm",
    "not_to_load",
    "read",
    "subtree",
    "trimmed",
    "under",
    "write",
]

Arrays = dict[str, np.ndarray]
_Change = Callable[[np.ndarray], np.ndarray]
_OLD_NAMES = {
    r"^Transformer/(posembed_input/)?pos_embedding": "pos_embedding",
    r"MultiHeadDotProductAttention_1/": "MultiHeadDotProductAttention_0/",
    r"LayerNorm_2/": "LayerNorm_1/",
    r"MlpBlock_3/": "MlpBlock_0/",
}
"""Before Linen, Flax numbered all of a block's layers in one row."""


@dataclasses.dataclass(frozen=True)
class Link:
    """One array under two names.

    Attributes:
        ours: jaxmem's name.
        theirs: PyTorch's name.
        read: Rearranges their array into ours.
        write: The reverse.
        rows: The part of their array that is meant. Links that share one list its parts in order.
    """

    ours: str
    theirs: str
    read: _Change = np.asarray
    write: _Change = np.asarray
    rows: slice | None = None


def norm(ours: str, theirs: str) -> list[Link]:
    """Links a normalisation's scale and bias."""
    return [Link(f"{ours}/scale", f"{theirs}.weight"), *_bias(ours, theirs, True)]


def dense(ours: str, theirs: str, bias: bool = True) -> list[Link]:
    """Links a dense layer to a `Linear`."""
    kernel = Link(f"{ours}/kernel", f"{theirs}.weight", np.transpose, np.transpose)
    return [kernel, *_bias(ours, theirs, bias)]


def conv(ours: str, theirs: str, bias: bool = True) -> list[Link]:
    """Links a convolution to a `Conv2d`."""
    kernel = Link(
        f"{ours}/kernel",
        f"{theirs}.weight",
        read=lambda x: x.transpose(2, 3, 1, 0),
        write=lambda x: x.transpose(3, 2, 0, 1),
    )
    return [kernel, *_bias(ours, theirs, bias)]


def attention(ours: str, theirs: Iterable[str], heads: int) -> list[Link]:
    """Links an `Attention` to the four `Linear`s of its query, key, value and output."""
    *inputs, out = theirs

    def split(x: np.ndarray) -> np.ndarray:
        return x.T.reshape(*x.shape[1:], heads, -1)

    def join(x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:-2], -1).T

    links = [
        Link(f"{ours}/{name}/{leaf}", f"{linear}.{their_leaf}", split, join)
        for name, linear in zip(("query", "key", "value"), inputs, strict=True)
        for leaf, their_leaf in (("kernel", "weight"), ("bias", "bias"))
    ]
    kernel = Link(
        f"{ours}/out/kernel",
        f"{out}.weight",
        lambda x: x.T.reshape(heads, -1, len(x)),
        lambda x: x.reshape(-1, x.shape[-1]).T,
    )
    return [*links, kernel, *_bias(f"{ours}/out", out, True)]


def batched(ours: str, theirs: str, rows: slice | None = None) -> Link:
    """Links an array that has a leading axis of 1 only here, such as position embeddings."""
    return Link(ours, theirs, lambda x: x[None], lambda x: x[0], rows)


def _bias(ours: str, theirs: str, present: bool) -> list[Link]:
    return [Link(f"{ours}/bias", f"{theirs}.bias")] if present else []


def trimmed(
    tensors: Mapping[str, np.ndarray], prefixes: Iterable[str], unused: Iterable[str] = ()
) -> Arrays:
    """Returns a backbone's tensors under the same names, whichever model it was saved in.

    Args:
        tensors: PyTorch's arrays.
        prefixes: What such models put before the backbone's names, such as "vit.".
        unused: The starts of the names to leave out, once their prefix is gone.
    """
    prefix = re.compile(f"^({'|'.join(map(re.escape, prefixes))})")
    starts = tuple(unused)
    bare = {prefix.sub("", name): x for name, x in tensors.items()}
    return {name: x for name, x in bare.items() if not name.startswith(starts)}


def read(links: Iterable[Link], tensors: Mapping[str, np.ndarray]) -> Arrays:
    """Returns `tensors` under our names, with `encoderblock_i` stacked.

    One that no link names keeps its name, and an absent one stays absent, so that `fill` lists
    both. Index buffers and BatchNorm's counters are dropped. What lies in a file is copied once.
    """
    arrays = {}
    used = set()
    for link in links:
        if link.theirs not in tensors:
            continue
        used.add(link.theirs)
        x = tensors[link.theirs]
        try:
            arrays[link.ours] = link.read(x if link.rows is None else x[link.rows])
        except (ValueError, IndexError):
            raise UserError(
                f"{link.theirs} has the shape {x.shape}, which does not fit its config.json."
            ) from None
    ignored = ("position_ids", "num_batches_tracked")
    rest = {k: x for k, x in tensors.items() if k not in used and not k.endswith(ignored)}
    stack_in_place(arrays)
    return {name: mapped.loaded(x, x.dtype) for name, x in arrays.items()} | rest


def write(links: Iterable[Link], arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Undoes `read`."""
    arrays = unstack(arrays)
    parts = defaultdict(list)
    for link in links:
        parts[link.theirs].append(link.write(arrays[link.ours]))
    return {name: xs[0] if len(xs) == 1 else np.concatenate(xs) for name, xs in parts.items()}


def stack(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Joins `encoderblock_0`, `encoderblock_1`, ... into one `encoderblock` with a depth axis."""
    result = dict(arrays)
    stack_in_place(result)
    return result


def stack_in_place(arrays: Arrays) -> None:
    """Like `stack`, but each layer leaves `arrays` once it is copied, so that it can be freed."""
    layers: dict[str, dict[int, str]] = defaultdict(dict)
    for name in arrays:
        match = re.fullmatch(r"((?:.*/)?encoderblock)_(\d+)(/.*)", name)
        if match:
            block, number, leaf = match.groups()
            layers[block + leaf][int(number)] = name
    for name, found in layers.items():
        has_no_gap = max(found) == len(found) - 1
        shapes = {arrays[k].shape for k in found.values()}
        if not has_no_gap or len(shapes) > 1:
            continue  # They stay apart, for `fill` to list.
        dtypes = {arrays[k].dtype for k in found.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.float32
        arrays[name] = mapped.empty((len(found), *shapes.pop()), dtype)
        for number, layer in found.items():
            mapped.copy(arrays.pop(layer), arrays[name][number, ...])


def unstack(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Undoes `stack`."""
    result: Arrays = {}
    for name, x in arrays.items():
        match = re.fullmatch(r"((?:.*/)?encoderblock)(/.*)", name)
        if match:
            block, leaf = match.groups()
            result |= {f"{block}_{i}{leaf}": layer for i, layer in enumerate(x)}
        else:
            result[name] = x
    return result


def under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries below `prefix/`, without it."""
    start = f"{prefix}/"
    return {k.removeprefix(start): x for k, x in arrays.items() if k.startswith(start)}


def subtree(prefix: str, arrays: Mapping[str, np.ndarray], source: str) -> Arrays:
    """Like `under`, for a part of `source` that a user has named. It refuses an unknown one."""
    found = under(prefix, arrays)
    if not found:
        raise unknown(f"part of {source}:", prefix, trees.unflatten(arrays))
    return found


def modernised(arrays: Arrays) -> Arrays:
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


def not_to_load(regexes: Iterable[str], known: Collection[str]) -> set[str]:
    """Returns the `known` names that the regexes of big_vision's `dont_load` match."""
    found = set()
    for regex in regexes:
        try:
            found |= {name for name in known if re.fullmatch(regex, name)}
        except (re.error, TypeError) as error:
            raise UserError(f"model_load.dont_load: {regex!r} is not a regex ({error}).") from error
        if "encoderblock_" in regex:
            raise UserError(f"model_load.dont_load takes all layers or none, unlike {regex!r}.")
    return found


def fill(shapes: trees.Tree, arrays: Mapping[str, np.ndarray], source: str) -> trees.Tree:
    """Returns `arrays` as a tree like `shapes`, or lists the names and shapes that differ."""
    mismatch = trees.describe_mismatch(dict(arrays), trees.flatten(shapes))
    if mismatch:
        raise UserError(
            f"The weights in {source} do not match the model. Change the config's model keys, "
            f"or give other weights.{mismatch}"
        )
    return trees.unflatten(arrays)
