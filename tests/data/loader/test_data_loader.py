import itertools
import threading
import tracemalloc

import numpy as np
import pytest

from jaxmem.data import pp
from jaxmem.data.loader import batches as loader
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.source import as_source
from jaxmem.errors import UserError


def numbered(count):
    image = np.array([[0, 1]], np.uint8)
    return [{"id": i, "image": image, "caption": "text", "raw": b"1"} for i in range(count)]


def take(source, steps, *, spec="flip_lr", seed=0, batch_size=8, start_step=0, rows=None):
    """Returns the first batches, joined."""
    with train_batches(
        as_source(source),
        pp.parse(spec),
        seed=seed,
        batch_size=batch_size,
        start_step=start_step,
        pieces=[rows or range(batch_size)],
        options={"workers": 0},
    ) as iterator:
        batches = list(itertools.islice(iterator, steps))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def test_batches_hold_the_numeric_entries():
    batch = take(numbered(13), 1)
    assert {key: (value.shape, value.dtype) for key, value in batch.items()} == {
        "id": ((8,), np.int32),
        "image": ((8, 1, 2), np.uint8),
    }


@pytest.mark.parametrize("count", [5, 13, 16])
def test_each_example_comes_once_an_epoch_in_a_new_order(count):
    epochs = take(numbered(count), count)["id"].reshape(8, count)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(count), (8, 1)))
    assert len(np.unique(epochs, axis=0)) >= 6


def test_no_example_is_lost_just_above_a_power_of_two():
    count = 2**16 + 1
    ids = take([{"id": i} for i in range(count)], 1, spec="", batch_size=count)["id"]
    np.testing.assert_array_equal(np.sort(ids), np.arange(count))
    assert abs(np.corrcoef(ids, np.arange(count))[0, 1]) < 0.05


def test_the_stream_depends_only_on_seed_and_position():
    source = numbered(13)
    whole = take(source, 6)
    resumed_share = take(source, 4, start_step=2, rows=range(5, 8))
    larger_batches = take(source, 2, batch_size=24)
    other_seed = take(source, 6, seed=1)
    for key, value in whole.items():
        by_step = value.reshape(6, 8, -1)
        np.testing.assert_array_equal(resumed_share[key].reshape(4, 3, -1), by_step[2:, 5:])
        np.testing.assert_array_equal(larger_batches[key], value)
        assert not np.array_equal(other_seed[key], value)


def test_one_example_is_augmented_anew_each_time():
    flipped = take(numbered(1), 25)["image"][:, 0, 0]
    assert 0.4 < flipped.mean() < 0.6


def test_closing_ends_the_thread():
    before = set(threading.enumerate())
    take(numbered(13), 1)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no examples"),
        ([{"image": np.zeros((n, n))} for n in (2, 3)], "resize it"),
        ([{"caption": "a"}], "no arrays"),
    ],
)
def test_bad_data_reaches_the_caller_as_a_user_error(source, message):
    with pytest.raises(UserError, match=message):
        take(source, 1, spec="")


def test_a_source_may_choose_the_order():
    class Backwards(list):
        def record_at(self, seed, position):
            return (seed - position) % len(self)

    assert take(Backwards(numbered(5)), 1, seed=3)["id"].tolist() == [3, 2, 1, 0, 4, 3, 2, 1]


def test_a_host_reads_only_its_rows():
    asked = set()

    class Watched(list):
        def __getitem__(self, index):
            asked.add(index)
            return super().__getitem__(index)

    ids = take(numbered(80), 10)["id"].reshape(10, 8)
    take(Watched(numbered(80)), 7, rows=range(2, 4))
    assert set(ids[:7, 2:4].flat) <= asked <= set(ids[:, 2:4].flat)


def test_the_size_of_chunks_does_not_change_a_batch(monkeypatch):
    source = [example | {"x": example["id"] or 0.5} for example in numbered(13)]
    whole = take(source, 4)
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 40)
    for key, value in take(source, 4).items():
        np.testing.assert_array_equal(value, whole[key], strict=True)


def test_shapes_must_agree_between_chunks(monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 1)
    with pytest.raises(UserError, match="resize it"):
        take([{"image": np.zeros((1, n))} for n in (1, 3)], 1)


def test_a_large_batch_is_held_three_times_at_most(monkeypatch):
    """The batch in use, the one being handed over and the one being filled."""
    source, size = [{"image": np.zeros(2**16, np.uint8)}] * 10, 32_768
    monkeypatch.setattr(loader, "_AHEAD_BYTES", 2**20)
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 2**18)
    arguments = dict(seed=0, batch_size=size, start_step=0, pieces=[range(size // 256)])
    tracemalloc.start()
    try:
        source = as_source(source)
        with train_batches(source, pp.parse(""), options={"workers": 0}, **arguments) as batches:
            for batch in itertools.islice(batches, 5):
                nbytes = batch["image"].nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * nbytes


@pytest.mark.parametrize(
    ("batch_bytes", "cores", "workers"),
    [(128 * 1000, 64, 0), (256 * 170_000, 2, 0), (256 * 170_000, 8, 6), (2**32, 240, 32)],
)
def test_only_large_batches_on_many_cores_get_workers(batch_bytes, cores, workers):
    assert loader.choose_workers(batch_bytes, cores) == workers
