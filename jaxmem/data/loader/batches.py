"""The training loader. A batch is a pure function of (seed, step), so it has no state to save.

Each piece of a batch is loaded in chunks of rows, by worker processes or in this one, and a thread
copies them into place. So a worker holds a few chunks, however large the batch is.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxmem.config.defaults import ENGINE_KEYS, default_values
from jaxmem.data.loader import batching, workers
from jaxmem.data.loader.skipping import Tally
from jaxmem.data.loader.stream import Rows, Stream
from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Source
from jaxmem.errors import UserError

_log = logging.getLogger(__name__)

_CHUNK_BYTES = 16 * 2**20
_AHEAD_BYTES = 2**30
_BYTES_PER_WORKER = 2**20
_MOST_WORKERS_CHOSEN = 32
_CORES_FOR_TRAINING = 2
_ROWS_SAMPLED = 7


@contextlib.contextmanager
def train_batches(
    source: Source,
    pipeline: Pipeline,
    *,
    seed: int,
    batch_size: int,
    start_step: int,
    pieces: Sequence[Sequence[int]],
    options: Mapping[str, Any],
    tally: Tally | None = None,
    ahead: int = 0,
) -> Iterator[Iterator[dict[str, np.ndarray]]]:
    """Gives this host's share of every batch from `start_step` on, a piece at a time.

    Args:
        source: The raw examples. Each is used once an epoch, in a new order every epoch.
        pipeline: Its host part is applied here.
        seed: Decides the order, the augmentation and the substitutes for bad records.
        batch_size: The global batch.
        start_step: The number of batches to skip, which costs nothing.
        pieces: This host's places in the global batch, in lists of one length.
        options: `config.input`, for its `workers` and `max_skipped`.
        tally: Counts the bad records of the batches taken, in place of a private one.
        ahead: How many pieces to load ahead, if not the usual one or two.
    """
    if not len(source):
        raise UserError("The training data has no examples. Check input.data.")
    options = default_values(ENGINE_KEYS["input"]) | dict(options)
    tally = tally or Tally(len(source), options["max_skipped"])
    stream = Stream(source, pipeline, seed, batch_size)
    piece_rows = len(pieces[0])
    sample = [start_step * batch_size + row for row in pieces[0][:_ROWS_SAMPLED]]
    row_bytes = _row_bytes(stream, sample)
    piece_bytes = row_bytes * piece_rows
    chunk_rows = max(1, _CHUNK_BYTES // row_bytes)
    chunks = _Chunks(stream, start_step, pieces, per_piece=math.ceil(piece_rows / chunk_rows))
    worker_count = options["workers"]
    if worker_count < 0:
        worker_count = choose_workers(piece_bytes, workers.cores())
    if not ahead:
        ahead = 2 if 2 * piece_bytes <= _AHEAD_BYTES else 1

    with contextlib.ExitStack() as stack:
        loaded: Iterator[Rows] = map(chunks, itertools.count())
        if worker_count:
            _log.info("Input workers: %d", worker_count)
            loaded = stack.enter_context(workers.results(chunks, worker_count))
        thread = ThreadPoolExecutor(1, "jaxmem-input")
        stop = threading.Event()
        stack.callback(thread.shutdown, cancel_futures=True)
        stack.callback(stop.set)
        coming = collections.deque(
            thread.submit(_assemble, loaded, piece_rows, stop) for _ in range(ahead)
        )
        stack.callback(coming.clear)  # Shared memory cannot be freed once Python is exiting.

        def take() -> dict[str, np.ndarray]:
            arrays, skips = coming.popleft().result()
            coming.append(thread.submit(_assemble, loaded, piece_rows, stop))
            tally.add(piece_rows, skips)
            return arrays

        yield (take() for _ in itertools.count())


def choose_workers(piece_bytes: int, cores: int) -> int:
    """Returns how many processes are worth their start-up, or 0 where a thread does as well."""
    count = min(piece_bytes // _BYTES_PER_WORKER, cores - _CORES_FOR_TRAINING)
    return min(count, _MOST_WORKERS_CHOSEN) if count > 1 else 0


def _row_bytes(stream: Stream, positions: Sequence[int]) -> int:
    """Estimates one example's size, raw and preprocessed. A mistake in pp shows here, at once."""
    loaded = sum(array[0].nbytes for array in stream.load(positions[:1]).arrays.values())
    raw = [
        sum(len(value) for value in example.values() if isinstance(value, bytes))
        for example in stream.source.read([stream.record_at(p) for p in positions])
        if not isinstance(example, BadRecord)
    ]
    return max(1, loaded + statistics.median_low(raw or [0]))


@dataclasses.dataclass(frozen=True)
class _Chunks:
    """Loads this host's rows of all batches by numbered chunks, `per_piece` to each piece."""

    stream: Stream
    start_step: int
    pieces: Sequence[Sequence[int]]
    per_piece: int

    def __call__(self, number: int) -> Rows:
        pieces_before, chunk = divmod(number, self.per_piece)
        steps_before, piece = divmod(pieces_before, len(self.pieces))
        batch_start = (self.start_step + steps_before) * self.stream.batch_size
        rows = self.pieces[piece]
        begin = len(rows) * chunk // self.per_piece
        end = len(rows) * (chunk + 1) // self.per_piece
        return self.stream.load([batch_start + row for row in rows[begin:end]])


def _assemble(chunks: Iterator[Rows], size: int, stop: threading.Event) -> Rows:
    """Copies the next chunks into a piece of `size` rows. A chunk of that size is not copied."""
    piece = Rows({}, [])
    filled = 0
    while not stop.is_set():
        arrays, skips = next(chunks)
        if not arrays:
            raise UserError(
                "input.pp gives no arrays. It should decode the image, tokenize the caption, and "
                "name both in keep(...)."
            )
        length = len(next(iter(arrays.values())))
        if length == size:
            return Rows({key: np.asarray(array) for key, array in arrays.items()}, skips)
        if not filled:
            for key, array in arrays.items():
                piece.arrays[key] = np.empty((size, *array.shape[1:]), array.dtype)
        _copy_rows(arrays, piece.arrays, slice(filled, filled + length))
        piece.skips.extend(skips)
        filled += length
        if filled == size:
            return piece
    raise CancelledError


def _copy_rows(chunk: Mapping[str, np.ndarray], piece: dict[str, np.ndarray], rows: slice) -> None:
    for key, whole in piece.items():
        if key not in chunk or chunk[key].shape[1:] != whole.shape[1:]:
            raise batching.ragged(key)
        if chunk[key].dtype != whole.dtype:  # As if all the rows were stacked at once.
            common = np.result_type(whole.dtype, chunk[key].dtype)
            piece[key] = whole.astype(batching.narrow(common))
        piece[key][rows] = chunk[key]
