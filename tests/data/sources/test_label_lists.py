"""A cell that lists labels gives those labels, and never a class of its own."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxmem.data import open_source
from jaxmem.errors import UserError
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


def test_parquets_own_lists_are_refused(tmp_path):
    with pytest.raises(UserError, match="'label' holds lists"):
        open_source(table(tmp_path, [NAMES], "parquet"))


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
