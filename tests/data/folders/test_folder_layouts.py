"""Annotation files, splits, metadata in subfolders, and what is said of files left unread."""

import json
import pickle

import mock_buckets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_files import flat
from source_files import pairs, pairs_at, shard, write

from jaxmem import preview
from jaxmem.data.opening import open_source
from jaxmem.errors import UserError
from jaxmem.runtime import hub


@pytest.fixture
def said(caplog):
    """Returns the warnings so far."""
    return lambda: "\n".join(caplog.messages)


def coco(captions, **options):
    """Returns annotations for a dict from file name to texts, with neither in the other's order."""
    images = [dict(id=70 - n, file_name=name) for n, name in enumerate(captions)]
    texts = [
        (place, x["id"], text)
        for x in images
        for place, text in enumerate(captions[x["file_name"]])
    ]
    notes = [
        dict(id=n, image_id=key, caption=text) for n, (_, key, text) in enumerate(sorted(texts))
    ]
    document = dict(info=dict(description="Some photos"), images=images, annotations=notes)
    return json.dumps(document, ensure_ascii=False, **options)


def karpathy(**extra):
    names = dict(a="train", b="restval", c="val", d="test")
    return json.dumps(
        dict(
            images=[
                dict(filename=f"{k}.jpg", split=split, sentences=[dict(raw=f"{k}!", tokens=[k])])
                | extra
                for k, split in names.items()
            ]
        )
    )


def table(**captions):
    return "file_name,text\n" + "".join(f"{k}.jpg,{text}\n" for k, text in captions.items())


TRAIN, VAL = {"1.jpg": ["café", "007"], "2.jpg": ["a pot"]}, {"1.jpg": ["a ladder"]}
COCO_FOLDERS = {
    "2017": ("annotations/captions_{}2017.json", "{}2017"),
    "under images": ("annotations/captions_{}2014.json", "images/{}2014"),
    "beside": ("{}.json", "{}"),
    "inside": ("{}/_annotations.coco.json", "{}"),
    "other names": ("annotations/{}_captions.json", "photos/{}_set"),
}


@pytest.mark.parametrize("layout", COCO_FOLDERS)
def test_coco_by_its_root_or_its_file(tmp_path, said, layout):
    file, folder = COCO_FOLDERS[layout]
    for split, captions in dict(train=TRAIN, val=VAL).items():
        write(tmp_path, {f"{folder.format(split)}/{name}": split + name[0] for name in captions})
        write(tmp_path, {file.format(split): coco(captions)})
    write(tmp_path, {"annotations/instances_train2017.json": '{"images": [{"id": 1'})
    train, val = [("train1", ["café", "007"]), ("train2", "a pot")], [("val1", "a ladder")]
    assert pairs_at(tmp_path) == pairs_at(tmp_path / file.format("train")) == train
    assert pairs_at(tmp_path, split="validation") == pairs_at(tmp_path / file.format("val")) == val
    assert not said()
    with pytest.raises(UserError, match=r"no split 'test'.*val"):
        pairs_at(tmp_path, split="test")


