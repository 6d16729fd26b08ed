"""Who sends to whom in the ring. Devices are named by their places along the axis.

A block goes round its host, and then all of the host's devices hand theirs to the next host at
once. So few hops use the network, and those use all of a host's ports.

Two neighbours may also be partners, who each hold the images of both. A block then meets only one
of each two, which halves the hops. There are two lanes, with one of each two partners in each.
"""

from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
Hop = list[tuple[int, int]]
"""Each sender with its receiver."""
Hosts = list[list[int]]
"""The devices of each host."""


class Route(NamedTuple):
    """A way round all devices and home again.

    Attributes:
        hosts: How many rounds it has. Each ends with a hop `onward`.
        stops: How many devices a block meets in each round.
        within: The other hops of a round.
        onward: The hop to the next host.
        partners: The hop by which partners swap, or nothing if there are none.
    """

    hosts: int
    stops: int
    within: Hop
    onward: Hop
    partners: Hop


def route(hosts: Hosts, with_partners: bool) -> Route:
    """Returns the route over these devices. They get partners only if all can have one."""
    devices = _joined(hosts)
    is_grid = len({len(host) for host in hosts}) == 1
    if not is_grid or len(hosts[0]) == 1:
        hosts = [devices]
    lanes, partners = [hosts], []
    if with_partners and len(hosts[0]) % 2 == 0:
        lanes = [[host[first::2] for host in hosts] for first in (0, 1)]
        partners = _joined([around(devices[i : i + 2]) for i in range(0, len(devices), 2)])
    within = _joined([around(host) for host in _joined(lanes)])
    onward = _joined([_to_next_host(lane) for lane in lanes])
    return Route(len(hosts), len(lanes[0][0]), within, onward, partners)


def around(devices: list[int]) -> Hop:
    """Returns the hop from each of these devices to the next."""
    return list(zip(devices, [*devices[1:], devices[0]], strict=True))


def _to_next_host(hosts: Hosts) -> Hop:
    """Each device sends to the one in its own position, which clusters wire to the same switch.

    A round ends one position short of its start. So the hop from the last host to the first,
    which every block takes once, makes up one position for each host.
    """
    first = hosts[0]
    turn = len(hosts) % len(first)
    receivers = [*hosts[1:], first[turn:] + first[:turn]]
    return list(zip(_joined(hosts), _joined(receivers), strict=True))


def _joined(lists: list[list[_T]]) -> list[_T]:
    return [x for each in lists for x in each]
