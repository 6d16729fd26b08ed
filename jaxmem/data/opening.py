"""From a config's `data` entry to a source."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxmem.config.defaults import DATA_KEYS
from jaxmem.data import holdout, paths, splits
from jaxmem.data.mixture import Mixture
from jaxmem.data.shards.counts import EXACT
from jaxmem.data.shards.sharded import Sharded
from jaxmem.data.source import Examples, Source, as_source
from jaxmem.data.subset import Subset
from jaxmem.errors import UserError, unknown
from jaxmem.runtime.registry import Registry

_Opener = TypeVar("_Opener", bound=Callable[[dict[str, Any]], Examples])
_NAMED = Registry[Callable[[dict[str, Any]], Examples]]()
_MANY_PARTS = 16
"""More files of one pattern are shuffled as one source, as interleaving takes time for each."""


def register(name: str) -> Callable[[_Opener], _Opener]:
    """Returns a decorator that makes a function the data set of that `data.name`.

    The function takes the config's `data` entry, with every key set, and returns a
    `Source`, such as a list of dicts. `data.holdout` is applied to what it returns.
    """

    def decorator(opener: _Opener) -> _Opener:
        _NAMED.add(name, opener, opener)
        return opener

    return decorator


def check_data(data: Mapping[str, Any]) -> None:
    """Checks a config's `data` entry without opening anything. Empty values are unset."""
    if not isinstance(data, Mapping):
        raise UserError(f'data must be like dict(name="digit_strips", split="test"), not {data!r}.')
    for key, value in data.items():
        if value and key not in DATA_KEYS and key != "holdout_from":
            raise unknown("data option", key, DATA_KEYS)
    if not data.get("name") and not data.get("path"):
        raise UserError(
            "data.path is not set. Give a table, a folder or tar shards, such as "
            "--config.input.data.path=pairs.csv, or a TFDS data set as data.name."
        )
    if not isinstance(data.get("path") or "", str | os.PathLike):
        raise UserError(f"data.path is one string, with :: between sources, not {data['path']!r}.")
    share = data.get("holdout") or 0
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise UserError(f"data.holdout is a share from 0 to below 1, such as 0.1, not {share!r}.")
    try:
        "".encode(data.get("encoding") or "utf-8")
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"data.encoding={data['encoding']!r} is not an encoding. Give a name that Python "
            "knows, such as cp1250, cp1251, shift_jis or utf-8."
        ) from None
    if data.get("path"):
        _weights(data)
        _totals(data)
    elif data.get("weights") or data.get("resample") or data.get("mask_path"):
        raise UserError(
            "data.mask_path, weights and resample apply to data.path, which is not set."
        )


def open_source(data: Mapping[str, Any]) -> Source:
    """Opens a config's `data` entry: its `path`, else the data set of its `name`."""
    check_data(data)
    return _open(data, training=False)


def open_for_training(data: Mapping[str, Any]) -> Source:
    """Like `open_source`, but many shards are not counted first, so the length may be inexact."""
    check_data(data)
    return _open(data, training=True)


