"""Parquet files in the schemas of the `datasets` library and of img2dataset."""

import http.server
import io
import json
import pickle
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_hub import run_against
from source_files import pairs, pairs_at, write

from jaxmem.data import open_source
from jaxmem.data import source as records
from jaxmem.data.opening import open_for_training
from jaxmem.errors import UserError


def parquet(features=None, **cells):
    metadata = features and {"huggingface": json.dumps(dict(info=dict(features=features)))}
    pq.write_table(pa.table(cells, metadata=metadata), out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def hub(*names, **more):
    images = [dict(bytes=name.encode(), path="x.jpg") for name in names]
    return parquet(image=images, **(more or dict(text=[f"of {name}" for name in names])))


def classes(column, names):
    return parquet({column: dict(names=names)}, image=[b"a"], **{column: [1]})


def described(*names):
    return [(name, f"of {name}") for name in names]


@pytest.mark.parametrize(
    "cells",
    [
        dict(image=[dict(bytes=b"A", path=None)], filename=["z.jpg"], caption=[["x"]]),
        dict(image=[dict(bytes=None, path="a.jpg")], text=["x"]),
        dict(file_name=["a.jpg"], caption=pa.array(["x"]).dictionary_encode()),
        dict(image=[b"A"], text=["x"], at=pa.array([1], pa.timestamp("ns")), label=[[1, 2]]),
        dict(image=[b"A"], text=["x"], status=["ok"], error_message=[None]),
        dict(image=[b"A"], text=["x"], mask=pa.array([None], pa.binary())),
        dict(webp=pa.array([b"A"], pa.large_binary()), caption=["x"], url=["http://a"]),
    ],
)
def test_images_are_embedded_or_named(tmp_path, cells):
    write(tmp_path, {"a.jpg": "A", "t.parquet": parquet(**cells)})
    assert pairs_at(tmp_path / "t.parquet") == [("A", "x")]


@pytest.mark.parametrize("pattern", ["", "*.parquet", "{0,1}.parquet"])
def test_several_files_with_bad_rows(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 9)
    texts = [["x", "y"], None, ["z"], ["z"], ["z"]]
    second = hub("d", "e", "", "f" * 10, "g", text=texts)
    write(tmp_path, {"0.parquet": hub("a", "b", "c"), "1.parquet": second})
    source = pickle.loads(pickle.dumps(open_source(dict(path=tmp_path / pattern))))
    faults = ["empty caption", "missing file", "record too large"]
    assert pairs(source) == [*described(*"abc"), ("d", ["x", "y"]), *faults, ("g", "z")]
    assert source.record_name(4) == f"{tmp_path}/1.parquet: row 2"


@pytest.mark.parametrize("stats", [True, False])
def test_rows_that_img2dataset_could_not_download_are_no_records(tmp_path, stats):
    cells = dict(caption=["of a", "lost", "of b"], jpg=[b"a", None, b"b"])
    cells |= dict(status=["success", "failed_to_download", "success"], error_message=["", "e", ""])
    cells |= dict(url=["u"] * 3, key=["k"] * 3)
    for n in range(20):
        write(tmp_path, {f"{n}.parquet": parquet(**cells)})
        write(tmp_path, {f"{n}_stats.json": '{"count": 3, "successes": 2}'} if stats else {})
    source = open_for_training(dict(path=tmp_path))
    assert pairs(source) == described("a", "b") * 20


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001-4f2a.parquet", "default/{}/0000.parquet", "{}.parquet"]
)
def test_splits_are_in_the_names(tmp_path, name):
    write(tmp_path, {name.format(x): hub(x) for x in ("train", "validation", "test")})
    assert pairs_at(tmp_path) == described("train")
    assert pairs_at(tmp_path, split="val") == described("validation")
    assert pairs_at(tmp_path / name.format("test")) == described("test")
    with pytest.raises(UserError, match="no split 'extra'"):
        pairs_at(tmp_path, split="extra")


def test_labels_are_named_by_the_file_or_by_themselves(tmp_path):
    images = [b"a", b"b", b"c"]
    features = dict(label=dict(names=["zebra", "ant"], _type="ClassLabel"))
    write(tmp_path, {"a.parquet": parquet(features, img=images, label=[1, 0, -1])})
    assert pairs_at(tmp_path / "a.parquet") == [("a", "ant"), ("b", "zebra"), "empty label"]
    write(tmp_path / "b", {f"{x}.parquet": hub("a", label=[x]) for x in ("dog", "cat")})
    source = open_source(dict(path=tmp_path / "b"))
    assert (source.class_names, source[1]["label"]) == (["cat", "dog"], 1)


def test_an_embedded_annotation_is_the_mask(tmp_path):
    write(tmp_path, {"a.parquet": hub("a", annotation=[dict(bytes=b"m", path=None)])})
    assert open_source(dict(path=tmp_path))[0] == {"image": b"a", "mask": b"m"}


