"""Evaluators of diffusion models: pictures from prompts, and errors on held-out data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.config import Number, checked
from jaxmem.data import open_source, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import (
    Evaluator,
    Feed,
    Model,
    Options,
    Pass,
    from_host,
    register_evaluator,
    to_host,
    write_grid,
)
from jaxmem.trainer import Trainer
from jaxmem.weights import split_pp

_SEED = jax.ShapeDtypeStruct((), np.uint32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Options of the picture grid, which has a column for each prompt.

    Attributes:
        prompts: Tokenized as in `input.pp`.
        guidance: The scale of classifier-free guidance. 1 is none.
        steps: Of DDIM.
        seed: The first prompt's noise has this seed, the next the one after it, and so on.
    """

    prompts: Sequence[str]
    guidance: float = 7.5
    steps: int = 25
    seed: int = 0

    def __post_init__(self) -> None:
        is_list = isinstance(self.prompts, list | tuple)
        if not is_list or {type(x) for x in self.prompts} != {str}:
            raise UserError(f"prompts is a list of texts, not {self.prompts!r}.")
        checked("guidance", self.guidance, Number(1.0))
        checked("steps", self.steps, Number(1, low=1))
        checked("seed", self.seed, Number(0, high=2**31))


def _sample_passes(
    options: SampleOptions, config: Mapping[str, Any], mesh: Mesh, trainer: Trainer
) -> list[Pass]:
    example = dict(
        labels=trainer.example["labels"],
        empty=trainer.example["labels"],
        seed=_SEED,
        guidance=jax.ShapeDtypeStruct((), np.float32),
        steps=jax.ShapeDtypeStruct((), np.int32),
    )
    return [Pass("samples", example, mesh.size)]


@register_evaluator("samples", options=SampleOptions, needs=["samples"], passes=_sample_passes)
def build_samples(
    name: str, options: SampleOptions, config: Mapping[str, Any], mesh: Mesh
) -> Evaluator:
    """Returns the evaluator that draws one prompt on each device at a time. It has no metric."""
    most = config["model"]["noise"]["steps"] // 2
    if options.steps > most:
        raise UserError(f"steps may be {most} at most: half of model.noise.steps.")
    _, text_pp = split_pp(config["input"]["pp"])
    pipeline = parse_pp(text_pp)
    if not pipeline.origin("labels"):
        raise UserError("input.pp needs tokenize(...), to read the prompts with.")
    empty, *prompts = (
        pipeline.host({"caption": text}, np.random.default_rng(0))["labels"]
        for text in ("", *options.prompts)
    )

    def draw(model: Model, first: int) -> np.ndarray:
        rows = np.minimum(first + np.arange(mesh.size), len(prompts) - 1)
        batch = dict(
            labels=np.array(prompts)[rows],
            empty=np.tile(empty, (mesh.size, 1)),
            seed=np.uint32(options.seed + rows),
            guidance=np.full(mesh.size, options.guidance, np.float32),
            steps=np.full(mesh.size, options.steps, np.int32),
        )
        return to_host(model.predict("samples", from_host(batch, mesh), pipeline.device), mesh)

    def evaluate(model: Model) -> dict[str, float]:
        columns = np.concatenate([draw(model, i) for i in range(0, len(prompts), mesh.size)])
        write_grid(model, name, list(columns[: len(prompts)].swapaxes(0, 1)))
        return {}

    return evaluate


def _error_passes(
    options: Options, config: Mapping[str, Any], mesh: Mesh, trainer: Trainer
) -> list[Pass]:
    example = {**trainer.example, "seed": _SEED}
    return [Pass("errors", example, options.pass_size(config, mesh), options.pp)]


@register_evaluator("denoising", needs=["errors"], passes=_error_passes)
def build_errors(name: str, options: Options, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of each term of the loss. An example's noise is the same every time."""
    pipeline = parse_pp(options.pp)
    source = open_source(options.data)
    feed = Feed(source, pipeline, ["image", "labels"], options.pass_size(config, mesh), mesh)

    def evaluate(model: Model) -> dict[str, float]:
        parts = []
        for number, batch in enumerate(feed):
            seeds = number * feed.batch_size + np.arange(feed.batch_size, dtype=np.uint32)
            terms = model.predict("errors", batch | from_host({"seed": seeds}, mesh), feed.finish)
            parts.append(jax.tree.map(lambda x: to_host(x, mesh), terms))
        prefix = options.metric_prefix("z/distill/", name)
        metrics = {}
        for term in parts[0]:
            errors = np.concatenate([part[term] for part in parts])[: feed.count]
            metrics[f"{prefix}{term}_error"] = float(errors.mean())
        return metrics

    return evaluate
