import itertools
import threading

import numpy as np
import pytest

from jaxmem.data import pp
from jaxmem.data.loader import train_batches
from jaxmem.errors import UserError


def numbered(count):
    image = np.array([[0, 1]], np.uint8)
    return [{"id": i, "image": image, "caption": "text", "raw": b"1"} for i in range(count)]


def take(source, steps, *, spec="flip_lr", seed=0, batch_size=8, start_step=0, rows=None):
    """Returns the first batches, joined."""
    with train_batches(
        source,
        pp.parse(spec),
        seed=seed,
        batch_size=batch_size,
        start_step=start_step,
        rows=rows or range(batch_size),
        options={},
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
    [([], "no examples"), ([{"image": np.zeros((n, n))} for n in (2, 3)], "resize it")],
)
def test_bad_data_reaches_the_caller_as_a_user_error(source, message):
    with pytest.raises(UserError, match=message):
        take(source, 1)
