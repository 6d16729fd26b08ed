"""Many shards are read in lanes, so that a host needs only its own."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from source_files import tar, write

from jaxmem.data import open_source, order, parse_pp
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.loader.skipping import Skip, Tally
from jaxmem.data.loader.stream import Stream
from jaxmem.data.source import Source
from jaxmem.errors import UserError


class Shards(Source):
    """Each record is its number."""

    def __init__(self, sizes):
        self.blocks = order.Blocks(sizes)
        self.locality, self.record_at = self.blocks.locality, self.blocks.record_at
        self.events = []

    def __len__(self):
        return len(self.blocks)

    def __getitem__(self, index):
        self.events.append(("read", self.blocks.locate(index)[0]))
        return {"id": index}

    def expect(self, index):
        self.events.append(("expect", self.blocks.locate(index)[0]))


def load(source, rows, steps, batch_size, start=0, key="id"):
    keys = dict(seed=1, batch_size=batch_size, start_step=start, options={"workers": 0})
    with train_batches(source, parse_pp(""), pieces=[rows], **keys) as batches:
        return np.stack([batch[key] for batch in itertools.islice(batches, steps)])


@settings(max_examples=50)
@given(lanes=st.integers(1, 70), batch=st.integers(1, 9000), epoch=st.integers(1, 3000))
def test_lanes_permute_each_epoch(lanes, batch, epoch):
    spread = order.Lanes(order.Locality(lanes), batch, epoch)
    for first in 0, 7 * epoch:
        slots = range(first, first + epoch)
        assert sorted(map(spread.position, slots)) == list(slots)


def test_hosts_load_the_same_batches_from_little_more_than_their_share_of_the_shards():
    source = Shards([20, 31, 9, 20] * 32)
    whole = load(source, range(64), 40, 64)
    assert sorted(whole.ravel()) == list(range(len(source)))
    assert min(len({source.blocks.locate(i)[0] for i in batch}) for batch in whole) >= 8
    shares = [load(source, range(16 * host, 16 * host + 16), 40, 64) for host in range(4)]
    np.testing.assert_array_equal(np.hstack(shares), whole)
    np.testing.assert_array_equal(load(source, range(64), 1, 64, start=17)[0], whole[17])
    needed = [{source.blocks.locate(i)[0] for i in share.ravel()} for share in shares]
    assert sum(map(len, needed)) <= 128 + 3


@pytest.mark.parametrize("count", [40, 128])
def test_shards_are_asked_for_before_they_are_read(count):
    source = Shards([320] * count)
    stream, asked, late = Stream(source, parse_pp(""), 1, 64), set(), set()
    for step in range(len(source) // 64):
        stream.load(range(64 * step, 64 * step + 64))
    for event, shard in source.events:
        (asked if event == "expect" else late).update({shard} - asked)
    assert len(late) == 8  # Those that the run begins with.


def test_a_substitute_needs_no_shard_far_from_the_bad_record(tmp_path):
    def members(n):
        for key in range(40):
            yield from [(f"{key}.jpg", "x" * bool(key % 4)), (f"{key}.cls", str(n))]

    write(tmp_path, {f"{n:02}.tar": tar(members(n)) for n in range(64)})
    source = open_source(dict(path=tmp_path))
    stream = Stream(source, parse_pp(""), 1, 64)
    rows = stream.load(range(128, 192))  # The middle of each lane's first shard.
    assert rows.skips
    assert len(set(rows.arrays["label"])) == 8


def test_the_tally_of_a_huge_source_is_small_and_still_stops_the_run():
    tally = Tally(10**12, 0.05)
    tally.add(10_000, [Skip(3 * 10**12 + n, "x") for n in range(500)])
    with pytest.raises(UserError, match="are bad"):
        tally.add(10_000, [Skip(n, "x") for n in range(700)])
