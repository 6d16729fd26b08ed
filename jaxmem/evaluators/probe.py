"""Classifiers fitted to a model's frozen image features: a linear probe, and nearest neighbours."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.data.opening import check_data
from jaxmem.errors import UserError
from jaxmem.evaluators.base import Evaluator, Model, Options
from jaxmem.evaluators.labels import open_fit_and_test
from jaxmem.evaluators.registry import register

_NEIGHBOURS = 20
_ITERATIONS = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeOptions(Options):
    """Options of both classifiers.

    Attributes:
        fit_data: The labelled source to fit to. `data` is the one to score.
    """

    fit_data: Mapping[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_data(self.fit_data)


def accuracies(
    known: np.ndarray, known_labels: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    """Scores logistic regression on standardised features, and a vote of the nearest by cosine."""
    from sklearn import exceptions, linear_model, neighbors, pipeline, preprocessing

    if not (np.isfinite(known).all() and np.isfinite(features).all()):
        return {"probe": float("nan"), "knn": float("nan")}
    classifiers = {
        "probe": pipeline.make_pipeline(
            preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=_ITERATIONS)
        ),
        "knn": neighbors.KNeighborsClassifier(min(_NEIGHBOURS, len(known)), metric="cosine"),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        return {
            name: float(classifier.fit(known, known_labels).score(features, labels))
            for name, classifier in classifiers.items()
        }


@register("probe", options=ProbeOptions, needs=["image"])
def build(name: str, options: ProbeOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of both top-1 accuracies. The features are held on the host."""
    fitting = Options(data=options.fit_data, pp=options.pp, batch_size=options.batch_size)
    known, scored = open_fit_and_test(fitting, options, config, mesh)
    if len(np.unique(known.labels)) < 2:
        raise UserError("fit_data has only one class. Give more of it, or shuffle it.")

    def evaluate(model: Model) -> dict[str, float]:
        scores = accuracies(
            known.features(model), known.labels, scored.features(model), scored.labels
        )
        probe = options.metric_prefix("z/probe/", name)
        knn = f"{probe}knn_" if options.prefix else options.metric_prefix("z/knn/", name)
        return {f"{probe}accuracy": scores["probe"], f"{knn}accuracy": scores["knn"]}

    return evaluate
