"""grain worker processes that compute `function(0)`, `function(1)`, ... in turn."""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jaxmem.data.pixels import images
from jaxmem.errors import RunFailed, UserError
from jaxmem.runtime.plugins import OWN, SHIPPED, add_package

_T = TypeVar("_T")

_RESULTS_AHEAD = 2


def cores() -> int:
    """Returns the number of cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(count, quota // period))
    return count


@contextlib.contextmanager
def results(function: Callable[[int], _T], workers: int) -> Iterator[Iterator[_T]]:
    """Gives `function(0)`, `function(1)`, ... in order. Arrays arrive through shared memory."""
    import grain  # It takes seconds, which a run without workers need not wait for.

    job = _Job(_pickled(function))
    serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    alone = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=_RESULTS_AHEAD)
    # One iterator for each worker, so that they can all be closed at once.
    iterators = [
        iter(
            grain.MapDataset.range(first - workers, sys.maxsize // 2, workers)
            .map(job)
            .to_iter_dataset(serial)
            .mp_prefetch(alone, worker_init_fn=_prepare_worker)
        )
        for first in range(workers)
    ]
    try:
        with _clean_start(), ThreadPoolExecutor(workers) as pool:
            list(pool.map(_take, iterators))  # Waits until all workers have started.
        with contextlib.closing(_take(x) for x in itertools.cycle(iterators)) as in_order:
            yield in_order
    finally:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda iterator: iterator.close(), iterators))


class _Job:
    """A function that is pickled once for all workers. It returns our errors as values.

    A worker's first number is negative, and its empty result says that the worker has started.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._packages = {
            name: list(module.__path__)
            for name, module in sys.modules.copy().items()
            if name.startswith(OWN) and hasattr(module, "__path__")  # Only a package has one.
        }

    @functools.cached_property
    def _function(self) -> Callable[[int], Any]:
        for name, path in self._packages.items():  # An op may import a sibling file as it runs.
            add_package(name, path)
        return pickle.loads(self._pickled)

    def __call__(self, number: int) -> Any:
        try:
            return self._function(number) if number >= 0 else ()
        except UserError as error:
            return UserError(str(error))
        except RunFailed as error:
            return RunFailed(str(error))


def _take(iterator: Iterator[_T]) -> _T:
    """Returns a worker's next result, or raises the error that it sent instead."""
    try:
        result = next(iterator)
    except RuntimeError as error:
        if "terminated unexpectedly" not in str(error):
            raise
        raise UserError(
            "An input worker died, most often for lack of memory or of room in /dev/shm (Docker's "
            f"--shm-size). Lower input.workers; 0 needs no processes. grain says: {error}"
        ) from None
    if isinstance(result, UserError | RunFailed):
        raise result
    return result


def _pickled(function: Callable[[int], Any]) -> bytes:
    """Pickles the code of config and trainer files by value, as a worker cannot import them."""
    import cloudpickle

    for name, module in list(sys.modules.items()):
        if name.startswith((OWN, SHIPPED)):
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"Cannot send the data and the pp ops to worker processes: {error}. Open files and "
            "make locks inside the op's function, or set input.workers=0."
        ) from None


@contextlib.contextmanager
def _clean_start() -> Iterator[None]:
    """Processes started meanwhile run `worker_start` where they would rerun the script."""
    main = sys.modules["__main__"]
    stand_in = types.ModuleType("__main__")
    stand_in.__spec__ = importlib.util.find_spec("jaxmem.runtime.worker_start")
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _prepare_worker(index: int, count: int) -> None:
    images.silence_pillow()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A killed trainer cannot close its workers, which would wait for it for ever."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