@pytest.mark.parametrize(
    "saved",
    [
        coco(TRAIN, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        coco(TRAIN).replace("}, {", "},\n{").encode("utf-16"),
        coco(TRAIN).replace('"image_id": 70', '"image_id": "70"').encode("cp1252"),
        coco(TRAIN).replace("Some photos", "x" * 300_000),
        json.dumps(TRAIN, indent=1),
        json.dumps({"data": [dict(image=k, captions=v) for k, v in TRAIN.items()]}),
    ],
    ids=["indented", "an entry a line", "text ids", "long line", "by name", "wrapped rows"],
)
def test_every_way_of_saving_an_object_gives_the_same_pairs(tmp_path, saved):
    write(tmp_path, {"images/1.jpg": "A", "images/2.jpg": "B", "c.json": saved})
    assert pairs_at(tmp_path / "c.json") == [("A", ["café", "007"]), ("B", "a pot")]


def test_unmatched_coco_entries_are_bad_records(tmp_path):
    text = coco({"1.jpg": [], "2.jpg": ["x"], "3.jpg": ["y"]}).replace('"id": 69', '"id": 5')
    write(tmp_path, {"1.jpg": "A", "2.jpg": "B", "c.json": text})
    source = open_source(dict(path=tmp_path / "c.json"))
    assert pairs(source) == ["empty caption", "empty caption", "missing file", "no image path"]
    assert source.record_name(2).endswith("c.json, entry 3 (3.jpg)")


def test_two_years_of_coco_need_a_choice(tmp_path):
    for year in ("2014", "2017"):
        write(tmp_path, {f"train{year}/1.jpg": year})
        write(tmp_path, {f"annotations/captions_train{year}.json": coco(VAL)})
    with pytest.raises(UserError, match=r"could be .*2014.* or .*2017"):
        pairs_at(tmp_path)
    assert pairs_at(tmp_path, split="train2017") == [("2017", "a ladder")]


def test_the_only_split_stands_in_for_train_and_says_so(tmp_path, said):
    write(tmp_path, {"val2017/1.jpg": "V", "annotations/captions_val2017.json": coco(VAL)})
    write(tmp_path, {"annotations/captions_train2017.json": coco(TRAIN)})
    assert pairs_at(tmp_path) == [("V", "a ladder")]
    assert "has no training split" in said()


@pytest.mark.parametrize(
    ("file", "folder", "extra"),
    [
        ("dataset_coco.json", "val2014", dict(filepath="val2014")),
        ("karpathy/dataset_coco.json", "images/val2014", dict(filepath="val2014")),
        ("dataset_flickr30k.json", "flickr30k-images", {}),
        ("annotations/dataset.json", "Flicker8k_Dataset", {}),
    ],
)
def test_karpathy_splits(tmp_path, said, file, folder, extra):
    write(tmp_path, {file: karpathy(**extra)} | {f"{folder}/{k}.jpg": k for k in "abcd"})
    for path in (tmp_path, tmp_path / file):
        for split, keys in dict(train="ab", restval="b", val="c", valid="c", test="d").items():
            assert pairs_at(path, split=split) == [(k, f"{k}!") for k in keys]
        with pytest.raises(UserError, match=r"no split 'extra'\. It has restval, test, train, val"):
            pairs_at(path, split="extra")
    assert not said()


INSIDE = {
    "metadata": lambda k: {f"{k}.jpg": f"{k}.jpg", "metadata.csv": table(**{k: f"{k}.txt"})},
    "nested metadata": lambda k: {f"x/{n}": v for n, v in INSIDE["metadata"](k).items()},
    "table": lambda k: {f"img/{k}.jpg": f"{k}.jpg", "pairs.csv": table(**{k: f"{k}.txt"})},
    "text": lambda k: {f"{k}.jpg": f"{k}.jpg", f"{k}.txt": f"{k}.txt"},
    "text apart": lambda k: {f"img/{k}.jpg": f"{k}.jpg", f"captions/{k}.txt": f"{k}.txt"},
    "json": lambda k: {f"0/{k}.jpg": f"{k}.jpg", f"0/{k}.json": f'{{"Text": "{k}.txt"}}'},
    "shards": lambda k: {"0.tar": shard(k)},
    "classes": lambda k: {f"{k}.txt/1.jpg": f"{k}.jpg"},
}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("folders", ["train valid test", "d/Seg_Train d/Seg_Val d/Seg_Test"])
def test_split_folders_hold_any_layout(tmp_path, folders, inside):
    for folder, key in zip(folders.split(), "abc", strict=True):
        write(tmp_path / folder, INSIDE[inside](key))
    for split, key in dict(train="a", val="b", validation="b", test="c").items():
        source = pickle.loads(pickle.dumps(open_source(dict(path=tmp_path, split=split))))
        assert pairs(source) == [(f"{key}.jpg", f"{key}.txt")]


@pytest.mark.parametrize(
    "described",
    [
        {"metadata.csv": table(**{"train/1": "x", "test/1": "y"})},
        {"captions.csv": table(**{"test/1": "y", "train/1": "x"})},
        {"train.csv": table(**{"1": "x"}), "test.csv": table(**{"1": "y"})},
    ],
)
def test_tables_beside_split_folders(tmp_path, said, described):
    write(tmp_path, {"train/1.jpg": "A", "test/1.jpg": "B", **described})
    assert [pairs_at(tmp_path, split=x) for x in ("train", "test")] == [[("A", "x")], [("B", "y")]]
    assert not said()


def test_splits_under_images_with_captions_or_masks_apart(tmp_path):
    for kind, ending in dict(captions="txt", masks="png").items():
        for split in ("train", "val"):
            write(tmp_path / kind, {f"images/{split}/1.jpg": split})
            write(tmp_path / kind, {f"{kind}/{split}/1.{ending}": f"of {split}"})
    assert pairs_at(tmp_path / "captions", split="val") == [("val", "of val")]
    masked = open_source(dict(path=tmp_path / "masks", split="val"))
    assert (len(masked), masked[0]["mask"]) == (1, b"of val")


def test_shards_named_for_splits(tmp_path):
    write(tmp_path, {"train-0.tar": shard("a"), "train-1.tar": shard("b"), "val-0.tar": shard("c")})
    assert pairs_at(tmp_path) == [("a.jpg", "a.txt"), ("b.jpg", "b.txt")]
    assert pairs_at(tmp_path, split="val") == [("c.jpg", "c.txt")]


@pytest.mark.parametrize("as_table", [False, True])
def test_class_numbers_agree_between_splits(tmp_path, as_table):
    held = dict(train=["ant", "dog"], test=["cat", "dog"])
    for split, names in held.items():
        write(tmp_path / split, {f"{name}/1.jpg": name for name in names})
        rows = "".join(f"{name}/1.jpg,{name}\n" for name in names)
        write(tmp_path / split, {"metadata.csv": f"image,label\n{rows}"} if as_table else {})
    for split, labels in dict(train=[0, 2], test=[1, 2]).items():
        source = open_source(dict(path=tmp_path, split=split))
        assert source.class_names == ["ant", "cat", "dog"]
        assert [source[0]["label"], source[1]["label"]] == labels


@pytest.mark.parametrize("names", ["bus train", "bullet_train test_tube"])
def test_classes_that_sound_like_splits(tmp_path, names):
    write(tmp_path, {f"{name}/1.jpg": name for name in names.split()})
    assert pairs_at(tmp_path) == [(name, name) for name in names.split()]


def test_metadata_in_many_subfolders(tmp_path, said):
    write(tmp_path, {f"{folder}/1.jpg": folder for folder in ("bus", "car/old", "none", "train")})
    write(tmp_path, {"bus/metadata.csv": "image,caption,label\n1.jpg,x,red\n"})
    write(tmp_path, {"car/old/Metadata.jsonl": '{"file": "1.jpg", "text": "y", "label": "blue"}'})
    write(tmp_path, {"train/metadata.json": '[{"file_name": "1.jpg", "text": "z"}]'})
    source = open_source(dict(path=tmp_path))
    assert pairs(source) == [("bus", "x"), ("car/old", "y"), ("train", "z")]
    assert (source.class_names, source[0]["label"], source[1]["label"]) == (["blue", "red"], 1, 0)
    assert f"Left out 1 images in {tmp_path} (none/1.jpg)" in said()


def test_a_broken_table_among_many_stops_the_run(tmp_path):
    write(tmp_path, {"a/1.jpg": "A", "a/metadata.csv": table(**{"1": "x"}), "b/1.jpg": "B"})
    write(tmp_path, {"b/metadata.csv": table(**{"1": '"open'})})
    with pytest.raises(UserError, match=r"b/metadata\.csv, line 2"):
        pairs_at(tmp_path)


def test_the_top_metadata_is_joined_by_that_of_folders_it_does_not_cover(tmp_path):
    write(tmp_path, {"a/1.jpg": "A", "b/1.jpg": "B", "metadata.csv": table(**{"a/1": "top"})})
    write(tmp_path, {f"{folder}/metadata.csv": table(**{"1": folder}) for folder in "ab"})
    assert pairs_at(tmp_path) == [("A", "top"), ("B", "b")]


def test_json_beside_each_image(tmp_path):
    contents = {
        '{"caption": 1.50, "title": "no"}': "1.50",
        '\ufeff{\r\n"Caption": ["x", "y"]}': ["x", "y"],
        '["z"]': "z",
        '{"caption": NaN}': None,
        '{"url": "x"}': None,
    }
    for n, text in enumerate([*contents, "{"]):
        write(tmp_path, {f"0/{n}.jpg": "I", f"0/{n}{'.jpg' * (n % 2)}.json": text})
    expected = [("I", x) if x else "empty caption" for x in contents.values()]
    assert pairs_at(tmp_path) == [*expected, "caption file is not JSON"]
    assert pairs_at(tmp_path, caption_key="title")[0] == ("I", "no")


def test_class_folders_keep_their_labels_beside_json(tmp_path):
    write(tmp_path, {f"{x}/1.jpg": x for x in ("cat", "dog")})
    write(tmp_path, {f"{x}/1.json": f'{{"caption": "a {x}"}}' for x in ("cat", "dog")})
    expected = dict(image=b"dog", caption="a dog", label=1, json=b'{"caption": "a dog"}')
    assert open_source(dict(path=tmp_path))[1] == expected


def test_caption_lines(tmp_path, said):
    write(tmp_path, {"a.jpg": "A", "a.txt": "x\r\n\r\ny\r\n", "b.jpg": "B", "b.txt": "z\n\n"})
    assert pairs_at(tmp_path, caption_lines=True) == [("A", ["x", "y"]), ("B", "z")]
    assert not said()
    assert pairs_at(tmp_path) == [("A", "x"), ("B", "z")]
    assert all(x in said() for x in ("1 of 2 caption files", "(a.txt)", "data.caption_lines"))


CLASSES = {"cat/img1.jpg": "C", "dog/img2.jpg": "D"}


@pytest.mark.parametrize(
    "others",
    [
        {"Flickr8k.token.txt": "img1.jpg#0\tA cat sits\n"},
        {"pairs.csv": "photo_id,words\nimg1,a cat sits\n"},
        {"pairs.csv": "image,caption\nelsewhere.jpg,x\n"},
        {"pairs.csv": 'image,caption\ncat/img1.jpg,"open\n'},
        {"en.csv": table(**{"cat/img1": "x"}), "de.csv": table(**{"cat/img1": "y"})},
        {"sheet.xlsx": b"PK\3\4\0"},
        {"captions.pkl": b"\x80\0"},
        {"cat/img1.yaml": "about: a cat sits", "dog/img2.yaml": "about: a dog"},
        {"cat/img1.json": '{"en": "a cat sits"}', "dog/img2.json": '{"en": "a dog"}'},
        {"cat/img1.json": '{"title": "a cat", "text": "it sits"}'},
        {"words/img1.txt": "a cat sits"},
    ],
)
def test_folder_names_never_stand_in_for_unread_captions(tmp_path, said, others):
    write(tmp_path, CLASSES | others)
    source = open_source(dict(path=tmp_path))
    assert source[1] == dict(image=b"D", label=1)
    assert all(f"{tmp_path}/{name}" in said() for name in others)
    assert pairs_at(tmp_path, caption_key="label") == [("C", "cat"), ("D", "dog")]


def test_unread_captions_beside_split_folders_are_named(tmp_path, said):
    write(tmp_path, {"train/cat/1.jpg": "C", "test/cat/1.jpg": "C", "captions.xlsx": "PK"})
    assert pairs_at(tmp_path) == [("C", None)]
    assert "captions.xlsx" in said()


def test_the_run_says_that_folder_names_are_the_captions(tmp_path, said):
    others = {"README.md": "See img1.jpg for a caption", "cat/img1.json": '{"width": 3}'}
    write(tmp_path, CLASSES | others | {"list.txt": "cat/img1.jpg 0\ndog/img2.jpg 1\n"})
    assert pairs_at(tmp_path) == [("C", "cat"), ("D", "dog")]
    assert "its folder's name as its class and caption: cat, dog" in said()
    assert "2 other files are not read" in said()


def test_images_that_are_not_used_are_counted_and_named(tmp_path, said):
    odd = {"b.svg": "", "c.SVG": "", "d.jpg_large": b"\xff\xd8\xff", "e": b"\x89PNG", "f": "x"}
    write(tmp_path, {"a.jp2": "A", **odd})
    assert pairs_at(tmp_path) == [("A", None)]
    assert f"2 .svg images in {tmp_path} (b.svg, c.SVG): to use them, render" in said()
    assert f"2 images with no known ending in {tmp_path} (d.jpg_large, e)" in said()


def test_parquet_is_read_unless_shards_or_caption_files_are_there(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    cells = pa.table(dict(image=[dict(bytes=b"P", path="p.jpg")], text=["x"]))
    pq.write_table(cells, tmp_path / "data/0.parquet")
    write(tmp_path, {"sample.jpg": "S"})
    monkeypatch.setattr(hub, "dataset_folder", {"some-owner/name": str(tmp_path)}.get)
    for path in (
        tmp_path,
        tmp_path / "*/*.parquet",
        "some-owner/name",
        "hf://datasets/some-owner/name",
    ):
        assert pairs_at(path) == [("P", "x")]
    with pytest.raises(UserError, match=r"name\.csv: no such file or folder\.$"):
        pairs_at("some-owner/name.csv")
    write(tmp_path, {"sample.txt": "y"})
    assert pairs_at(tmp_path) == [("S", "y")]
    write(tmp_path, {"data/0.tar": shard("a")})
    assert pairs_at(tmp_path) == [("a.jpg", "a.txt")]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            {"train/0.tar": shard("a"), "test/0.tar": shard("b")},
            [(f"{k}.jpg", f"{k}.txt") for k in "ba"],
        ),
        (
            {"train/a.jpg": "A", "train/a.txt": "x", "test/b.jpg": "B"},
            ["missing caption", ("A", "x")],
        ),
        (CLASSES | {"cat/metadata.csv": table(img1="x")}, [("C", "cat"), ("D", "dog")]),
    ],
)
def test_a_plain_folder_is_read_whole(tmp_path, contents, expected):
    write(tmp_path, contents)
    assert (
        pairs_at(tmp_path, plain_folder=True, ignore_marks=True) == expected != pairs_at(tmp_path)
    )


