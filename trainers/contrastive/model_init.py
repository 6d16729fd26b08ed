"""`model_init` of an image-text model, in all of big_vision's forms."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import completed
from jaxmem.errors import UserError, unknown
from jaxmem.models import Compute, ImageTower, TextTower
from jaxmem.trainer import Variables
from jaxmem.weights import Repo, fit_positions, kind, names, read_pretrained, split_source

from . import bert, hf, open_clip_layout, single_towers, text_length, two_towers

_log = logging.getLogger(__name__)
_PARTS = {"image": "img", "text": "txt", "t": "t", "b": "b", "img": "img", "txt": "txt"}
Init = str | Mapping[str, str | None] | None
"""A value of `config.model_init`."""
LOAD_KEYS = {"img_load_kw": {"dont_load": ()}, "txt_load_kw": {"dont_load": ()}}
"""The keys of `config.model_load`: regexes for each tower's parameters that start anew."""


class _Saved(NamedTuple):
    arrays: names.Arrays
    model: ConfigDict | None  # Its `config.model`, if it records one.
    is_one_tower: bool = False  # It is then a backbone, and has no head.


def load(config: ConfigDict, variables: Variables, init: object) -> Variables:
    """Replaces the shapes in `variables` by those arrays that `init` gives."""
    model = config.model
    whole = isinstance(init, str)
    parts = dict.fromkeys(("image", "text", "t", "b"), init) if whole else init
    if not isinstance(parts, Mapping) or not all(isinstance(x or "", str) for x in parts.values()):
        raise UserError(f"model_init is a name, or a dict of names, not {init!r}.")
    read = functools.cache(functools.partial(_read, assumed=model))
    params = dict(variables.params)
    for key, spec in parts.items():
        if key not in _PARTS:
            raise unknown("entry of model_init", key, _PARTS)
        if not spec:
            continue
        part = _PARTS[key]
        source, subtree = split_source(spec)
        saved = read(source)
        if saved.is_one_tower:
            _check_part(saved.arrays, part, whole, source)
        arrays = _select(saved.arrays, part, subtree, whole, source)
        if part == "b" and "b" in params and "b" not in arrays:
            _log.warning("%s has no b, so it starts at bias_init=%g.", source, model.bias_init)
        elif part == "b" and "b" in arrays and "b" not in params:
            _log.info("%s has a bias, which the softmax loss does not use.", source)
        elif part in ("img", "txt"):
            tower = saved._replace(arrays=arrays)
            params |= _load_tower(config, part, variables.params[part], tower, spec)
        elif part in params:
            params |= names.fill({part: variables.params[part]}, arrays, spec)
    return variables._replace(params=params)


def new_parameters(config: ConfigDict) -> str:
    """Returns a regex for the parameters that `model_init` does not give, such as BERT's head."""
    regexes = ["txt/head/.*"] if config.model.text.form == "bert" else []
    for part in "img", "txt":
        dont_load = config.model_load[f"{part}_load_kw"].dont_load
        names.not_to_load(dont_load, ())  # It refuses what is no regex.
        regexes += [f"{part}/(?:{regex})" for regex in dont_load]
    return "|".join(regexes)


def _load_tower(
    config: ConfigDict, part: str, tower: dict[str, Any], saved: _Saved, source: str
) -> dict[str, Any]:
    """Returns the shapes of a `tower` under `part`, with the saved arrays in their places."""
    model = config.model
    shapes = trees.flatten(tower)
    own = names.under(part, saved.arrays)
    strays = {name: x for name, x in saved.arrays.items() if not name.startswith(f"{part}/")}
    if part == "img" and not saved.model:
        own = names.modernised(own)
    if part == "txt" and saved.model and saved.model.text.form == "bert":
        bert.check_keys(model, saved.model, source)
    fresh = names.not_to_load(config.model_load[f"{part}_load_kw"].dont_load, [*shapes, *own])
    if saved.is_one_tower:
        fresh |= {"head/kernel", "head/bias"}
    arrays = strays | {f"{part}/{name}": x for name, x in own.items() if name not in fresh}
    _fit_positions(arrays, model, saved.model)
    if part == "txt":
        _fit_length(arrays, model, saved.model, config.schedule)
    wanted = {f"{part}/{name}": x for name, x in shapes.items() if name not in fresh}
    found = trees.flatten(names.fill(trees.unflatten(wanted), arrays, source))
    if saved.model and not (part == "txt" and saved.is_one_tower):  # BERT may be pooled any way.
        _check_conventions(part, model, saved.model, source)
    return trees.unflatten(trees.flatten({part: tower}) | found)


def _check_part(arrays: names.Arrays, part: str, whole: bool, source: str) -> None:
    """Refuses a model of one tower as the start of anything else."""
    key = "image" if names.under("img", arrays) else "text"
    if whole or _PARTS[key] != part:
        raise UserError(f"{source} has only one tower. Give it as model_init.{key}.")


