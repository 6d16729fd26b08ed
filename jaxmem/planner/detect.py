"""Finds the card of a device that is present: by its kind, or else by timing it."""

import contextlib
import dataclasses
import functools
import json
import math
import platform
import time
from collections.abc import Callable

import jax
import numpy as np
import psutil

from jaxmem.planner import cards
from jaxmem.runtime import compiling, devices

_SIMILAR_GPU = "l40s"
"""Lends its links to an unknown accelerator: PCIe, and a modest network."""


def card_of(device: jax.Device, count: int) -> cards.Card:
    """Returns the card of one of `count` such devices. CPU devices share their host's rates."""
    for name in cards.SHIPPED:
        card = cards.load(name)
        if card.kind == device.device_kind:
            return _with_this_hosts_size(card)
    return _timed_card(device, count)


def _with_this_hosts_size(card: cards.Card) -> cards.Card:
    """A process with one device may share its host, so only several tell the host's size."""
    if jax.process_count() > 1 and jax.local_device_count() > 1:
        return dataclasses.replace(card, devices_per_host=jax.local_device_count())
    return card


def _timed_card(device: jax.Device, count: int) -> cards.Card:
    local = jax.local_devices(backend=device.platform)
    per_host = min(count, len(local))
    on_cpu = device.platform == "cpu"
    sharers = per_host if on_cpu else 1
    rates = {name: rate / sharers for name, rate in _rates(local[0]).items()}
    bandwidth = rates.pop("copy")
    memory = psutil.virtual_memory().total // sharers if on_cpu else _whole_memory(local[0])
    similar = cards.load(_SIMILAR_GPU)
    return cards.Card(
        name=device.device_kind,
        kind=device.device_kind,
        platform=device.platform,
        memory_bytes=memory,
        flops=rates,
        bandwidth=bandwidth,
        link_bandwidth=bandwidth / 2 if on_cpu else similar.link_bandwidth,
        network_bandwidth=similar.network_bandwidth,
        host_bandwidth=bandwidth / 2 if on_cpu else similar.host_bandwidth,
        devices_per_host=per_host,
    )


def _whole_memory(device: jax.Device) -> int:
    """Returns an accelerator's memory. A pool of fixed size reports only JAX's share of it."""
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    return limit if devices.pool_grows() else int(limit / devices.mem_fraction())


@functools.cache
def _rates(device: jax.Device) -> dict[str, float]:
    """Returns FLOP/s by dtype, and the bytes a second of a `copy`. A machine is timed only once."""
    name = f"{platform.node()}, {device.device_kind}, jax {jax.__version__}.json"
    path = devices.cache_folder() / "cards" / name.replace("/", " ")
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # Else it is timed anew.
        stored = json.loads(path.read_text())
        rates = {key: float(stored[key]) for key in (*cards.DTYPES, "copy")}
        if all(0 < rate < math.inf for rate in rates.values()):
            return rates
    on_cpu = device.platform == "cpu"
    side = 512 if on_cpu else 4096
    rates = {
        dtype: 2 * side**3 / _seconds(lambda x: x @ x, np.eye(side, dtype=dtype), device)
        for dtype in cards.DTYPES
    }
    copied = np.ones(2**24 if on_cpu else 2**26, np.float32)
    rates["copy"] = 2 * copied.nbytes / _seconds(lambda x: -x, copied, device)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rates))
    return rates


def _seconds(
    function: Callable[[jax.Array], jax.Array], start: np.ndarray, device: jax.Device
) -> float:
    """Returns the least of a few runs. Each overwrites its input, so no allocation is timed."""
    run = jax.jit(function, donate_argnums=0, compiler_options=compiling.ALONE)
    x = jax.device_put(start, device)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        x = run(x).block_until_ready()
        times.append(time.perf_counter() - began)
    return min(times)
