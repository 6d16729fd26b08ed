"""However `class_names` is given, each label gets its own name."""

import logging

import jax
import numpy as np
import pytest
from etils import epath
from jaxmem.trainers.contrastive.class_names import by_label
from PIL import Image
from support import make_mesh, tiny_config

from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.evaluators import Model
from jaxmem.evaluators.registry import build_evaluator
from jaxmem.workdir import runs

OWN = ["cat", "sea_lion", "St. Bernard"]


@pytest.mark.parametrize(
    ("given", "own", "expected"),
    [
        ((), OWN, OWN),
        (["st. bernard", "Cat", "sea lion"], OWN, ["Cat", "sea lion", "st. bernard"]),
        (["fox", *OWN[::-1]], OWN, [*OWN, "fox"]),
        (["cat", "seal", "dog"], OWN, ["cat", "seal", "dog"]),
        (["crane", "cat", "crane"], ["crane", "cat", "crane"], ["crane", "cat", "crane"]),
        (["missile", "missile"], ["missile", "projectile"], ["missile", "missile"]),
        ({"Sea Lion": "seal"}, OWN, ["cat", "seal", "St. Bernard"]),
        ({"b": "y", "a": "x", "c": "z"}, ["a", "b"], ["x", "y"]),
        ({2: "dog", 0: "kitten"}, OWN, ["kitten", "sea_lion", "dog"]),
        ({1: "one", 2: "two", 10: "ten"}, ["1", "10", "2"], ["one", "ten", "two"]),
        ({"1": "b", "0": "a"}, [], ["a", "b"]),
    ],
)
def test_names_by_label(given, own, expected):
    assert by_label(given, own) == expected


@pytest.mark.parametrize(
    ("given", "own", "message"),
    [
        (["seal", "cat", "dog"], OWN, "lacks the data's 'sea_lion'.*dict"),
        (["w", "x", "y", "z"], OWN, "order or length"),
        ({"kat": "kitten"}, OWN, "Did you mean 'cat'"),
        ({3: "fox"}, OWN, "Unknown class"),
        ({"cat": "kitten", "dog": "puppy"}, [], "0 to 1"),
        ({"cat": 1}, OWN, "list of strings, or a dict"),
    ],
)
def test_doubtful_names_are_refused(given, own, message):
    with pytest.raises(UserError, match=message):
        by_label(given, own)


def test_a_pairing_by_place_is_shown(caplog):
    with caplog.at_level(logging.INFO, "jaxmem"):
        assert by_label(["tench", "goldfish"], ["n01", "n02"]) == ["tench", "goldfish"]
    assert "'n01' as 'tench', 'n02' as 'goldfish'" in caplog.text


@pytest.mark.parametrize(
    ("folders", "text"),
    [
        (["one", "two", "zero"], "['zero', 'one', 'two']"),
        (["1.a", "2.b", "3.c"], "{'3.c': 'zero', '1.a': 'one', '2.b': 'two'}"),
        (["a", "b", "c"], "dict(c='zero', a='one', b='two')"),
        (["a", "b", "c"], "{2: 'zero', 0: 'one', 1: 'two'}"),
    ],
)
def test_a_perfect_model_scores_1_from_the_command_line_and_config_json(tmp_path, folders, text):
    """The pictures of zero, one and two are red, green and blue."""
    for folder, colour in zip(folders, ("lime", "blue", "red"), strict=True):
        (tmp_path / "data" / folder).mkdir(parents=True)
        Image.new("RGB", (1, 1), colour).save(tmp_path / "data" / folder / "x.png")

    def predict(name, batch, finish):
        if name == "image":
            return batch["image"][:, 0, 0] / np.float32(255)
        return jax.nn.one_hot(batch["labels"][:, 0] - 1, 3)

    entry = dict(type="zeroshot", data=dict(path=str(tmp_path / "data")), pp="decode")
    given = tiny_config({"evals.x": entry, "evals.x.class_names": text})
    runs.write_config(epath.Path(tmp_path), given)
    for config in map(plain, (given, runs.read_config(epath.Path(tmp_path)))):
        evaluator = build_evaluator("x", config["evals"]["x"], config, make_mesh(1))
        assert evaluator(Model(predict, 0, None)) == {"z/0shot/x_accuracy": 1}


def test_a_list_names_numbered_folders_by_their_numbers():
    folders = sorted(map(str, range(11)))
    assert "".join(by_label(list("abcdefghijk"), folders)) == "abkcdefghij"
