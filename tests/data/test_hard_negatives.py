"""Hard negatives in each kind of source."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_files import tar, write

from jaxmem import preview
from jaxmem.data import BadRecord, HardNegatives, encode_png, open_source
from jaxmem.data.source import as_source
from jaxmem.errors import UserError

WRONG = {"a": ["one", "it's two"], "b": ["[sic] three"], "c": []}
PICTURES = {f"{key}.jpg": key for key in WRONG}


def rows(name):
    return [{"image": f"{key}.jpg", "caption": key, name: x} for key, x in WRONG.items()]


def as_csv(table):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(table[0]))
    writer.writeheader()
    writer.writerows(table)
    return out.getvalue()


def as_parquet(table):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table), out)
    return out.getvalue()


def sparse(row):
    return json.dumps({name: x for name, x in row.items() if x})


def in_json(name):
    return {f"{row['caption']}.json": sparse(row) for row in rows(name)}


def beside_text(name):
    captions = {f"{key}.txt": key for key in WRONG}
    return captions | {f"{key}.json": json.dumps({name: x}) for key, x in WRONG.items() if x}


def in_members(name, ending, as_text):
    members = {f"{key}.{name}{ending}": as_text(x) for key, x in WRONG.items() if x}
    return {f"{key}.txt": key for key in WRONG} | members


def shard(members):
    return {"0.tar": tar((PICTURES | members).items())}


LAYOUTS = {
    "csv": lambda name: PICTURES | {"metadata.csv": as_csv(rows(name))},
    "jsonl": lambda name: PICTURES | {"pairs.jsonl": "\n".join(map(sparse, rows(name)))},
    "json": lambda name: PICTURES | {"pairs.json": json.dumps(rows(name))},
    "parquet": lambda name: PICTURES | {"pairs.parquet": as_parquet(rows(name))},
    "sidecars": lambda name: PICTURES | in_json(name),
    "sidecars beside text": lambda name: PICTURES | beside_text(name),
    "tar fields": lambda name: shard(in_json(name)),
    "tar fields beside text": lambda name: shard(beside_text(name)),
    "tar lines": lambda name: shard(in_members(name, ".txt", "\n".join)),
    "tar lists": lambda name: shard(in_members(name, ".json", json.dumps)),
}


def found_in(path, **keys):
    data = dict(path=str(path), **keys)
    source, negatives = open_source(data), HardNegatives(data)
    negatives.check(source)
    return {x["caption"]: negatives.of(x) for x in source.read(range(len(source)))}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "key"), [("neg_caption", ""), ("text", "text")])
def test_each_layout_gives_them_and_keeps_its_caption(layout, name, key, tmp_path):
    write(tmp_path, LAYOUTS[layout](name))
    assert found_in(tmp_path, negative_key=key) == WRONG


def test_a_mixture_with_a_part_that_has_none_and_a_held_out_share(tmp_path):
    write(tmp_path / "with", LAYOUTS["csv"]("negatives"))
    write(tmp_path / "without", {"d.jpg": "d", "d.txt": "d"})
    path = f"{tmp_path}/without::{tmp_path}/with"
    assert found_in(path) == WRONG | {"d": []}
    kept = found_in(path, holdout=0.01)
    assert kept.items() <= (WRONG | {"d": []}).items()
    assert any(kept.values())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"Hard Negatives": '["a", null, "b"]'}, ["a", "b"]),
        ({"negative": "['a' 'b']"}, ["a", "b"]),
        ({"negative": "[a photo] of ['b']"}, ["[a photo] of ['b']"]),
        ({"negative_1": "a", "negative_2": "", "negative_3": "007"}, ["a", "007"]),
        ({"negatives": np.array(["a", "b"])}, ["a", "b"]),
        ({"negatives": ("a", None, " ")}, ["a"]),
        *[({"negatives": none}, []) for none in (None, np.nan, "NaN", "[]", b"")],
        ({"neg_image": "[1, 2]", "negative_prompt": "blurry"}, []),
    ],
)
def test_values(fields, expected):
    assert HardNegatives({"name": "own"}).of({"caption": "c"} | fields) == expected


@pytest.mark.parametrize(
    ("fields", "key", "message"),
    [
        ({"wrong": "a"}, "", "no column or field of hard negatives.*'caption', 'wrong'"),
        ({"negatives": "a"}, "wrong", "no column or field 'wrong'.*'negatives'"),
        ({"negative": "0.25"}, "", "'negative' in own holds numbers"),
        ({"wrong": [1, 2]}, "wrong", "holds numbers"),
        ({"negative": "b.jpg"}, "", "holds names of images"),
        ({"negative": encode_png(np.zeros((2, 2)))}, "", "holds no text"),
        ({"negative": {"bytes": b"", "path": "b"}}, "", "holds no text"),
    ],
)
def test_mistakes_are_named(fields, key, message):
    source = as_source([{"caption": "c"} | fields] * 3)
    with pytest.raises(UserError, match=f"{message}.*negative_key"):
        HardNegatives({"name": "own", "negative_key": key}).check(source)


def test_the_check_accepts_rare_ones_and_numbers_among_numbers():
    examples = [{"caption": str(number)} for number in range(500)]
    examples[123]["negatives"] = "321"
    negatives = HardNegatives({"name": "own"})
    negatives.check(as_source(examples))
    assert negatives.of(examples[123]) == ["321"]
    with pytest.raises(BadRecord, match="negative is not text"):
        negatives.of({"negatives": [{"text": "a"}]})


def test_the_preview_shows_them(tmp_path, capsys):
    pictures = dict.fromkeys(PICTURES, encode_png(np.zeros((4, 4))))
    write(tmp_path, LAYOUTS["csv"]("wrong") | pictures)
    preview.main([str(tmp_path), "--list", "--negative_key=wrong"])
    listed, counts = capsys.readouterr()
    assert [json.loads(x).get("negatives", []) for x in listed.splitlines()] == [*WRONG.values()]
    assert "With hard negatives: 2" in counts