def starting_bias(init: Init) -> float | None:
    """Returns the `b` of the weights that a finished run started from, if they have one."""
    found = _starting_part(init, "b").get("b")
    return None if found is None else float(found[0])


def starting_text_positions(init: Init) -> np.ndarray | None:
    """Returns all text positions of the weights that a finished run started from."""
    return _starting_part(init, "txt").get("txt/pos_embedding")


def starts_from_transformers(init: Init) -> bool:
    """Whether a run takes its text tower from a Hugging Face model."""
    source, _ = split_source(_spec_of(init, "txt"))
    return bool(source) and kind(source) == "hf"


def _spec_of(init: Init, part: str) -> str:
    if isinstance(init, Mapping):
        init = next((x for key, x in init.items() if x and _PARTS.get(key) == part), None)
    return init or ""


def _starting_part(init: Init, part: str) -> names.Arrays:
    """Returns a part of the weights that a run started from, or nothing if they are gone."""
    source, subtree = split_source(_spec_of(init, part))
    if not source:
        return {}
    try:
        return _select(_read(source).arrays, part, subtree, whole=False, source=source)
    except UserError as error:
        _log.info("Going on without the weights that the run started from. %s", error)
        return {}


def _read_hf(repo: Repo) -> tuple[names.Arrays, dict[str, Any]]:
    config = repo.json()
    has_two_towers = any(key.startswith("text_config") for key in config)
    if has_two_towers or str(config.get("model_type")).startswith(("siglip", "clip")):
        return hf.read(repo), dict(model=hf.model_of(config))
    arrays, model = single_towers.read(repo)
    return arrays, dict(model=model, is_one_tower=True)


def _read(source: str, assumed: ConfigDict | None = None) -> _Saved:
    """Reads any source. `assumed` stands in for the config of an open_clip checkpoint without."""
    bert.refuse_tensorflow(source)
    read_open_clip = functools.partial(open_clip_layout.read, assumed)
    arrays, recorded = read_pretrained(source, _read_hf, open_clip=read_open_clip)
    model = recorded.get("model", {})
    if "form" not in model:  # They are another method's weights, or record no config.
        return _Saved(arrays, None)
    whole_model = ConfigDict(completed(two_towers.own_keys(model), two_towers.MODEL_KEYS))
    return _Saved(arrays, whole_model, recorded.get("is_one_tower", False))


def _select(
    arrays: names.Arrays, part: str, subtree: str, whole: bool, source: str
) -> names.Arrays:
    """Returns the arrays that stand for `part`, under the names that they get in the model."""
    if subtree:
        if subtree in arrays:
            return {part: arrays[subtree].reshape(-1)}
        arrays = names.subtree(subtree, arrays, source)
    if part in ("t", "b"):
        return {part: arrays[part].reshape(-1)} if part in arrays else {}
    own = {name: x for name, x in arrays.items() if name.startswith(f"{part}/")}
    if whole:  # Whatever belongs to no part is listed as a mismatch, with the first.
        strays = {k: x for k, x in arrays.items() if k.partition("/")[0] not in _PARTS.values()}
        return own | strays
    return own or {f"{part}/{name}": x for name, x in arrays.items()}  # A file of one tower.


def _fit_positions(arrays: names.Arrays, model: ConfigDict, saved: ConfigDict | None) -> None:
    """Adapts the position embeddings in `arrays` to the model's resolution."""
    if "img/pos_embedding" in arrays:
        old = model_keys.grid(saved) if saved else None
        new = model_keys.grid(model)
        arrays["img/pos_embedding"] = fit_positions(arrays["img/pos_embedding"], old, new)


def _fit_length(
    arrays: names.Arrays, model: ConfigDict, saved: ConfigDict | None, schedule: object
) -> None:
    tower = _tower(model, "text")
    frozen = text_length.is_frozen(schedule, arrays, tower.spec.depth)
    trained = saved.text.max_len if saved else None
    text_length.fit(arrays, model.text.max_len, trained, tower.pool_type == "last", frozen)


def _tower(model: ConfigDict, name: str) -> ImageTower | TextTower:
    image, text = two_towers.towers(model, Compute())
    return image if name == "image" else text


def _check_conventions(part: str, model: ConfigDict, saved: ConfigDict, source: str) -> None:
    """Refuses settings that change what a tower computes, though none of its shapes."""
    name = "image" if part == "img" else "text"
    ours, theirs = _tower(model, name), _tower(saved, name)
    for key, used, trained in (
        ("activation", ours.spec.activation, theirs.spec.activation),
        ("pool_type", ours.pool_type, theirs.pool_type),
        ("epsilon", ours.spec.epsilon, theirs.spec.epsilon),
        ("causal", ours.spec.causal, theirs.spec.causal),
    ):
        if used != trained:
            raise UserError(
                f"{source} was trained with model.{name}.{key}={trained}, not {used}. Set it so."
            )
