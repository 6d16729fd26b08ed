"""Training on shards that are not all counted first."""

import collections
import json
import logging
import pickle

import mock_buckets
import pytest
from source_files import shard, write

from jaxmem.data import open_source, parse_pp
from jaxmem.data import source as records
from jaxmem.data.loader.stream import Stream
from jaxmem.data.opening import open_for_training
from jaxmem.data.shards import counts, tar_index
from jaxmem.errors import UserError

SIZES = [3, 5, 4, 2] * 5


@pytest.fixture
def folder(tmp_path):
    names = ([f"{n}-{k}" for k in range(size)] for n, size in enumerate(SIZES))
    write(tmp_path, {f"{n:02}.tar": shard(keys) for n, keys in enumerate(names)})
    return tmp_path


@pytest.fixture
def indexed(monkeypatch):
    """Lists the shards that are scanned."""
    scanned, members = [], tar_index._members
    monkeypatch.setattr(tar_index, "_members", lambda f, x: scanned.append(x) or members(f, x))
    return scanned


def captions(source, positions):
    found = source.read([source.record_at(3, p) for p in positions])
    return [x.reason if isinstance(x, records.BadRecord) else x["caption"] for x in found]


def stated(kind, sizes):
    names = [f"{n:02}.tar" for n in range(len(sizes))]
    listed = dict(zip(names, sizes, strict=True))
    contents = {
        "open_clip": {"sizes.json": listed},
        "timm": {"_info.json": dict(splits=dict(a=dict(filenames=names, shard_lengths=sizes)))},
        "img2dataset": {
            f"{name[:2]}_stats.json": dict(count=9, successes=n) for name, n in listed.items()
        },
    }
    return {name: json.dumps(value) for name, value in contents[kind].items()}


@pytest.mark.parametrize("kind", ["open_clip", "timm", "img2dataset"])
def test_stated_counts_give_the_same_order_and_only_needed_shards_are_read(folder, indexed, kind):
    write(folder, stated(kind, SIZES))
    source = open_for_training(dict(path=folder))
    assert (len(source), indexed) == (sum(SIZES), [])
    [caption] = captions(source, [0])
    assert indexed == [f"{folder}/{int(caption.split('-')[0]):02}.tar"]
    assert captions(source, range(140)) == captions(open_source(dict(path=folder)), range(140))


