"""From a config's `data` entry to a source."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxmem.config.defaults import DATA_KEYS
from jaxmem.data import paths, splits
from jaxmem.data.shards.counts import EXACT
from jaxmem.data.shards.sharded import Sharded
from jaxmem.data.source import Examples, Source, as_source
from jaxmem.data.splits import Data, Request
from jaxmem.data.views import holdout
from jaxmem.data.views.mixture import Mixture
from jaxmem.data.views.subset import Subset
from jaxmem.errors import UserError, unknown
from jaxmem.runtime.registry import Registry

_Opener = TypeVar("_Opener", bound=Callable[[dict[str, Any]], Examples])
_NAMED = Registry[Callable[[dict[str, Any]], Examples]]()
_MANY_PARTS = 16
"""More files of one pattern are shuffled as one source, as interleaving takes time for each."""


def register(name: str) -> Callable[[_Opener], _Opener]:
    """Returns a decorator that makes a function the data set of that `data.name`.

    The function takes the config's `data` entry, with every key set. It returns a `Source`, or
    anything with `len` and indexing that gives dicts. `data.holdout` is applied to that.
    """

    def decorator(opener: _Opener) -> _Opener:
        _NAMED.add(name, opener, opener)
        return opener

    return decorator


def open_source(data: Data) -> Source:
    """Opens a config's `data` entry: its `path`, else the data set of its `name`."""
    check_data(data)
    return _open(Request.of(data), data)


def open_for_training(data: Data) -> Source:
    """Like `open_source`, but many shards are not counted first, so the length may be inexact."""
    check_data(data)
    return _open(Request.of(data)._replace(training=True), data)


def open_for_scoring(data: Data) -> Source:
    """Like `open_source`, but in CLIP_benchmark's layout the default split is `test`, as there."""
    check_data(data)
    prefers_test = not data.get("split") and not data.get("holdout")
    return _open(Request.of(data)._replace(prefers_test=prefers_test), data)


def stated_total(data: Data) -> int:
    """Returns the sum of `data.num_examples`, or 0 unless that gives a number for every part."""
    if not data.get("num_examples"):
        return 0
    request = Request.of(data)
    totals = _totals(request._replace(path=request.path or "unset"))
    numbers = [total for total in totals if isinstance(total, int) and total]
    return sum(numbers) if len(numbers) == len(totals) else 0


def check_data(data: Data) -> None:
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
        request = Request.of(data)
        _weights(request)
        _totals(request)
    elif data.get("weights") or data.get("resample") or data.get("mask_path"):
        raise UserError(
            "data.mask_path, weights and resample apply to data.path, which is not set."
        )


def _open(data: Request, entry: Data) -> Source:
    """Opens the stored split, applies `data.holdout` to it, and mixes its parts."""
    where = data.path or data.name
    is_heldout = data.split == splits.HELDOUT and data.holdout > 0
    stored = data._replace(split=data.holdout_from) if is_heldout else data
    groups = _open_path(stored) if data.path else [[_open_named(stored, entry)]]
    parts = [part for group in groups for part in group]

    has_split = stored.split in ("train", splits.ALL) or all(part.split for part in parts)
    if data.path and not has_split:
        raise UserError(
            f'{where} has no split {data.split!r}. Its one split is "train"; data.holdout=0.1 sets '
            'a tenth of that aside as "heldout". --config.evals.NAME=None switches an evaluator '
            "off."
        )
    total = sum(map(len, parts))
    if not total:
        raise UserError(f"{where} has no examples.")

    if splits.is_divided(data):
        copies = bool(data.path) and not data.simple_holdout  # Other data is hashed by content.
        parts = holdout.divide(parts, data.holdout, heldout=is_heldout, copies=copies)
        if not any(map(len, parts)):
            remedy = "Raise" if is_heldout else "Lower"
            raise UserError(
                f"data.holdout={data.holdout} leaves none of the {total} examples of {where} for "
                f"the split {data.split!r}. {remedy} it, or add data."
            )
    if len(parts) == 1:
        return parts[0]
    return _mixed(parts, [len(group) for group in groups], _weights(data))


