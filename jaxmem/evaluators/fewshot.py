"""big_vision's few-shot evaluator: ridge regression from frozen features to ±1 targets."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.config import Number, checked, limits, size
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators.base import Evaluator, Model, Options
from jaxmem.evaluators.labels import open_fit_and_test
from jaxmem.evaluators.registry import register

_BIAS_FEATURE = 100.0
"""A constant feature this large is hardly regularised."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewShotOptions:
    """big_vision's options.

    Attributes:
        datasets: By name, (data set, split to fit, split to score), or with a data set for each.
        pp_train: The preprocessing of the examples to fit to. It keeps "image" and "label".
        pp_eval: That of the examples to score.
        shots: The numbers of examples of each class to fit to.
        l2_reg: The weight of the ridge.
        num_seeds: How often the examples are drawn.
        display_first: The (name, shots) whose metrics start with "a/" and not with "z/".
    """

    datasets: Mapping[str, Sequence[str]]
    pp_train: str
    pp_eval: str
    shots: Sequence[int] = (1, 5, 10, 25)
    l2_reg: float = 2.0**10
    num_seeds: int = 3
    display_first: Sequence[Sequence[Any]] = ()
    representation_layer: str = "pre_logits"
    prefix: str = ""
    batch_size: int = 0

    def __post_init__(self) -> None:
        if self.representation_layer != "pre_logits":
            raise UserError(f"representation_layer is pre_logits, not {self.representation_layer}.")
        for name, entry in checked("datasets", self.datasets, {}).items():
            if not isinstance(entry, list | tuple) or len(entry) not in (3, 4):
                raise UserError(f"datasets.{name} is (data set, split, split), not {entry!r}.")
        for count in *checked("shots", self.shots, ()), self.num_seeds:
            checked("Each of shots and num_seeds", count, size(1, limits.BATCH))
        checked("l2_reg", self.l2_reg, Number(1.0, low=1e-9))
        parse_pp(self.pp_train)
        parse_pp(self.pp_eval)


def accuracy(
    known: np.ndarray, known_labels: np.ndarray, features: np.ndarray, labels: np.ndarray, l2: float
) -> float:
    """Returns the accuracy on `features` of a ridge regression that is fitted to the known ones."""
    from sklearn.linear_model import Ridge

    if not (np.isfinite(known).all() and np.isfinite(features).all()):
        return float("nan")
    mean = known.mean(axis=0, dtype=float)
    spread = known.std(axis=0, dtype=float) + 1e-5

    def standardised(x: np.ndarray) -> np.ndarray:
        return np.c_[(x - mean) / spread, np.full(len(x), _BIAS_FEATURE)]

    classes = np.unique(known_labels)
    targets = np.where(known_labels[:, None] == classes, 1, -1)
    ridge = Ridge(l2, fit_intercept=False).fit(standardised(known), targets)
    scores = ridge.predict(standardised(features)).reshape(len(features), -1)
    predicted = classes[scores.argmax(axis=1)]
    return float(np.mean(predicted == labels))


def _draw(labels: np.ndarray, shots: int, seed: int) -> np.ndarray:
    """Returns the places of `shots` examples of each class, the same that big_vision draws."""
    rng = np.random.default_rng(seed)
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    return np.concatenate([places[:shots] for places in members])


@register("fewshot_lsr", options=FewShotOptions, needs=["image"])
def build(name: str, options: FewShotOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of each data set, number of shots and seed."""

    def split_of(data_set: str, split: str, pp: str) -> Options:
        data = dict(name=data_set, split=split, data_dir=config["input"]["data"]["data_dir"])
        return Options(data=data, pp=pp, batch_size=options.batch_size)

    tasks = {}
    for task, (*data_sets, fit_split, test_split) in options.datasets.items():
        fit = split_of(data_sets[0], fit_split, options.pp_train)
        test = split_of(data_sets[-1], test_split, options.pp_eval)
        tasks[task] = open_fit_and_test(fit, test, config, mesh)
    shown_first = {tuple(pair) for pair in options.display_first}

    def evaluate(model: Model) -> dict[str, float]:
        metrics = {}
        for task, (pool, scored) in tasks.items():
            known, features = pool.features(model), scored.features(model)
            for seed, shots in itertools.product(range(options.num_seeds), options.shots):
                drawn = _draw(pool.labels, shots, seed)
                group = "a" if (task, shots) in shown_first else "z"
                metrics[f"{options.prefix}{group}/{task}_{shots}shot-seed-{seed}"] = accuracy(
                    known[drawn], pool.labels[drawn], features, scored.labels, options.l2_reg
                )
        return metrics

    return evaluate
