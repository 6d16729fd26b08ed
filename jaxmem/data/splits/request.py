"""What a config's `data` entry asks for, with its defaults filled in."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmem.config.defaults import DATA_KEYS, default_values
from jaxmem.data.splits.names import HELDOUT

Data = Mapping[str, Any]
"""A config's `data` entry, as it is written."""


class Request(NamedTuple):
    """The keys of a `data` entry, and what is learnt while it is being opened.

    `DATA_KEYS` and the manual explain the keys.
    """

    name: str
    split: str
    data_dir: str
    path: str
    mask_path: str
    holdout: float
    image_key: str
    caption_key: str
    negative_key: str
    encoding: str
    weights: str | Sequence[float] | None
    resample: bool
    caption_lines: bool
    num_examples: int | str | Sequence[int | str] | None
    ignore_marks: bool
    simple_holdout: bool
    estimate_counts: bool
    plain_folder: bool

    holdout_from: str
    """The split that the held-out share is taken from."""

    training: bool = False
    """Whether a run is going to train on it."""

    prefers_test: bool = False
    """Whether it is to be scored, and no split was asked for."""

    named: bool = False
    """Whether the user asked for this very file or folder as validation or test data."""

    @classmethod
    def of(cls, data: Data) -> "Request":
        values = with_defaults(data)
        values |= {key: os.fspath(values[key]) for key in ("path", "mask_path")}
        return cls(**{key: values[key] for key in (*DATA_KEYS, "holdout_from")})


def with_defaults(data: Data) -> dict[str, Any]:
    """Returns a `data` entry with every key set. Empty values count as unset."""
    defaults = default_values(DATA_KEYS) | {"holdout_from": "train"}
    return {**data, **{key: value for key, value in defaults.items() if not data.get(key)}}


def for_evaluator(train_data: Data, eval_data: Data) -> dict[str, Any]:
    """Completes an evaluator's `data`. With no `name` or `path`, it is a split of the run's data.

    Its held-out share then comes from the split that the run trains on, whatever that is called.
    """
    if eval_data.get("name") or eval_data.get("path"):
        return dict(eval_data)
    train = with_defaults(train_data)
    if (
        train["holdout"]
        and not train["simple_holdout"]
        and train["split"] not in ("train", HELDOUT)
    ):
        return {**train_data, "holdout_from": train["split"], **eval_data}
    return {**train_data, **eval_data}
