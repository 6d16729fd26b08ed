import io
import json
import os
import pathlib
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from sklearn.datasets import load_digits
from tensorboardX.record_writer import masked_crc32c
from tensorflow_datasets.proto import tf_example_pb2

from jaxmem.data import HardNegatives, encode_png
from jaxmem.data.opening import open_source
from jaxmem.data.source import BadRecord
from jaxmem.errors import UserError

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Has two processes prepare the strips at once. Returns the folder, and what each printed."""
    folder = str(tmp_path_factory.mktemp("tfds"))
    code = (
        "from jaxmem.data import open_source;"
        "print(len(open_source(dict(name='digit_strips', split='', data_dir=''))))"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env={**os.environ, "TFDS_DATA_DIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for _ in range(2)
    ]
    return folder, [process.communicate()[0] for process in processes]


def strips(prepared, split):
    return open_source(dict(name="digit_strips", split=split, data_dir=prepared[0]))


@pytest.mark.slow
def test_two_processes_prepare_quietly_at_once(prepared):
    folder, printed = prepared
    assert printed == ["30000\n"] * 2
    assert os.listdir(f"{folder}/digit_strips") == ["1.1.0"]


def test_strips_show_their_captions_and_splits_share_no_handwriting(prepared):
    digits = load_digits()
    targets = {
        image.astype(np.uint8).tobytes(): target
        for image, target in zip(digits.images, digits.target, strict=True)
    }
    used = {}
    for split in ("train[:5000]", "test"):
        source = strips(prepared, split)
        names, used[split] = source.class_names, set()
        for example in source.read(range(len(source))):
            strip = np.rint(np.asarray(Image.open(io.BytesIO(example["image"]))) / 255 * 16)
            parts = [part.tobytes() for part in np.hsplit(strip.astype(np.uint8), 3)]
            shown = [targets[part] for part in parts]
            assert example["label"] == np.dot(shown, [100, 10, 1])
            caption = " ".join(WORDS[digit] for digit in shown)
            assert example["caption"] == names[example["label"]] == caption
            used[split].update(parts)
    assert len(source) == 2000
    assert len(used["test"]) > 300
    assert len(used["train[:5000]"]) > 1400
    assert not used["test"] & used["train[:5000]"]


def test_reads_match_those_of_tfds_after_pickling(prepared):
    source = pickle.loads(pickle.dumps(strips(prepared, "test[10:20]")))
    reference = tfds.builder("digit_strips", data_dir=prepared[0]).as_data_source(
        "test", decoders={"image": tfds.decode.SkipDecoding()}
    )
    assert len(source) == 10
    rows = [reference[index] for index in (17, 10, 17, 13)]
    expected = [{**row, "caption": row["caption"].decode()} for row in rows]
    assert [*source.read([7, 0, 7]), source[3]] == expected


def test_a_small_data_set_is_read_once_and_ops_cannot_change_it(prepared, monkeypatch):
    source = strips(prepared, "test[10:20]")
    expected = [source[7], source[0]]
    for example in source.read([0, 7]):
        example.clear()
    monkeypatch.setattr(type(source), "_parse", lambda *_: pytest.fail("It was read again."))
    assert source.read([7, 0]) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dict(name="digit_strip"), "Did you mean 'digit_strips'"),
        (dict(name="digit_strips", split="tset"), "Did you mean 'test'"),
        (dict(name="digit_strips", split="test[:x]"), "Unknown split"),
        (dict(name="digit_strips", split="test[:0]"), "no examples"),
        (dict(name="digit_strips", spilt="test"), "Did you mean 'split'"),
        (dict(name=""), "not set"),
    ],
)
def test_mistakes_are_named(prepared, data, message):
    with pytest.raises(UserError, match=message):
        open_source({**data, "data_dir": prepared[0]})


def test_a_folder_that_cannot_be_made_is_a_user_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="digit_strips"):
        open_source(dict(name="digit_strips", data_dir=str(tmp_path / "file" / "tfds")))


def test_nested_features_keep_their_images_encoded(tmp_path):
    file = io.BytesIO()
    Image.new("P", (2, 2)).save(file, "PNG")
    png, features = file.getvalue(), tfds.features

    class NestedForTest(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            entries = {
                "views": {"left": features.Image()},
                "captions": features.Sequence(features.Text()),
                "caption": features.Text(),
                "box": features.Tensor(shape=(2,), dtype=np.float32),
            }
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(entries))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield (
                0,
                {"views": {"left": png}, "captions": ["a", "b"], "caption": "", "box": [0.5, 2]},
            )

    data = dict(name="nested_for_test", data_dir=str(tmp_path))
    example = open_source({**data, "caption_key": "none"})[0]
    assert example["views"] == {"left": png}
    assert list(example["captions"]) == [b"a", b"b"]
    assert list(example["box"]) == [0.5, 2]

    assert HardNegatives(data | {"negative_key": "captions"}).of(example) == ["a", "b"]

    data["image_key"] = "views/left"
    example = open_source({**data, "caption_key": "captions"})[0]
    assert (example["image"], example["caption"]) == (png, ["a", "b"])
    with pytest.raises(UserError, match="Did you mean 'captions'"):
        open_source({**data, "caption_key": "captionss"})


def test_holdout_divides_the_train_split_by_image(prepared, tmp_path):
    folder = write_tfrecords(tmp_path, [b"%d" % (n % 20) for n in range(60)])
    sides = [
        [example["image"] for example in source.read(range(len(source)))]
        for split in ("train", "heldout")
        for source in [open_source(dict(path=folder, split=split, holdout=0.3))]
    ]
    assert len(sides[0] + sides[1]) == 60
    assert not set(sides[0]) & set(sides[1])
    test = dict(name="digit_strips", split="test", holdout=0.3, data_dir=prepared[0])
    assert len(open_source(test)) == 2000


def write_tfrecords(root, images):
    """Writes three TFRecord shards as TFDS lays them out. Example n has the caption "é n"."""
    folder = root / "old_pairs" / "1.0.0"
    folder.mkdir(parents=True)
    count = len(images) // 3
    for shard in range(3):
        with (folder / f"old_pairs-train.tfrecord-{shard:05}-of-00003").open("wb") as file:
            for n in range(shard * count, (shard + 1) * count):
                example = tf_example_pb2.Example()
                example.features.feature["image"].bytes_list.value.append(images[n])
                example.features.feature["caption"].bytes_list.value.append(f"é {n}".encode())
                record = example.SerializeToString()
                for part in (struct.pack("<Q", len(record)), record):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))
    features = dict(image=tfds.features.Image(), caption=tfds.features.Text())
    tfds.features.FeaturesDict(features).save_config(str(folder))
    split = dict(name="train", shardLengths=[count] * 3)
    info = dict(name="old_pairs", version="1.0.0", fileFormat="tfrecord", splits=[split])
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return str(folder)


def test_tfrecords_are_read_by_name_and_sliced(tmp_path):
    write_tfrecords(tmp_path, [b"image %d" % n for n in range(12)])
    source = open_source(dict(name="old_pairs", data_dir=str(tmp_path), split="train[3:10]"))
    source = pickle.loads(pickle.dumps(source))
    expected = [{"image": b"image %d" % n, "caption": f"é {n}"} for n in range(3, 10)]
    assert source.read(range(len(source))) == expected
    assert sorted(source.record_at(0, position) for position in range(7)) == list(range(7))


def test_damaged_tfrecords_are_refused(tmp_path):
    folder = write_tfrecords(tmp_path, [b"image %d" % n for n in range(6)])
    first, _, last = sorted(pathlib.Path(folder).glob("*.tfrecord-*"))
    first.write_bytes(first.read_bytes().replace(b"image 1", b"image 7"))
    last.write_bytes(last.read_bytes()[:-9])
    source = open_source(dict(path=folder))
    faults = {n: x.reason for n, x in enumerate(source.read(range(6))) if isinstance(x, BadRecord)}
    assert faults == {1: "wrong checksum", 5: "truncated or damaged shard"}
    assert source.record_name(5) == f"{last}, record 1"


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 3)])
def test_pillow_reads_the_digits_pngs(shape):
    pixels = np.random.default_rng(0).integers(256, size=shape)
    Image.open(io.BytesIO(png := encode_png(pixels))).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), pixels)
