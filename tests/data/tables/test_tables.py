import gzip
import os
import pickle

import psutil
import pytest
from source_files import pairs, pairs_at, write

from jaxmem.data import source as records
from jaxmem.data.opening import open_source
from jaxmem.data.tables import index
from jaxmem.errors import UserError

CLEAN = 'image,caption\na.png,"café, ""hot"""\nb.png,007\nc.png,1.50\n'
EXPECTED = [("A", 'café, "hot"'), ("B", "007"), ("C", "1.50")]
JSONL = (
    '{"image": "a.png", "caption": "café, \\"hot\\""}\n'
    '{"image": "b.png", "caption": "007"}\n{"caption": 1.50, "image": "c.png"}\n'
)


def delimited(mark):
    return CLEAN.replace("image,", f"image{mark}").replace("png,", f"png{mark}")


SAME = {
    "clean": CLEAN,
    "tabs": delimited("\t"),
    "unquoted tabs": 'filepath\ttitle\na.png\tcafé, "hot"\nb.png\t007\nc.png\t1.50',
    "semicolons": delimited(";"),
    "sep line": "sep=;\n" + delimited(";"),
    "spaces": delimited(", "),
    "bom": "\ufeff" + CLEAN,
    "bom and quoted header": "\ufeff" + CLEAN.replace("image,caption", '"image","caption"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "title": "Pairs, March\nimage\n\n" + CLEAN,
    "repeated header": CLEAN.replace("b.png", "image,caption\nb.png"),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "other names": CLEAN.replace("image,caption", "File Name,TEXT"),
    "index column": ',caption,image\n0,"café, ""hot""",a.png\n1,007,b.png\n2,1.50,c.png\n',
    "backslashes": CLEAN.replace("b.png", ".\\b.png"),
    "utf-16": delimited("\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "jsonl": JSONL,
    "jsonl from windows": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "jsonl with mixed case": JSONL.replace('"caption": "007"', '"Caption": "007"'),
    "jsonl pasted from a page": "```\n// Pairs\n" + JSONL.replace("\n", ",\n") + "```",
    "comment and padding": CLEAN.replace("007", "007\0\n# More"),
    "json array": "[\n" + JSONL.strip().replace("\n", ",\n") + "\n]",
}


@pytest.fixture
def table(tmp_path):
    def make(content):
        write(tmp_path, {"a.png": "A", "b.png": "B", "c.png": "C", "pairs.csv": content})
        return tmp_path / "pairs.csv"

    return make


@pytest.mark.parametrize("form", SAME)
def test_every_way_of_saving_gives_the_same_pairs(table, form):
    assert pairs_at(table(SAME[form])) == EXPECTED


def test_captions_stay_text(table):
    captions = ["NA", "null", "1e5", "True", "=1+1", "__import__('os')", "<b>", "a\u2028b"]
    path = table("image,caption\n" + "".join(f"a.png,{text}\n" for text in captions))
    assert pairs_at(path) == [("A", text) for text in captions]


def test_a_caption_may_span_lines(table):
    source = open_source(dict(path=table('image,caption\r\na.png,"x\r\n\r\ny"\r\nb.png,z')))
    assert pairs(source) == [("A", "x\n\ny"), ("B", "z")]
    assert source.record_name(1).endswith("pairs.csv, line 5 (b.png)")


def test_stray_quotes_between_tabs_swallow_no_rows(table):
    path = table('image\tcaption\na.png\t"open\nb.png\tplain\nc.png\ta disk of 5"\n')
    assert pairs_at(path) == [("A", '"open'), ("B", "plain"), ("C", 'a disk of 5"')]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,title,text\na.png,x,y\n", "could each be.*found: 'image', 'title', 'text'"),
        ("image,caption,caption\na.png,x,y\n", "could each be the caption"),
        ("left;right\na.png;x\n", "no image column.*found: 'left', 'right'"),
        ("image,words\na.png,x\n", "no caption column.*found: 'image', 'words'"),
        ("a.png,a cat\nb.png,a dog\n", "no image column.*found: 'a.png', 'a cat'"),
        ('{"image": "a.png", "words": "x"}\n', "no caption column.*'words'"),
        ('{\n"image": "a.png"\n}\n', "not JSON Lines"),
        ('image,caption\na.png,"open\nb.png,x\n', "line 2"),
        ('image,caption\na.png,x\nb.png,"open\nc.png,5"\n', "line 3: a quotation runs on"),
        (CLEAN.encode() + b"d.png,caf\xe9\n", "line 5 is not in the encoding.*data.encoding"),
        (JSONL.encode() + b'{"caption": "caf\xe9"}', "line 4 is not in the encoding"),
        (CLEAN.encode("cp1252") + b"d.png,\x81\n", "line 5 is not in the encoding"),
        (CLEAN.encode("utf-16")[:-1], "is not utf-16.*data.encoding"),
        (b"PK\3\4\0\0\0\0", "not a table"),
        ("", "is empty"),
        ("image,caption\n", "no examples"),
    ],
)
def test_doubt_stops_with_the_cause(table, content, message):
    with pytest.raises(UserError, match=message):
        open_source(dict(path=table(content)))


