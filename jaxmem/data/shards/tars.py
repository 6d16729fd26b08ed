"""WebDataset tar shards, read through an index of offsets that is made when first needed."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from jaxmem.data import marks, splits
from jaxmem.data.shards import counts, shard_index
from jaxmem.data.shards.sharded import Reader, Sharded
from jaxmem.data.source import NO_MARKS, BadRecord, Example, hashes
from jaxmem.data.storage import files, index_cache
from jaxmem.data.storage.index_cache import Index
from jaxmem.data.storage.text import Decoder
from jaxmem.data.tables import columns


class ShardSource(Sharded):
    """A record for each sample. Memory holds the indexes of the shards read last."""

    def __init__(self, paths: Sequence[str], data: Mapping[str, Any]) -> None:
        usual = ";".join(files.IMAGE_SUFFIXES) if data["edition"] == 1 else ""
        self._keys = data["image_key"] or usual, data["caption_key"]
        self._decoder = Decoder(f"the shards from {paths[0]} on", data["encoding"])
        self._lines = data["caption_lines"]
        self._guarded = data["edition"] > 2 and data["training"] and data["split"] == "train"
        self._guarded &= not data["named"]
        super().__init__(paths, data)
        if self._guarded and not self.is_counted and self._is_worth_counting():
            self._count_all(data)

    def image_hashes(self) -> np.ndarray:
        return hashes(map(str, self.image_checksums().tolist()))

    def image_checksums(self) -> np.ndarray:
        return np.concatenate([self._index(x)["fingerprints"] for x in range(len(self._files))])

    def split_marks(self) -> np.ndarray:
        """Shards that are not counted give none, and refuse test samples as they are read."""
        if not self.is_counted:
            return NO_MARKS
        parts = [self._index(shard)["marks"] for shard in range(len(self._files))]
        return marks.joined(parts, self.blocks.sizes)

    def _is_worth_counting(self) -> bool:
        """Whether the samples name their splits, and are few enough to be sorted out first."""
        is_small = not self.remote and len(self) <= counts.PATIENT_EXAMPLES
        return is_small and shard_index.names_splits(self._files[0])

    def _count(self, shard: int) -> int:
        return len(self._index(shard)["keys"])

    def _name(self, shard: int, place: int) -> str:
        return os.fsdecode(self._index(shard)["keys"][place])

    def _index(self, shard: int) -> Index:
        file = self._files[shard]
        build = shard_index.build_index
        return index_cache.index_of(file, build, *self._keys, file.path, spool=self._spool)

    @contextlib.contextmanager
    def _reader(self, shard: int) -> Iterator[Reader]:
        with self._spool.local(self._files[shard]).open() as stream:
            yield functools.partial(self._example, self._index(shard), stream)

    def _example(self, index: Index, stream: IO[bytes], place: int) -> Example:
        is_unsorted = self._guarded and not self.is_counted and index["marks"].size
        if is_unsorted and splits.is_test(index["marks"][place]):
            raise BadRecord("marked as test data", "data.num_examples=exact leaves those out")
        example = _members(index, stream, place)
        image = shard_index.image_field(example, self._keys[0])
        if image is None:
            raise BadRecord("missing image")
        example["image"] = example.pop(image)
        if not example["image"]:
            raise BadRecord("empty file")
        field, key = index["caption"].tolist()
        if field and field not in example:
            raise BadRecord("missing caption")
        if key:
            example["caption"] = columns.caption_of(
                shard_index.json_fields(example[field]).get(key)
            )
        elif field:
            text = self._decoder.text(example.pop(field))
            example["caption"] = columns.caption_of(text.splitlines() if self._lines else text)
        if "cls" in example and example["cls"].strip().isdigit():
            example["label"] = int(example.pop("cls"))
        elif not field and not self._keys[1]:
            raise BadRecord("no class number")
        return example


def _members(index: Index, stream: IO[bytes], place: int) -> Example:
    if fault := index["faults"][place]:
        raise BadRecord(shard_index.FAULTS[fault])
    members = index["members"][index["starts"][place] : index["starts"][place + 1]].tolist()
    files.check_size(total := sum(size for _, _, size in members))
    parts = []
    for _, offset, size in members:
        stream.seek(offset)
        parts.append(stream.read(size))
    if sum(map(len, parts)) < total:
        raise BadRecord("truncated member")
    return {str(index["fields"][m[0]]): part for m, part in zip(members, parts, strict=True)}
