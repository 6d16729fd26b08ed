"""Validation and test data stay out of training, however they are marked."""

import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_files import pairs, shard, tar, write

from jaxmem.data import open_for_training, open_source
from jaxmem.data.splits import for_evaluator
from jaxmem.errors import UserError

IMAGES = {f"img/{key}.jpg": key for key in "abcd"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path / "d")


@pytest.fixture
def put(tmp_path):
    return lambda contents: write(tmp_path / "d", contents)


def images(source):
    found = pairs(pickle.loads(pickle.dumps(source)))
    return sorted(image.removesuffix(".jpg") for image, _ in found)


def trained(path, **keys):
    return "".join(images(open_for_training(dict(path=path, **keys))))


def scored(path, split, **keys):
    return "".join(images(open_source(dict(path=path, split=split, **keys))))


def parquet(keys, **columns):
    cells = pa.table(dict(image=[key.encode() for key in keys], text=list(keys), **columns))
    pq.write_table(cells, out := io.BytesIO())
    return out.getvalue()


def csv(keys, **columns):
    rows = zip((f"img/{key}.jpg,x" for key in keys), *columns.values(), strict=True)
    return "".join(",".join(row) + "\n" for row in [("image,caption", *columns), *rows])


def marked(cells):
    """Returns, for each layout, its path and its files, in which a, b, c and d have these cells."""
    rows = [dict(caption="x", split=cell) for cell in cells]
    notes = {f"{key}.json": json.dumps(row) for key, row in zip("abcd", rows, strict=True)}
    listed = [row | dict(image=name) for name, row in zip(IMAGES, rows, strict=True)]
    table, stored = csv("abcd", split=cells), parquet("abcd", split=cells)
    return {
        "csv": ("t.csv", IMAGES | {"t.csv": table}),
        "tables": ("*.csv", IMAGES | {"1.csv": csv("a"), "2.csv": csv("bcd", split=cells[1:])}),
        "metadata": (".", IMAGES | {"metadata.csv": table}),
        "train.csv": (".", IMAGES | {"train.csv": table}),
        "jsonl": ("t.jsonl", IMAGES | {"t.jsonl": "\n".join(map(json.dumps, listed))}),
        "array": ("t.json", IMAGES | {"t.json": json.dumps(listed)}),
        "wrapped": ("t.json", IMAGES | {"t.json": json.dumps(dict(data=listed))}),
        "parquet": ("0.parquet", {"0.parquet": stored}),
        "hub train": (".", {"data/train-00000-of-00001.parquet": stored}),
        "hub test": (".", {"data/test-00000-of-00001.parquet": stored}),
        "shard": ("0.tar", {"0.tar": tar([*(f"{key}.jpg" for key in "abcd"), *notes.items()])}),
        "sidecars": ("img", IMAGES | {f"img/{name}": text for name, text in notes.items()}),
    }


LAYOUTS = marked(["train", "Train", "valid", "TEST"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_column_is_honoured(put, layout):
    path, contents = LAYOUTS[layout]
    put(contents)
    assert (trained(path), scored(path, "val"), scored(path, "test")) == ("ab", "c", "d")
    assert (trained(path, split="test"), trained(path, split="all")) == ("d", "abcd")
    assert trained(path, holdout=1e-9) == "ab"
    with pytest.raises(UserError, match="no split 'extra'"):
        scored(path, "extra")


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("Data Split", " train,,eval,holdout", "ab"),
        ("Usage", "Training,Training,PublicTest,PrivateTest", "ab"),
        ("subset", "trainval,restval,dev,test2017", "ab"),
        ("split", "fit,fit,,test", "abc"),
        ("split", "train,train,gallery,query", "ab"),
        ("is_test", "0,False,1,True", "ab"),
        ("is_train", "1,1,0,0", "ab"),
        ("set", "train,test tube,lego,tea", "abcd"),
        ("split", "0,1,2,3", "abcd"),
        ("split", "train,NA,None,test", "abc"),
        ("split", "trn,trn,tst,val", "ab"),
        ("original_split", "train,train,test,val", "ab"),
        ("split_ends", "none,few,many,test tube", "abcd"),
        ("set", "train,train,test,unlabeled", "ab"),
        ("is_training_img", "Y,Y,N,N", "ab"),
        ("is_test", "F,F,T,T", "ab"),
        ("is_train", "diesel,steam,bus,car", "abcd"),
        ("is_valid", "False,False,False,True", "abc"),
        ("is_valid", "True,True,True,False", "abcd"),
    ],
)
def test_other_spellings_of_the_column(put, column, cells, expected):
    put(IMAGES | {"t.csv": csv("abcd", **{column: cells.split(",")})})
    assert trained("t.csv") == expected
    assert trained("t.csv", ignore_marks=True) == "abcd"