def test_keys_choose_columns_and_the_rest_is_passed_on(table):
    path = table("Left,title,text\na.png,x,y\n")
    source = open_source(dict(path=path, image_key="left", caption_key="text"))
    assert source[0] == {"image": b"A", "caption": "y", "title": "x"}


def test_labels_are_numbers_or_names(table):
    source = open_source(dict(path=table("image,label\na.png,dog\nb.png,cat\n")))
    assert source.class_names == ["cat", "dog"]
    assert source[0] == {"image": b"A", "label": 1, "caption": "dog"}
    source = open_source(dict(path=table('{"image": "a.png", "label": 0}\n')))
    assert source[0] == {"image": b"A", "label": 0}
    rows = '{"image": "a.png", "label": false}\n{"image": "b.png", "label": true}\n'
    source = open_source(dict(path=table(rows)))
    assert [source[i]["label"] for i in (0, 1)] == [0, 1]


def test_bad_rows_are_refused_one_by_one(table, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 50)
    write(tmp_path, {"empty.png": "", "big.png": "x" * 51})
    os.mkfifo(tmp_path / "pipe.png")
    rows = {
        "gone.png,x": "missing file",
        "empty.png,x": "empty file",
        "big.png,x": "record too large",
        "a.png," + "x" * 50: "record too large",
        "pipe.png,x": "not a file",
        "a.png,  ": "empty caption",
        "a.png": "empty caption",
        ",x": "no image path",
        "a.png,red, round": "more cells than columns",
        "b.png,fine": ("B", "fine"),
    }
    assert pairs_at(table("\n".join(["image,caption", *rows]))) == list(rows.values())


def test_bad_json_lines_are_refused_one_by_one(table):
    rows = {
        '{"image": "a.png", "captions": ["x", "", 2]}': ("A", ["x", "2"]),
        '{"image": "a.png", "captions": null}': "empty caption",
        '{"image": "a.png"}': "empty caption",
        '{"image": "a.png", "captions": {"en": "x"}}': "caption is not text",
        '{"image": "a.png", "captions": "\\ud800"}': "caption is not UTF-8",
        '{"image": "a.png", "capt': "not a JSON object",
    }
    assert pairs_at(table("\n".join(rows))) == list(rows.values())


def test_paths_resolve_against_the_table_then_the_working_directory(tmp_path, monkeypatch):
    rows = f"image,caption\na.png,x\nb.png,y\n{tmp_path}/a.png,z\n"
    write(tmp_path, {"t/p.csv": rows, "t/a.png": "near", "a.png": "far", "b.png": "B"})
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(open_source(dict(path="t/p.csv")))
    monkeypatch.chdir("t")
    assert pairs(pickle.loads(pickled)) == [("near", "x"), ("B", "y"), ("far", "z")]


def test_an_edited_table_is_never_read_at_old_offsets(table):
    source = open_source(dict(path=table(CLEAN)))
    path = table("image,caption\nc.png,new\n")
    with pytest.raises(UserError, match="changed while"):
        source[0]
    assert pairs_at(path) == [("C", "new")]


def test_a_long_table_pickles_without_its_index(table):
    source = open_source(dict(path=table("image,caption\n" + "a.png,x\n" * 20_000 + "b.png,y")))
    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[20_000] == {"image": b"B", "caption": "y"}