def _open(data: Mapping[str, Any], training: bool) -> Source:
    data = splits.with_defaults(data)
    split, share = data["split"], data["holdout"]
    exact = not training or share > 0 or data["edition"] == 1
    heldout = split == splits.HELDOUT and share > 0
    stored = data["holdout_from"] if heldout else split
    whole = {**data, "split": stored, "holdout": 0}
    request = whole | {"training": training, "named": False}
    where = os.fspath(data["path"] or data["name"])
    parts: list[Source] = []
    weights: list[float] = []
    groups: list[int] = []
    if data["mask_path"]:
        parts = [paths.open_masks(where, os.fspath(data["mask_path"]), request)]
    elif data["path"]:
        weights = _weights(data)
        for pattern, total in zip(_patterns(data), _totals(data), strict=True):
            opened = paths.open_path(pattern, request | {"num_examples": EXACT if exact else total})
            if not exact and total not in (0, EXACT) and not _is_sharded(opened):
                raise UserError(
                    f"data.num_examples is for one set of tar or Parquet shards, which {pattern} "
                    "is not. Leave it unset, or give 0 for that part."
                )
            parts += opened
            groups.append(len(opened))
    elif opener := _NAMED.find(where):
        parts = [as_source(opener(whole))]
    else:
        from jaxmem.data.tfds.tfds_source import open_tfds  # TFDS takes seconds to import.

        parts = [open_tfds(whole)]
    has_split = stored in ("train", splits.ALL) or all(x.split for x in parts)
    if data["path"] and not has_split:
        raise UserError(
            f'{where} has no split {split!r}. Its one split is "train"; data.holdout=0.1 sets a '
            'tenth of that aside as "heldout". --config.evals.NAME=None switches an evaluator off.'
        )
    if not (total := sum(map(len, parts))):
        raise UserError(f"{where} has no examples.")
    if splits.is_divided(data, training=training):
        copies = bool(data["path"]) and data["edition"] > 2  # Other data is hashed by content.
        parts = holdout.divide(parts, share, heldout=heldout, copies=copies)
        if not any(map(len, parts)):
            raise UserError(
                f"data.holdout={share} leaves none of the {total} examples of {where} for the "
                f"split {split!r}. {'Raise' if heldout else 'Lower'} it, or add data."
            )
    return parts[0] if len(parts) == 1 else _mixed(parts, groups, weights, data["edition"])


def _is_sharded(parts: list[Source]) -> bool:
    whole = parts[0].whole if isinstance(parts[0], Subset) else parts[0]
    return len(parts) == 1 and isinstance(whole, Sharded)


def _mixed(parts: list[Source], groups: list[int], weights: list[float], edition: int) -> Source:
    """Each of the `groups` is the number of `parts` that one pattern matched, and has a weight."""
    remaining, weighted = iter(parts), list[tuple[Source, float]]()
    for count, weight in zip(groups, weights, strict=True):
        group = list(itertools.islice(remaining, count))
        if count > _MANY_PARTS and edition > 1 and not any(x.blocks is not None for x in group):
            group = [Mixture(group)]
        weighted += [(part, weight) for part in group]
    return Mixture(*zip(*weighted, strict=True))


def _patterns(data: Mapping[str, Any]) -> list[str]:
    patterns = [pattern.strip() for pattern in os.fspath(data["path"]).split("::")]
    if not all(patterns):
        raise UserError(f"data.path has an empty part: {data['path']!r}.")
    return patterns


def _totals(data: Mapping[str, Any]) -> list[int | str]:
    """Returns the number of examples in each part of the path. It is 0 where none is given."""
    count, given = len(_patterns(data)), data.get("num_examples") or 0
    if given in (0, EXACT):
        return [given] * count
    items = given if isinstance(given, list | tuple) else str(given).split("::")
    try:
        totals: list[Any] = [x if x == EXACT else int(float(x or 0)) for x in items]
    except (OverflowError, TypeError, ValueError):
        totals = []
    if len(totals) != count or any(x != EXACT and x < 0 for x in totals):
        raise UserError(
            f"data.num_examples is {EXACT!r}, or a number for each of the {count} parts of "
            f"data.path, such as {'::'.join(['3000000'] * count)}, not {given!r}."
        )
    return totals


def _weights(data: Mapping[str, Any]) -> list[float]:
    """Returns a weight for each part of the path, from open_clip's "1::2" or a sequence."""
    count, given = len(_patterns(data)), data.get("weights")
    if not given:
        return [1.0] * count
    try:
        items = given if isinstance(given, list | tuple) else str(given).split("::")
        weights = [float(item) for item in items]
    except (TypeError, ValueError):
        weights = []
    if len(weights) != count or not any(weights) or not all(0 <= w < math.inf for w in weights):
        raise UserError(
            f"data.weights needs a number, not negative, for each of the {count} parts of "
            f"data.path, such as {'::'.join(['1'] * count)!r}, not {given!r}."
        )
    return weights
