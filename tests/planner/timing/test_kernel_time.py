"""The model of kernels and collectives, against a few measured times and on every shipped card.

The times are NVIDIA's, from the source that `constants.py` names. Those of permutes are XLA's.
"""

import statistics

import pytest

from jaxmem.planner import cards
from jaxmem.planner.timing import kernel_time, rates
from jaxmem.planner.timing.kernels import Attention, Kernel, Matmul

MIB = 2**20


def matmul_seconds(card, m, n, k, dtype="float16"):
    shape = Matmul(1, m, n, k)
    moved = (4 if dtype == "float32" else 2) * (m * n + m * k + n * k)
    return kernel_time.seconds(cards.load(card), Kernel(moved, shape.flops, dtype, shape=shape))


@pytest.mark.parametrize(
    ("sides", "microseconds"),
    [
        ((64, 256, 256), {"a100-80": 4.2, "h100": 3.1, "l40s": 2.8}),
        ((256, 4096, 4096), {"a100-80": 54.4, "h100": 19.6, "l40s": 60.6, "b200": 10.5}),
        ((8192, 768, 768), {"a100-80": 50.3, "h100": 16.3, "l40s": 48.9, "b200": 9.4}),
        ((4096, 4096, 4096), {"a100-80": 539.5, "h100": 166.0, "l40s": 624.9, "b200": 90.2}),
    ],
)
def test_matmuls(sides, microseconds):
    predicted = {card: 1e6 * matmul_seconds(card, *sides) for card in microseconds}
    assert predicted == pytest.approx(microseconds, rel=0.25)


def test_attentions_median_error():
    measured = {
        Attention(64 * 12, 256, 256, 64): {"h100": 103.9, "l40s": 125.6, "b200": 57.8},
        Attention(16 * 16, 1024, 1024, 72): {"h100": 276.3, "l40s": 530.4, "b200": 164.0},
        Attention(4 * 16, 4096, 4096, 64): {"h100": 592.5, "l40s": 1306.3, "b200": 330.2},
    }
    errors = []
    for shape, by_card in measured.items():
        moved = 8 * shape.heads * shape.queries * shape.width
        kernel = Kernel(moved, shape.flops, "bfloat16", shape=shape)
        for card, microseconds in by_card.items():
            predicted = 1e6 * kernel_time.seconds(cards.load(card), kernel)
            errors.append(abs(predicted / microseconds - 1))
    assert statistics.median(errors) < 0.2


@pytest.mark.parametrize(
    ("card", "kind", "devices", "mib", "microseconds"),
    [
        ("a100-80", "all-reduce", 8, 64, 595),
        ("h100", "reduce-scatter", 4, 512, 1300),
        ("b200", "all-gather", 8, 8, 138),
        ("h100", "all-to-all", 2, 16, 53),
        ("h100", "collective-permute", 8, 4, 73),
        ("h100", "collective-permute", 8, 256, 1074),
        ("b200", "collective-permute", 8, 32, 422),
        ("l40s", "all-reduce", 2, 64, 3359),
        ("l40s", "all-reduce", 4, 64, 19699),
        ("l40s", "all-reduce", 8, 512, 649471),
    ],
)
def test_collectives(card, kind, devices, mib, microseconds):
    predicted = rates.collective_seconds(cards.load(card), kind, mib * MIB, devices)
    assert 1e6 * predicted == pytest.approx(microseconds, rel=0.2)


def test_a_kernel_that_fits_the_l2_cache_outruns_the_memory():
    card = cards.load("l40s")
    small, large = (
        size / kernel_time.seconds(card, Kernel(size)) for size in (8 * MIB, 1024 * MIB)
    )
    assert large < card.bandwidth < small


@pytest.mark.parametrize("name", cards.GPUS)
def test_no_card_beats_its_peaks_or_stays_far_below_them(name):
    card = cards.load(name)
    for dtype in cards.DTYPES:
        rate = 2 * 8192**3 / matmul_seconds(name, 8192, 8192, 8192, dtype)
        assert 0.5 < rate / card.flops[dtype] < 1
    assert 0.7 < 2**30 / kernel_time.seconds(card, Kernel(2**30)) / card.bandwidth < 1
    assert card.has_nvlink == name.startswith(("v100", "a100", "h", "b"))
