"""The types of evaluator, and the step from a config entry to an evaluator."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxmem.errors import UserError, unknown
from jaxmem.evaluators import diffusion, probe, retrieval, segmentation, zeroshot
from jaxmem.evaluators.base import Evaluator, Options, TextOptions


class _Type(NamedTuple):
    options: type[Any]
    build: Callable[[str, Any, Mapping[str, Any], Mesh], Evaluator]
    predictions: tuple[str, ...]


_TYPES = {
    "zeroshot": _Type(zeroshot.ZeroShotOptions, zeroshot.build, ("image", "text")),
    "retrieval": _Type(TextOptions, retrieval.build, ("image", "text")),
    "probe": _Type(probe.ProbeOptions, probe.build, ("image",)),
    "samples": _Type(diffusion.SampleOptions, diffusion.build_samples, ("samples",)),
    "denoising": _Type(Options, diffusion.build_errors, ("errors",)),
    "segmentation": _Type(Options, segmentation.build, ("mask",)),
}
_BIG_VISION_TYPES = {
    "proj.image_text.discriminative_classifier": "zeroshot",
    "proj.image_text.retrieval": "retrieval",
}


def check_evaluator(name: str, options: Mapping[str, Any], predictions: Container[str]) -> None:
    """Raises UserError if `config.evals[name]` has a mistake, or needs other `predictions`."""
    with _blaming(name):
        for needed in _read(options)[0].predictions:
            if needed not in predictions:
                raise UserError(f"This type needs the trainer to offer predict[{needed!r}].")


def build_evaluator(
    name: str, options: Mapping[str, Any], config: Mapping[str, Any], mesh: Mesh
) -> Evaluator:
    """Opens the data of `config.evals[name]`. All hosts build and call an evaluator together."""
    with _blaming(name):
        kind, checked = _read(options)
        return kind.build(name, checked, config, mesh)


def _read(options: Mapping[str, Any]) -> tuple[_Type, Any]:
    given = dict(options)
    type_name = str(given.pop("type", ""))
    kind = _TYPES.get(_BIG_VISION_TYPES.get(type_name, type_name))
    if kind is None:
        raise unknown("type", type_name, _TYPES)
    fields = {field.name: field for field in dataclasses.fields(kind.options)}
    for key in given:
        if key not in fields:
            raise unknown("option", key, fields)
    given = {key: value for key, value in given.items() if value is not None}
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in given:
            raise UserError(f"The option {key!r} must be set.")
    return kind, kind.options(**given)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"evals.{name}: {error}") from None
