"""The `probe` and `fewshot_lsr` evaluators, from sources to metrics, against NumPy."""

import numpy as np
import pytest
from support import make_mesh

from jaxmem.data import register_source
from jaxmem.errors import UserError
from jaxmem.evaluators import Model, match_classes
from jaxmem.evaluators.registry import build_evaluator

RNG = np.random.default_rng(0)
Y, TEST_Y = np.arange(45) % 3, RNG.integers(1, 3, size=101)
CENTRES = RNG.normal(size=(3, 4))
X, TEST_X = (np.float32(1 + CENTRES[y] + RNG.normal(size=(len(y), 4))) for y in (Y, TEST_Y))
CONFIG = {"input": {"data": {"data_dir": ""}}}
FEWSHOT = dict(type="fewshot_lsr", pp_train="", pp_eval="", shots=(2, 5), num_seeds=2, l2_reg=2.0)
ENTRIES = {
    "probe": dict(type="probe", pp="", fit_data=dict(name="fit"), data=dict(name="scored")),
    "fewshot": FEWSHOT | dict(datasets=dict(x=("fit", "scored", "train", "train"))),
}


class Classes(list):
    def __init__(self, features, labels, class_names):
        super().__init__(dict(image=x, label=y) for x, y in zip(features, labels, strict=True))
        self.class_names = class_names


def evaluate(kind, names=("Sea_Lion", "owl"), labels=2 - TEST_Y):
    """The scored data lacks a class, and has the others in another order and spelling."""
    register_source("fit")(lambda _: Classes(X, Y, ["cat", "owl", "sea lion"]))
    register_source("scored")(lambda _: Classes(TEST_X, labels, names))
    evaluator = build_evaluator("x", ENTRIES[kind] | dict(batch_size=16), CONFIG, make_mesh(2))
    return evaluator(Model(lambda _, batch, finish: batch["image"], 0, None))


def test_the_probe_is_logistic_regression_and_a_vote_of_twenty():
    x, test = ((z - X.mean(0)) / X.std(0) for z in (X, TEST_X))
    kernel, bias = np.zeros((4, 3)), np.zeros(3)
    for _ in range(2000):  # Descends the summed cross-entropy plus half the kernel's square.
        odds = np.exp(x @ kernel + bias)
        error = odds / odds.sum(1, keepdims=True) - np.eye(3)[Y]
        kernel -= 0.02 * (x.T @ error + kernel)
        bias -= 0.02 * error.sum(0)
    nearest = np.argsort(-TEST_X @ (X / np.linalg.norm(X, axis=1, keepdims=True)).T)[:, :20]
    assert evaluate("probe") == {
        "z/probe/x_accuracy": np.mean((test @ kernel + bias).argmax(1) == TEST_Y),
        "z/knn/x_accuracy": np.mean(np.eye(3)[Y[nearest]].sum(1).argmax(1) == TEST_Y),
    }


def test_fewshot_draws_and_fits_as_big_vision_does():
    expected = {}
    for seed in 0, 1:
        rng = np.random.default_rng(seed)
        members = [rng.permutation(np.where(label == Y)[0]) for label in range(3)]
        for shots in 2, 5:
            rows = np.concatenate([some[:shots] for some in members])
            mean, spread = X[rows].mean(0), X[rows].std(0) + 1e-5
            x, test = (np.c_[(z - mean) / spread, [100] * len(z)] for z in (X[rows], TEST_X))
            weights = np.linalg.solve(x.T @ x + 2 * np.eye(5), x.T @ (2 * np.eye(3)[Y[rows]] - 1))
            expected[f"z/x_{shots}shot-seed-{seed}"] = np.mean((test @ weights).argmax(1) == TEST_Y)
    assert len(set(expected.values())) > 2
    assert evaluate("fewshot") == expected


@pytest.mark.parametrize("kind", ENTRIES)
def test_labels_that_cannot_be_scored_are_refused(kind):
    with pytest.raises(UserError, match="lacks the classes fox"):
        evaluate(kind, names=("fox", "owl"))
    with pytest.raises(UserError, match="label of 0 or more"):
        evaluate(kind, labels=np.full(101, -1))


@pytest.mark.parametrize(
    ("names", "known", "places"),
    [
        (["nut", "screw", "washer"], ["bolt", "nut", "screw"], [1, 2, None]),
        (["Sea_Lion", "t-shirt"], ["T shirt", "sea lion"], [1, 0]),
        (["A", "a"], ["a", "A"], [1, 0]),
        (["a-", "-1"], ["A", "1", "A-"], [2, None]),
        (["crane", "cat", "crane"], ["cat", "crane", "crane"], [1, 0, 2]),
        (["tabby", "cat"], ["tiger, cat", "tabby, cat", "lynx, cat"], [1, None]),
    ],
)
def test_classes_are_matched_by_name(names, known, places):
    assert match_classes(names, known) == places