def _open_named(data: Request, entry: Data) -> Source:
    opener = _NAMED.find(data.name)
    if opener:
        return as_source(opener(splits.with_defaults(entry) | {"split": data.split, "holdout": 0}))
    from jaxmem.data.tfds.source import open_tfds  # TFDS takes seconds to import.

    return open_tfds(data)


def _open_path(data: Request) -> list[list[Source]]:
    """Returns the sources that each pattern of `data.path` matches."""
    if data.mask_path:
        return [[paths.open_masks(data)]]
    if not data.training or data.holdout:
        exact = data._replace(num_examples=EXACT)
        return [paths.open_pattern(pattern, exact) for pattern in _patterns(data)]
    groups = []
    for pattern, total in zip(_patterns(data), _totals(data), strict=True):
        group = paths.open_pattern(pattern, data._replace(num_examples=total))
        if total not in (0, EXACT) and not _is_sharded(group):
            raise UserError(
                f"data.num_examples is for one set of tar or Parquet shards, which {pattern} "
                "is not. Leave it unset, or give 0 for that part."
            )
        groups.append(group)
    return groups


def _is_sharded(parts: list[Source]) -> bool:
    whole = parts[0].whole if isinstance(parts[0], Subset) else parts[0]
    return len(parts) == 1 and isinstance(whole, Sharded)


def _mixed(parts: list[Source], counts: list[int], weights: list[float]) -> Source:
    """Mixes the parts. Each pattern has one of the `weights`, and matched `counts` parts."""
    remaining = iter(parts)
    members: list[Source] = []
    member_weights: list[float] = []
    for count, weight in zip(counts, weights, strict=True):
        group = list(itertools.islice(remaining, count))
        if count > _MANY_PARTS and all(part.blocks is None for part in group):
            group = [Mixture(group)]
        members += group
        member_weights += [weight] * len(group)
    return Mixture(members, member_weights)


def _patterns(data: Request) -> list[str]:
    patterns = [pattern.strip() for pattern in data.path.split("::")]
    if not all(patterns):
        raise UserError(f"data.path has an empty part: {data.path!r}.")
    return patterns


def _totals(data: Request) -> list[int | str]:
    """Returns the number of examples in each part of the path. It is 0 where none is given."""
    count = len(_patterns(data))
    given = data.num_examples
    if not given:
        return [0] * count
    if given == EXACT:
        return [EXACT] * count
    totals: list[int | str]
    try:
        totals = [EXACT if item == EXACT else int(float(item or 0)) for item in _items(given)]
    except (OverflowError, TypeError, ValueError):
        totals = []
    if len(totals) != count or any(isinstance(total, int) and total < 0 for total in totals):
        raise UserError(
            f"data.num_examples is {EXACT!r}, or a number for each of the {count} parts of "
            f"data.path, such as {'::'.join(['3000000'] * count)}, not {given!r}."
        )
    return totals


def _weights(data: Request) -> list[float]:
    """Returns a weight for each part of the path."""
    count = len(_patterns(data))
    if not data.weights:
        return [1.0] * count
    try:
        weights = [float(item) for item in _items(data.weights)]
    except (TypeError, ValueError):
        weights = []
    if len(weights) != count or not any(weights) or not all(0 <= w < math.inf for w in weights):
        raise UserError(
            f"data.weights needs a number, not negative, for each of the {count} parts of "
            f"data.path, such as {'::'.join(['1'] * count)!r}, not {data.weights!r}."
        )
    return weights


def _items(given: object) -> list[Any]:
    """Returns the values in a sequence, or in open_clip's "1::2"."""
    return list(given) if isinstance(given, list | tuple) else str(given).split("::")
