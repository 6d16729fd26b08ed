"""Which evaluations score, by mistake, what a run trained on."""

import pytest
from source_files import write

from jaxmem.data.splits import leak


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    names = "a.csv b.csv both/train/1.jpg both/val/1.jpg only/val/1.jpg w/0.tar w/test-0.tar"
    write(tmp_path, dict.fromkeys(names.split(), ""))
    monkeypatch.chdir(tmp_path)


HELD = dict(split="heldout")
TENTH = dict(path="a.csv", holdout=0.1)
RELEASED = dict(holdout=0.1, ignore_marks=True, simple_holdout=True)


@pytest.mark.parametrize(
    ("train", "scored", "words"),
    [
        (TENTH, HELD | dict(holdout=0.2), "Evaluate with holdout=0.1"),
        (dict(path="a.csv"), HELD | dict(path="./a.csv", holdout=0.1), "held nothing out"),
        (dict(path="gone/a.csv"), HELD | TENTH, "held nothing out"),
        (dict(name="cats:1.0.0"), HELD | dict(name="cats", holdout=0.1), "held nothing out"),
        (TENTH | dict(simple_holdout=True), HELD | TENTH, "simple_holdout=True"),
        (dict(path="both", plain_folder=True), dict(split="val"), "all of both"),
        (TENTH | dict(path="b.csv::a.csv"), HELD | TENTH, "the run's path"),
        (RELEASED | dict(path="both", split="Train"), HELD, "with split=Train"),
        (RELEASED | dict(path="only", split="val"), HELD, "with split=val"),
        (dict(path="only", ignore_marks=True), dict(split="val"), "all of only"),
        (
            dict(path="a.csv", ignore_marks=True),
            dict(split="test", ignore_marks=False),
            "all of a.csv",
        ),
        (dict(path="w/*.tar", ignore_marks=True), dict(path="w/test-0.tar"), "takes in"),
        (dict(path="w/{0,test-0}.tar"), dict(path="w/test-*.tar"), "takes in"),
        (dict(path="a.csv", split="all"), dict(split="test"), "all of a.csv"),
        (dict(path="w/test-0.tar"), dict(split="test"), "all of w/test-0.tar"),
        (dict(path="only", ignore_marks=True), dict(path="only/val"), "takes in"),
        (dict(path="w/*.tar"), dict(path="w/9.tar"), "shards that it left out"),
        (dict(path="w"), dict(path="w/9.tar"), "shards that it left out"),
        (dict(path="w/{0..8}.tar"), dict(path="w/{8..9}.tar"), "shards that it left out"),
        (dict(name="cats"), dict(split="train[99%:]"), "overlaps"),
        (dict(name="cats", split="train[:90%]"), dict(split="train[80%:]"), "overlaps"),
        (dict(name="cats", split="train[100:]"), dict(split="train[:200]"), "overlaps"),
        (dict(name="cats", split="train+test"), dict(split="test[:8]"), "overlaps"),
    ],
)
def test_a_mistake_is_explained(train, scored, words):
    assert words in leak(train, scored)


@pytest.mark.parametrize(
    ("train", "scored"),
    [
        (TENTH, HELD),
        (TENTH, HELD | dict(path="./a.csv", holdout=0.05)),
        (TENTH, dict(split="train", holdout=0)),
        (TENTH, dict(path="a.csv")),
        (TENTH, HELD | dict(path="b.csv", holdout=0.5)),
        (dict(path="both", split="val", holdout=0.1), HELD),
        (RELEASED | dict(path="both", split="val"), HELD),
        (RELEASED | dict(path="both"), dict(path="both/val")),
        (RELEASED | dict(path="both"), dict(split="val")),
        (dict(path="w/*.tar"), dict(path="w/test-0.tar")),
        (dict(path="w/test-0.tar"), dict(path="w/test-0.tar")),
        (dict(path="w/{0..8}.tar"), dict(path="w/9.tar")),
        (dict(path="w/*.tar"), dict(path="w/0.tar")),
        (dict(path="w/*.tar"), dict(path="w/9.tar", split="train")),
        (dict(name="cats"), dict(split="test")),
        (dict(name="cats", split="test"), dict(split="test[:8]")),
        (dict(name="cats", split="train[:99%]"), dict(split="train[99%:]")),
        (dict(name="cats", split="train[:99%]"), dict(split="train[:2%]")),
        (dict(name="cats", split="train[:-100]"), dict(split="train[-100:]")),
        (dict(name="cats", split="train[10%:]"), dict(split="train")),
    ],
)
def test_other_data_and_the_training_split_are_no_mistake(train, scored):
    assert leak(train, scored) is None


def test_a_split_that_braces_name_was_trained_on():
    assert "trained on all of" in leak(dict(path="w/{train,test}-*.tar"), dict(split="test"))
    assert leak(dict(path="w/{train,test}-*.parquet"), dict(split="test")) is None
    assert leak(dict(path="w/{train,val}-*.tar"), dict(path="w/test-*.tar")) is None
