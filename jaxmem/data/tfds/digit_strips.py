"""A data set that needs no download: three handwritten digits in a row, and their names."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from jaxmem.data.pixels.images import encode_png
from jaxmem.data.source import Example
from jaxmem.data.tfds.digits import digit_pools
from jaxmem.data.tokenizers import DIGIT_WORDS

CAPTIONS = [" ".join(words) for words in itertools.product(DIGIT_WORDS, repeat=3)]
"""Indexed by the label, which is the number that a strip shows."""

_STRIPS_PER_CAPTION = {"train": 30, "test": 2}


class DigitStrips(tfds.core.GeneratorBasedBuilder):
    """Strips of scikit-learn's 8×8 digits. No digit image appears in both splits."""

    VERSION = tfds.core.Version("1.1.0")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(8, 24, 1), encoding_format="png"),
            "caption": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=CAPTIONS),
            "middle_digit": tfds.features.ClassLabel(names=DIGIT_WORDS),
            "middle_word": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Example]]]:
        pools = digit_pools()
        return {k: self._generate_examples(pools[k], n) for k, n in _STRIPS_PER_CAPTION.items()}

    def _generate_examples(
        self, pools: list[np.ndarray], repeats: int
    ) -> Iterator[tuple[int, Example]]:
        draws = np.random.RandomState(1).randint(2**30, size=(repeats * len(CAPTIONS), 3))
        for key, choices in enumerate(draws.tolist()):
            label = key % len(CAPTIONS)
            places = zip((pools[int(digit)] for digit in f"{label:03}"), choices, strict=True)
            strip = np.hstack([pool[choice % len(pool)] for pool, choice in places])
            labels = {"label": label, "middle_digit": label // 10 % 10}
            texts = {"caption": CAPTIONS[label], "middle_word": CAPTIONS[label].split()[1]}
            yield key, {"image": encode_png(strip), **texts, **labels}
