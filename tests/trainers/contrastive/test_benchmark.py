"""CLIP_benchmark's data sets and text files of prompts, against its metrics written out here."""

import io

import huggingface_hub
import mock_buckets
import numpy as np
import pytest
from jaxmem.trainers.contrastive import benchmark  # noqa: F401  It registers.
from source_files import tar, write
from test_protocols import CAPTIONS, FILES, PIXELS, embed_images, embed_texts, evaluate, recalls

from jaxmem.data import open_for_training, open_source, splits
from jaxmem.errors import UserError

NAMES = ["kite", "set {c} {}", "crème", "seal", "bass", "Oak"]
TEMPLATES = ["a {c}.", "{c}, or {c}"]
TEMPLATES_FILE = "zeroshot_classification_templates.txt"


def scores(names=NAMES, templates=TEMPLATES):
    means = np.array([embed_texts([x.format(c=c) for x in templates]).mean(0) for c in names])
    return embed_images(PIXELS) @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T


BEST = scores().argmax(1)


def split(name, field, values):
    """Returns the files of a split with a shard for each sample, so that 10.tar sorts early."""
    shards = {
        f"{name}/{i}.tar": tar([(f"s{i:07}.{field}", value), (f"s{i:07}.png", FILES[f"{i}.png"])])
        for i, value in enumerate(values)
    }
    return shards | {f"{name}/nshards.txt": f"{len(shards)}\n"}


def classified(labels=BEST, names=NAMES):
    lists = {"classnames.txt": "\n".join(names) + "\n", TEMPLATES_FILE: "\n".join(TEMPLATES)}
    return lists | split("test", "cls", map(str, labels))


WITH_TRAIN = classified() | split("train", "cls", map(str, (BEST + 1) % 6))


@pytest.mark.parametrize("contents", [classified(), WITH_TRAIN], ids=["alone", "with_train"])
@pytest.mark.parametrize("split", ["", "test"])
@pytest.mark.parametrize("path", ["", "/test", "/test/{0..11}.tar", "/test/*.tar"])
def test_names_and_templates_are_found_beside_the_shards(tmp_path, contents, path, split):
    write(tmp_path, contents)
    assert evaluate("zeroshot", dict(path=f"{tmp_path}{path}", split=split)) == {"_accuracy": 1}


def test_the_training_split_and_other_templates_can_be_asked_for(tmp_path):
    write(tmp_path, WITH_TRAIN)
    data = dict(path=str(tmp_path))
    assert evaluate("zeroshot", data | dict(split="train")) == {"_accuracy": 0}
    assert open_for_training(data)[0]["label"] == (BEST[0] + 1) % 6
    plain = np.mean(scores(templates=["{c}"]).argmax(1) == BEST)
    assert evaluate("zeroshot", data, templates=["{}"]) == {"_accuracy": plain} != {"_accuracy": 1}


def test_a_run_on_the_test_shards_cannot_score_them_as_its_test_split():
    assert splits.leak(dict(path="toy/test/{0..11}.tar"), dict(split="test"))
    assert not splits.leak(dict(path="toy/train/*.tar"), dict(path="toy/test/*.tar", split="test"))


@pytest.mark.parametrize("path", ["some-owner/wds_toy", "some-owner/wds_toy/test"])
def test_only_the_test_split_is_fetched_from_the_hub(tmp_path, monkeypatch, path):
    def download(repo, allow_patterns, **_):
        names = huggingface_hub.utils.filter_repo_objects(WITH_TRAIN, allow_patterns=allow_patterns)
        write(tmp_path, {name: WITH_TRAIN[name] for name in names})
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert evaluate("zeroshot", dict(path=path)) == {"_accuracy": 1}
    assert not list(tmp_path.glob("train/*.tar"))


@pytest.mark.slow
def test_a_data_set_in_a_bucket(tmp_path):
    with mock_buckets.serving("s3", tmp_path) as server:
        mock_buckets.fill(server, {f"toy/{name}": x for name, x in WITH_TRAIN.items()})
        for path in "toy", "toy/test/{0..11}.tar":
            assert evaluate("zeroshot", dict(path=f"s3://bucket/{path}")) == {"_accuracy": 1}


