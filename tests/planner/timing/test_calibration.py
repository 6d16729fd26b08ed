"""Measured times correct later plans for the same card."""

import json
import math

import jax
import numpy as np
import pytest

from jaxmem.errors import UserError
from jaxmem.planner import cards, costs
from jaxmem.planner.cache import Cache
from jaxmem.planner.row import Row
from jaxmem.planner.timing import calibration

H100 = cards.load("h100").kind
STEPS = {"a": (1.0, 1.9), "b": (0.5, 1.0), "c": (0.1, 0.9)}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def plan():
    traced = jax.jit(lambda x: x @ x).trace(np.ones((64, 64), np.float32))
    compiled = traced.lower().compile()

    def for_card(name):
        row = Row(name, 1, batch_size=64)
        costs.add_to(row, traced, compiled, cards.load(name))
        return row

    return for_card


def test_later_plans_for_that_card_alone_use_it_and_say_so(plan):
    before, other = plan("h100"), plan("l40s")
    path = calibration.store(H100, STEPS)
    after = plan("h100")
    assert after.step_seconds == pytest.approx(2 * before.step_seconds)
    assert sum(after.time_parts.values()) == pytest.approx(after.step_seconds)
    assert after.examples_per_second == pytest.approx(before.examples_per_second / 2)
    assert after.step_seconds_range[1] == pytest.approx(9 * before.step_seconds)
    assert not before.notes
    assert str(path) in after.notes[0]
    assert calibration.uncalibrated(H100, after.step_seconds) == pytest.approx(before.step_seconds)
    assert plan("l40s") == other
    assert list(path.parent.iterdir()) == [path]


def test_the_cache_forgets_plans_when_the_calibration_changes():
    Cache().put("key", {"step_seconds": 1})
    assert Cache().get("key")
    path = calibration.store(H100, STEPS)
    assert Cache().get("key") is None
    Cache().put("key", {"step_seconds": 2})
    path.write_text("{")
    assert Cache().get("key") is None


def _step(predicted, measured):
    return {"steps": {"a": {"predicted": predicted, "measured": measured}}}


@pytest.mark.parametrize(
    "damage",
    [
        *(b"", b'{"model', b"\xff\x00", b"[]", b"null", b"{}"),
        *({"steps": x} for x in ({}, [1], None, {"a": 1}, {"a": {}})),
        *(_step(0, 1), _step(1, -1), _step(1, "2"), _step(1, math.nan), _step(1, None)),
        *(_step(1e-300, 1e300), _step(1, 1e9), _step(1, 1e-9), _step(1, 10**400), _step(1, True)),
        pytest.param(b"[" * 100_000, id="nested"),
        {"model": "another"},
    ],
)
def test_a_damaged_or_outdated_file_is_named_and_not_used(plan, damage):
    before = plan("h100")
    path = calibration.store(H100, STEPS)
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    after = plan("h100")
    assert after.step_seconds == before.step_seconds
    [note] = after.notes
    assert all(words in note for words in (str(path), "not used", "jaxmem.check"))
    calibration.store(H100, STEPS)
    assert calibration.load(H100).factor == 2


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "jaxmem").write_text("")
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        calibration.store(H100, STEPS)
    assert calibration.load(H100) == calibration.Calibration()


def test_a_folder_in_the_files_place_is_named_and_nothing_is_left_beside_it():
    path = calibration.store(H100, STEPS)
    path.unlink()
    path.mkdir()
    assert "damaged" in calibration.load(H100).note
    with pytest.raises(UserError, match="Delete what has that name"):
        calibration.store(H100, STEPS)
    assert list(path.parent.iterdir()) == [path]


def test_absurd_times_do_not_replace_a_calibration():
    calibration.store(H100, STEPS)
    with pytest.raises(UserError, match="too far"):
        calibration.store(H100, {"a": (0.01, 60.0)})
    assert calibration.load(H100).factor == 2
