"""Zero-shot classification: an image belongs to the class whose name it is nearest to."""

import dataclasses
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.config import checked
from jaxmem.data import Pipeline, open_source, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Evaluator, Feed, Model, register_evaluator

from . import class_names
from .ranking import match_ranks
from .text_options import TextOptions
from .texts import Texts

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(TextOptions):
    """Options of zero-shot classification, on examples with an "image" and a "label".

    Attributes:
        templates: Prompts, with {} for the class name. Their embeddings are averaged.
        class_names: The names for the prompts, in place of the data set's own: a list, or a
            mapping from the data's names or labels, which may be given as pairs.
        canonicalize: Whether prompts lose their capitals and punctuation, and a class name all
            from its first comma on, as in big_vision. An underscore in a name is always a space.
    """

    templates: Sequence[str] = ("{}",)
    class_names: Any = ()
    canonicalize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        class_names.read(self.class_names)
        checked("canonicalize", self.canonicalize, False)
        texts = self.templates
        if not isinstance(texts, list | tuple) or not all(isinstance(t, str) for t in texts):
            raise UserError(f"templates is a list of strings, not {texts!r:.60}.")
        if not texts or not all("{}" in template for template in texts):
            raise UserError('Each template needs {} for the class name, as in "a photo of a {}".')

    def prompts(self, class_name: str) -> list[str]:
        """Returns each template, filled with that name."""
        name = class_name.replace("_", " ")
        if self.canonicalize:
            name = name.partition(",")[0]
        prompts = [template.replace("{}", " ".join(name.split())) for template in self.templates]
        return list(map(_canonical, prompts)) if self.canonicalize else prompts


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BigVisionOptions(ZeroShotOptions):
    canonicalize: bool = True


@register_evaluator("zeroshot", options=ZeroShotOptions, needs=["image", "text"])
@register_evaluator(
    "proj.image_text.discriminative_classifier", options=_BigVisionOptions, needs=["image", "text"]
)
def build(name: str, options: ZeroShotOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of top-1 accuracy. Of an image's several labels, any is right."""
    source = open_source(options.data)
    pipeline = parse_pp(options.pp)
    own_names = list(source.class_names)
    if pipeline.origin("label") not in (None, "label"):
        own_names = []  # They name another entry than the one that pp makes the label from.
    classes = class_names.by_label(options.class_names, own_names)
    if not classes:
        raise UserError('The data does not name the values of "label". Set class_names.')
    batch_size = options.pass_size(config, mesh)
    images = Feed(source, pipeline, ["image"], batch_size, mesh)
    matches = _true_classes(images, pipeline.only("label"), len(classes))

    text_key, tokenize = options.text_pipeline(config)
    texts = [text for class_name in classes for text in options.prompts(class_name)]
    tokenized = [tokenize.each_text({text_key: text}, "labels")[0] for text in texts]
    prompts = Texts(name, tokenized, batch_size, mesh)
    metric = options.metric_prefix("z/0shot/", name) + "accuracy"

    def evaluate(model: Model) -> dict[str, float]:
        means = prompts.embed(model).reshape(len(classes), len(options.templates), -1).mean(axis=1)
        ztxt = means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-12)
        zimg = images.embed(model, "image")[: images.count]
        ranks = match_ranks(zimg, ztxt, matches)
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
