import collections
import pickle
import subprocess
import tarfile

import pytest
from source_files import pairs, pairs_at, shard, tar, write

from jaxmem.data import order
from jaxmem.data import source as records
from jaxmem.data.opening import open_source
from jaxmem.data.shards import tar_index
from jaxmem.data.storage import index_cache
from jaxmem.errors import UserError


@pytest.fixture
def saved(tmp_path):
    def save(content):
        write(tmp_path, {"s.tar": content})
        return tmp_path / "s.tar"

    return save


def matched(*keys):
    return [(f"{key}.jpg", f"{key}.txt") for key in keys]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ("a.jpg a.json a.txt b.jpg b.json b.txt", matched("a", "b")),
        ("a.jpg b.jpg b.txt a.txt", matched("a", "b")),
        ("x.1.jpg x.2.jpg x.2.txt x.1.txt x.jpg x.txt", matched("x.1", "x.2", "x")),
        ("v1.0/a.jpg v2.0/a.txt v2.0/a.jpg v1.0/a.txt", matched("v1.0/a", "v2.0/a")),
        ("._a.jpg a.jpg __MACOSX/a.txt a.txt README.txt", matched("a")),
        ("a.mask.png a.jpg a.txt", matched("a")),
        ("a.JPG a.TXT", [("a.JPG", "a.TXT")]),
        ("a.jpg a.jpg.txt", [("a.jpg", "a.jpg.txt")]),
        ("a.jpg b.txt c.jpg c.txt", ["missing caption", "missing image", *matched("c")]),
        ("a.jpg a.txt a.jpg a.txt", matched("a", "a")),
        ("a.jpg a.jpg a.txt a.txt", ["repeated name"] * 3),
    ],
)
def test_members_pair_by_name(saved, members, expected):
    assert pairs_at(saved(tar(members.split()))) == expected


@pytest.mark.parametrize(
    "options", [dict(format=tarfile.GNU_FORMAT), dict(format=tarfile.PAX_FORMAT), dict(mode="w:gz")]
)
def test_long_names_in_each_format(saved, options):
    key = "é" * 120
    assert pairs_at(saved(tar([f"{key}.jpg", f"{key}.txt"], **options))) == matched(key)


def test_a_folder_packed_by_tar_with_its_links(tmp_path):
    write(tmp_path / "in", {"a.jpg": "A", "a.txt": "one\n", "b.txt": "two", "c.txt": "three"})
    (tmp_path / "in/b.jpg").hardlink_to(tmp_path / "in/a.jpg")
    (tmp_path / "in/0.jpg").symlink_to("a.jpg")
    (tmp_path / "in/c.txt").rename(tmp_path / "in/0.txt")
    subprocess.run(["tar", "-cf", tmp_path / "s.tar", "-C", tmp_path / "in", "."], check=True)
    assert sorted(pairs_at(tmp_path / "s.tar")) == [("A", "one"), ("A", "three"), ("A", "two")]


def test_a_link_may_come_before_its_target(tmp_path):
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = tarfile.SYMTYPE, "a.jpg"
    write(tmp_path, {"s.tar": link.tobuf() + tar(["b.txt", "a.jpg", "a.txt"])})
    assert pairs_at(tmp_path / "s.tar") == [("a.jpg", "b.txt"), *matched("a")]


@pytest.mark.parametrize("pattern", ["{08..10}.tar", "*.tar", "", "08.tar::{tmp}/{09,10}.tar"])
def test_the_same_key_in_several_shards(tmp_path, pattern):
    numbers = ["08", "09", "10"]
    write(tmp_path, {f"{n}.tar": tar([("0.jpg", n), ("0.txt", f"of {n}")]) for n in numbers})
    source = open_source(dict(path=f"{tmp_path}/{pattern}".replace("{tmp}", str(tmp_path))))
    assert pairs(source) == [(n, f"of {n}") for n in numbers]
    assert source.record_name(1) == f"{tmp_path}/09.tar: 0"