@pytest.mark.parametrize("other", ["", "::{folder}/extra/a.tar"])
def test_under_wrong_counts_the_records_of_a_shard_come_in_turn(folder, caplog, other):
    write(folder, stated("open_clip", [3] * 20) | {"extra/a.tar": shard("abc")})
    path = f"{folder}/*.tar" + other.format(folder=folder)
    source = open_for_training(dict(path=path))
    seen = collections.Counter(captions(source, range(20 * len(source))))
    expected = {f"{n}-{k}.txt": 60 // size for n, size in enumerate(SIZES) for k in range(size)}
    assert seen == expected | ({f"{x}.txt": 20 for x in "abc"} if other else {})
    assert caplog.text.count("where 3 were expected") == 1
    assert len(open_source(dict(path=path))) == sum(SIZES) + 3 * bool(other)


def test_a_record_is_named_in_a_later_epoch_and_the_next_shard_stands_in_for_an_empty_one(folder):
    write(folder, stated("open_clip", [3] * 20) | {"00.tar": shard([])})
    source = open_for_training(dict(path=folder))
    for position, caption in enumerate(captions(source, range(60, 120)), 60):
        name = source.record_name(source.record_at(3, position))
        assert name == f"{folder}/{int(caption.split('-')[0]):02}.tar: {caption[:-4]}"


def test_without_counts_one_shard_is_read_and_the_estimate_is_announced(
    tmp_path, indexed, monkeypatch, caplog
):
    monkeypatch.setattr(counts, "_QUICK_EXAMPLES", 100)
    write(tmp_path, {f"{n}.tar": shard(range(20 if n == 9 else 40)) for n in range(10)})
    source = open_for_training(dict(path=tmp_path))
    assert (source.blocks.sizes[:9], len(indexed)) == ([40] * 9, 1)
    assert source.blocks.sizes[9] == pytest.approx(20, abs=3)
    assert "are an estimate" in caplog.text
    assert len(open_for_training(dict(path=tmp_path, num_examples="exact"))) == 380


@pytest.mark.parametrize("files", [{}, {"sizes.json": "[1"}, stated("open_clip", [7] * 16)])
def test_little_data_is_counted(folder, caplog, files):
    write(folder, files)
    assert len(open_for_training(dict(path=f"{folder}/{{00..15}}.tar"))) == sum(SIZES[:16])
    warnings = [x for x in caplog.records if x.levelno >= logging.WARNING]
    assert len(warnings) == (files == {"sizes.json": "[1"})


def test_a_key_gives_the_total_of_each_part(folder, indexed):
    path = f"{folder}/0*.tar::{folder}/1*.tar"
    assert len(open_for_training(dict(path=path, num_examples="1e3::33"))) == 1033
    assert not indexed
    for wrong, message in (7, "each of the 2 parts"), ("x::1", "not 'x::1'"), ("5::50", "less"):
        with pytest.raises(UserError, match=message):
            open_for_training(dict(path=path, num_examples=wrong))


def test_a_missing_shard_is_reported_at_once_though_it_is_not_read(folder):
    with pytest.raises(UserError, match=r"20\.tar: no such file"):
        open_for_training(dict(path=f"{folder}/{{00..20}}.tar", num_examples=100))


def test_a_stated_count_of_zero_gives_a_shard_no_place(folder):
    write(folder, stated("img2dataset", [0, *SIZES[1:]]) | {"00.tar": shard([])})
    assert len(open_for_training(dict(path=folder))) == sum(SIZES[1:])


@pytest.mark.parametrize(("size", "message"), [(0, "is empty"), (700, "is cut short")])
def test_a_shard_without_one_whole_sample_is_named(folder, size, message):
    write(folder, stated("open_clip", SIZES) | {"07.tar": shard("ab")[:size]})
    with pytest.raises(UserError, match=f"07.tar {message}"):
        captions(open_for_training(dict(path=folder)), range(70))


def test_a_total_is_refused_where_it_would_not_be_the_total(tmp_path):
    write(tmp_path, {f"{x}/0.tar": shard("ab") for x in "ab"})
    with pytest.raises(UserError, match="for one set of tar or Parquet shards"):
        open_for_training(dict(path=tmp_path / "*", num_examples=4))


def uneven(shards):
    """Returns shards of 1 to 7 examples, and all their captions."""
    keys = [[f"{n}-{k}" for k in range(1 + n * n % 11 % 7)] for n in range(shards)]
    contents = {f"{n:02}.tar": shard(own) for n, own in enumerate(keys)}
    return contents, sorted(f"{key}.txt" for own in keys for key in own)


def epoch(source, number=0):
    """Returns the captions of one epoch, as batches of 16 take them."""
    stream = Stream(pickle.loads(pickle.dumps(source)), parse_pp(""), 3, 16)
    positions = range(number * len(source), (number + 1) * len(source))
    return [x["caption"] for x in source.read([*map(stream.record_at, positions)])]


@pytest.mark.parametrize("shards", [20, 70])
@pytest.mark.parametrize("mixed", [False, True])
def test_with_the_true_total_each_example_comes_once_an_epoch(tmp_path, indexed, shards, mixed):
    contents, expected = uneven(shards)
    write(tmp_path, contents | {"more/a.tar": shard("a")})
    data = dict(path=f"{tmp_path}/*.tar", num_examples=len(expected))
    if mixed:
        data = dict(path=f"{tmp_path}/*.tar::{tmp_path}/more", num_examples=[len(expected), 0])
        expected.append("a.txt")
    source = open_for_training(data)
    assert len(indexed) <= 4
    assert sorted(epoch(source, 2)) == sorted(epoch(source)) == expected
    assert epoch(source, 1) != epoch(source)
    assert sorted(epoch(open_for_training(data | dict(estimate_counts=True)))) != expected


def test_uneven_shards_in_a_bucket_are_counted_first(tmp_path):
    contents, expected = uneven(20)
    with mock_buckets.serving("s3", tmp_path) as server:
        mock_buckets.fill(server, contents)
        source = open_for_training(dict(path="s3://bucket/*.tar", num_examples=len(expected)))
        assert sorted(epoch(source)) == expected


def test_full_shards_and_a_last_one_need_no_counting_and_keep_their_lanes(tmp_path, indexed):
    write(tmp_path, {f"{n:02}.tar": shard(range(2 if n == 69 else 9)) for n in range(70)})
    source = open_for_training(dict(path=tmp_path, num_examples=69 * 9 + 2))
    assert (source.blocks.sizes, source.locality.lanes, len(indexed)) == ([9] * 69 + [2], 8, 2)


def test_without_a_total_uneven_shards_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "_QUICK_EXAMPLES", 0)
    contents, expected = uneven(20)
    write(tmp_path, contents)
    assert sorted(epoch(open_for_training(dict(path=tmp_path)))) == expected


def test_under_a_wrong_total_no_example_comes_again_before_all_have_come(tmp_path, caplog):
    contents, expected = uneven(20)
    write(tmp_path, contents)
    source = open_for_training(dict(path=tmp_path, num_examples=30))
    assert sorted(captions(source, range(2 * len(expected)))) == sorted(2 * expected)
    assert f"num_examples={len(expected)} makes the epochs exact" in caplog.text


def test_where_an_epoch_cannot_be_exact_the_run_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(counts, "_MOST_WHEN_REACHED", 0)
    monkeypatch.setattr(counts, "PATIENT_EXAMPLES", 0)
    contents, expected = uneven(20)
    write(tmp_path, contents)
    open_for_training(dict(path=tmp_path, num_examples=len(expected)))
    assert "one epoch leaves out some examples" in caplog.text
