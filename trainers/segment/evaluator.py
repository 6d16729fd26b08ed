"""Mean intersection over union, and pictures of the first few predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import open_source, parse_pp
from jaxmem.evaluators import (
    Evaluator,
    Feed,
    Model,
    Options,
    register_evaluator,
    to_host,
    write_grid,
)

from .ops import IGNORED

_SHOWN = 8


def confusion(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Counts the pixels by true and predicted label."""
    pairs = truth.astype(np.int32).ravel() * 256 + guess.ravel()
    return np.bincount(pairs, minlength=256**2).reshape(256, 256)[:IGNORED, :IGNORED]


def scores(counts: np.ndarray) -> dict[str, float]:
    """Returns mIoU and pixel accuracy. A class that is never true nor predicted does not count."""
    right = counts.diagonal()
    union = counts.sum(axis=0) + counts.sum(axis=1) - right
    if not union.any():
        return dict.fromkeys(("miou", "pixel_accuracy"), float("nan"))
    iou = right[union > 0] / union[union > 0]
    return {"miou": float(iou.mean()), "pixel_accuracy": float(right.sum() / counts.sum())}


@register_evaluator("segmentation", needs=["mask"])
def build(name: str, options: Options, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator. Its grid has rows of images, true masks and predicted masks."""
    pipeline = parse_pp(options.pp)
    size = options.pass_size(config, mesh)
    feed = Feed(open_source(options.data), pipeline, ["image", "mask"], size, mesh, screen_pp=True)

    def evaluate(model: Model) -> dict[str, float]:
        counts = np.zeros((IGNORED, IGNORED), np.int64)
        shown: list[list[np.ndarray]] = []
        for number, batch in enumerate(feed):
            real = feed.count - number * feed.batch_size
            guess = model.predict("mask", {"image": batch["image"]}, feed.finish)
            truth, guess = (to_host(x, mesh)[:real] for x in (batch["mask"], guess))
            counts += confusion(truth, guess)
            if len(shown) < _SHOWN:
                images = to_host(batch["image"], mesh)[: min(real, _SHOWN - len(shown))]
                shown += map(_overlays, images, truth, guess)
        write_grid(model, name, list(zip(*shown, strict=True)))
        prefix = options.metric_prefix("z/seg/", name)
        return {prefix + key: value for key, value in scores(counts).items()}

    return evaluate


def _overlays(image: np.ndarray, *masks: np.ndarray) -> list[np.ndarray]:
    """Returns the image, and a copy under each mask, in PASCAL VOC's colours."""
    if image.dtype != np.uint8:
        image = (255 * (image - image.min()) / (np.ptp(image) or 1)).astype(np.uint8)
    # A label's bits go to red, green and blue in turn, from each channel's highest bit down.
    bits = (np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3)) & 1
    colours = (bits * np.array([[128], [64], [32]])).sum(axis=1)
    return [image, *((0.4 * image + 0.6 * colours[mask]).astype(np.uint8) for mask in masks)]