def test_captions_in_json_labels_and_other_members(saved):
    meta = '{"caption": 1.50, "alt_de": "Hund"}'
    path = saved(tar(["a.jpg", "a.mask.png", ("a.json", meta), ("a.cls", "3\n")]))
    rest = {"mask.png": b"a.mask.png", "json": meta.encode(), "label": 3}
    assert open_source(dict(path=path))[0] == {"image": b"a.jpg", "caption": "1.50", **rest}
    assert pairs_at(path, caption_key="alt_de", image_key="mask.png") == [("a.mask.png", "Hund")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar(["a.jpg", ("a.json", "{}"), "b.jpg"]), "no captions.*2 .jpg, 1 .json, such as a.jpg"),
        (tar(["images/a.jpg", "texts/a.txt"]), "no captions.*images/a.jpg, texts/a.txt"),
        (tar(["a.npy", "a.txt"]), "no images.*1 .npy"),
        (tar([]), "no examples"),
        (b"", "not a tar file"),
        (b"<html>" * 200, "not a tar file"),
        (tar(["a.jpg", "a.txt"], mode="w:gz")[:-20], "is damaged"),
    ],
    ids=range(7),
)
def test_unusable_shards_stop_at_once(saved, content, message):
    with pytest.raises(UserError, match=message):
        open_source(dict(path=saved(content)))


def test_images_alone_on_request(saved):
    assert pairs_at(saved(tar(["a.jpg"])), caption_key="none") == [("a.jpg", None)]
    names = ["cat.jpg", "cat.1.jpg", "cat.2.jpg"]
    assert pairs_at(saved(tar(names)), caption_key="none") == [(name, None) for name in names]


def test_bad_samples_are_refused_one_by_one(saved, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 50)
    members = [("a.jpg", ""), "a.txt", "b.jpg", ("b.txt", " \n"), ("c.jpg", "x" * 50), "c.txt"]
    assert pairs_at(saved(tar(members))) == ["empty file", "empty caption", "record too large"]


@pytest.mark.parametrize(
    ("size", "fault"),
    [
        (2048, "truncated shard"),
        (2100, "truncated shard"),
        (2562, "truncated member"),
        (3586, "truncated member"),
    ],
)
def test_a_cut_shard_gives_what_is_whole_and_reports_the_rest(saved, size, fault):
    assert pairs_at(saved(shard("abc")[:size])) == [*matched("a"), fault]


def test_a_damaged_header_costs_one_sample(saved):
    data = shard("abc").replace(b"b.jpg", b"X.jpg", 1)
    assert pairs_at(saved(data)) == [*matched("a"), "missing image", *matched("c")]


def test_the_index_is_built_once_and_again_after_a_change(saved, monkeypatch):
    path = saved(shard("ab"))
    pickled = pickle.dumps(open_source(dict(path=path)))
    index_cache.index_of.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(tar_index, "_members")
        assert pairs(pickle.loads(pickled)) == pairs_at(path) == matched("a", "b")
    assert pairs_at(saved(shard("defghijk"))) == matched(*"defghijk")


def test_shards_are_read_where_no_cache_can_be_written(saved, monkeypatch):
    path = saved(shard("a"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert pairs_at(path) == matched("a")


@pytest.mark.parametrize("sizes", [[1], [13], [5, 0, 9], [3] * 20])
def test_each_record_comes_once_an_epoch_in_a_new_order(sizes):
    blocks, count = order.Blocks(sizes), sum(sizes)
    epochs = [
        tuple(blocks.record_at(seed, epoch * count + place) for place in range(count))
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(count))] * 3
    assert len(set(epochs)) == min(count, 3)
    assert order.Blocks(sizes).record_at(0, count) == epochs[1][0]


def test_a_window_is_one_run_from_each_of_a_few_shards(monkeypatch):
    monkeypatch.setattr(order, "WINDOW", 80)
    blocks, runs = order.Blocks([100] * 32), collections.defaultdict(list)
    for position in range(880, 960):
        block, place = blocks.locate(blocks.record_at(0, position))
        runs[block].append(place)
    assert [max(run) - min(run) + 1 for run in runs.values()] == [10] * order.SHARDS_AT_ONCE
    assert any(run != sorted(run) for run in runs.values())


def test_resampling_repeats_shards_but_favours_no_record(tmp_path):
    write(tmp_path, {f"{n}.tar": shard(range(size)) for n, size in enumerate([2, 3, 5])})
    source = open_source(dict(path=tmp_path, resample=True))
    stream = [source.record_at(0, position) for position in range(5000)]
    assert any(len(set(stream[start : start + 10])) < 10 for start in range(0, 100, 10))
    counts = collections.Counter(stream)
    assert [counts[record] for record in range(10)] == pytest.approx([500] * 10, rel=0.2)
