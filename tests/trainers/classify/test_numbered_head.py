"""A head's classes that have no names are those of the folders with their numbers."""

import numpy as np
import pytest
from jaxmem.trainers.classify.model_init import _fit_head
from ml_collections import ConfigDict

FOLDERS = sorted(map(str, range(11)))


@pytest.mark.parametrize(
    ("known", "wanted", "expected"),
    [([], FOLDERS, [0, 1, 10, *range(2, 10)]), (FOLDERS, [], [0, 1, *range(3, 11), 2])],
)
def test_each_number_keeps_its_part_of_the_head(known, wanted, expected):
    arrays = {"head/bias": np.arange(11.0)}
    _fit_head(arrays, known, ConfigDict(dict(class_names=wanted, init_head_bias=0.0)), "run")
    assert arrays["head/bias"].tolist() == expected
