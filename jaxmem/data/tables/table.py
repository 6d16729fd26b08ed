"""CSV, TSV and JSON tables whose rows name image files."""

import concurrent.futures
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxmem.data import splits
from jaxmem.data.order import Blocks
from jaxmem.data.source import NO_MARKS, BadRecord, Example, Source, attempt, evenly
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.data.storage.index_cache import Index, index_of
from jaxmem.data.storage.text import Decoder
from jaxmem.data.tables import rows
from jaxmem.data.tables.file import TableFile
from jaxmem.data.tables.index import Format, all_names, column
from jaxmem.data.views import marks
from jaxmem.errors import UserError

_DOWNLOADS = 16
_ROWS_SAMPLED = 4096


def open_files(paths: Sequence[str], data: Request) -> list[TableFile]:
    """Opens tables, and raises the fault of the first that has one."""
    tables = []
    for table in try_files(paths, data):
        if isinstance(table, UserError):
            raise table
        tables.append(table)
    return tables


def try_files(paths: Sequence[str], data: Request) -> Iterable[TableFile | UserError]:
    """Returns each table or its fault. Those in a bucket are fetched several at a time."""

    def opened(file: File | str) -> TableFile | UserError:
        try:
            return TableFile(file if isinstance(file, File) else File.at(file), data)
        except UserError as fault:
            return fault

    if len(paths) < 2 or not any(map(files.is_remote, paths)):
        return map(opened, paths)
    with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS) as pool:
        return list(pool.map(opened, File.all_at(paths)))


class TableSource(Source):
    """A record for each row of each table in turn. Their labels are numbered together."""

    def __init__(self, tables: Sequence[TableFile], data: Request) -> None:
        self.tables = list(tables)
        self._numbering = Blocks([len(table) for table in tables])
        self._kept: np.ndarray | None = None
        first = tables[0].path
        decoder = Decoder(
            f"the tables from {first} on" if len(tables) > 1 else first, data.encoding
        )
        for table in tables:
            decoder.announce(table.encoding)
        named = (name for table in tables for name in (table.path, *table.first_images))
        self.remote = any(map(files.is_remote, named))
        labels = {label for table in tables for label in table.labels()}
        reader = rows.Rows(tables[0].folder, tables[0].format.columns, labels)
        self._readers = [reader.beside(table.folder, table.format.columns) for table in tables]
        self.class_names = reader.class_names
        self.label_numbers = reader.label_numbers

    def __len__(self) -> int:
        return len(self._numbering if self._kept is None else self._kept)

    def __getitem__(self, index: int) -> Example:
        number, place = self._locate(index)
        return self._readers[number].example(self.tables[number].row(place))

    def record_name(self, index: int) -> str:
        number, place = self._locate(index)
        table = self.tables[number]
        try:
            image = rows.image_name(table.row(place)[table.format.columns.image])
        except BadRecord:
            image = ""
        return f"{table.row_name(place)} ({image})" if image else table.row_name(place)

    def image_hashes(self) -> np.ndarray:
        hashes = np.concatenate(
            [index_of(x.text, _hash_images, x.format, x.path)["hashes"] for x in self.tables]
        )
        return self._of_kept(hashes)

    def excerpts(self) -> Iterator[bytes]:
        """Yields some whole records, and the text of many more rows, which is quick to read."""
        yield from super().excerpts()
        for index in evenly(len(self), _ROWS_SAMPLED):
            number, place = self._locate(index)
            image, caption, label = self.tables[number].format.columns
            row = attempt(self.tables[number].row, place)
            if not isinstance(row, BadRecord):
                name = os.path.basename(rows.image_name(row[image]))
                yield ascii([name, row.get(caption), row.get(label)]).encode()

    def image_paths(self) -> Iterator[str]:
        """Yields the image of each row that is kept, as a normalised path from the root."""
        paths = itertools.chain.from_iterable(map(_image_paths, self.tables))
        if self._kept is None:
            return paths
        return itertools.compress(paths, np.isin(np.arange(len(self._numbering)), self._kept))

    def image_ids(self) -> list[str]:
        return list(self.image_paths())

    def split_marks(self) -> np.ndarray:
        found = marks.joined([_marks_of(table) for table in self.tables], self._numbering.sizes)
        return self._of_kept(found)

    def folder_marks(self) -> np.ndarray:
        found = marks.joined(
            [_folder_marks_of(table) for table in self.tables], self._numbering.sizes
        )
        return self._of_kept(found)

    def keep(self, wanted: Iterable[bool]) -> None:
        """Leaves out the other rows."""
        places = np.flatnonzero(np.fromiter(wanted, bool))
        self._kept = places if self._kept is None else self._kept[places]

    def leave_out_images_of(self, others: Sequence[TableFile], data: Request) -> None:
        """Keeps out of training the images that tables like `test.csv` among the `others` list."""
        tests = [table for table in others if splits.is_test(os.path.basename(table.path))]
        if tests and splits.is_for_training(data):
            tested = {path for table in tests for path in _image_paths(table)}
            self.keep(marks.untested(self.image_paths(), tested, self.tables[0].path))

    def renumber(self, class_names: Sequence[str]) -> None:
        reader = self._readers[0].renumbered(class_names)
        self._readers = [reader.beside(x.folder, x.format.columns) for x in self.tables]
        self.class_names = class_names

    def _of_kept(self, values: np.ndarray) -> np.ndarray:
        """Takes a value for each of all rows, or none at all, and returns those of the kept."""
        return values[self._kept] if values.size and self._kept is not None else values

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns the number of a record's table, and its row there."""
        return self._numbering.locate(index if self._kept is None else int(self._kept[index]))


def _image_paths(table: TableFile) -> Iterator[str]:
    for name in map(rows.image_name, table.column(table.format.columns.image)):
        path = os.path.join(table.folder, name.replace("\\", "/"))
        yield os.path.normpath(name if files.is_remote(name) else path)


def _hash_images(file: File, form: Format, path: str) -> Index:
    names = column(file, form, form.columns.image, path)
    return {"hashes": rows.path_hashes(names, os.path.dirname(path))}


def _marks_of(table: TableFile) -> np.ndarray:
    if table.format.delimiter and not splits.split_columns(table.format.names):
        return NO_MARKS
    return index_of(table.text, _index_marks, table.format, table.path)["marks"]


def _index_marks(file: File, form: Format, path: str) -> Index:
    names = [name for name in all_names(file, form, path) if name not in form.columns]
    cells = {name: column(file, form, name, path) for name in names}
    return {"marks": splits.column_marks(cells)}


def _folder_marks_of(table: TableFile) -> np.ndarray:
    """A table named for a split is all of that split, as `train.csv` is with COCO's `val2014`."""
    if splits.mark(os.path.basename(table.path)):
        return NO_MARKS
    return index_of(table.text, _index_folder_marks, table.format, table.path)["marks"]


def _index_folder_marks(file: File, form: Format, path: str) -> Index:
    names = column(file, form, form.columns.image, path)
    return {"marks": np.array(splits.folder_marks(names), str)}
