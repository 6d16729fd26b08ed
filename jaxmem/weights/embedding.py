"""Embeds a whole source into a .npz. The rows wait on disk, so memory does not grow with them."""

import json
import logging
import shutil
import sys
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import tqdm

from jaxmem.data.loader.batching import describe
from jaxmem.data.source import BadRecord, Example, Source, attempt
from jaxmem.errors import UserError
from jaxmem.weights import drafts
from jaxmem.weights.inference import Model, Tower

_THREADS = 4
"""There are few, because each may hold an image at the pixel limit."""


class _Prepared(NamedTuple):
    key: str
    inputs: dict[str, np.ndarray]


def write(model: Model, source: Source, out: Path, batch_size: int) -> int:
    """Returns the number of rows. Nothing at `out` changes until all of them are written."""
    towers = {"image": model.tower("image")}
    try:
        towers["text"] = model.tower("text")
    except UserError as reason:
        logging.getLogger(__name__).info("Embedding only the images. %s", reason)
    try:
        # Beside the target, so that a rename is all that is left to do.
        with drafts.scratch(out.parent) as scratch:
            spool = _Spool(scratch)
            for batch in _batches(source, towers, batch_size):
                spool.add(batch, towers, batch_size)
            if not spool.rows:
                raise UserError("No example can be used. Repair the faults listed above.")
            spool.pack().replace(out)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    return spool.rows


def _batches(source: Source, towers: dict[str, Tower], size: int) -> Iterator[list[_Prepared]]:
    """Yields the usable examples in order, names the others, and shows the progress."""

    def prepare(index: int, example: Example) -> _Prepared:
        key = source.record_name(index)
        caption = example.get("caption")
        if "image" not in example:
            raise BadRecord("no image")
        inputs = {"image": towers["image"].prepare(example["image"], key)}
        if "text" in towers and caption is not None:
            first = caption if isinstance(caption, str | bytes) else caption[0]
            inputs["text"] = towers["text"].prepare(first, key)
        return _Prepared(key, inputs)

    def outcome(index: int, raw: Example | BadRecord) -> _Prepared | BadRecord:
        return raw if isinstance(raw, BadRecord) else attempt(prepare, index, raw)

    bar = tqdm.tqdm(total=len(source), mininterval=0.1 if sys.stderr.isatty() else 30)
    with bar, ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(source), size):
            indices = list(range(start, min(start + size, len(source))))
            found = list(pool.map(outcome, indices, source.read(indices)))
            for index, x in zip(indices, found, strict=True):
                if isinstance(x, BadRecord):
                    bar.write(f"warning: Skipped {describe(source, index, x)}.", sys.stderr)
            yield [x for x in found if isinstance(x, _Prepared)]
            bar.update(len(indices))


class _Spool:
    """A folder with a file of raw rows for each tower, and one with a line for each key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._widths: dict[str, int] = {}
        self._longest_key = 0
        self.rows = 0

    def add(self, batch: Sequence[_Prepared], towers: dict[str, Tower], batch_size: int) -> None:
        for name, tower in towers.items():
            inputs = {i: x.inputs[name] for i, x in enumerate(batch) if name in x.inputs}
            if inputs:
                z = tower.embed(list(inputs.values()), batch_size)
                self._widths[name] = z.shape[1]
                rows = np.zeros((len(batch), z.shape[1]), "<f4")
                rows[list(inputs)] = z
                with self._padded(name) as file:
                    file.write(rows.tobytes())
        with open(self._folder / "key", "a") as keys:
            keys.writelines(json.dumps(x.key) + "\n" for x in batch)
        self._longest_key = max([self._longest_key, *(len(x.key) for x in batch)])
        self.rows += len(batch)

    def pack(self) -> Path:
        """Returns a .npz of all rows, in the same folder."""
        draft = self._folder / "draft"
        with zipfile.ZipFile(draft, "w") as archive:
            for name, width in self._widths.items():
                with self._member(archive, name, "<f4", width) as npy, self._padded(name) as file:
                    file.seek(0)
                    shutil.copyfileobj(file, npy)
            dtype = f"<U{self._longest_key}"
            with self._member(archive, "key", dtype) as npy, open(self._folder / "key") as keys:
                npy.writelines(np.array(json.loads(key), dtype).tobytes() for key in keys)
        return draft

    def _padded(self, name: str) -> IO[bytes]:
        """Opens a tower's file, with rows of zeros for the latest examples that had no caption."""
        file = (self._folder / name).open("a+b")
        file.truncate(self.rows * self._widths[name] * 4)
        return file

    def _member(self, archive: zipfile.ZipFile, name: str, dtype: str, *width: int) -> IO[bytes]:
        """Opens an array in the archive and writes its header. The raw rows must follow."""
        npy = archive.open(f"{name}.npy", "w", force_zip64=True)
        header = {"descr": dtype, "fortran_order": False, "shape": (self.rows, *width)}
        np.lib.format.write_array_header_1_0(npy, header)
        return npy