def test_a_missing_shard_is_refused_and_a_stale_one_left_out(tmp_path, caplog):
    write(tmp_path, classified() | {"test/nshards.txt": "11"})
    data = dict(path=str(tmp_path), split="test")
    assert [x["label"] for x in open_source(data).read(range(11))] == BEST[:11].tolist()
    assert len(open_source(data)) == 11
    assert "11.tar" in caplog.text
    (tmp_path / "test/3.tar").unlink()
    with pytest.raises(UserError, match="11 shards, but number 3 is missing"):
        open_source(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_templates_from_text_files(tmp_path, encoding):
    write(tmp_path, split("test", "cls", map(str, BEST)))
    lists = dict(class_names=NAMES, templates=["a {}.", "{c}, or {c}"])
    for key, lines in lists.items():
        (tmp_path / key).write_bytes(" \r\n\r\n".join([*lines, ""]).encode(encoding))
    options = {key: str(tmp_path / key) for key in lists}
    assert evaluate("zeroshot", dict(path=str(tmp_path)), **options) == {"_accuracy": 1}


@pytest.mark.parametrize(
    ("key", "file", "message"),
    [
        ("templates", "absent.txt", r"absent\.txt is not a file"),
        ("class_names", "blank.txt", r"blank\.txt is empty"),
        ("templates", "classnames.txt", r"Mend 'kite' in .*classnames\.txt"),
    ],
)
def test_an_unfit_text_file_is_named(tmp_path, key, file, message):
    write(tmp_path, classified() | {"blank.txt": "\n\n"})
    with pytest.raises(UserError, match=message):
        evaluate("zeroshot", dict(path=str(tmp_path)), **{key: str(tmp_path / file)})


def test_classification_takes_names_as_they_are_written(tmp_path):
    names = ["ice_cream", "a__b", *NAMES[2:], "rare"]
    labels = np.array([0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 5, 5])
    order = np.argsort(-scores(names), axis=1)
    labels[:4] = order[:4, 0]
    hits = order == labels[:, None]
    write(tmp_path, classified(labels, names))
    assert evaluate("clip_benchmark", dict(path=str(tmp_path))) == {
        "_acc1": hits[:, 0].mean(),
        "_acc5": hits[:, :5].any(1).mean(),
        "_mean_per_class_recall": np.mean([hits[labels == x, 0].mean() for x in set(labels)]),
    }


def test_several_labels_give_the_mean_average_precision(tmp_path):
    marks = np.random.default_rng(0).random((12, 6)) < 0.3
    marks[0] = marks[:, 5] = False
    members = [io.BytesIO() for _ in marks]
    for member, row in zip(members, marks, strict=True):
        np.save(member, row.astype(np.float32))
    arrays = split("test", "npy", [member.getvalue() for member in members])
    write(tmp_path, classified() | arrays | {"dataset_type.txt": "multilabel\n"})
    precisions = [
        np.mean([own[column >= score].mean() for score in column[own]] or 0)
        for column, own in zip(scores().T, marks.T, strict=True)
    ]
    found = evaluate("clip_benchmark", dict(path=str(tmp_path)))
    assert found == {"_mean_average_precision": pytest.approx(np.mean(precisions))}


def test_each_line_is_a_caption_and_those_alike_stay_apart(tmp_path):
    data = dict(path=str(tmp_path))
    write(tmp_path, split("test", "txt", map("\n".join, CAPTIONS)))
    write(tmp_path, {"dataset_type.txt": "retrieval\n"})
    assert evaluate("retrieval", data) == recalls(CAPTIONS)
    captions = [[*own, "a dog"] for own in CAPTIONS]
    write(tmp_path, split("test", "txt", map("\n".join, captions)))
    renamed = {
        name.replace("img2txt", "text_retrieval").replace("txt2img", "image_retrieval"): value
        for name, value in recalls(captions).items()
    }
    assert evaluate("clip_benchmark", data) == renamed
