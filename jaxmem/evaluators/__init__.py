"""Evaluators: functions from a model to metrics, built from the entries of `config.evals`."""

from jaxmem.evaluators.base import Evaluator, Model
from jaxmem.evaluators.registry import build_evaluator, check_evaluator

__all__ = ["Evaluator", "Model", "build_evaluator", "check_evaluator"]
