"""Random access to TFRecord files, without TensorFlow."""

import array
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np

from jaxmem.data.order import Blocks
from jaxmem.data.source import BadRecord
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.data.storage.index_cache import Index, index_of
from jaxmem.data.storage.spool import Spool

_HEADER = struct.Struct("<QI")
"""The length of a record and the checksum of that. The record and its checksum follow."""
_CHECKSUM_BYTES = 4


class TfRecords:
    """The serialized records that TFDS's file instructions select. Files are indexed when read."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        self._files = File.all_at([files.absolute(str(part.filename)) for part in instructions])
        self._skips = [part.skip for part in instructions]
        self.blocks = Blocks([part.take for part in instructions])
        self._spool = Spool(self._files)

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: int) -> bytes:
        file, place = self.locate(index)
        offsets = index_of(file, _build_index, spool=self._spool)["offsets"]
        if place + 1 >= len(offsets):
            raise BadRecord("truncated or damaged shard")
        start = int(offsets[place]) + _HEADER.size
        size = int(offsets[place + 1]) - start - _CHECKSUM_BYTES
        files.check_size(size)
        data = self._spool.local(file).read(start, size + _CHECKSUM_BYTES)
        record = data[:size]
        if _checksum(record) != int.from_bytes(data[size:], "little"):
            raise BadRecord("wrong checksum")
        return record

    def expect(self, index: int) -> None:
        self._spool.expect(self.locate(index)[0])

    def excerpts(self) -> Iterator[bytes]:
        return files.excerpts(self._files)

    def locate(self, index: int) -> tuple[File, int]:
        shard, place = self.blocks.locate(index)
        return self._files[shard], self._skips[shard] + place


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _build_index(file: File) -> Index:
    """Returns where each record starts and the last ends, up to the first that is not whole."""
    offsets = array.array("q", [0])
    with file.open() as stream:
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                break
            size, checksum = _HEADER.unpack(header)
            end = offsets[-1] + _HEADER.size + size + _CHECKSUM_BYTES
            if checksum != _checksum(header[:8]) or end > file.size:
                break
            offsets.append(end)
            stream.seek(end)
    return {"offsets": np.array(offsets)}
