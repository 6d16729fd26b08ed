"""The ring's way over hosts: in plain Python, on devices, and across real processes."""

import collections
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from loss_reference import dense, embeddings
from processes import environment
from support import make_mesh, only_in_full, relative_error

from jaxmem.losses import softmax_loss
from jaxmem.losses._route import route
from jaxmem.runtime import compiling
from jaxmem.trainer import AXIS


@settings(max_examples=200)
@given(st.integers(1, 9), st.integers(1, 8), st.integers(0, 1), st.booleans(), st.randoms())
def test_each_block_meets_all_images_once_and_comes_home(count, size, more, with_partners, rng):
    devices = rng.sample(range(count * size + more), count * size + more)
    hosts = [devices[i : i + size] for i in range(0, len(devices), size)]
    host_of = {device: i for i, host in enumerate(hosts) for device in host}
    way = route(hosts, with_partners)
    partner = dict(way.partners)
    hops = [dict(way.within)] * (way.stops - 1) + [dict(way.onward)]
    for home in devices:
        at, met, crossings = home, collections.Counter(), 0
        for hop in hops * way.hosts:
            met.update([at, partner[at]] if partner else [at])
            crossings += host_of[at] != host_of[hop[at]]
            at = hop[at]
        assert (at, met) == (home, collections.Counter(devices))
        assert crossings <= len(hosts)
    assert sorted(receiver for _, receiver in way.onward) == sorted(devices)
    if not more and size > 1:
        assert all(host_of[sender] == host_of[receiver] for sender, receiver in way.within)


@pytest.mark.parametrize(
    ("hosts", "tile"), [((0, 1, 1, 0, 1, 0, 0, 1), 8), only_in_full((2, 0, 0, 1, 2, 1), 2)]
)
def test_the_loss_on_hosts_in_any_order(hosts, tile):
    x, y = embeddings(5 * len(hosts), 8)

    def local(x, y):
        return softmax_loss(x, y, 7.0, axis_name=AXIS, tile=tile)

    mapped = jax.shard_map(local, mesh=make_mesh(len(hosts)), in_specs=P(AXIS), out_specs=P())
    with compiling.tracing_for(compiling.Chip("cpu", hosts=hosts)):
        compiled = jax.jit(jax.value_and_grad(mapped, (0, 1))).lower(x, y).compile()
    loss, gradients = compiled(x, y)
    expected_loss, expected, _ = dense("softmax", x, y, 7.0, 0.0)
    for actual, wanted in zip((loss, *gradients), (expected_loss, *expected), strict=False):
        assert relative_error(actual, wanted) < 1e-4
    assert crossing_shares(compiled.as_text(), hosts) == {0, 1}


def crossing_shares(program, hosts):
    """Returns, of each of a program's permutes, the share of its pairs that cross between hosts."""
    shares = set()
    for pairs in re.findall(r"source_target_pairs=\{(.*?\})\}", program):
        ends = np.take(hosts, np.array(re.findall(r"\d+", pairs), int)).reshape(-1, 2)
        shares.add(np.mean(ends[:, 0] != ends[:, 1]))
    return shares


def one_of_three_hosts(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 3, rank, coordinator_bind_address=address)
    x, y = embeddings(12 * 5, 8)
    expected_loss, (_, expected, *_), _ = dense("softmax", x, y, 7.0, 0.0)
    shuffled = jax.sharding.Mesh(np.random.default_rng(0).permutation(jax.devices()), (AXIS,))
    for mesh, options in (make_mesh(12), dict(tile=2)), (shuffled, dict(mesh=shuffled)):
        rows = jax.sharding.NamedSharding(mesh, P(AXIS))
        sharded = [jax.make_array_from_callback(z.shape, rows, z.__getitem__) for z in (x, y)]
        step = jax.value_and_grad(lambda x, y, o=options: softmax_loss(x, y, 7.0, **o), 1)
        compiled = jax.jit(step).lower(*sharded).compile()
        loss, dy = compiled(*sharded)
        assert relative_error(loss, expected_loss) < 1e-4
        for shard in dy.addressable_shards:
            assert relative_error(shard.data, expected[shard.index]) < 1e-4
        hosts = [device.process_index for device in mesh.devices]
        assert crossing_shares(compiled.as_text(), hosts) == {0, 1}


@pytest.mark.full
def test_across_real_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    commands = [[sys.executable, __file__, str(port), str(rank)] for rank in range(3)]
    processes = [subprocess.Popen(command, env=environment()) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    one_of_three_hosts(*map(int, sys.argv[1:]))
