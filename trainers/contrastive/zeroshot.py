"""Zero-shot classification: an image belongs to the class whose name it is nearest to."""

import dataclasses
import string
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.config import checked
from jaxmem.data import Pipeline, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Evaluator, Feed, Model, register_evaluator

from .prompts import PromptOptions, Prompts
from .ranking import match_ranks

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(PromptOptions):
    """Options of zero-shot classification, on examples with an "image" and a "label".

    Attributes:
        canonicalize: Whether prompts lose their capitals and punctuation, and a class name all
            from its first comma on, as in big_vision. An underscore in a name is always a space.
    """

    canonicalize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checked("canonicalize", self.canonicalize, False)

    def prompt(self, template: str, class_name: str) -> str:
        name = class_name.replace("_", " ")
        if self.canonicalize:
            name = name.partition(",")[0]
        prompt = super().prompt(template, " ".join(name.split()))
        return _canonical(prompt) if self.canonicalize else prompt


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BigVisionOptions(ZeroShotOptions):
    canonicalize: bool = True


@register_evaluator("zeroshot", options=ZeroShotOptions, needs=["image", "text"])
@register_evaluator(
    "proj.image_text.discriminative_classifier", options=_BigVisionOptions, needs=["image", "text"]
)
def build(name: str, options: ZeroShotOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of top-1 accuracy. Of an image's several labels, any is right."""
    source = options.open_data()
    pipeline = parse_pp(options.pp)
    prompts = Prompts(name, options, source, config, mesh)
    images = Feed(source, pipeline, ["image"], options.pass_size(config, mesh), mesh)
    matches = _true_classes(images, pipeline.only("label"), prompts.classes)
    metric = options.metric_prefix("z/0shot/", name) + "accuracy"

    def evaluate(model: Model) -> dict[str, float]:
        zimg = images.embed(model, "image")[: images.count]
        ranks = match_ranks(zimg, prompts.embed(model), matches)
        return {metric: float(np.mean(ranks == 0))}

    return evaluate


def _canonical(text: str) -> str:
    words = text.replace("_", " ").translate(_NO_PUNCTUATION).lower().split()
    return " ".join(words)


def _true_classes(images: Feed, pipeline: Pipeline, count: int) -> np.ndarray:
    """Returns the pairs of an image and one of its labels. In a list of labels, -1 is padding."""
    rng = np.random.default_rng(0)
    pairs: list[tuple[int, int]] = []
    for place, example in enumerate(images.examples()):
        given = np.asarray(pipeline.host(example, rng).get("label"))
        labels = [label for label in given.ravel().tolist() if label != -1]
        is_one_hot = given.ndim > 0 and given.dtype.kind == "f"
        if is_one_hot or not labels or not all(label in range(count) for label in labels):
            raise UserError(
                f"Each example needs a label from 0 to {count - 1}, or a list of them, but one "
                f"has {given.tolist()!r:.60}. Check the split and class_names."
            )
        pairs += [(place, int(label)) for label in labels]
    return np.array(pairs)
