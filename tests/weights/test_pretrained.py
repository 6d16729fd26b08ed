"""What all trainers share in reading the weights that they start from."""

import numpy as np
import pytest

from jaxmem.errors import UserError
from jaxmem.weights import fit_positions, names, split_source


def test_a_colon_starts_a_subtree_unless_it_belongs_to_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run:2").mkdir()
    assert split_source("./x.npz:img/head") == ("./x.npz", "img/head")
    assert split_source("gs://bucket/x.npz") == ("gs://bucket/x.npz", "")
    assert split_source("~/run:2") == ("~/run:2", "")


def test_positions_are_resized_only_from_a_grid_that_they_fill():
    square = np.arange(4.0).reshape(1, 4, 1)
    assert fit_positions(square, None, (2, 3)).ravel().tolist() == [0, 0.5, 1, 2, 2.5, 3]
    assert fit_positions(square, (1, 4), (2, 2)).ravel().tolist() == [0, 3, 0, 3]
    assert fit_positions(square, None, (1, 4)) is square
    assert fit_positions(square, (3, 3), (2, 3)) is square


def test_a_backbone_loses_one_prefix_and_what_is_unused():
    tensors = dict.fromkeys(["vit.vit.a", "vit_b", "c.vit.d", "vit.pooler.e", "pooler.f"])
    assert list(names.trimmed(tensors, ["vit."], ["pooler."])) == ["vit.a", "vit_b", "c.vit.d"]


def test_an_unknown_subtree_is_refused():
    arrays = {"img/a": np.zeros(1)}
    assert list(names.subtree("img", arrays, "x.npz")) == ["a"]
    with pytest.raises(UserError, match=r"x\.npz.*imgs"):
        names.subtree("imgs", arrays, "x.npz")
