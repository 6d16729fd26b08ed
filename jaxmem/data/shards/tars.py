"""WebDataset tar shards, read through an index of offsets that is made when first needed."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from jaxmem.data import splits
from jaxmem.data.shards import counts, descriptions, tar_index
from jaxmem.data.shards.sharded import Reader, Sharded
from jaxmem.data.source import NO_CAPTION, NO_MARKS, BadRecord, Example, hashes
from jaxmem.data.splits import Request
from jaxmem.data.storage import files, index_cache
from jaxmem.data.storage.index_cache import Index
from jaxmem.data.storage.text import Decoder
from jaxmem.data.tables import columns
from jaxmem.data.views import marks


class ShardSource(Sharded):
    """A record for each sample. Memory holds the indexes of the shards read last."""

    def __init__(self, paths: Sequence[str], data: Request) -> None:
        self._image_key = data.image_key
        self._negative_key = data.negative_key
        described = descriptions.beside(paths[0])
        self.class_names = described.class_names
        self.templates = described.templates
        self._is_multilabel = described.kind == "multilabel"
        self._caption_key = data.caption_key or (NO_CAPTION if self._is_multilabel else "")
        self._decoder = Decoder(f"the shards from {paths[0]} on", data.encoding)
        self._lines = data.caption_lines or described.kind == "retrieval"
        self._guarded = data.training and data.split == "train" and splits.is_for_training(data)
        """Whether samples that are marked as test data must not be given out."""
        super().__init__(paths, data)
        if self._guarded and not self.is_counted and self._is_worth_counting():
            self._count_all(data)

    def image_hashes(self) -> np.ndarray:
        return hashes(map(str, self.image_checksums().tolist()))

    def image_checksums(self) -> np.ndarray:
        return np.concatenate([self._index(x)["checksums"] for x in range(len(self._files))])

    def split_marks(self) -> np.ndarray:
        """Returns none for uncounted shards, which refuse test samples as they are read instead."""
        if not self.is_counted:
            return NO_MARKS
        parts = [self._index(shard)["marks"] for shard in range(len(self._files))]
        return marks.joined(parts, self.blocks.sizes)

    def _is_worth_counting(self) -> bool:
        """Whether the samples name their splits, and are few enough to be sorted out first."""
        is_small = not self.remote and len(self) <= counts.PATIENT_EXAMPLES
        return is_small and tar_index.names_splits(self._files[0])

    def _count(self, shard: int) -> int:
        return len(self._index(shard)["keys"])

    def _name(self, shard: int, place: int) -> str:
        return os.fsdecode(self._index(shard)["keys"][place])

    def _index(self, shard: int) -> Index:
        file = self._files[shard]
        options = [self._image_key, self._caption_key, file.path]
        if self._negative_key:  # The options name the index in the cache.
            options.append(self._negative_key)
        return index_cache.index_of(file, tar_index.build_index, *options, spool=self._spool)

    @contextlib.contextmanager
    def _reader(self, shard: int) -> Iterator[Reader]:
        with self._spool.local(self._files[shard]).open() as stream:
            yield functools.partial(self._example, self._index(shard), stream)

    def _example(self, index: Index, stream: IO[bytes], place: int) -> Example:
        is_unsorted = self._guarded and not self.is_counted and index["marks"].size
        if is_unsorted and splits.is_test(index["marks"][place]):
            raise BadRecord("marked as test data", "data.num_examples=exact leaves those out")
        example = _members(index, stream, place)
        image = tar_index.image_field(example, self._image_key)
        if image is None:
            raise BadRecord("missing image")
        example["image"] = example.pop(image)
        if not example["image"]:
            raise BadRecord("empty file")
        field, key = index["caption"].tolist()
        if field and field not in example:
            raise BadRecord("missing caption")
        if key:
            example["caption"] = columns.caption_of(tar_index.json_fields(example[field]).get(key))
        elif field:
            text = self._decoder.text(example.pop(field))
            example["caption"] = columns.caption_of(text.splitlines() if self._lines else text)
        if self._is_multilabel:
            example["label"] = _marked_classes(example.pop("npy", b""))
        elif "cls" in example and example["cls"].strip().isdigit():
            example["label"] = int(example.pop("cls"))
        elif not field and not self._caption_key:
            raise BadRecord("no class number")
        return example


def _marked_classes(member: bytes) -> list[int]:
    """Returns the classes that have a 1 in a `.npy` member."""
    try:
        return np.flatnonzero(np.lib.format.read_array(io.BytesIO(member))).tolist()
    except ValueError:
        raise BadRecord("no array of labels") from None


def _members(index: Index, stream: IO[bytes], place: int) -> Example:
    """Returns the bytes of each field of a sample, or raises `BadRecord`."""
    fault = tar_index.FAULTS[index["faults"][place]]
    if fault:
        raise BadRecord(fault)
    members = index["members"][index["starts"][place] : index["starts"][place + 1]].tolist()
    files.check_size(sum(size for _, _, size in members))
    example = {}
    for field, offset, size in members:
        stream.seek(offset)
        content = stream.read(size)
        if len(content) < size:
            raise BadRecord("truncated member")
        example[str(index["fields"][field])] = content
    return example
