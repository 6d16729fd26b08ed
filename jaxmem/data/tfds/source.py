"""TFDS data sets in the array_record or TFRecord format, read without TensorFlow."""

import contextlib
import functools
import io
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.proto import tf_example_pb2

from jaxmem.data.order import Blocks
from jaxmem.data.source import NO_CAPTION, BadRecord, Example, Source, attempt
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.tables import columns
from jaxmem.data.tfds import digit_strips  # noqa: F401  It tells TFDS of its data set.
from jaxmem.data.tfds.tfrecord import TfRecords
from jaxmem.errors import UserError, unknown

_FORMAT = tfds.core.FileFormat.ARRAY_RECORD
_PLAIN_FEATURES = (tfds.features.Image, tfds.features.Text, tfds.features.ClassLabel)

_HELD_BYTES = 32 * 2**20
"""Reading a tiny record is nearly all overhead, so a data set up to this size stays in memory."""
_BYTES_PER_FEATURE = 150
"""What Python adds to each value of a record that is held."""


class TfdsSource(Source):
    """One split of a prepared data set. Images stay encoded; texts but the caption are bytes."""

    reads_in_bulk = True

    def __init__(
        self, builder: tfds.core.DatasetBuilder, split: str, records: Any, keys: dict[str, str]
    ) -> None:
        self.split = split
        self._name = builder.name
        self._records = records
        self._features = builder.info.features
        self._captioned = keys.get("caption") != NO_CAPTION
        self._keys = {role: key for role, key in keys.items() if self._captioned or role == "image"}
        features = list(_feature_names(self._features))
        for key in self._keys.values():
            if key not in features:
                raise unknown(f"feature of {builder.name}:", key, features)
        # TFDS's own decoder mistakes palette indices for pixels.
        self._decoders = _skip_images(self._features)
        self._plain = all(type(f) in _PLAIN_FEATURES for f in self._features.values())
        stored = builder.info.dataset_size  # Of all splits, or 0 if it is unknown.
        held = stored + len(records) * len(features) * _BYTES_PER_FEATURE
        self._small = self._plain and stored > 0 and held <= _HELD_BYTES
        label = dict(self._features.items()).get("label")
        self.class_names = label.names if isinstance(label, tfds.features.ClassLabel) else []
        self._held: dict[int, Example | BadRecord] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Example:
        return self._example(self._records[range(len(self))[index]])

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        if not self._small:
            return self._read(indices)
        new = [index for index in indices if index not in self._held]
        self._held.update(zip(new, self._read(new), strict=True))
        found = (self._held[index] for index in indices)
        return [x if isinstance(x, BadRecord) else dict(x) for x in found]

    def record_name(self, index: int) -> str:
        return f"{self._name} {self.split}, record {index}"

    def _read(self, indices: Sequence[int]) -> list[Example | BadRecord]:
        stored = self._records.__getitems__(indices) if len(indices) else ()
        return [attempt(self._example, record) for record in stored]

    def _example(self, record: bytes) -> Example:
        files.check_size(len(record))
        example = self._parse(record)
        for name, key in self._keys.items():
            example[name] = functools.reduce(operator.getitem, key.split("/"), example)
        if isinstance(example.get("image"), bytes) and not example["image"]:
            raise BadRecord("empty file")
        if self._captioned and isinstance(example.get("caption"), bytes | list | np.ndarray):
            texts = np.ravel(np.asarray(example["caption"], object)).tolist()
            example["caption"] = columns.caption_of(texts)
        return example

    def _parse(self, record: bytes) -> Example:
        if not self._plain:
            return self._features.deserialize_example_np(record, decoders=self._decoders)
        # One value for each key needs none of the general parser, which is many times slower.
        entries = tf_example_pb2.Example.FromString(record).features.feature
        return {
            key: (entry.bytes_list.value or entry.int64_list.value)[0]
            for key, entry in entries.items()
        }


class TfRecordSource(TfdsSource):
    """A split stored as TFRecord files, which are trained on shard by shard."""

    blocks: Blocks

    def __init__(self, builder: tfds.core.DatasetBuilder, split: str, keys: dict[str, str]) -> None:
        records = TfRecords(builder.info.splits[split].file_instructions)
        super().__init__(builder, split, records, keys)
        self.blocks = records.blocks
        self.locality = records.blocks.locality

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        return Source.read(self, indices)  # One by one, as each may have its own fault.

    def expect(self, index: int) -> None:
        self._records.expect(index)

    def excerpts(self) -> Iterator[bytes]:
        return self._records.excerpts()

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        return self.blocks.record_at(seed, position)

    def record_name(self, index: int) -> str:
        file, place = self._records.locate(index)
        return f"{file.path}, record {place}"