def test_nan_and_null_are_missing_but_typed_words_are_not(table):
    rows = {"NaN": None, "null": None, '[NaN, "x"]': "x", '"nan"': "nan", '"NA"': "NA"}
    lines = [f'{{"image": "a.png", "caption": {cell}}}' for cell in rows]
    expected = [("A", text) if text else "empty caption" for text in rows.values()]
    assert pairs_at(table("\n".join(lines))) == expected
    assert pairs_at(table(f"[{','.join(lines)}]")) == expected


@pytest.mark.parametrize(
    ("cells", "names", "labels"),
    [
        ("1.0 2.0 10.0 NA", [], [1, 2, 10, -1]),
        ("1 1,0 +02 1.000e+01 nan #N/A NULL", [], [1, 1, 2, 10, -1, -1, -1]),
        ("1.000 2.000 1e3 #DIV/0!", [], [1, 2, 1000, -1]),
        ("EU NA", ["EU", "NA"], [0, 1]),
        ("1.5 1.0", ["1.0", "1.5"], [1, 0]),
        ("1 x;2 10", [], [1, 10]),
    ],
)
def test_labels_as_spreadsheets_write_them(table, cells, names, labels):
    path = table("image;text;label\n" + "".join(f"a.png;x;{cell}\n" for cell in cells.split()))
    source = open_source(dict(path=path))
    found = [x["label"] for x in source.read(range(len(source))) if isinstance(x, dict)]
    assert (source.class_names, found) == (names, labels)
    assert source.label_numbers == ([] if names else sorted(set(labels)))


@pytest.mark.parametrize("odd", ["1.000", "1 000", "ca. 3"])
def test_a_label_that_turns_numbers_into_names_is_named(table, caplog, odd):
    source = open_source(dict(path=table(f"image,label\na.png,2\na.png,7\na.png,{odd}\n")))
    assert source.class_names == sorted(["2", "7", odd])
    assert f"The label {odd!r} is not" in caplog.text


def test_a_cell_that_is_a_list_gives_its_captions(table):
    cells = {
        repr(["a kettle", 'it\'s "hot"\n, too']): ["a kettle", 'it\'s "hot"\n, too'],
        '["caf\\u00e9 \\ud83d\\ude42", "a\\/b"]': ["café 🙂", "a/b"],
        "['a kettle'\n 'a pot']": ["a kettle", "a pot"],
        **{text: text for text in ["[sic]", "[1, 2]", "['a'] and ['b']", "[__import__('os')]"]},
    }
    rows = "".join('a.png,"' + cell.replace('"', '""') + '"\n' for cell in cells)
    assert pairs_at(table(f"image,caption\n{rows}")) == [("A", x) for x in cells.values()]


@pytest.mark.parametrize("cell", ["é" * 99, '"' + 'x, ""y""\n' * 30 + '"', 'a 5" disk ' * 30])
@pytest.mark.parametrize("mark", ",\t")
def test_an_oversized_row_is_skipped_alone(table, monkeypatch, cell, mark):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 100)
    rows = [("image", "text", "label"), ("a.png", cell, "1"), ("b.png", "fine", "7")]
    source = open_source(dict(path=table("\n".join(map(mark.join, rows)))))
    assert pairs(source) == ["record too large", ("B", "fine")]
    assert source[1]["label"] == 7


def test_a_cell_above_the_real_limit(table):
    rows = b"image,text\n" + b"b.png,fine\n" * 30 + b"a.png,"
    path = table(rows + b"x" * (records.MAX_RECORD_BYTES + 1))
    assert pairs_at(path) == [("B", "fine")] * 30 + ["record too large"]
    path.unlink()


def test_many_tables_are_scanned_once_and_leave_no_file_open(tmp_path, monkeypatch):
    rows = {f"{n:03}.csv": f"image,text,label\na.png,{n},c{n % 3}\n" for n in range(100)}
    write(tmp_path, rows | {"a.png": "A"})
    open_source(dict(path=tmp_path / "*.csv"))
    monkeypatch.delattr(index, "scan")
    before = psutil.Process().num_fds()
    source = open_source(dict(path=tmp_path / "{000..099}.csv"))
    expected = [dict(image=b"A", caption=str(n), label=n % 3) for n in range(100)]
    assert source.read(range(100)) == expected
    assert psutil.Process().num_fds() <= before


def test_a_table_is_read_where_no_cache_can_be_written(table, monkeypatch):
    path = table(CLEAN)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert pairs_at(path) == EXPECTED
