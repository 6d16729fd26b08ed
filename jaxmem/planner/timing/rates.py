"""The predicted seconds of a collective or a transfer, from its size alone."""

import math

from jaxmem.planner.cards import Card
from jaxmem.planner.compiled.traffic import SENT
from jaxmem.planner.timing import constants
from jaxmem.planner.timing.constants import FITTED, Fitted

_PERMUTE = "collective-permute"
_DIRECT = (_PERMUTE, "all-to-all")  # Each byte goes straight to its receiver.


def transfer_seconds(card: Card, size: float) -> float:
    """Returns the time to move bytes between the host's memory and one device."""
    return size / (card.host_bandwidth * constants.HOST_SHARE)


def collective_seconds(
    card: Card, kind: str, size: float, devices: int, hosts: int = 0, fitted: Fitted = FITTED
) -> float:
    """Returns the time of a collective, with its launch.

    Args:
        card: Each of the devices.
        kind: As XLA spells it, such as "all-reduce" or "collective-permute".
        size: The bytes of one device's operands.
        devices: How many take part. In a permute, that is all that send.
        hosts: How many hosts they are on. By default, as few as hold them.
        fitted: The model's constants.
    """
    hosts = hosts or math.ceil(devices / card.devices_per_host)
    sent = size * SENT[kind](devices)
    near_hops, far_hops = _hops(kind, devices, hosts)
    inside = _inside(card, kind, sent, devices / hosts, fitted)
    network_rate = card.network_bandwidth * constants.NETWORK_SHARE
    between = _to_network(kind, size, devices, hosts) / network_rate
    latency = _latency(card, sent, near_hops, fitted) + far_hops * constants.NETWORK_HOP_SECONDS
    return latency + max(inside, between)


def cores_taken(card: Card) -> float:
    """Returns the share of the cores that a collective takes from the kernels beside it."""
    if card.chip is None or not card.has_nvlink:
        return 0
    return min(1, constants.COLLECTIVE_CORES / card.chip.cores)


def _inside(card: Card, kind: str, sent: float, per_host: float, fitted: Fitted) -> float:
    """Returns the seconds that one device's bytes take over the links of its host."""
    if card.platform != "gpu":
        return sent / (card.link_bandwidth * constants.HOST_SHARE)
    sharers = max(2, per_host)
    if not card.has_nvlink:
        crowding = (sharers / 2) ** fitted.pcie.crowding
        return sent * crowding / (card.link_bandwidth * fitted.pcie.share)
    peers = 2 if kind == _PERMUTE else sharers
    share = fitted.nvlink.share * (1 - fitted.nvlink.few_devices / peers)
    seconds = sent / (card.link_bandwidth * share)
    if kind != _PERMUTE:
        return seconds
    return max(seconds, min(sent, constants.PERMUTE_SLOW_BYTES) / constants.PERMUTE_BYTES_A_SECOND)


def _latency(card: Card, sent: float, hops: float, fitted: Fitted) -> float:
    """Returns the seconds to start, to make the hops within hosts, and to fill the pipeline."""
    if card.chip is None:
        return constants.PLAIN_LAUNCH_SECONDS + hops * constants.PLAIN_HOP_SECONDS
    nvlink = fitted.nvlink
    filling = nvlink.fill_cycles * math.sqrt(sent / 2**20)
    return (nvlink.start_cycles + hops * nvlink.hop_cycles + filling) / card.chip.hertz


def _hops(kind: str, devices: int, hosts: int) -> tuple[float, float]:
    """Returns how many hops follow one another within hosts, and how many between them."""
    if kind in _DIRECT:
        return (0, 1) if hosts > 1 else (1, 0)
    if kind == "all-reduce":  # Up a tree of hosts and down again.
        return 2 * (devices / hosts - 1), 2 * math.log2(hosts)
    return devices - hosts, hosts - 1


def _to_network(kind: str, size: float, devices: int, hosts: int) -> float:
    """Returns the bytes that leave the host by one device's network port."""
    if hosts == 1:
        return 0
    if kind == _PERMUTE:
        return size
    if kind == "all-to-all":
        return size * (1 - 1 / hosts)
    # Several rings run at once, and each leaves the host by another device's port.
    per_host = devices / hosts
    return size * SENT[kind](devices) / per_host
