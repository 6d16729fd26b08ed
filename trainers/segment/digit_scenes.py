"""A segmentation data set that needs no download: handwritten digits on noisy colours."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from jaxmem.data import Example, digit_pools, encode_png

_SIDE = 32
_DIGIT = 24
_SCENES = {"train": 2000, "test": 200}


class DigitScenes(tfds.core.GeneratorBasedBuilder):
    """One of scikit-learn's digits in each image. Its ink has the label digit + 1, the rest 0."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            name: tfds.features.Image(shape=(_SIDE, _SIDE, channels), encoding_format="png")
            for name, channels in (("image", 3), ("mask", 1))
        }
        return tfds.core.DatasetInfo(
            builder=self, description=self.__doc__, features=tfds.features.FeaturesDict(features)
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Example]]]:
        pools = digit_pools()
        return {split: self._generate_examples(pools[split], n) for split, n in _SCENES.items()}

    def _generate_examples(
        self, pools: list[np.ndarray], count: int
    ) -> Iterator[tuple[int, Example]]:
        rng = np.random.RandomState(count)
        for key in range(count):
            pool = pools[key % 10]
            top, left = rng.randint(_SIDE - _DIGIT + 1, size=2)
            digit = Image.fromarray(pool[rng.randint(len(pool))]).resize((_DIGIT, _DIGIT))
            ink = np.zeros((_SIDE, _SIDE, 1))
            ink[top : top + _DIGIT, left : left + _DIGIT, 0] = np.asarray(digit)
            image = rng.uniform(0, 100, 3) + ink * rng.uniform(0.3, 0.6, 3)
            image += rng.normal(0, 8, image.shape)
            mask = np.where(ink[..., 0] > 96, key % 10 + 1, 0)
            yield key, {"image": encode_png(image.clip(0, 255)), "mask": encode_png(mask)}
