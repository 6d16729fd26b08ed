"""Accelerators whose allocator keeps no statistics, or only some."""

from types import SimpleNamespace

import pytest
from support import TOY, read_metrics

from jaxmem import plan, train
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import memory
from jaxmem.planner import measure, targets
from jaxmem.step.builder import Step

SILENT = [None, {}, {"bytes_in_use": 5}, {"bytes_limit": 0}]


def gpu(stats):
    return SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)


@pytest.fixture
def no_capacity(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    real = targets.capacity_of
    for module in targets, memory:
        monkeypatch.setattr(module, "capacity_of", lambda _: real([gpu(None)]))


@pytest.mark.parametrize("stats", [*SILENT, {"bytes_limit": 7}])
def test_the_capacity_is_the_allocators_limit_or_unknown(stats, monkeypatch):
    monkeypatch.setattr("jaxmem.runtime.devices.pool_grows", lambda: False)
    assert targets.capacity_of([gpu(stats)]) == (None if stats in SILENT else 7)


@pytest.mark.usefixtures("no_capacity")
def test_training_needs_no_capacity(tmp_path):
    assert train.main([f"--config={TOY}", f"--workdir={tmp_path / 'run'}"]) == 0
    assert len(read_metrics(tmp_path / "run")) == 6


@pytest.mark.usefixtures("no_capacity")
def test_a_plan_without_a_capacity_has_sizes_and_no_verdict(capsys):
    assert plan.main([f"--config={TOY}"]) == 0
    out = capsys.readouterr().out
    assert "peak" in out.splitlines()[0]
    assert "fits" not in out
    assert "report no capacity" in out


@pytest.mark.usefixtures("no_capacity")
@pytest.mark.parametrize("flag", ["--fit", "--max_batch"])
def test_a_search_without_a_capacity_is_refused(flag):
    with pytest.raises(UserError, match=f"{flag} needs a capacity.*--target"):
        plan.main([f"--config={TOY}", flag])


def test_only_what_devices_report_is_logged():
    local = [gpu(None), gpu({"bytes_in_use": 5}), gpu({"bytes_in_use": 9})]
    metrics = memory.in_use(SimpleNamespace(mesh=SimpleNamespace(local_devices=local)))
    assert metrics.pop("memory/host_bytes") > 0
    assert metrics == {"memory/device_bytes": 9}


def test_measuring_says_that_there_is_no_peak(monkeypatch):
    step = Step(load_config(TOY), targets.Target("cpu", 1).devices())
    run, batch = step.single.trace().lower().compile(), measure._made_up_batch(step)
    monkeypatch.setattr(measure, "_made_up_batch", lambda _: batch)
    step.mesh = SimpleNamespace(devices=[gpu(None)])
    with pytest.raises(UserError, match="reports no peak"):
        measure.run_steps(step, run)
