import types

import jax
import pytest
from support import TOY

from jaxmem.config import load_config
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import Target
from jaxmem.runtime import compiling
from jaxmem.runtime.compiling import Chip, Pool, chip, options, tracing_for

GPU = Chip("gpu", (9, 0))


def test_a_function_is_traced_anew_for_another_chip():
    major = jax.jit(lambda: sum(chip().capability))
    with tracing_for(GPU):
        assert major() == 9
    assert major() == 0


def test_the_users_own_flags_are_left_alone(monkeypatch):
    ours = options(GPU, prefetch_layers=True)
    assert ours["xla_gpu_enable_latency_hiding_scheduler"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    assert options(GPU, prefetch_layers=True).keys() == {
        "xla_gpu_enable_triton_gemm",
        "optimization_level",
    }
    jax.config.update("jax_optimization_level", "O2")
    try:
        assert "optimization_level" not in options(GPU, prefetch_layers=True)
    finally:
        jax.config.update("jax_optimization_level", "UNKNOWN")


def test_without_overlap_nothing_is_prefetched():
    assert not any(options(GPU, overlap=False, prefetch_layers=True).values())


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_only_a_gpu_gets_options(platform):
    assert options(Chip(platform), prefetch_layers=True) == {}


@pytest.mark.parametrize(("size", "arguments"), [(60, 0), (72, 30), (10, 5)])
def test_the_schedulers_limit_is_nine_tenths_of_the_pool(size, arguments):
    factor = Pool(size << 30, card=80 << 30).slop_factor(arguments << 30)
    temporaries = (80 * 0.8 - arguments) * factor / 100  # As XLA's GetSchedulerMemoryLimit.
    assert arguments + temporaries == pytest.approx(0.9 * size, abs=0.33)


def test_a_present_gpu_has_the_pool_that_a_plan_assumes(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    planned = Target("h100", 1).pool()
    gpu = types.SimpleNamespace(
        platform="gpu",
        client=types.SimpleNamespace(runtime_type="pjrt", devices=list),
        memory_stats=lambda: {"bytes_limit": planned.card // 2},
    )
    assert Pool.of(gpu) == pytest.approx(planned, abs=1)
    assert Target("h100", 1, budget=7).pool() == (7, planned.card)


@pytest.mark.compiler
def test_a_plan_is_compiled_for_its_budget(monkeypatch):
    factors = []

    def noting(*chip, slop_factor, **others):
        factors.append(slop_factor)
        return options(*chip, slop_factor=slop_factor, **others)

    monkeypatch.setattr(compiling, "options", noting)
    planner = Planner(cache=None)
    for gib in 10, 20:
        planner.estimate(load_config(TOY), Target("h100", 1, budget=gib << 30))
    assert factors == [14, 28]  # Nine tenths of the budget, over 80% of 80 GiB.
