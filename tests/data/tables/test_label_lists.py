"""A cell that lists labels gives those labels, and never a class of its own."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_files import write

from jaxmem.data import open_source
from jaxmem.evaluators import open_labelled

NAMES = ["rust", "scab"]


def table(folder, cells, ending="csv"):
    (folder / "x.png").write_bytes(b"x")
    path, rows = folder / f"data.{ending}", [dict(image="x.png", label=cell) for cell in cells]
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif ending == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["image", "label"], *(row.values() for row in rows)])
    return dict(path=str(path))


def labels_of(source):
    return [source[index]["label"] for index in range(len(source))]


@pytest.mark.parametrize(
    ("ending", "cells", "names"),
    [
        ("jsonl", [["scab"], ["rust", "scab"], []], NAMES),
        ("jsonl", [1, [0, 1], []], []),
        ("parquet", ['["scab"]', '["rust", "scab"]', "[]"], NAMES),
        ("csv", ["scab", "['rust', 'scab', 'rust', None]", "[]"], NAMES),
        ("csv", ["['scab']", "['rust'\n 'scab']", "[ ]"], NAMES),
        ("csv", ["('scab',)", "{'rust', 'scab'}", "[]"], NAMES),
        ("csv", ["[np.str_('scab')]", '["rust", "sc\\u0061b"]', "[]"], NAMES),
        ("csv", ["[scab]", "[rust, scab]", "[]"], NAMES),
        ("csv", ["[1]", "[0 1]", "[]"], []),
        ("csv", ["[0. 1. 0.]", "[1, 1, 0]", "[0, 0, 0]"], []),
    ],
)
def test_lists_in_any_writing(tmp_path, ending, cells, names):
    source = open_source(table(tmp_path, cells, ending))
    assert (source.class_names, labels_of(source)) == (names, [[1], [0, 1], []])


def test_lists_of_one_label_are_plain_labels(tmp_path):
    source = open_source(table(tmp_path, [["scab"], ["rust"]], "jsonl"))
    assert (source.class_names, labels_of(source)) == (NAMES, [1, 0])


def test_names_with_brackets_or_commas_stay_names(tmp_path):
    names = sorted(["(0, 10]", "(1, 2)", "[10-20]", "[unknown]", "tabby, tabby cat", "[a] or [b]"])
    assert open_source(table(tmp_path, names)).class_names == names


def test_lists_of_objects_are_no_classes(tmp_path):
    assert not open_source(table(tmp_path, [[dict(box=[1, 2])]], "jsonl")).class_names


@pytest.mark.parametrize("cells", [[NAMES, ["scab"], []], [[0, 1], [1], []]])
def test_parquets_own_lists_are_labels(tmp_path, cells):
    source = open_source(table(tmp_path, cells, "parquet"))
    assert labels_of(source) == [[0, 1], [1], []]
    assert source.class_names == (NAMES if cells[0] == NAMES else [])


def test_parquets_lists_keep_the_names_that_were_stored_with_them(tmp_path):
    features = dict(label=dict(feature=dict(names=["scab", "rust", "rot"]), _type="Sequence"))
    stored = dict(huggingface=json.dumps(dict(info=dict(features=features))))
    cells = pa.table(dict(image=[b"x", b"y"], label=[[0, 1], [1, 0]]), metadata=stored)
    pq.write_table(cells, tmp_path / "0.parquet")
    source = open_source(dict(path=str(tmp_path)))
    assert source.class_names == ["scab", "rust", "rot"]
    assert labels_of(source) == [[0, 1], [1, 0]]


def test_numbered_folders_are_the_labels_of_a_run_that_has_no_names(tmp_path, caplog):
    for folder in ("fit", "scored"):
        write(tmp_path / folder, {f"{number}/x.png": str(number) for number in range(11)})
    scored, in_sorted_order = dict(path=str(tmp_path / "scored")), [0, 1, 10, *range(2, 10)]

    def labels(training_data, count):
        config = dict(num_classes=count, input=dict(data=dict(name="") | training_data))
        return labels_of(open_labelled(scored, "", config))

    assert labels(table(tmp_path, range(11)), 11) == in_sorted_order
    assert labels(dict(path=str(tmp_path / "fit")), 20) == list(range(11))
    assert "paired by place" not in caplog.text
    assert labels(dict(path=str(tmp_path / "gone.tar")), 10) == list(range(11))
    assert "paired by place" in caplog.text


@pytest.mark.parametrize(
    ("cells", "trained", "expected"),
    [
        (["['rust', 'scab']", "scab"], ["mildew", "Rust", "Scab"], [[1, 2], [2]]),
        (["Scab", "rust"], NAMES, [1, 0]),
        ([2, 10], ["1", "10", "2"], [2, 1]),
        ([1, 0], NAMES, [1, 0]),
    ],
)
def test_an_evaluators_labels_get_the_numbers_of_the_run(tmp_path, cells, trained, expected):
    config = dict(class_names=trained, input=dict(data=dict(name="", path="elsewhere")))
    assert labels_of(open_labelled(table(tmp_path, cells), "", config)) == expected
