"""`model_init` of an image-text model, in all of big_vision's forms."""

import functools
import logging
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import completed
from jaxmem.errors import UserError, unknown
from jaxmem.models import Compute
from jaxmem.trainer import Variables
from jaxmem.weights import (
    Repo,
    kind,
    names,
    read_run,
    resize_grid,
    run_config,
)

from . import hf, two_towers

_log = logging.getLogger(__name__)
_PARTS = {"image": "img", "text": "txt", "t": "t", "b": "b", "img": "img", "txt": "txt"}
Init = str | Mapping[str, str | None] | None
"""A value of `config.model_init`."""


class _Saved(NamedTuple):
    arrays: names.Arrays
    model: ConfigDict | None  # Its `config.model`, if it records one.


def load(model: ConfigDict, variables: Variables, init: Any) -> Variables:
    """Replaces the shapes in `variables` by those arrays that `init` gives."""
    whole = isinstance(init, str)
    parts = dict.fromkeys(("image", "text", "t", "b"), init) if whole else init
    if not isinstance(parts, Mapping) or not all(isinstance(x or "", str) for x in parts.values()):
        raise UserError(f"model_init is a name, or a dict of names, not {init!r}.")
    read, params = functools.cache(_read), dict(variables.params)
    for key, spec in parts.items():
        if key not in _PARTS:
            raise unknown("entry of model_init", key, _PARTS)
        if not spec:
            continue
        part, (source, subtree) = _PARTS[key], _split(spec)
        saved = read(source)
        arrays = _select(saved.arrays, part, subtree, whole, source)
        if part == "b" and ("b" in params) != ("b" in arrays):
            if "b" in params:
                _log.warning("%s has no b, so it starts at bias_init=%g.", source, model.bias_init)
            else:
                _log.warning("%s has a b, which the softmax loss does not use.", source)
        elif part in params:
            _fit_positions(arrays, model, saved.model)
            params |= names.fill({part: variables.params[part]}, arrays, spec)
            if saved.model and part in ("img", "txt"):
                _check_conventions(part, model, saved.model, source)
    return variables._replace(params=params)


def starting_bias(init: Init) -> float | None:
    """Returns the `b` of the weights that a finished run started from, if they have one."""
    found = _starting_part(init, "b").get("b")
    return None if found is None else float(found[0])


def starting_text_positions(init: Init) -> np.ndarray | None:
    """Returns all text positions of the weights that a finished run started from."""
    return _starting_part(init, "txt").get("txt/pos_embedding")


def starts_from_transformers(init: Init) -> bool:
    """Whether a run takes its text tower from a Hugging Face model."""
    source, _ = _split(_spec_of(init, "txt"))
    return bool(source) and kind(source) == "hf"


def _spec_of(init: Init, part: str) -> str:
    if isinstance(init, Mapping):
        init = next((x for key, x in init.items() if x and _PARTS.get(key) == part), None)
    return init or ""


def _starting_part(init: Init, part: str) -> names.Arrays:
    """An export does without weights that are gone."""
    source, subtree = _split(_spec_of(init, part))
    if not source:
        return {}
    try:
        return _select(_read(source).arrays, part, subtree, False, source)
    except UserError as error:
        _log.info("Going on without the weights that the run started from. %s", error)
        return {}


def _split(spec: str) -> tuple[str, str]:
    """Splits `./x.npz:img`, but not `gs://bucket/x.npz`, nor a folder with a colon in its name."""
    match = re.fullmatch(r"(.+):(\w[\w/]*)", spec)
    return (
        (match[1], match[2]) if match and not epath.Path(spec).expanduser().exists() else (spec, "")
    )


def _read(source: str) -> _Saved:
    if kind(source) == "hf":
        repo = Repo(source)
        arrays, model = hf.read(repo), hf.model_of(repo.json())
    else:
        arrays, model = trees.flatten(read_run(source).params), run_config(source).get("model", {})
    if "form" not in model:  # They are another method's weights, or record no config.
        return _Saved(arrays, None)
    known = {key: model[key] for key in model.keys() & two_towers.MODEL_KEYS.keys()}
    return _Saved(arrays, ConfigDict(completed(known, two_towers.MODEL_KEYS)))


def _select(
    arrays: names.Arrays, part: str, subtree: str, whole: bool, source: str
) -> names.Arrays:
    """Returns the arrays that stand for `part`, under the names that they get in the model."""
    if subtree:
        if subtree in arrays:
            return {part: arrays[subtree].reshape(-1)}
        if not (found := names.under(subtree, arrays)):
            raise unknown(f"part of {source}:", subtree, trees.unflatten(arrays))
        arrays = found
    if part in ("t", "b"):
        return {part: arrays[part].reshape(-1)} if part in arrays else {}
    own = {name: x for name, x in arrays.items() if name.startswith(f"{part}/")}
    if whole:  # Whatever belongs to no part is listed as a mismatch, with the first.
        strays = {k: x for k, x in arrays.items() if k.partition("/")[0] not in _PARTS.values()}
        return own | strays
    return own or {f"{part}/{name}": x for name, x in arrays.items()}  # A file of one tower.


def _fit_positions(arrays: names.Arrays, model: ConfigDict, saved: ConfigDict | None) -> None:
    if (x := arrays.get("img/pos_embedding")) is not None and x.ndim == 3:
        side, new = math.isqrt(x.shape[1]), model_keys.grid(model)
        guess = new if math.prod(new) == x.shape[1] else (side, side)
        old = model_keys.grid(saved) if saved else guess
        if old != new and math.prod(old) == x.shape[1]:
            _log.info("Resizing the image's position embeddings from %s to %s.", old, new)
            arrays["img/pos_embedding"] = resize_grid(x, old, new)
    length = model.text.max_len
    if (x := arrays.get("txt/pos_embedding")) is not None and x.ndim == 3 and x.shape[1] > length:
        _log.info("Keeping %d of the text's %d position embeddings.", length, x.shape[1])
        pools_last = two_towers.towers(model, Compute())[1].pool_type == "last"
        last = length - 1
        if pools_last:  # It keeps the position at which it was trained to pool.
            last = max(last, saved.text.max_len - 1) if saved else -1
        arrays["txt/pos_embedding"] = x[:, [*range(length - 1), last]]


def _check_conventions(part: str, model: ConfigDict, saved: ConfigDict, source: str) -> None:
    """Refuses settings that change what a tower computes, though none of its shapes."""
    index, name = (0, "image") if part == "img" else (1, "text")
    ours, theirs = (two_towers.towers(keys, Compute())[index] for keys in (model, saved))
    for key, used, trained in (
        ("activation", ours.spec.activation, theirs.spec.activation),
        ("pool_type", ours.pool_type, theirs.pool_type),
    ):
        if used != trained:
            raise UserError(
                f"{source} was trained with model.{name}.{key}={trained}, not {used}. Set it so."
            )
