"""Each source numbers its own classes. This gives an evaluator's data the numbers of another."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import BadRecord, Example, Source, open_for_training, open_source, parse_pp
from jaxmem.data.opening import open_for_scoring
from jaxmem.errors import UserError
from jaxmem.evaluators.base import Model, Options
from jaxmem.evaluators.class_matching import match_classes
from jaxmem.evaluators.feed import Feed


class Labelled(NamedTuple):
    """Images, and the one label of each."""

    images: Feed
    labels: np.ndarray

    def features(self, model: Model) -> np.ndarray:
        """Returns the model's features of each image, on the host."""
        features = self.images.embed(model, "image")[: self.images.count]
        return features.astype(np.float32, copy=False)


def open_labelled(data: Mapping[str, Any], pp: str, config: Mapping[str, Any]) -> Source:
    """Opens `data`. If `pp` uses its "label", that is matched by name to `config.class_names`."""
    source = open_for_scoring(data)
    trained = list(config.get("class_names", ()))
    if not _uses_own_label(pp) or not (trained or config.get("num_classes")):
        return source
    training_data = config["input"]["data"]
    is_training_data = all(data.get(key, "") == training_data[key] for key in ("name", "path"))
    names = list(source.class_names)
    if is_training_data and not (names and trained):
        return source
    if not trained and _are_numbers(names):
        trained = _names_in(training_data)
    if not trained:
        return _by_number(source, config["num_classes"], "The training data")
    if is_training_data and len(names) == len(trained) and None in match_classes(names, trained):
        return source  # `config.class_names` gives the same classes other names.
    return _numbered_as(source, trained, "The training data")


def open_fit_and_test(
    fit: Options, test: Options, config: Mapping[str, Any], mesh: Mesh
) -> tuple[Labelled, Labelled]:
    """Opens the data to fit a classifier to, and that to score it on, with the same classes."""
    fit_source, test_source = open_source(fit.data), test.open_data()
    if _uses_own_label(fit.pp) and _uses_own_label(test.pp):
        test_source = _with_classes_of(fit_source, test_source)
    return _labelled(fit_source, fit, config, mesh), _labelled(test_source, test, config, mesh)


def _with_classes_of(fit: Source, test: Source) -> Source:
    """Returns `test`, with its classes numbered as those of `fit` are."""
    owner = "The data to fit to"
    known = list(fit.class_names)
    if known:
        return _numbered_as(test, known, owner)
    count = max(fit.label_numbers) + 1 if fit.label_numbers else len(test.class_names)
    return _by_number(test, count, owner)


def _labelled(source: Source, options: Options, config: Mapping[str, Any], mesh: Mesh) -> Labelled:
    pipeline = parse_pp(options.pp)
    batch_size = options.pass_size(config, mesh)
    labels = Feed(source, pipeline.only("label"), ["label"], batch_size, mesh).collect("label")
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise UserError("Each example needs one whole label of 0 or more. Check the split.")
    return Labelled(Feed(source, pipeline, ["image"], batch_size, mesh), labels)


def _uses_own_label(pp: str) -> bool:
    """Whether the label after `pp` comes from the source's "label", which `class_names` names."""
    pipeline = parse_pp(pp)
    return {pipeline.origin("label"), pipeline.origin("labels")} <= {None, "label"}


def _are_numbers(names: Sequence[str]) -> bool:
    return bool(names) and all(name.isdecimal() for name in names)


def _names_in(data: Mapping[str, Any]) -> list[str]:
    """Returns the class names of the training data, if it can be opened.

    A run's config lacks them if its folders have fewer classes than `num_classes`.
    """
    if data["path"]:
        with contextlib.suppress(UserError):  # The training data need not be there any more.
            return list(open_for_training(data).class_names)
    return []


def _by_number(source: Source, count: int, owner: str) -> Source:
    """Pairs the source with `count` classes that have no names. Its class "10" is the label 10."""
    names = list(source.class_names)
    if _are_numbers(names) and max(map(int, names)) < count:
        return _Renumbered(source, dict(enumerate(map(int, names))))
    if names:
        logging.getLogger(__name__).warning(
            "%s does not name its classes, so they are paired by place: %r as 0, and so on.",
            owner,
            names[0],
        )
    return source


def _numbered_as(source: Source, known: Sequence[str], owner: str) -> Source:
    """Returns the source with each label as the place of its class in `known`."""
    names = list(source.class_names)
    if names:
        own = dict(enumerate(names))
    else:  # A table's label 10 is the class of the folder "10", which sorts before "2".
        own = {number: str(number) for number in source.label_numbers if number >= 0}
    places = match_classes(list(own.values()), known)
    found = {label: place for label, place in zip(own, places, strict=True) if place is not None}
    if len(found) == len(own):
        is_unchanged = all(label == place for label, place in found.items())
        return source if is_unchanged else _Renumbered(source, found)
    if not names:
        return source
    if not found and len(names) == len(known):
        logging.getLogger(__name__).warning(
            "%s has none of the evaluator's class names, so classes are paired by place: %r as %r, "
            "and so on.",
            owner,
            names[0],
            known[0],
        )
        return source
    missing = [name for label, name in own.items() if label not in found]
    raise UserError(f"{owner} lacks the classes {', '.join(missing[:5])}.")


class _Renumbered(Source):
    """A source in which each label is replaced by its value in `numbers`."""

    def __init__(self, source: Source, numbers: dict[int, int]) -> None:
        self._source = source
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Example:
        return self._renumbered(self._source[index])

    def read(self, indices: Sequence[int]) -> list[Example | BadRecord]:
        found = self._source.read(indices)
        return [x if isinstance(x, BadRecord) else self._renumbered(x) for x in found]

    def record_name(self, index: int) -> str:
        return self._source.record_name(index)

    def _renumbered(self, example: Example) -> Example:
        label = example.get("label", -1)
        if isinstance(label, list):
            return example | {"label": [self._numbers[number] for number in label]}
        if label < 0:  # The example has no label.
            return example
        return example | {"label": self._numbers[int(label)]}
