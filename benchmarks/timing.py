"""Interleaved timing, so that every contender meets the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping

import jax


def interleave(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Returns each run's seconds in each round, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: seconds[1:] for name, seconds in times.items()}


def report(times: Mapping[str, list[float]], baseline: str) -> None:
    """Prints each median, and the median and range of its round-by-round ratio to `baseline`."""
    width = max(map(len, times))
    for name, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds, times[baseline], strict=True)]
        print(
            f"{name:{width}}  {statistics.median(seconds) * 1e3:9.2f} ms  "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
