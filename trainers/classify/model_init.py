"""`model_init` of a classifier, with big_vision's `model_load.dont_load`."""

import functools
import logging
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.errors import UserError
from jaxmem.evaluators import match_classes
from jaxmem.trainer import Variables
from jaxmem.weights import fit_positions, kind, names, read_pretrained, split_source

from . import npz, released

_log = logging.getLogger("jaxmem")
_CONVENTIONS = ("activation", "epsilon")
"""Keys that change what a tower computes, though none of its shapes."""


def load(config: ConfigDict, model: ConfigDict, variables: Variables, source: object) -> Variables:
    """Replaces the shapes in `variables` by the source's arrays, but for those not to be loaded."""
    if not isinstance(source, str):
        raise UserError(f"model_init of a classifier is one name, not {source!r}.")
    place, subtree = split_source(npz.SHORT_NAMES.get(source, source))
    read = functools.partial(released.read, model)
    arrays, recorded = read_pretrained(place, read, timm=read, open_clip=read)
    saved = recorded.get("model", {})
    class_names = list(recorded.get("class_names") or ())
    if not subtree and "img/embedding/kernel" in arrays:
        subtree = "img"  # A two-tower checkpoint: take its image tower.
    if subtree:
        arrays = names.subtree(subtree, arrays, place)
        saved = saved.get("image", {})
        class_names = []
    is_hf = kind(place) == "hf"
    if not is_hf:
        arrays = names.modernised(arrays)

    for key in _CONVENTIONS:
        if saved.get(key, "default") not in (model[key], "default"):
            raise UserError(f"{source} was trained with model.{key}={saved[key]}. Set it so.")
    shapes = trees.flatten(variables.params)
    _fit_tokens(arrays, shapes)
    fresh = names.not_to_load(config.model_load.dont_load, [*shapes, *arrays])
    if "head/kernel" not in arrays:
        _log.info("%s has no head, so that starts anew.", source)
        fresh |= {"head/kernel", "head/bias"}
    arrays = {name: x for name, x in arrays.items() if name not in fresh}
    _fit_head(arrays, class_names, config, source)
    head = arrays.get("head/kernel")
    if head is not None and head.shape != shapes["head/kernel"].shape:
        raise UserError(
            f"The head in {source} has the shape {head.shape}, but the model's has "
            f"{shapes['head/kernel'].shape}. For other classes, start it anew with "
            "model_load.dont_load=['head/.*']."
        )
    if "pos_embedding" in arrays:
        arrays["pos_embedding"] = fit_positions(
            arrays["pos_embedding"],
            _grid(saved),
            model_keys.grid(model),
            bicubic=is_hf,
            antialias=recorded.get("antialias", False),
        )
    wanted = trees.unflatten({name: x for name, x in shapes.items() if name not in fresh})
    found = trees.flatten(names.fill(wanted, arrays, source))
    return variables._replace(params=trees.unflatten(shapes | found))


def _fit_tokens(arrays: names.Arrays, shapes: dict[str, Any]) -> None:
    """Rearranges the tokens before the patches as `shapes` has them, which changes no result."""
    for name in ("cls", "registers"):
        position = f"{name}_pos_embedding"
        if name not in arrays:
            continue
        if position in shapes:
            arrays.setdefault(position, np.zeros_like(arrays[name]))
        elif position in arrays:
            arrays[name] = arrays[name] + arrays.pop(position).astype(np.float32)
    if "cls" in arrays and "cls" not in shapes and "registers" in shapes:
        tokens = [arrays.pop(name) for name in ("cls", "registers") if name in arrays]
        arrays["registers"] = np.concatenate(tokens, axis=1, dtype=np.float32)


def _grid(saved: dict[str, Any]) -> tuple[int, int] | None:
    """Returns the grid of patches that saved `model` keys describe, if they give a resolution."""
    if not saved.get("res"):
        return None
    return model_keys.grid(ConfigDict({"variant": "", "patch_size": None} | saved))


def _fit_head(arrays: names.Arrays, known: list[str], config: ConfigDict, source: str) -> None:
    """Gives each of the run's classes the part of the head that the `known` class of its name has.

    The others start anew. If no name is shared, as with words for WordNet ids, nothing is moved.
    """
    wanted = list(config.class_names)
    head = {name: arrays[name] for name in ("head/kernel", "head/bias") if name in arrays}
    if not head:
        return
    count = next(iter(head.values())).shape[-1]
    numbers = [str(number) for number in range(count)]
    if set(wanted or known) == set(numbers):  # A class with no name is called by its number.
        known = known or numbers
        wanted = wanted or numbers
    if not known or not wanted or wanted == known:
        return
    places = match_classes(wanted, known)
    new = [name for name, place in zip(wanted, places, strict=True) if place is None]
    if new == wanted:
        if len(wanted) == len(known):
            _log.warning(
                "The head in %s has none of the run's class names, so classes are paired by place: "
                "%r as %r, and so on. If they are other classes, start the head anew.",
                source,
                wanted[0],
                known[0],
            )
        return
    if new:
        _log.warning(
            "The head in %s lacks %d of the run's classes, which start anew: %s.",
            source,
            len(new),
            ", ".join(new[:5]),
        )
    columns = [place or 0 for place in places]
    is_new = np.array([place is None for place in places])
    for name, array in head.items():
        start = config.init_head_bias if name == "head/bias" else 0
        arrays[name] = np.where(is_new, np.array(start, array.dtype), array[..., columns])
