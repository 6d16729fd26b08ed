"""Parquet files, as the Hugging Face hub and img2dataset write them.

A row cannot be read without the others of its group. So a file in use is copied into the spool in
Arrow's own format, where any row can be taken from a memory map.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxmem.data import order, splits
from jaxmem.data.shards import counts, parquet_columns
from jaxmem.data.shards.parquet_columns import Fields
from jaxmem.data.shards.sharded import Reader, Sharded
from jaxmem.data.source import NO_MARKS, BadRecord, Example, hashes
from jaxmem.data.splits import Request
from jaxmem.data.storage.files import File
from jaxmem.data.storage.index_cache import Index, index_of
from jaxmem.data.tables import columns, rows
from jaxmem.data.views import marks
from jaxmem.errors import UserError

_ROWS_AT_ONCE = 256


class ParquetSource(Sharded):
    """A record for each row, but those that img2dataset failed to download.

    Classes that are names are numbered together with those of the `other_splits`.
    """

    def __init__(
        self, paths: Sequence[str], data: Request, other_splits: Sequence[str] = ()
    ) -> None:
        with _opened(File.at(paths[0])) as first:
            self._fields = Fields.of(first.schema_arrow, data, paths[0])
            chosen, _, names = self._fields
            label = chosen.label
            has_lists = bool(label) and parquet_columns.is_list(
                first.schema_arrow.field(label).type
            )
            self._marked = not data.ignore_marks and _marks_in(first).size > 0
        if self._marked:
            data = data._replace(num_examples=counts.EXACT)
        super().__init__(paths, data, _to_arrow, has_footers=True)
        labels: set[Any] = set(range(len(names)))
        if has_lists or (label and not names):
            labels |= self._labels_in(self._files)
            others = self._labels_in(File.all_at(other_splits))
            labels |= {name for name in others if isinstance(name, str) and name.strip()}
        self._rows = rows.Rows(posixpath.dirname(paths[0]), chosen, labels, names=names)
        self.class_names = self._rows.class_names
        self.label_numbers = self._rows.label_numbers
        if self.blocks.locality.lanes == 1 and not data.resample:
            self.locality = None  # A few files, often sorted by class, are shuffled as one.

    def renumber(self, class_names: Sequence[str]) -> None:
        """Takes the class numbers that the folders of all splits share."""
        if not self._fields.class_names:
            self._rows = self._rows.renumbered(class_names)
            self.class_names = class_names

    def image_hashes(self) -> np.ndarray:
        def images(shard: int) -> Iterator[str | bytes]:
            for batch in self._table(shard).select([self._fields.columns.image]).to_batches():
                for cell in batch.column(0).to_pylist():
                    yield _bytes(cell) or rows.image_name(cell)

        return hashes(x for shard in range(len(self._files)) for x in images(shard))

    def image_ids(self) -> Sequence[int]:
        """Files that are read like shards are too many to compare, so each row counts as new."""
        return range(len(self)) if self.locality else self.image_hashes().tolist()

    def split_marks(self) -> np.ndarray:
        if not self._marked:
            return NO_MARKS
        parts = counts.each(lambda x: index_of(x, _index_marks)["marks"], self._files, self.remote)
        return marks.joined(parts, self.blocks.sizes)

    def _labels_in(self, shards: Sequence[File]) -> set[Any]:
        distinct = functools.partial(_distinct, self._fields.columns.label)
        return set().union(*counts.each(distinct, shards, self.remote))

    def _record_in_epoch(self, seed: int, position: int) -> int:
        if self.locality:
            return self.blocks.record_at(seed, position)
        return order.shuffled(len(self), seed, position)

    def _count(self, shard: int) -> int:
        return _true_count(self._files[shard])

    def _name(self, shard: int, place: int) -> str:
        return f"row {place + 1}"

    def _table(self, shard: int) -> pa.Table:
        return _mapped(self._spool.local(self._files[shard]))

    @contextlib.contextmanager
    def _reader(self, shard: int) -> Iterator[Reader]:
        table = self._table(shard)
        file = self._files[shard]
        self._fields.check(table.schema, file.path)
        chosen, mask, _ = self._fields
        folder = posixpath.dirname(file.path)
        maker = self._rows.beside(folder, chosen, posixpath.dirname(folder))

        def read(place: int) -> Example:
            [row] = table.slice(place, 1).to_pylist()
            cell = row.pop(mask, None)
            if cell is not None:
                row["mask"] = maker.image(cell)
            elif mask and not chosen.caption:
                raise BadRecord("missing mask")
            return maker.example(row)

        yield read


def _bytes(cell: Any) -> bytes | None:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes) else None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
    except (pa.ArrowException, OSError) as error:
        if (
            isinstance(error, OSError) and error.errno
        ):  # It is the disk's fault, and not the file's.
            raise
        raise UserError(
            f"{file.path} is not a whole Parquet file ({error}). Copy it again."
        ) from None


def _distinct(column: str, file: File) -> list[Any]:
    with _opened(file) as parquet:
        found: list[Any] = []
        for cells in parquet.read([column]).columns:
            if parquet_columns.is_list(cells.type):  # Lists are read as text, as in any table.
                found += set(map(columns.text_of, cells.to_pylist()))
            else:
                found += cells.unique().to_pylist()
        return found


def _index_marks(file: File) -> Index:
    with _opened(file) as parquet:
        return {"marks": _marks_in(parquet)}


def _marks_in(parquet: pq.ParquetFile) -> np.ndarray:
    names = splits.split_columns(parquet.schema_arrow.names)
    if not names:
        return NO_MARKS
    failures = parquet_columns.has_failures(parquet.schema_arrow)
    table = _downloaded(parquet.read([*names, "status"])) if failures else parquet.read(names)
    return splits.column_marks({name: table[name].to_pylist() for name in names})


@functools.lru_cache(maxsize=256)
def _true_count(file: File) -> int:
    with _opened(file) as parquet:
        if parquet_columns.has_failures(parquet.schema_arrow):
            return len(_downloaded(parquet.read(["status"])))
        return parquet.metadata.num_rows


def _downloaded(table: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    return table.filter(pc.equal(table["status"], "success"))


def _to_arrow(file: File, out: IO[bytes]) -> None:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        kept = parquet_columns.without_times(schema)
        failures = parquet_columns.has_failures(schema)
        schema = pa.schema([schema.field(name) for name in kept], schema.metadata)
        with pa.ipc.new_stream(out, schema) as writer:  # Unlike a file, its dictionaries may vary.
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=kept, use_threads=False):
                writer.write_batch(_downloaded(batch) if failures else batch)


@functools.lru_cache(maxsize=64)
def _mapped(copy: File) -> pa.Table:
    with pa.memory_map(copy.path) as stream:
        return pa.ipc.open_stream(stream).read_all()