def test_a_few_sorted_files_are_shuffled_as_one_and_can_be_held_out(tmp_path):
    write(tmp_path, {f"{n}.parquet": hub(*(f"{n}-{k}" for k in range(9))) for n in range(20)})
    source = open_for_training(dict(path=tmp_path))
    epoch = [source.record_at(0, position) for position in range(180)]
    assert sorted(epoch) == list(range(180))
    assert len({index // 9 for index in epoch[:40]}) > 12
    train, held = (set(pairs_at(tmp_path, holdout=0.3, split=x)) for x in ("train", "heldout"))
    assert (len(train | held), train & held) == (180, set())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": hub("a")[:-9]}, r"a\.parquet is not a whole Parquet file"),
        ({"a.parquet": parquet(URL=["http://a"], TEXT=["x"])}, "no image column.*'URL', 'TEXT'"),
        ({"a.parquet": hub("a"), "b.parquet": hub("b", alt=["x"])}, "b.parquet has no column"),
        ({f"{x}/train-0-of-1.parquet": hub(x) for x in ("en", "de")}, "subsets de, en"),
        ({f"{x}/train/0000.parquet": hub(x) for x in ("en", "de")}, "subsets de, en"),
        ({f"{x}.parquet": classes("label", [x, "dog"]) for x in "ab"}, "has other classes"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises(UserError, match=message):
        pairs_at(tmp_path)


@pytest.mark.slow
def test_a_data_set_is_fetched_by_its_id_with_the_real_client(tmp_path):
    stored = {f"{x}/train-00000-of-00001.parquet": hub(x) for x in ("en", "de")}
    commit, fetched = "a" * 40, []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())
            fetched.append(self.path)

        def do_HEAD(self):
            path = self.path.partition("?")[0]
            tree = [dict(type="file", path=k, size=len(x), oid=k[:2]) for k, x in stored.items()]
            info = dict(id="some/data", sha=commit, siblings=[dict(rfilename=k) for k in stored])
            body = stored.get(name := path.partition(f"/resolve/{commit}/")[2])
            body = body or json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(200 if "/some/data/" in path else 404)
            self.send_header("ETag", f'"{name[:2]}"')
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

    code = (
        "from jaxmem.data import open_source;"
        "print(open_source(dict(path='some/data/de'))[0]['caption']);"
        "open_source(dict(path='some/typo'))"
    )
    result = run_against(Hub, code, tmp_path)
    assert result.stdout == b"of de\n", result.stderr.decode()
    assert not any("/en/" in path for path in fetched)
    assert re.search(b"some/typo: no such file or folder.*no such data set", result.stderr)


def test_split_folders_share_the_numbers_of_their_classes(tmp_path):
    write(tmp_path, {"train/a.parquet": hub("a", "b", label=["cat", "dog"])})
    write(tmp_path, {"test/a.parquet": hub("c", label=["dog"])})
    source = open_source(dict(path=tmp_path, split="test"))
    assert (source.class_names, source[0]["label"]) == (["cat", "dog"], 1)


def test_splits_in_names_share_the_numbers_of_their_classes(tmp_path):
    write(tmp_path, {"train.parquet": hub("a", "b", label=["cat", "dog"])})
    write(tmp_path, {"test.parquet": hub("c", label=["dog"])})
    source = open_source(dict(path=tmp_path, split="test"))
    assert (source.class_names, source[0]["label"]) == (["cat", "dog"], 1)


@pytest.mark.parametrize("name", ["{}.parquet", "{}/0.parquet"])
def test_a_file_of_no_usual_split_brings_no_test_data_into_training(tmp_path, caplog, name):
    write(tmp_path, {name.format(x): hub(x) for x in ("train", "test", "unlabeled")})
    assert pairs_at(tmp_path) == described("train")
    assert "unlabeled" in caplog.text
    assert pairs_at(tmp_path, split="unlabeled") == described("unlabeled")


def test_a_pattern_joins_subsets_and_names_the_splits_that_it_leaves(tmp_path, caplog):
    write(tmp_path, {f"{x}/{y}-0-of-1.parquet": hub(x) for x in "ab" for y in ("train", "test")})
    assert pairs_at(tmp_path / "*/*.parquet") == described("a", "b")
    assert "2 files, such as" in caplog.text


@pytest.mark.parametrize("column", ["labels", "fine_label"])
@pytest.mark.parametrize("key", ["", "none", "{}"])
def test_stored_classes_under_any_name_beside_a_loose_picture(tmp_path, column, key):
    write(tmp_path, {"data/train.parquet": classes(column, ["cat", "dog"]), "teaser.png": "x"})
    source = open_source(dict(path=tmp_path, caption_key=key.format(column)))
    assert list(source) == [{"image": b"a", "caption": "dog", "label": 1}]


def test_image_paths_may_start_at_the_root_of_the_data_set(tmp_path):
    write(tmp_path, {"data/train.parquet": parquet(image=["images/a.png"], text=["x"])})
    write(tmp_path, {"images/a.png": "A"})
    assert pairs_at(tmp_path) == [("A", "x")]
