import numpy as np
import pytest

from jaxmem.config.durations import Timescale
from jaxmem.errors import UserError
from jaxmem.step import schedules

SCALE = Timescale(batch_size=8, examples_per_epoch=40, total_steps=100)
STEP = np.arange(100)
WARMUP = np.minimum(1, STEP / 10)
PROGRESS = np.clip((STEP - 10) / 90, 0, 1)


def values(**options):
    schedules.check(options, "schedule")
    return [*map(schedules.make(options, SCALE), range(100))]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        (dict(decay_type=None, steps=None, mults=None, mult=None, warmup_epochs=None), 1),
        (dict(decay_type="cosine"), (1 + np.cos(np.pi * PROGRESS)) / 2),
        (dict(decay_type="linear"), 1 - PROGRESS),
        (dict(decay_type="linear", linear_end=0.1), 1 - 0.9 * PROGRESS),
        (dict(decay_type="polynomial", power=2, end=0.1), 0.1 + 0.9 * (1 - PROGRESS) ** 2),
        (dict(decay_type="rsqrt"), (1 + 90 * PROGRESS / 10_000) ** -0.5),
        (dict(decay_type="rsqrt", timescale=5), (1 + 90 * PROGRESS / 5) ** -0.5),
        (dict(decay_type="rsqrt", timescale_epochs=1), (1 + 90 * PROGRESS / 5) ** -0.5),
        (dict(steps=[30, 60], mults=[0.1, 0.01]), np.repeat([1, 0.1, 0.01], [30, 30, 40])),
        (dict(cooldown_percent=0.2), np.minimum(1, (100 - STEP) / 20)),
        (dict(mult=3, scale_with_batchsize=True), 3 * 8 / 256),
    ],
)
def test_schedules_follow_big_visions_formulas(options, expected):
    np.testing.assert_allclose(values(warmup_steps=10, **options), WARMUP * expected, atol=1e-12)


@pytest.mark.parametrize(("unit", "amount"), [("examples", 80), ("epochs", 2), ("percent", 0.1)])
def test_every_unit_gives_the_same_warmup(unit, amount):
    np.testing.assert_allclose(values(**{f"warmup_{unit}": amount}), WARMUP)


def test_warmup_longer_than_the_run_is_clipped_with_a_warning(caplog):
    np.testing.assert_allclose(values(decay_type="cosine", warmup_steps=500), STEP / 100)
    assert "500 steps is longer than the run" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(warmup_step=3), "Did you mean 'warmup_steps'"),
        (dict(decay_type="cosin"), "Did you mean 'cosine'"),
        (dict(warmup_steps=3, warmup_percent=0.1), "both set"),
        (dict(warmup_percent=5), "write 0.05"),
        (dict(warmup_steps=-1), "at least 0"),
        (dict(warmup_steps=0.1), "whole number"),
        (dict(timescale=0), "timescale must be at least"),
        (dict(steps=[1], mults=[]), "equally long"),
        (dict(steps=["a"], mults=[1]), "schedule.steps must be a number"),
        (dict(steps=[5, 2], mults=[1, 1]), "must rise"),
        (dict(decay_type="cosine", steps=[5], mults=[0.1]), "decay_type='stair'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        schedules.check(options, "schedule")


def test_a_warmup_that_is_one_step_ahead_is_open_clips():
    options = dict(decay_type="cosine", warmup_steps=4, warmup_offset=1)
    multiplier = schedules.make(options, SCALE)
    expected = [1 / 4, 2 / 4, 3 / 4, 1, *(1 + np.cos(np.pi * np.arange(96) / 96)) / 2]
    np.testing.assert_allclose([multiplier(step) for step in range(100)], expected)
