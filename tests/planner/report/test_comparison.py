"""The paragraph that ends a plan of several variants."""

import pytest
from planning import GIB, MIB

from jaxmem.planner import Row
from jaxmem.planner.report.comparison import conclusions
from jaxmem.planner.timing.accuracy import ERROR

KEY = "loss.collective"
MARGIN = f"the model's error of {ERROR:.0%}"
ONE_COUNT = ". It takes a second device count to see what grows."


def loss(name, devices, mib, sent, target="h100", **fields):
    sizes = dict(loss_bytes=mib and int(mib * MIB), collective_bytes=sent and sent * MIB)
    return Row(target, devices, 64 * devices, {KEY: name}, **sizes, **fields)


def step(remat, devices, gib, batch=512, **fields):
    row = Row("h100", devices, batch, {"memory.remat": remat}, gib * GIB, **fields)
    row.loss_bytes, row.collective_bytes = (100 - gib) * MIB, GIB
    return row


CASES = {
    "a tie in memory, as the table shows it": (
        [loss("a", 8, 54.11, 2), loss("b", 8, 54.12, 1)],
        "On h100:8, a and b take the same memory (54.1 MiB). Between devices, b sends less "
        "(1.0 MiB against 2.0 MiB)" + ONE_COUNT,
    ),
    "one device sends nothing": (
        [loss("a", 1, 3, 0), loss("b", 1, 2, 0)],
        "On h100:1, b takes less memory (2.0 MiB against 3.0 MiB). Between devices, a and b send "
        "the same (0 B)" + ONE_COUNT,
    ),
    "the smaller one changes with the count": (
        [loss("a", 32, 9, 4), loss("a", 1, 2, 0), loss("b", 32, 5.05, 8), loss("b", 1, 5, 0)],
        "On h100:32, b takes less memory (5.0 MiB against 9.0 MiB). Between devices, a sends less "
        "(4.0 MiB against 8.0 MiB). From 1 to 32 devices, memory grows only with a (4.5 times). "
        "Traffic grows with every variant.",
    ),
    "traffic decides between the smallest": (
        [loss("a", 8, 1, 3), loss("b", 8, 1, 2), loss("c", 8, 7, 1)],
        "On h100:8, a and b take less memory (1.0 MiB against 7.0 MiB). Of these, b sends less "
        "(2.0 MiB against 3.0 MiB). The least of all is sent by c" + ONE_COUNT,
    ),
    "a refused variant": (
        [loss("a", 8, 1, 3), loss("b", 8, 2, 3), loss("c", 8, None, None, error="No.")],
        "On h100:8, a takes less memory (1.0 MiB against 2.0 MiB). Between devices, a and b send "
        "the same (3.0 MiB). There is no result for c" + ONE_COUNT,
    ),
    "a refused count": (
        [loss("a", 2, 1, 3), loss("a", 8, 1, 3), loss("b", 2, 2, 4), loss("b", 8, 0, 0, error="!")],
        "On h100:2, a takes less memory (1.0 MiB against 2.0 MiB). Between devices, a sends less "
        "(3.0 MiB against 4.0 MiB)" + ONE_COUNT,
    ),
    "all but one refused": (
        [loss("a", 8, 1, 3), loss("b", 8, None, None, error="No.")],
        "On h100, no two variants have a result to compare.",
    ),
    "uncounted traffic is not zero": (
        [loss("a", 8, 1, 3), loss("b", 8, 2, None), loss("c", 8, 4, 1)],
        "On h100:8, a takes the least memory (1.0 MiB; the next is 2.0 MiB). The traffic is "
        "unknown" + ONE_COUNT,
    ),
    "a TPU is judged by its peak": (
        [
            loss("a", 8, 1, 3, "tpu-v4", loss_peak_bytes=9 * MIB),
            loss("b", 8, 2, 3, "tpu-v4", loss_peak_bytes=8 * MIB),
        ],
        "On tpu-v4:8, b takes less memory (8.0 MiB against 9.0 MiB). Between devices, a and b "
        "send the same (3.0 MiB)" + ONE_COUNT,
    ),
    "whole steps are judged by their peak": (
        [step("none", 2, 40), step("none", 8, 12), step("full", 2, 9), step("full", 8, 4)],
        "On h100:8, memory.remat=full takes less memory (4.00 GiB against 12.00 GiB). Between "
        "devices, memory.remat=none and memory.remat=full send the same (1.00 GiB). From 2 to 8 "
        "devices at the same global batch, memory does not grow. Traffic does not grow.",
    ),
    "it ends with the times, the fastest first": (
        [loss("a", 8, 1, 3, step_seconds=1.5), loss("b", 8, 2, None, step_seconds=0.01234)],
        "On h100:8, a takes less memory (1.0 MiB against 2.0 MiB). The traffic is unknown"
        f"{ONE_COUNT} On h100:8, the predicted time is 12.3 ms for b and 1.50 s for a. "
        f"By more than {MARGIN}, the fastest is b.",
    ),
    "only four times are listed": (
        [loss(name, 8, 1, None, step_seconds=5 - i) for i, name in enumerate("abcde")],
        f"On h100:8, a, b, c, d and e take the same memory (1.0 MiB). The traffic is unknown"
        f"{ONE_COUNT} On h100:8, the predicted time is 1.00 s for e, 2.00 s for d, 3.00 s for c, "
        f"4.00 s for b and no less for the others. By more than {MARGIN}, the fastest is e.",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_sentence(name):
    rows, sentence = CASES[name]
    assert conclusions(rows, rows[0].settings) == [sentence]


@pytest.mark.parametrize(
    ("target", "seconds", "verdict"),
    [
        ("h100", [1, 1 + 0.9 * ERROR], f"Within {MARGIN}, none is faster among a and b."),
        ("h100", [1 + 1.1 * ERROR, 1], f"By more than {MARGIN}, the fastest is b."),
        (
            "h100",
            [1, 1, 2, 2],
            f"Within {MARGIN}, none is faster among a and b, nor among c and d.",
        ),
        ("cpu", [1, 1.5], "Within the model's error of 100%, none is faster among a and b."),
    ],
)
def test_a_faster_variant_is_named_only_beyond_the_models_error(target, seconds, verdict):
    rows = [loss("abcd"[i], 8, 1, 1, target, step_seconds=x) for i, x in enumerate(seconds)]
    (paragraph,) = conclusions(rows, [KEY])
    assert paragraph.endswith(verdict)
    assert paragraph.count("fastest") == verdict.count("fastest")


def test_each_kind_of_hardware_has_its_own_sentence():
    rows = [loss("a", 8, 1, 1), loss("a", 8, 3, 1, "l4"), loss("b", 8, 2, 1)]
    first, second = conclusions([*rows, loss("b", 8, 2, 1, "l4")], [KEY])
    assert first.startswith("On h100:8, a takes less memory")
    assert second.startswith("On l4:8, b takes less memory")


@pytest.mark.parametrize("keys", [[], [KEY]])
def test_one_variant_is_no_comparison(keys):
    assert conclusions([loss("a", 8, 1, 1), loss("a", 32, 1, 4)], keys) == []


@pytest.mark.parametrize(
    ("search", "verdict"),
    [
        ("max_batch", "memory.remat=full fits a larger batch (4,096 against 512)"),
        ("fit", "memory.remat=none takes less memory (50.00 GiB against 55.00 GiB)"),
    ],
)
def test_a_search_compares_its_answers(search, verdict):
    answers = [step("none", 8, 50, answer=True), step("full", 8, 55, 4096, answer=True)]
    (sentence,) = conclusions([*answers, step("none", 8, 90, 8192)], ["memory.remat"], search)
    assert verdict in sentence
