"""From the loader to the devices."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import multiprocessing
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmem.config.values import plain
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.loader.skipping import Tally
from jaxmem.data.loader.stream import Stream
from jaxmem.data.loader.workers import cores
from jaxmem.data.source import Source
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop import captions
from jaxmem.loop.input_advice import advice
from jaxmem.step.builder import Step
from jaxmem.step.state import Metrics
from jaxmem.trainer import Batch

_log = logging.getLogger(__name__)

_BOTTLENECK_SHARE = 0.25
_BOTTLENECK_SECONDS = 10.0
"""Input is the bottleneck once the loop has waited this long, and this share of its time."""
_LOADED_BEFORE_COMPILING = 8192
"""More rows than this wait for the compile, which tells sooner whether they fit at all."""


@dataclasses.dataclass(frozen=True)
class _Repeatable:
    """Makes an iterable of a function that gives an iterator."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


class Inputs:
    """The batches from step `start` on. At most `prefetch_to_device` wait on the devices.

    Attributes:
        seconds_waited: For the loader, so far.
    """

    def __init__(self, step: Step, source: Source, start: int, stack: contextlib.ExitStack) -> None:
        config = step.config
        self._step = step
        self._source = source
        self._tally = Tally(len(source), config.input.max_skipped)
        self._loader = stack.enter_context(contextlib.ExitStack())
        self._pieces = step.batches.pieces
        self._stream = Stream(source, step.pipeline, config.seed, config.input.batch_size)
        self._index = start

        # Bad data shows now, before the compile: first in one example, then in a whole piece.
        row = self._pieces.own[0] * step.differentiator.size
        example = self._stream.load([start * config.input.batch_size + row])
        self._check_shapes(self._extended(example.arrays, start, [row]))
        self._loaded = self._load(start)
        if self._pieces.size <= _LOADED_BEFORE_COMPILING:
            # `iter` lets go of the batch once it is used.
            self._loaded = itertools.chain(iter([next(self._loaded)]), self._loaded)

        self._in_flight: collections.deque[Metrics] = collections.deque()
        self.seconds_waited = 0.0
        self._began: float | None = None
        self._warned = False

    def _load(self, start: int) -> Iterator[Batch]:
        """Yields this host's pieces of the batches from step `start` on."""
        step = self._step
        config = step.config
        holds_whole_batch = step.batches.in_pieces and not step.batches.rereads
        loaded = self._loader.enter_context(
            train_batches(
                self._source,
                step.pipeline,
                seed=config.seed,
                batch_size=config.input.batch_size,
                start_step=start,
                pieces=self._pieces,
                options=plain(config.input),
                tally=self._tally,
                ahead=self._pieces.passes if holds_whole_batch else 0,
            )
        )
        yield from map(self._complete, itertools.count(start * len(self._pieces)), loaded)

    def _complete(self, number: int, batch: Batch) -> Batch:
        """Returns the run's piece of this `number` as the step takes it, or refuses it."""
        index, piece = divmod(number, len(self._pieces))
        batch = self._extended(batch, index, self._pieces[piece])
        self._check_shapes(batch)
        if self._step.trainer.check_batch:
            self._step.trainer.check_batch(batch)
        return {name: batch[name] for name in self._step.batches.whole}

    def _extended(self, batch: Batch, index: int, rows: list[int]) -> Batch:
        extend = self._step.trainer.extend_batch
        if not extend:
            return batch
        return batch | extend(self._step.config.seed, index, np.array(rows))

    def _check_shapes(self, batch: Batch) -> None:
        for name, wanted in self._step.batches.whole.items():
            if name not in batch:
                raise UserError(
                    f"input.pp gives {', '.join(batch) or 'no arrays'}, "
                    f"but the trainer needs {name!r}."
                )
            got = batch[name]
            if got.shape[1:] != wanted.shape[1:] or got.dtype != wanted.dtype:
                raise UserError(
                    f"input.pp gives {name!r} as {got.dtype}{list(got.shape[1:])}, but the model "
                    f"takes {wanted.dtype}{list(wanted.shape[1:])}. Make input.pp and model agree."
                )

    def report_cut_captions(self) -> None:
        """Logs what share is cut, among examples that this host is about to load anyway."""
        size = self._step.config.input.batch_size
        rows = self._pieces[0]
        positions = (index * size + row for index in itertools.count(self._index) for row in rows)
        count = min(captions.SAMPLE, len(self._source))
        captions.report_cuts(self._stream, list(itertools.islice(positions, count)))

    def next(self) -> Any:
        """Returns the next batch, on its way to the devices.

        JAX would let the host run many steps ahead, each holding a batch. So this first waits for
        an older step to end. With any prefetch the newest step is still running meanwhile, and no
        value is read back.
        """
        if self._began is None:
            self._began = time.perf_counter()
        pieces: Iterable[Batch]
        if self._step.batches.rereads:
            pieces = self._reread(self._index)
        else:
            pieces = [self._piece() for _ in range(self._pieces.passes)]
        self._index += 1
        while len(self._in_flight) > self._step.config.prefetch_to_device:
            jax.block_until_ready(self._in_flight.popleft())
        return self._step.batches.send(pieces)

    def _piece(self) -> Batch:
        began = time.perf_counter()
        rows = next(self._loaded)
        self.seconds_waited += time.perf_counter() - began
        return rows

    def _reread(self, index: int) -> Iterable[Batch]:
        """Gives a batch that is loaded anew for each pass, and checked to be the same."""
        readings = itertools.count()
        checksums: dict[int, list[int]] = {}

        def read_once() -> Iterator[Batch]:
            reading = next(readings)
            self._tally.repeating = reading > 0
            if reading and reading % self._pieces.reads == 0:  # A float16 step is being repeated.
                self._loader.close()
                self._loaded = self._load(index)
            for piece in range(self._pieces.passes):
                rows = self._piece()
                sums = [zlib.crc32(np.ascontiguousarray(x).data) for x in rows.values()]
                if checksums.setdefault(piece, sums) != sums:
                    raise RunFailed(
                        f"Reading the batch of step {index + 1} again gave other examples. The "
                        "data has changed, or an op of input.pp is random without its `rng`. "
                        "Mend that, or raise memory.hold_inputs_mib to read each batch once."
                    )
                yield rows

        return _Repeatable(read_once)

    def report(self) -> dict[str, float]:
        """Returns this host's totals since the start, and warns once if input holds it back."""
        elapsed = 0.0 if self._began is None else time.perf_counter() - self._began
        limit = max(_BOTTLENECK_SECONDS, _BOTTLENECK_SHARE * elapsed)
        if self.seconds_waited > limit and not self._warned:
            self._warned = True
            _log.warning(
                "Input is the bottleneck: training waited for it %.0f of %.0f seconds (%.0f%%). %s",
                self.seconds_waited,
                elapsed,
                100 * self.seconds_waited / elapsed,
                self._advice(),
            )
        return {"input/seconds_waited": self.seconds_waited, "input/skipped": self._tally.skipped}

    def _advice(self) -> str:
        config = self._step.config
        image = self._step.batches.whole.get("image")
        first = (self._index - 1) * config.input.batch_size
        sample = [self._stream.record_at(first + row) for row in self._pieces[0][:5]]
        sides = image.shape[1:3] if image is not None and image.ndim == 4 else ()
        patches = self._step.pipeline.patches("image")
        if patches:  # They hold as many pixels as a square of this side.
            budget, patch_size = patches
            sides = (round(patch_size * budget**0.5),) * 2
        workers = config.input.workers
        if workers < 0:
            workers = len(multiprocessing.active_children())
        return advice(self._source, sample, sides, workers, cores())

    def used_by(self, metrics: Metrics) -> None:
        """Notes the metrics of the step that took the last batch."""
        self._in_flight.append(metrics)
