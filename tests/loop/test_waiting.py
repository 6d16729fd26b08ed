"""What a run says about waiting for its data."""

import types

import pytest
from image_files import flat

from jaxmem.data.source import as_source
from jaxmem.loop import progress
from jaxmem.loop.input_advice import advice


def test_the_share_is_that_of_the_steps_since_the_last_pause(monkeypatch):
    clock = types.SimpleNamespace(now=0, waited=7, perf_counter=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    config = types.SimpleNamespace(input=types.SimpleNamespace(batch_size=8))
    step = types.SimpleNamespace(config=config, mesh=types.SimpleNamespace(size=1))
    shown = progress.Progress(step, 0, 10, None, lambda: clock.waited)
    clock.now, clock.waited = 10, 8
    assert shown.report(5, 1.0)["input/share_waited"] == pytest.approx(0.1)
    clock.now = 100  # An evaluation.
    shown.restart(5)
    clock.now, clock.waited = 104, 11
    assert shown.report(10, 1.0)["input/share_waited"] == pytest.approx(0.75)
    assert "75% waiting for data" in str(shown._bar)
    shown.close()


class Photos(list):
    remote = False


@pytest.mark.parametrize(
    ("remote", "side", "workers", "cores", "said", "unsaid"),
    [
        (False, 40, 4, 16, "Raise input.workers from 4 to 14", "smaller"),
        (False, 40, 14, 16, "use more cores", "Raise"),
        (False, 40, 0, 2, "use more cores", "remote"),
        (False, 40, 32, 8, "Lower input.workers", "Raise"),
        (False, 300, 14, 16, "about 300 × 150, and training uses 32 × 24", "slow disk"),
        (True, 40, 14, 16, "The data is remote", "more cores"),
    ],
)
def test_the_advice_fits_the_run(remote, side, workers, cores, said, unsaid):
    source = Photos([{"image": flat("red", (side, side // 2))}, {"image": b"damaged"}])
    source.remote = remote
    text = advice(as_source(source), [0, 1], (24, 32), workers, cores)
    assert said in text
    assert unsaid not in text
