"""The predicted seconds of one kernel, one collective or one transfer on a card."""

import math
from typing import NamedTuple

from jaxmem.planner.cards import Card
from jaxmem.planner.compiled.traffic import SENT


class Shares(NamedTuple):
    """The shares of a card's peaks that programs reach. `docs/benchmarks.md` says why."""

    matmul: float
    memory: float
    network: float


FITTED = Shares(matmul=1.0, memory=0.71, network=0.5)
RANGE = {"gpu": (0.9, 2.75), "cpu": (0.5, 4.0)}
"""The least and the most that a step may take, as multiples of its prediction.

A GPU's holds every published run that the fit did not see. No published run bears on a CPU's.
"""

# Whole runs say little about these, so they are not fitted, but round figures of the usual size.
LINK_SHARE = 0.75  # Of the links between the devices of a host, and of those to its memory.
LAUNCH_SECONDS = 4e-6
LINK_HOP_SECONDS = 1e-6
NETWORK_HOP_SECONDS = 5e-6


def kernel_seconds(
    card: Card, moved: float, flops: float = 0, dtype: str = "float32", shares: Shares = FITTED
) -> float:
    """Returns the time of a kernel that reads and writes `moved` bytes, with its launch.

    Arithmetic and traffic add up. So a matmul nears the peak only as it does more with each byte,
    and is further from it on a card that has more FLOP/s for its bandwidth.
    """
    arithmetic = flops / (card.flops[dtype] * shares.matmul)
    return LAUNCH_SECONDS + arithmetic + moved / (card.bandwidth * shares.memory)


def transfer_seconds(card: Card, size: float) -> float:
    """Returns the time to move bytes between the host's memory and one device."""
    return size / (card.host_bandwidth * LINK_SHARE)


def collective_seconds(
    card: Card, kind: str, size: float, devices: int, hosts: int = 0, shares: Shares = FITTED
) -> float:
    """Returns the time of a collective, with its launch.

    Args:
        card: Each of the devices.
        kind: As XLA spells it, such as "all-reduce" or "collective-permute".
        size: The bytes of one device's operands.
        devices: How many take part.
        hosts: How many hosts they are on. By default, as few as hold them.
        shares: Of the card's peaks.
    """
    hosts = hosts or math.ceil(devices / card.devices_per_host)
    sent = size * SENT[kind](devices)
    inside = sent / (card.link_bandwidth * LINK_SHARE)
    between = _to_network(kind, size, devices, hosts) / (card.network_bandwidth * shares.network)
    return LAUNCH_SECONDS + _latency(kind, devices, hosts) + max(inside, between)


def _to_network(kind: str, size: float, devices: int, hosts: int) -> float:
    """Returns the bytes that leave the host by one device's network port."""
    if hosts == 1:
        return 0
    if kind == "collective-permute":
        return size
    if kind == "all-to-all":
        return size * (1 - 1 / hosts)
    # Several rings run at once, and each leaves the host by another device's port.
    per_host = devices / hosts
    return size * SENT[kind](devices) / per_host


def _latency(kind: str, devices: int, hosts: int) -> float:
    """Returns the seconds of the hops that follow one another."""
    if kind in ("collective-permute", "all-to-all"):
        return NETWORK_HOP_SECONDS if hosts > 1 else LINK_HOP_SECONDS
    if kind == "all-reduce":  # Up a tree of hosts and down again.
        per_host = devices / hosts
        return 2 * ((per_host - 1) * LINK_HOP_SECONDS + math.log2(hosts) * NETWORK_HOP_SECONDS)
    return (devices - hosts) * LINK_HOP_SECONDS + (hosts - 1) * NETWORK_HOP_SECONDS