def test_preview_takes_the_split_and_caption_lines(tmp_path, capsys):
    image = flat((0, 0, 0))
    write(tmp_path, {"train/a.png": image, "test/b.png": image, "test/b.txt": "x\ny"})
    preview.main([str(tmp_path), "--list", "--split", "test", "--caption_lines"])
    assert json.loads(capsys.readouterr().out)["caption"] == ["x", "y"]


def test_a_table_in_a_bucket_takes_one_request_for_each_image(tmp_path):
    with mock_buckets.serving("s3", tmp_path) as server:
        contents = {f"d/train/{k}/1.jpg": k for k in "ab"} | {"d/test/1.jpg": "T"}
        contents |= {f"d/train/{k}/metadata.csv": table(**{"1": f"{k}!"}) for k in "ab"}
        mock_buckets.fill(server, contents)
        source = open_source(dict(path="s3://bucket/d"))
        server.requests.clear()
        assert pairs(source) == [("a", "a!"), ("b", "b!")]
        assert sorted(server.requests) == ["d/train/a/1.jpg", "d/train/b/1.jpg"]


def test_a_folders_name_is_no_caption_beside_json_that_has_two(tmp_path):
    note = '{"title": "Tom", "description": "asleep"}'
    write(
        tmp_path, {f"{x}/a.{y}": z for x in ("cat", "dog") for y, z in [("jpg", x), ("json", note)]}
    )
    assert pairs_at(tmp_path) == [("cat", None), ("dog", None)]


def test_a_table_of_labels_beside_one_folder_of_images(tmp_path):
    write(tmp_path, {"images/a.jpg": "A", "images/b.jpg": "B"})
    write(tmp_path, {"train.csv": "image,label\na.jpg,cat\nb.jpg,dog\n"})
    assert pairs_at(tmp_path) == [("A", "cat"), ("B", "dog")]