def test_several_columns_are_read_together(put):
    put(IMAGES | {"flags.csv": csv("abcd", is_train="1100", is_val="0010", is_test="0001")})
    assert (trained("flags.csv"), scored("flags.csv", "val")) == ("ab", "c")
    put({"folds.csv": csv("abc", split="010", set=["train", "train", "test"])})
    assert trained("folds.csv") == "ab"


def test_a_mark_is_found_however_late_it_first_occurs(put):
    rows = [dict(image="img/a.jpg", text="x")] * 40
    for last in (dict(image="img/b.jpg", split="test"), dict(image="test/b.jpg")):
        lines = [*rows, dict(image="train/c.jpg", text="x"), last | dict(text="x")]
        put(IMAGES | {"train/c.jpg": "c", "test/b.jpg": "b"})
        put({"t.jsonl": "\n".join(map(json.dumps, lines))})
        assert (trained("t.jsonl"), scored("t.jsonl", "test")) == ("a" * 40 + "c", "b")


BOTH = ["train", "train", "test", "test"]


@pytest.mark.parametrize(
    ("path", "contents"),
    [
        ("t.csv", {"t.csv": csv("abac", split=BOTH)}),
        ("0.parquet", {"0.parquet": parquet("abac", split=BOTH)}),
        ("*.csv", {"train.csv": csv("ab"), "test.csv": csv("ac")}),
        (".", {"train.csv": csv("ab"), "test.csv": csv("ac")}),
    ],
)
def test_an_image_that_is_in_both_splits_is_only_tested(put, caplog, path, contents):
    put(IMAGES | contents)
    assert (trained(path), scored(path, "test")) == ("b", "ac")
    assert "Left out 1 training examples" in caplog.text
    assert "a" in trained(path, ignore_marks=True)


def test_splits_of_the_captions_alone_keep_their_images(put, caplog):
    put(IMAGES | {"t.csv": csv("abab", split=BOTH)})
    assert trained("t.csv") == "ab"
    assert "Every training image" in caplog.text


@pytest.mark.parametrize("title", ["train_tickets", "blood_test"])
@pytest.mark.parametrize(("ending", "make"), [("tar", shard), ("parquet", parquet)])
def test_a_title_that_all_files_share_is_no_split(put, title, ending, make):
    put({f"{title}-train-0.{ending}": make("a"), f"{title}-test-0.{ending}": make("b")})
    for path in (".", f"*.{ending}", f"{title}-*.{ending}"):
        assert (trained(path), scored(path, "test")) == ("a", "b")


def test_a_class_or_an_image_may_be_called_test(put):
    put({"r/train/exam/1.jpg": "a", "r/train/test/1.jpg": "b", "r/val/test/1.jpg": "c"})
    put({"r/val/exam/1.jpg": "d"})
    assert trained("r") == "ab"
    assert open_source(dict(path="r", split="val"))[1]["label"] == 1
    put({"f/train.jpg": "a", "f/test.jpg": "b", "f/cat.jpg": "c"})
    assert trained("f") == "abc"


def test_a_column_counts_for_more_than_the_folder_of_the_image(put):
    rows = "image,caption,split\ntrain/a.jpg,x,train\nval/b.jpg,x,train\nval/c.jpg,x,test\n"
    put({"train/a.jpg": "a", "val/b.jpg": "b", "val/c.jpg": "c", "metadata.csv": rows})
    assert (trained("."), scored(".", "test")) == ("ab", "c")


def test_uncounted_shards_never_give_a_sample_that_is_marked_as_test(put, monkeypatch):
    put(LAYOUTS["shard"][1])
    assert trained("0.tar", num_examples=4) == "ab"
    monkeypatch.setattr("jaxmem.data.shards.counts.PATIENT_EXAMPLES", 0)
    assert (
        pairs(open_for_training(dict(path="0.tar", num_examples=4)))[2:]
        == ["marked as test data"] * 2
    )


