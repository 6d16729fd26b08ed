"""Image-text retrieval, scored by recall in both directions, as in big_vision.

Each image is one query, which is right if any of its captions is among the first k. Each caption of
each example is one query too. Images with the same bytes are one image. Captions that are written
alike are one candidate, which matches every image that has it.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import Pipeline, parse_pp
from jaxmem.evaluators import Evaluator, Feed, Model, register_evaluator

from .ranking import match_ranks
from .text_options import TextOptions
from .texts import Texts, wording

_RECALL_AT = (1, 5, 10)


class _Pairing(NamedTuple):
    """The distinct images and captions of a source, in the order in which they first occur.

    Attributes:
        images: The place of each image's first example.
        captions: Each caption's text and tokens.
        pairs: A row for each caption of each example, with its image's number and its own.
    """

    images: list[int]
    captions: list[tuple[str, np.ndarray]]
    pairs: np.ndarray


@register_evaluator("retrieval", options=TextOptions, needs=["image", "text"])
@register_evaluator("proj.image_text.retrieval", options=TextOptions, needs=["image", "text"])
def build(name: str, options: TextOptions, config: Mapping[str, Any], mesh: Mesh) -> Evaluator:
    """Returns the evaluator of recall at 1, 5 and 10."""
    pipeline = parse_pp(options.pp)
    batch_size = options.pass_size(config, mesh)
    examples = Feed(options.open_data(), pipeline, ["image"], batch_size, mesh)
    _, tokenize = options.text_pipeline(config)
    pairing = _pair_up(examples, pipeline.origin("image") or "image", tokenize)
    if min(len(pairing.images), len(pairing.captions)) <= max(_RECALL_AT):
        logging.getLogger("jaxmem").warning(
            "evals.%s has few candidates: %d distinct images and %d distinct captions. Any model "
            "has a recall@k of 1 among k candidates or fewer. Give it more data.",
            name,
            len(pairing.images),
            len(pairing.captions),
        )
    images = examples.take(pairing.images)
    captions = Texts(name, pairing.captions, batch_size, mesh)
    pairs = pairing.pairs
    prefix = options.metric_prefix("z/retr/", name)

    def evaluate(model: Model) -> dict[str, float]:
        zimg = images.embed(model, "image")[: images.count]
        ztxt = captions.embed(model)
        _, caption_of_pair = pairs.T
        ranks = {
            "img2txt": match_ranks(zimg, ztxt, pairs),
            "txt2img": match_ranks(ztxt, zimg, pairs[:, ::-1])[caption_of_pair],
        }
        return {
            f"{prefix}{direction}_recall@{k}": float(np.mean(ranks[direction] < k))
            for direction in ranks
            for k in _RECALL_AT
        }

    return evaluate


def _pair_up(examples: Feed, image_key: str, tokenize: Pipeline) -> _Pairing:
    image_numbers: dict[int, int] = {}
    caption_numbers: dict[tuple[str, bytes], int] = {}
    captions: list[tuple[str, np.ndarray]] = []
    pairs: list[tuple[int, int]] = []
    for first_place, example in examples.identified(image_key):
        image_number = image_numbers.setdefault(first_place, len(image_numbers))
        if "caption" in example:
            example = {"texts": example["caption"], **example}  # As big_vision's pp_txt calls it.
        for text, tokens in tokenize.each_text(example, "labels"):
            caption = wording(text), tokens.tobytes()
            if caption not in caption_numbers:
                caption_numbers[caption] = len(captions)
                captions.append((text, tokens))
            pairs.append((image_number, caption_numbers[caption]))
    return _Pairing(list(image_numbers), captions, np.array(pairs))
