"""CLIP_benchmark's protocols and metrics, to compare a model with the scores that it publishes.

Unlike `zeroshot` and `retrieval`, it takes class names exactly as they are written, and keeps
apart the images or captions that are alike.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import Source, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Evaluator, Feed, Model, register_evaluator

from .prompts import PromptOptions, Prompts
from .ranking import match_ranks
from .texts import Texts

_RECALL_AT = (1, 5, 10)


@register_evaluator("clip_benchmark", options=PromptOptions, needs=["image", "text"])
def build(name: str, options: PromptOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of classification if the data has labels, and else of retrieval."""
    source = options.open_data()
    images = Feed(source, parse_pp(options.pp), ["image"], options.pass_size(config, mesh), mesh)
    has_labels = "label" in next(images.examples())
    task = _classification if has_labels else _retrieval
    score = task(name, options, source, images, config, mesh)
    prefix = options.metric_prefix("", name) or f"{name}/"
    return lambda model: {prefix + metric: value for metric, value in score(model).items()}


def _classification(
    name: str,
    options: PromptOptions,
    source: Source,
    images: Feed,
    config: Mapping[str, Any],
    mesh: Mesh,
) -> Evaluator:
    prompts = Prompts(name, options, source, config, mesh)
    labels = [example.get("label", -1) for example in images.examples()]
    for label in labels:
        if not all(number in range(prompts.classes) for number in np.ravel(label).tolist()):
            raise UserError(
                f"There are names for the labels 0 to {prompts.classes - 1}, but an example has "
                f"{label!r:.60}. Check the split and class_names."
            )
    is_multilabel = any(np.ndim(label) for label in labels)

    def evaluate(model: Model) -> dict[str, float]:
        zimg = images.embed(model, "image")[: images.count].astype(np.float32)
        ztxt = prompts.embed(model)
        if is_multilabel:
            return {"mean_average_precision": _mean_average_precision(zimg @ ztxt.T, labels)}
        truth = np.array(labels)
        ranks = match_ranks(zimg, ztxt, np.stack([np.arange(len(truth)), truth], axis=1))
        recalls = [np.mean(ranks[truth == label] == 0) for label in np.unique(truth)]
        metrics = {"acc1": np.mean(ranks == 0), "mean_per_class_recall": np.mean(recalls)}
        if prompts.classes >= 5:
            metrics["acc5"] = np.mean(ranks < 5)
        return {metric: float(value) for metric, value in metrics.items()}

    return evaluate


def _mean_average_precision(scores: np.ndarray, labels: list[list[int]]) -> float:
    """Returns the mean over classes of the precision at each of a class's images, or 0 if none."""
    is_true = np.zeros(scores.shape, bool)
    for row, own in enumerate(labels):
        is_true[row, own] = True
    hits = np.take_along_axis(is_true, np.argsort(-scores, axis=0, kind="stable"), axis=0)
    precisions = hits.cumsum(axis=0) / np.arange(1, len(hits) + 1)[:, None]
    return float(np.mean(precisions.sum(axis=0, where=hits) / np.maximum(hits.sum(axis=0), 1)))


def _retrieval(
    name: str,
    options: PromptOptions,
    source: Source,
    images: Feed,
    config: Mapping[str, Any],
    mesh: Mesh,
) -> Evaluator:
    _, tokenize = options.text_pipeline(config)
    by_image = [tokenize.each_text(example, "labels") for example in images.examples()]
    texts = [text for own in by_image for text in own]
    captions = Texts(name, texts, options.pass_size(config, mesh), mesh)
    owners = np.repeat(np.arange(images.count), list(map(len, by_image)))
    pairs = np.stack([owners, np.arange(len(owners))], axis=1)

    def evaluate(model: Model) -> dict[str, float]:
        zimg = images.embed(model, "image")[: images.count]
        ztxt = captions.embed(model)
        ranks = {
            "image": match_ranks(ztxt, zimg, pairs[:, ::-1]),
            "text": match_ranks(zimg, ztxt, pairs),
        }
        return {
            f"{found}_retrieval_recall@{k}": float(np.mean(ranks[found] < k))
            for found in ranks
            for k in _RECALL_AT
        }

    return evaluate
