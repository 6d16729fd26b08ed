"""Evaluators: functions from a model to metrics, built from the entries of `config.evals`."""

from jaxmem.evaluators import fewshot, loss, probe  # noqa: F401  They register.
from jaxmem.evaluators.base import Evaluator, Model, Options
from jaxmem.evaluators.class_matching import match_classes
from jaxmem.evaluators.feed import Feed, from_host, to_host
from jaxmem.evaluators.labels import open_labelled
from jaxmem.evaluators.passes import Pass
from jaxmem.evaluators.pictures import write_grid
from jaxmem.evaluators.registry import check_evaluator
from jaxmem.evaluators.registry import register as register_evaluator

__all__ = [
    "Evaluator",
    "Feed",
    "Model",
    "Options",
    "Pass",
    "check_evaluator",
    "from_host",
    "match_classes",
    "open_labelled",
    "register_evaluator",
    "to_host",
    "write_grid",
]
