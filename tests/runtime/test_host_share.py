"""The host's memory, as cgroups and the job's other processes leave it."""

import types

import psutil
import pytest

from jaxmem.runtime import host_share, hosts

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that lays out the cgroups of a machine with 64 GiB."""
    monkeypatch.setattr(host_share, "_ROOT", tmp_path)
    monkeypatch.setattr(host_share, "_sharers", {"machine": 1, "cgroup": 1})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=64 * GIB))

    def lay_out(membership, limits):
        files = {f"sys/fs/cgroup/{name}": size for name, size in limits.items()}
        for name, text in (files | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


@pytest.mark.parametrize(
    ("membership", "limits", "gib"),
    [
        ("0::/", {}, 64),
        ("0::/", {"memory.max": 8 * GIB}, 8),
        ("0::/job/step/task", {"job/memory.max": 8 * GIB, "job/step/task/memory.max": "max"}, 8),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/step/memory.max": 4 * GIB}, 4),
        ("3:cpu:/x\n2:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 8 * GIB}, 8),
        ("2:memory:/docker/abc", {"memory/memory.limit_in_bytes": 8 * GIB}, 8),
        ("2:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, 64),
    ],
)
def test_the_tightest_cgroup_counts(machine, membership, limits, gib):
    machine(membership, limits)
    assert host_share.host_memory() == gib * GIB


@pytest.mark.parametrize(
    ("other_machine", "other_cgroup", "gib"),
    [(0, 0, 20), (0, 1, 32), (1, 0, 40)],
    ids=["one job's cgroup", "a container each", "a machine each"],
)
def test_two_processes_halve_what_they_share(
    machine, other_machine, other_cgroup, gib, monkeypatch
):
    def everyone(own_machine, own_cgroup):
        return [[own_machine, own_cgroup], [own_machine + other_machine, own_cgroup + other_cgroup]]

    machine("0::/job", {"job/memory.max": 40 * GIB})
    monkeypatch.setattr(hosts, "everyone", everyone)
    host_share.count_sharers()
    assert host_share.host_memory() == gib * GIB
