"""How much of its machine's memory this process may count on."""

import os
import socket
import zlib
from pathlib import Path
from typing import NamedTuple

import psutil

from jaxmem.runtime import hosts

_ROOT = Path("/")
_sharers = {"machine": 1, "cgroup": 1}
"""How many of the job's processes share each, this one included."""


class _Limit(NamedTuple):
    """The bytes that a cgroup allows, and a number that tells it from the machine's others."""

    size: int
    cgroup: int


def host_memory() -> int:
    """Returns this process's part of the machine's memory, or of its cgroup's if that is less."""
    of_machine = psutil.virtual_memory().total // _sharers["machine"]
    return min(of_machine, _tightest_limit().size // _sharers["cgroup"])


def count_sharers() -> None:
    """Has `host_memory` allow for the job's other processes here. All call it together."""
    boot_id = _text(_ROOT / "proc/sys/kernel/random/boot_id")  # Containers share it.
    machine = zlib.crc32((boot_id or socket.gethostname()).encode())
    cgroup = _tightest_limit().cgroup % 2**32
    places = hosts.everyone(machine, cgroup)
    _sharers["machine"] = [other for other, _ in places].count(machine)
    _sharers["cgroup"] = places.count([machine, cgroup])


def _tightest_limit() -> _Limit:
    """Looks at this process's cgroup and all above it: Slurm limits the job, and not the task."""
    limits = [_Limit(2**63, cgroup=0)]
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:  # A container may see its own cgroup as the topmost.
            folder = _ROOT / mount / group
            size = _text(folder / name)
            if size.isdecimal():
                limits.append(_Limit(int(size), os.stat(folder).st_ino))
    return min(limits)


def _text(path: Path) -> str:
    """Returns a file's content, or nothing where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
