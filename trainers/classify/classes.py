"""The classes of a run: how many there are, what they are called, and how a batch gives them."""

import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config import plain
from jaxmem.data import BadRecord, Source, open_for_training, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import match_classes

_PROBES = 100


def count(config: ConfigDict | Mapping[str, Any]) -> int:
    """Returns the number of classes. A plan that has neither that nor data assumes ImageNet's."""
    return config.get("num_classes") or len(config.get("class_names", ())) or 1000


def label_key(pp: str) -> str:
    """Returns "labels" if `pp` makes such rows, as `onehot` does. Else "label" holds a number."""
    return "labels" if parse_pp(pp).origin("labels") else "label"


def uses_own_label(pp: str) -> bool:
    """Whether the labels are the source's "label", which is what its `class_names` name."""
    return parse_pp(pp).origin(label_key(pp)) in (None, "label")


def from_data(config: ConfigDict, source: Source | None) -> dict[str, Any]:
    """Returns `num_classes` and `class_names` as the data has them, where the config is silent."""
    total = config.num_classes or len(config.class_names)
    data = config.input.data
    is_training = source is not None
    if source is None:
        if total or not (data.name or data.path):
            return {"num_classes": total or None}
        source = open_for_training(plain(data))
    has_own_labels = uses_own_label(config.input.pp)
    names = list(source.class_names) if has_own_labels else []
    numbers = list(source.label_numbers) if has_own_labels else []
    if numbers and min(numbers) < 0:
        raise UserError(
            f"The data has the label {min(numbers)}, but labels count from 0. "
            "A blank one counts as -1."
        )
    found = len(names) or max(numbers, default=-1) + 1
    total = total or found
    if not total:
        raise UserError(
            "The data does not say what its classes are. Give a folder with a subfolder for each "
            "class, or a table with a label column, or set num_classes."
        )
    if is_training and found and label_key(config.input.pp) == "label":
        _refuse_lists(source, total)
    if found > total:
        raise UserError(
            f"The data has {found} classes, but num_classes is {total}. Set it to {found}, or to "
            "None to follow the data."
        )
    if 0 < len(names) < total:
        logging.getLogger("jaxmem").warning("The data has %d of the %d classes.", found, total)
    given = list(config.class_names)
    places = match_classes(names, given)
    if any(place not in (None, own) for own, place in enumerate(places)):
        raise UserError("class_names has the data's classes in another order. Leave it unset.")
    if not given and len(names) == total:
        given = names
    return {"num_classes": total, "class_names": given}


def _refuse_lists(source: Source, total: int) -> None:
    """Refuses data whose labels are lists. If one is, all are, so the first good example tells."""
    for index in range(min(len(source), _PROBES)):
        try:
            label = source[index].get("label")
        except BadRecord:
            continue
        if isinstance(label, list):
            raise UserError(
                f"The data has lists of labels, from {total} classes, but input.pp takes one label "
                f"for each image. With vit_finetune.py, add the argument multilabel={total}. "
                f'Elsewhere set loss=sigmoid_xent, and end each pp with onehot({total},key="label",'
                'key_result="labels")|keep("image","labels").'
            )
        return