IN_FOLDERS = {"train/1.jpg": "a", "test/1.jpg": "b"}
ROWS_IN_FOLDERS = "image,caption\ntrain/1.jpg,x\ntest/1.jpg,x\n"
LISTS = dict(train=[dict(image="img/a.jpg", text="x")], test=[dict(image="img/b.jpg", text="x")])
MASKS = {"SegmentationClass/a.png": "m", "SegmentationClass/b.png": "m"}
BY_NAME = {
    "shards": ("w/*.tar", {"w/train-000.tar": shard("a"), "w/test-000.tar": shard("b")}),
    "plain shards": ("w/*", {"w/000.tar": shard("a"), "w/cc_test_0.tar": shard("b")}),
    "folder of shards": ("w", {"w/000.tar": shard("a"), "w/test-000.tar": shard("b")}),
    "nested shards": ("**/*.tar", {"x/train/0.tar": shard("a"), "x/test/0.tar": shard("b")}),
    "tables": ("*.csv", IMAGES | {"pairs.csv": csv("a"), "test.csv": csv("b")}),
    "folder of tables": (".", IMAGES | {"pairs.csv": csv("a"), "test.csv": csv("b")}),
    "lists in an object": ("t.json", IMAGES | {"t.json": json.dumps(LISTS)}),
    "rows in folders": ("t.csv", IN_FOLDERS | {"t.csv": ROWS_IN_FOLDERS}),
    "parquet": ("*.parquet", {"0.parquet": parquet("a"), "holdout.parquet": parquet("b")}),
    "folders": ("*", {"seg_train/x/1.jpg": "a", "seg_test/x/1.jpg": "b"}),
    "among classes": (".", {"cat/1.jpg": "a", "test/cat/1.jpg": "b"}),
    "below captions": (".", {"1.jpg": "a", "1.txt": "x", "test/1.jpg": "b", "test/1.txt": "x"}),
    "within classes": (".", {"cat/train/1.jpg": "a", "dog/test/1.jpg": "b"}),
    "image names": (".", {"cat/train_1.jpg": "a", "dog/test_1.jpg": "b"}),
    "rarer word": (".", {"train/cat/1.jpg": "a", "holdout/cat/1.jpg": "b"}),
    "list": (".", {"cat/1.jpg": "a", "dog/1.jpg": "b", "meta/test.txt": "dog/1\r\n"}),
    "voc": (
        ".",
        {"JPEGImages/a.jpg": "a", "JPEGImages/b.jpg": "b", **MASKS}
        | {"ImageSets/Segmentation/trainval.txt": "a\nb", "ImageSets/Segmentation/test.txt": "b"}
        | {"ImageSets/Main/train.txt": "b", "ImageSets/Main/test.txt": "a"},
    ),
}


@pytest.mark.parametrize("layout", BY_NAME)
def test_patterns_and_folders_leave_test_data_out_and_say_so(put, caplog, layout):
    caplog.set_level("INFO")
    path, contents = BY_NAME[layout]
    put(contents)
    assert trained(path) == "a"
    assert "Left out" in caplog.text or "are not read" in caplog.text
    assert scored(path, "test") == "b"
    assert trained(path, split="all") == "ab"


def test_an_archive_of_both_splits_keeps_them_apart(put):
    put(dict.fromkeys(("all.tar", "train.tar"), shard(["train/a", "val/b"])))
    assert (trained("all.tar"), scored("all.tar", "val")) == ("train/a", "val/b")
    assert trained("train.tar") == trained("all.tar", ignore_marks=True) == "train/aval/b"


def test_two_folders_of_masks_have_splits(put):
    put({f"{x}/seg_{y}/1.png": y for x in ("photos", "maps") for y in ("train", "test")})
    assert trained("photos", mask_path="maps") == "train"
    assert scored("photos", "test", mask_path="maps") == "test"


def test_what_is_named_outright_is_trained_on(put):
    put(BY_NAME["shards"][1] | {"val/0.tar": shard("c"), "test.parquet": parquet("d")})
    assert trained("w/test-000.tar") == trained("w/test-*.tar") == trained("w", split="test") == "b"
    assert trained("w/{train,test}-*.tar") == trained("w/*.tar::w/test-000.tar") == "ab"
    assert trained("w/*.tar", ignore_marks=True) == "ab"
    put({"x/train/train-0.tar": shard("a"), "x/test/test-0.tar": shard("b")})
    assert trained("x/{train,test}/*.tar") == "ab"
    put(IN_FOLDERS | {"train.csv": ROWS_IN_FOLDERS})
    assert trained("train.csv") == "ab"
    assert trained("val") + trained("val/*.tar") + trained("test.parquet") == "ccd"