def open_tfds(data: Request) -> TfdsSource:
    """Opens a split, or a slice such as `train[:10%]`, preparing the data set if needed."""
    name = data.name
    data_dir = os.path.expanduser(data.data_dir or os.environ.get("TFDS_DATA_DIR", "")) or None
    builder = _builder(name, data_dir)
    if not _is_prepared(builder):
        _prepare(builder)
        builder = _builder(name, data_dir)
    return _open_split(builder, data)


def open_prepared(folder: str, data: Request) -> TfdsSource:
    """Opens the folder that holds `dataset_info.json`, which needs no code for the data set."""
    try:
        builder = tfds.builder_from_directory(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot open the data set in {folder}: {error}") from None
    return _open_split(builder, data)


def _open_split(builder: tfds.core.DatasetBuilder, data: Request) -> TfdsSource:
    name = builder.name
    split = data.split
    try:
        count = builder.info.splits[split].num_examples
    except (AssertionError, KeyError, ValueError):
        raise unknown(f"split of {name}:", split, builder.info.splits) from None
    if not count:
        raise UserError(f"The split {split!r} of {name} has no examples. Take a larger slice.")
    given = {"image": data.image_key, "caption": data.caption_key}
    keys = {role: key for role, key in given.items() if key}
    formats = builder.info.available_file_formats()
    if _FORMAT in formats:
        raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split, deserialize_method=raw_bytes).data_source
        return TfdsSource(builder, split, records, keys)
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return TfRecordSource(builder, split, keys)
    raise UserError(
        f"{builder.data_dir} is in neither the array_record nor the TFRecord format. Prepare it "
        f"in another data_dir with `tfds build {name} --file_format=array_record`."
    )


def _feature_names(feature: Any, prefix: str = "") -> Iterator[str]:
    """Yields the names of the leaves, such as "captions/text"."""
    while isinstance(feature, tfds.features.Sequence):
        feature = feature.feature
    if isinstance(feature, tfds.features.FeaturesDict):
        for key, child in feature.items():
            yield from _feature_names(child, f"{prefix}{key}/")
    else:
        yield prefix[:-1]


def _builder(name: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # TFDS says there how to get TensorFlow.
            return _builder_or_files(name, data_dir)
    except tfds.core.DatasetNotFoundError:
        raise unknown("data set", name, tfds.list_builders(with_community_datasets=False)) from None
    except (AssertionError, ImportError, OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot open the data set {name!r}: {error}") from None


def _builder_or_files(name: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    """The code of some data sets, such as COCO's, needs TensorFlow. Their prepared files do not."""
    try:
        return tfds.builder(name, data_dir=data_dir, try_gcs=False)
    except ImportError as error:
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return read_only_builder.builder_from_files(name, data_dir=data_dir)
        raise UserError(
            f"{name} is not prepared in {data_dir or 'the default data_dir'}, and preparing it "
            "needs a package that is missing here. Name its folder in data.data_dir, or run "
            f"`tfds build {name} --file_format=array_record` where that is installed. {error}"
        ) from None


def _is_prepared(builder: tfds.core.DatasetBuilder) -> bool:
    """Like `builder.is_prepared`, which logs a warning whenever the answer is no."""
    return builder.data_path.exists() and builder.is_prepared()


def _prepare(builder: tfds.core.DatasetBuilder) -> None:
    """Downloads and writes the data set, unless another process does so first."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if builder.name.startswith("digit_"):  # Ours are made in seconds.
            tfds.disable_progress_bar()
            stack.callback(tfds.enable_progress_bar)
        try:
            root = os.fspath(builder.data_dir_root)
            if "://" not in root:  # Stores have no locks.
                stack.enter_context(filelock.FileLock(f"{root}/.{builder.name}.lock"))
            if not _is_prepared(builder):
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
                    file_format=_FORMAT,
                )
        except ImportError as error:
            raise UserError(
                f"Preparing {builder.name} needs the package {error.name or 'tensorflow'}, though "
                "reading it does not. Where that is installed, run "
                f"`tfds build {builder.name} --file_format=array_record`."
            ) from None
        except (AssertionError, OSError, tfds.download.DownloadError) as error:
            raise UserError(
                f"Cannot prepare {builder.name} in {builder.data_dir_root}: {error}\n"
                "data.data_dir or TFDS_DATA_DIR chooses the folder."
            ) from None


def _skip_images(feature: Any) -> Any:
    """Returns the tree of decoders that leaves every image encoded."""
    if isinstance(feature, tfds.features.Image):
        return tfds.decode.SkipDecoding()
    if isinstance(feature, tfds.features.Sequence):
        return _skip_images(feature.feature)
    if isinstance(feature, tfds.features.FeaturesDict):
        decoders = {key: _skip_images(child) for key, child in feature.items()}
        return {key: decoder for key, decoder in decoders.items() if decoder} or None
    return None
