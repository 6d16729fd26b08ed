import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from sklearn.datasets import load_digits

from jaxmem.data.sources import open_source, read
from jaxmem.errors import UserError

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Has two processes prepare the strips at once. Returns the folder, and what each printed."""
    folder = str(tmp_path_factory.mktemp("tfds"))
    code = (
        "from jaxmem.data.sources import open_source;"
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


def test_two_processes_prepare_quietly_at_once(prepared):
    folder, printed = prepared
    assert printed == ["30000\n"] * 2
    assert os.listdir(f"{folder}/digit_strips") == ["1.0.0"]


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
        for example in read(source, range(len(source))):
            strip = np.rint(np.asarray(Image.open(io.BytesIO(example["image"]))) / 255 * 16)
            parts = [part.tobytes() for part in np.hsplit(strip.astype(np.uint8), 3)]
            shown = [targets[part] for part in parts]
            assert example["label"] == np.dot(shown, [100, 10, 1])
            caption = " ".join(WORDS[digit] for digit in shown)
            assert example["caption"].decode() == names[example["label"]] == caption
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
    assert read(source, [7, 0, 7]) == [reference[17], reference[10], reference[17]]
    assert source[3] == reference[13]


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
                "box": features.Tensor(shape=(2,), dtype=np.float32),
            }
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(entries))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"views": {"left": png}, "captions": ["a", "b"], "box": [0.5, 2]}

    example = open_source(dict(name="nested_for_test", data_dir=str(tmp_path)))[0]
    assert example["views"] == {"left": png}
    assert list(example["captions"]) == [b"a", b"b"]
    assert list(example["box"]) == [0.5, 2]