@pytest.mark.parametrize(
    ("path", "contents"),
    [
        ("*.tar", {"val-0.tar": shard("a")}),
        (".", {"val-0.tar": shard("a")}),
        (".", {"val/cat/1.jpg": "a"}),
        (".", {"validation-00000-of-00001.parquet": parquet("a")}),
        ("t.csv", IMAGES | {"t.csv": csv("a", split=["val"])}),
    ],
)
def test_the_only_split_is_not_trained_on_until_it_is_named(put, path, contents):
    put(contents)
    with pytest.raises(UserError, match=r"no training split.*data\.split=validation"):
        trained(path)
    assert trained(path, split="validation") == scored(path, "train") == "a"


@pytest.mark.parametrize("names", ["valid invalid", "test_tube train beaker", "dev ops"])
def test_classes_that_sound_like_test_data_are_trained_on(put, names):
    put({f"{name}/{name}_1.jpg": "x" for name in names.split()})
    assert trained(".") == trained("*") == "x" * len(names.split())


def test_classes_keep_their_numbers_when_test_data_is_set_apart(put):
    put({"f/ant/1.jpg": "a", "f/dog/1.jpg": "b", "f/test/dog/1.jpg": "c"})
    put({"a.csv": "image,label\nf/ant/1.jpg,ant\n", "test.csv": "image,label\nf/dog/1.jpg,dog\n"})
    for path in ("f", "*.csv"):
        train, test = (open_source(dict(path=path, split=x)) for x in ("train", "test"))
        assert train.class_names == test.class_names == ["ant", "dog"]
        assert test[0]["label"] == 1


KEYS = [f"{n:03}" for n in range(200)]


def sides(**data):
    """Returns the images that a run trains on, and those that its evaluator of `heldout` scores."""
    heldout = open_source(for_evaluator(data, dict(split="heldout")))
    return images(open_for_training(data)), images(heldout)


@pytest.mark.parametrize("split", ["seg_train", "Train", "val", "seg_val"])
def test_the_share_is_held_out_of_whichever_split_is_trained_on(put, split):
    put({f"seg_{x}/cat/{key}.jpg": x + key for x in ("train", "val", "test") for key in KEYS})
    train, heldout = sides(path=".", split=split, holdout=0.1)
    assert sorted(train + heldout) == images(open_source(dict(path=".", split=split)))
    assert 10 < len(heldout) < 30
    run = dict(path=".", split=split, holdout=0.1)
    assert images(open_source(for_evaluator(run, dict(split=split)))) == train
    assert len(open_source(for_evaluator(run, dict(split="test")))) == 200
    assert len(open_for_training(run | dict(simple_holdout=True))) == 200


@pytest.mark.parametrize(
    "path", ["t.csv::o/t.csv", "**/t.csv", "t.csv::img", "t.csv::0.tar", "0.parquet::0.tar", "copy"]
)
def test_an_image_that_is_stored_twice_is_on_one_side(put, path):
    put({f"img/{key}.jpg": key for key in KEYS} | {"0.parquet": parquet(KEYS), "t.csv": csv(KEYS)})
    put({f"copy/{x}{key}.jpg": key for key in KEYS for x in "ab"})
    put({"o/t.csv": csv(KEYS).replace("img/", "../img/")})
    put({"0.tar": tar(x for key in KEYS for x in ((f"{key}.jpg", key), f"{key}.txt"))})
    train, heldout = sides(path=path, holdout=0.2)
    assert not set(train) & set(heldout)
    assert sorted(train + heldout) == sorted(KEYS * 2)
    assert 25 < len(set(heldout)) < 55
    assert set.intersection(*map(set, sides(path=path, holdout=0.2, simple_holdout=True)))


def test_without_copies_the_held_out_images_are_those_of_a_simple_holdout(put):
    middle = " " * 5000  # They differ only at their ends, which a checksum does not see.
    put({f"img/{key}.jpg": key + middle + key for key in KEYS} | {"t.csv": csv(KEYS)})
    for path in ("t.csv", "img"):
        assert sides(path=path, holdout=0.2) == sides(path=path, holdout=0.2, simple_holdout=True)


def test_a_placeholder_does_not_take_the_data_to_one_side(put, caplog):
    put({f"{key}.jpg": "blank" for key in KEYS})
    assert 20 < len(sides(path=".", holdout=0.2)[1]) < 60
    assert "200 of the 200 examples show one and the same image" in caplog.text
