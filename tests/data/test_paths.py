"""Folders, mixtures, held-out splits and object stores."""

import collections
import pickle

import pytest
from source_files import pairs, pairs_at, shard, tar, write

from jaxmem.config.defaults import DATA_KEYS, default_values
from jaxmem.data.opening import open_source
from jaxmem.errors import UserError

KEYS = [f"{n:03}" for n in range(200)]


def test_captions_are_the_first_line_beside_each_image(tmp_path):
    images = {name: name for name in ["a.v2.JPG", "b.png", "c.png", "d.png", "sub/é {1}.webp"]}
    captions = {
        "a.v2.txt": b"\xef\xbb\xbfA crow.\r\nru=\xea\xee\xf8\xea\xe0",
        "b.txt": "",
        "d.png.TXT": "Wide\nmore".encode("utf-16"),
        "sub/é {1}.txt": "\ufeff\n odd \n",
    }
    write(tmp_path, images | captions | {"._b.png": "x", ".cache/e.png": "x", "a.ogg": "x"})
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    source = open_source({**default_values(DATA_KEYS), "path": str(tmp_path)})
    assert pairs(source) == [
        ("a.v2.JPG", "A crow."),
        "empty caption",
        "missing caption",
        ("d.png", "Wide"),
        ("sub/é {1}.webp", "odd"),
    ]
    assert source.record_name(2) == f"{tmp_path}/c.png"


def test_subfolders_are_classes(tmp_path):
    write(tmp_path, {"dog/old/1.jpg": "D", "cat/1.jpg": "C", "stray.jpg": "S", "notes/a.md": ""})
    source = open_source(dict(path=tmp_path))
    assert source.class_names == ["cat", "dog"]
    assert [source[0]["label"], source[1]["label"]] == [0, 1]
    assert pairs(source) == [("C", "cat"), ("D", "dog"), "not in a class folder"]


def test_a_metadata_table_describes_its_folder(tmp_path):
    write(tmp_path, {"x/a.jpg": "A", "metadata.csv": "file_name,text\nx/a.jpg,a cat"})
    assert pairs_at(tmp_path) == [("A", "a cat")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dict(path="gone.csv"), "gone.csv: no such file"),
        (dict(path="{0..1}.tar"), "1.tar: no such file"),
        (dict(path="{0..1.tar"), "braces"),
        (dict(path="x*.tar"), "No file matches"),
        (dict(path="notes"), "no images.*1 .md"),
        (dict(path="splits", split="val"), "no split .val.. It has test, train"),
        (dict(path="pipe:cat 0.tar"), "use a local path"),
        (dict(path="0.tar::"), "empty part"),
        (dict(path="0.tar", split="test"), "no split 'test'"),
        (dict(path="0.tar", split="heldout"), "data.holdout=0.1"),
        (dict(path="0.tar", split="heldout", holdout=1e-9), "leaves none of the 2"),
        (dict(path="0.tar", holdout=10), "is a share"),
        (dict(path="0.tar::0.tar", weights="1"), "each of the 2 parts"),
        (dict(path="0.tar::0.tar", weights="1::-1"), "not negative"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, data, message):
    images = {"splits/train/a.png": "A", "splits/test/b.png": "B"}
    write(tmp_path, {"0.tar": shard("ab"), "notes/a.md": "", **images})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        open_source(data)


@pytest.fixture
def mixture(tmp_path):
    """Six records in shards, three in a table and three in a folder."""
    rows = "image,caption\n" + "f/0.jpg,x\n" * 3
    images = {f"f/{n}.jpg": "F" for n in range(3)}
    write(tmp_path, {"0.tar": shard("ab"), "1.tar": shard("cdef"), "t.csv": rows, **images})
    return f"{tmp_path}/{{0..1}}.tar::{tmp_path}/t.csv::{tmp_path}/f"


def test_a_mixture_gives_each_record_once_an_epoch(mixture):
    source = pickle.loads(pickle.dumps(open_source(dict(path=mixture))))
    assert pairs(source)[5:10] == [("f.jpg", "f.txt"), *[("F", "x")] * 3, ("F", None)]
    epochs = [[source.record_at(3, start + n) for n in range(12)] for start in (0, 12 * 10**12)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("weights", ["1::4::0", (0.5, 2, 0)])
def test_weights_multiply_how_often_a_record_comes(mixture, weights):
    source = open_source(dict(path=mixture, weights=weights))
    counts = collections.Counter(source.record_at(0, position) for position in range(180))
    assert [counts[record] for record in range(12)] == [10] * 6 + [40] * 3 + [0] * 3


def two_captions_each(keys):
    return "image,caption\n" + "".join(f"{k}.jpg,one\n./{k}.jpg,two\n" for k in keys)


@pytest.mark.parametrize("path", ["t.csv", "", "s/{0..1}.tar", "s/0.tar::{tmp}/s/1.tar"])
def test_holdout_puts_each_image_on_one_side(tmp_path, path):
    again = tar(m for k in KEYS for m in [(f"x{k}.jpg", f"{k}.jpg"), f"x{k}.txt"])
    write(tmp_path, {"t.csv": two_captions_each(KEYS), "s/0.tar": shard(KEYS), "s/1.tar": again})
    write(tmp_path, {f"{k}.{end}": f"{k}.{end}" for k in KEYS for end in ("jpg", "txt")})
    path = f"{tmp_path}/{path}".replace("{tmp}", str(tmp_path))
    train, heldout = (
        pickle.loads(pickle.dumps(open_source(dict(path=path, holdout=0.25, split=split))))
        for split in ("train", "heldout")
    )
    assert sorted(pairs(train) + pairs(heldout)) == sorted(pairs_at(path))
    assert not dict(pairs(train)).keys() & dict(pairs(heldout)).keys()
    assert 30 < len(dict(pairs(heldout))) < 70
    assert pairs(heldout)[0][0][:3] in heldout.record_name(0)
    if ".tar" in path:
        assert sorted(train.record_at(0, n) for n in range(len(train))) == list(range(len(train)))


def test_holdout_survives_moving_reordering_and_adding(tmp_path):
    held = []
    for folder, keys in [("old", KEYS[:100]), ("new", KEYS[::-1])]:
        write(tmp_path / folder, {"t.csv": two_captions_each(keys)} | {f"{k}.jpg": k for k in keys})
        held.append(set(dict(pairs_at(tmp_path / folder / "t.csv", holdout=0.2, split="heldout"))))
    assert held[0] == held[1] & set(KEYS[:100])
