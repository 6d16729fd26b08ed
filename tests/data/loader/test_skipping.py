"""Bad records in training and in evaluation, and what the loop reports about its input."""

import contextlib
import itertools
import logging
import types

import jax
import numpy as np
import pytest
from image_files import flat, png_that_claims, truncated
from support import TOY, make_mesh

from jaxmem.config import load_config
from jaxmem.data import pp
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.loader.skipping import Skip, Tally
from jaxmem.data.source import BadRecord, Source
from jaxmem.errors import UserError
from jaxmem.evaluators.feed import Feed
from jaxmem.loop import inputs
from jaxmem.step.builder import Step

FAULTS = {3: truncated(), 7: b"", 11: png_that_claims(9000, 9000), 12: BadRecord("missing file")}


class Pairs(Source):
    def __init__(self, count, faults):
        self.count, self.faults = count, faults

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = self.faults.get(index, flat((index % 256, 0, 0), (24, 8)))
        if isinstance(image, BadRecord):
            raise image
        return {"image": image, "id": index, "caption": "one two"}

    def record_name(self, index):
        return f"file\n{index}.png"


@pytest.fixture
def warnings(monkeypatch):
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("jaxmem"), "handlers", [handler])
    return messages


def take(source, steps, tally, start_step=0, rows=range(10)):
    arguments = dict(seed=0, batch_size=10, start_step=start_step, pieces=[rows], tally=tally)
    with train_batches(source, pp.parse("decode"), options={"workers": 0}, **arguments) as batches:
        taken = list(itertools.islice(batches, steps))
    ids = np.stack([batch["id"] for batch in taken])
    np.testing.assert_array_equal([batch["image"][:, 0, 0, 0] for batch in taken], ids % 256)
    return ids


def test_a_bad_record_is_named_counted_and_replaced_in_its_slot_alone(warnings):
    tally = Tally(20, 0.2)
    clean, ids = take(Pairs(20, {}), 6, None), take(Pairs(20, FAULTS), 6, tally)
    bad = np.isin(clean, list(FAULTS))
    np.testing.assert_array_equal(ids[~bad], clean[~bad])
    assert not np.isin(ids, list(FAULTS)).any()
    assert len(set(ids[bad])) > len(FAULTS)
    assert tally.skipped == 3 * len(FAULTS)
    assert len(warnings) == len(FAULTS)
    for name in (r"\n3.png: damaged", "7.png: empty", "11.png: image above", "12.png: missing"):
        assert any(name in warning for warning in warnings)


def test_substitutes_are_the_same_on_another_host_after_a_resume():
    whole = take(Pairs(20, FAULTS), 8, Tally(20, 0.2))
    share = take(Pairs(20, FAULTS), 6, Tally(20, 0.2), start_step=2, rows=range(4, 10))
    np.testing.assert_array_equal(share, whole[2:, 4:])


@pytest.mark.parametrize(("faults", "share"), [(FAULTS, 0.19), ({5: b""}, 0)])
def test_the_run_stops_past_the_share(faults, share):
    with pytest.raises(UserError, match=rf"max_skipped={share}.*\.png"):
        take(Pairs(20, faults), 2, Tally(20, share))


def test_data_with_no_good_record_stops_at_once():
    with pytest.raises(UserError, match="empty image, nor any of"):
        take(Pairs(20, dict.fromkeys(range(20), b"")), 1, Tally(20, 0.99))


def slots_until_stop(bad_share, seed):
    tally, bad = Tally(10**9, 0.05), np.random.default_rng(seed).random((100, 100)) < bad_share
    for step, row in enumerate(bad):
        try:
            tally.add(100, [Skip(100 * step + i, "x") for i in np.flatnonzero(row).tolist()])
        except UserError:
            return 100 * step
    return None


def test_large_data_stops_early_but_not_by_bad_luck(warnings):
    assert slots_until_stop(0.04, 0) is None
    assert 10 < len(warnings) < 20
    assert all(slots_until_stop(0.045, seed) is None for seed in range(20))
    assert slots_until_stop(0.1, 0) < 1000


def test_evaluation_leaves_the_same_records_out_of_every_feed(warnings):
    source, pipeline, mesh = Pairs(17, FAULTS), pp.parse("decode"), make_mesh(2)
    ids = Feed(source, pipeline.only("id"), ["id"], 8, mesh)
    images = Feed(source, pipeline, ["image"], 8, mesh)
    good = [index for index in range(17) if index not in FAULTS]
    assert images.count == 13
    assert ids.collect("id").tolist() == images.collect("image")[:, 0, 0, 0].tolist() == good
    assert "3.png: damaged" in warnings[0]
    assert warnings[4:] == ["Evaluation leaves out 4 bad records of 17."]


def test_evaluation_needs_a_good_record():
    with pytest.raises(UserError, match="None of the 1 records"):
        Feed(Pairs(1, {0: b""}), pp.parse("decode"), ["image"], 8, make_mesh(1))


@pytest.mark.parametrize(("seconds_per_step", "warned"), [(100, 0), (0, 1)])
def test_the_report_counts_waits_and_skips(seconds_per_step, warned, warnings, monkeypatch):
    """On this clock, each wait for a batch takes four seconds."""
    now = 0

    def clock():
        nonlocal now
        now += 4
        return now

    monkeypatch.setattr(inputs, "time", types.SimpleNamespace(perf_counter=clock))
    step = Step(load_config(TOY, {"input.max_skipped": 0.5}), jax.devices()[:1])
    with contextlib.ExitStack() as stack:
        feed = inputs.Inputs(step, Pairs(16, FAULTS), 0, stack)
        for _ in range(6):
            feed.next()
            now += seconds_per_step
            report = feed.report()
    assert report == {"input/seconds_waited": 24, "input/skipped": 6 * len(FAULTS)}
    assert sum("bottleneck" in warning for warning in warnings) == warned
