"""One pass over a source in its own order, which finds the records that cannot be used."""

import collections
import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL import Image

from jaxmem.data.loader.batching import describe
from jaxmem.data.loader.skipping import NAMED_IN_FULL
from jaxmem.data.loader.workers import cores
from jaxmem.data.pixels import images
from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Example, Source, attempt
from jaxmem.errors import UserError

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_READ_AT_ONCE = 16
_MAX_THREADS = 4
"""Each may hold an image at the pixel limit."""

_usable: weakref.WeakKeyDictionary[Source, np.ndarray] = weakref.WeakKeyDictionary()


def scan(
    source: Source,
    indices: range,
    look: Callable[[Example, Image.Image | None], _T],
    quiet: bool = False,
) -> Iterator[tuple[int, _T | BadRecord]]:
    """Yields each index with its fault, or with what `look` makes of it and its decoded image.

    Threads decode, and only a few records are held at a time. If `quiet`, the range of a deep image
    is guessed without a warning.
    """

    def examine(raw: Example) -> _T:
        data = raw.get("image")
        image = images.decode_to_pillow(data, quiet=quiet) if isinstance(data, bytes) else None
        return look(raw, image)

    def examine_all(indices: range) -> list[tuple[int, _T | BadRecord]]:
        return [
            (index, raw if isinstance(raw, BadRecord) else attempt(examine, raw))
            for index, raw in zip(indices, source.read(list(indices)), strict=True)
        ]

    threads = min(cores(), _MAX_THREADS)
    pending: collections.deque[Future[list[tuple[int, _T | BadRecord]]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(indices), _READ_AT_ONCE):
            pending.append(pool.submit(examine_all, indices[start : start + _READ_AT_ONCE]))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def usable_records(source: Source, pipeline: Pipeline | None = None) -> np.ndarray:
    """Returns the indices of the records that can be read and whose "image" decodes.

    With a `pipeline`, that must take them too. The others are named and counted, once for each
    source. Every host must call this: each examines a share.
    """
    if pipeline:
        return _screen(source, lambda example, _: pipeline.host(example, np.random.default_rng(0)))
    with contextlib.suppress(KeyError, TypeError):  # A source may not be hashable.
        return _usable[source]
    usable = _screen(source, lambda example, image: None)
    with contextlib.suppress(TypeError):
        _usable[source] = usable
    return usable


def _screen(source: Source, look: Callable[[Example, Image.Image | None], object]) -> np.ndarray:
    import jax
    from jax.experimental import multihost_utils

    bad = np.zeros(len(source), bool)
    faults = 0
    share = range(jax.process_index(), len(source), jax.process_count())
    for index, fault in scan(source, share, look, quiet=True):
        if isinstance(fault, BadRecord):
            bad[index] = True
            faults += 1
            if faults <= NAMED_IN_FULL:
                _log.warning("Evaluation leaves out %s.", describe(source, index, fault))
    if jax.process_count() > 1:
        bad |= np.asarray(multihost_utils.process_allgather(bad)).any(0)
    if bad.all():
        raise UserError(
            f"None of the {len(bad):,} records for evaluation can be used. Check the evaluator's "
            "data; `python -m jaxmem.preview PATH` lists the faults."
        )
    if bad.any():
        _log.warning("Evaluation leaves out %d bad records of %d.", bad.sum(), len(bad))
    return np.flatnonzero(~bad)
