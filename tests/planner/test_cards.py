"""The facts of cards, users' card files, budgets and margins."""

import json
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from planning import GIB, MIB
from support import TOY

from jaxmem import plan
from jaxmem.errors import UserError
from jaxmem.planner import Row, cards, detect, measure, targets
from jaxmem.planner.targets import Target
from jaxmem.runtime import devices

ALLOCATOR = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


@pytest.fixture(autouse=True)
def _default_allocator(monkeypatch):
    kept = {key: value for key, value in os.environ.items() if key not in ALLOCATOR}
    monkeypatch.setattr(os, "environ", kept)


def planned(tmp_path, *flags, status=0):
    assert plan.main([f"--config={TOY}", f"--json={tmp_path}/plan.json", *flags]) == status
    return json.loads((tmp_path / "plan.json").read_text())


@pytest.mark.parametrize("name", cards.GPUS)
def test_a_gpus_rate_follows_from_its_cores_and_clock(name):
    """NVIDIA's white papers give dense FLOPs for a core and a cycle. Sparse ones are double."""
    card = cards.load(name)
    halved = "GeForce" in card.kind or name == "a10g"
    per_cycle = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}.get(card.chip.capability, 1024)
    peak = card.chip.cores * card.chip.ghz * 1e9 * per_cycle / (2 if halved else 1)
    assert 0.92 * peak <= card.flops["float16"] <= 1.01 * peak  # Some are rated below their boost.
    if card.chip.capability >= (8, 0):
        assert card.flops["bfloat16"] == card.flops["float16"]
        assert card.flops["float32"] == pytest.approx(card.flops["float16"] / 2, rel=0.02)
    else:
        assert card.flops["bfloat16"] == card.flops["float32"] < card.flops["float16"] / 7


@pytest.mark.parametrize("name", cards.SHIPPED)
def test_a_shipped_card_has_a_source_and_is_found_by_its_kind(name):
    assert cards.SHIPPED[name]["source"]
    card = cards.load(name)
    assert detect.card_of(SimpleNamespace(device_kind=card.kind), 1) == card


@pytest.mark.parametrize(("local", "per_host"), [(4, 4), (1, 8)])
def test_a_card_that_is_present_takes_the_size_of_its_host(monkeypatch, local, per_host):
    monkeypatch.setattr(detect.jax, "process_count", lambda: 16 // local)
    monkeypatch.setattr(detect.jax, "local_device_count", lambda: local)
    device = SimpleNamespace(device_kind=cards.load("h100").kind)
    assert detect.card_of(device, 16).devices_per_host == per_host


def test_help_lists_the_cards_without_importing_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxmem.plan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in re.sub(r"\s", "", done.stdout) for name in cards.SHIPPED)
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


def test_a_file_may_give_every_fact_itself(tmp_path):
    facts = cards.SHIPPED["t4"]
    path = tmp_path / "own.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in facts.items()))
    assert vars(cards.load(str(path))) == vars(cards.load("t4")) | {"name": str(path)}
    path.write_text(path.read_text().partition("source =")[0])
    assert cards.load(str(path)).kind == "Tesla T4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read .* No such file"),
        (b"memory_mib: 3", "is not TOML.*line 1"),
        (b"\xff\xfe", "is not TOML"),
        (b"memory_mib = 9000", "lacks kind, float32_tflops.*base ="),
        (b"memory_mb = 9000", "Did you mean 'memory_mib'"),
        (b"[card]\ncores = 3", "Unknown key 'card'"),
        (b"base = 'h10'", "Did you mean 'h100'"),
        (b"base = 'tpu-v4'", "Unknown base"),
        (b"base = ['t4']", "Unknown base"),
        (b"memory_mib = -1", "memory_mib must be a number from 0.001"),
        (b"memory_mib = '24 GB'", "not '24 GB'"),
        (b"link_gb_per_second = 0", "not 0"),
        (b"ghz = nan", "not nan"),
        (b"ghz = true", "not True"),
        (b"float16_tflops = 1e14", "to 1,000,000"),
        (b"cores = 1.5", "whole number"),
        (b"capability = '3.5'", "Valid: .*8.9"),
        (b"kind = 7", "name in quotes"),
    ],
)
def test_a_malformed_file_is_refused(tmp_path, text, message):
    path = tmp_path / "Card.toml"
    if text:
        path.write_bytes(text)
    with pytest.raises(UserError, match=message) as error:
        targets.parse(f"{path}:2")
    assert str(path) in str(error.value)


@pytest.mark.compiler
def test_a_file_is_planned_beside_other_cards_and_anew_when_it_changes(tmp_path, capsys):
    path = tmp_path / "My Card.TOML"
    flags = f"--target={path}:2", "--target=t4:2", "--config.dtype=bfloat16", "--mem_fraction=0.5"
    path.write_text('base = "a10g"\nkind = \'A "new" card\'\nmemory_mib = 4096')
    own, t4 = planned(tmp_path, *flags)["rows"]
    assert (own["target"], own["capacity_bytes"], own["fits"]) == (str(path), 2 * GIB, True)
    assert "no bfloat16 units" in " ".join(t4["notes"])
    assert "no bfloat16 units" not in " ".join(own["notes"])
    table = capsys.readouterr().out.split("\n\n")[0]
    assert f"{path}:2" in table
    assert "t4:2" in table

    path.write_text('base = "a10g"\nmemory_mib = 4096\nmemory_gb_per_second = 1')
    assert planned(tmp_path, *flags)["rows"][0]["step_seconds"] > own["step_seconds"]


@pytest.mark.compiler
@pytest.mark.parametrize(("budget", "fraction", "warns"), [(8.5, 0.85, False), (10, 0.9, True)])
def test_the_printed_command_asks_for_the_budget(tmp_path, capsys, budget, fraction, warns):
    (path := tmp_path / "card.toml").write_text('base = "l4"\nmemory_mib = 10240')
    planned(tmp_path, f"--target={path}", f"--budget={budget}", "--fit")
    out = capsys.readouterr().out
    (command,) = [x for x in out.splitlines() if "-m jaxmem.train" in x]
    assert f"--mem_fraction={fraction}" in shlex.split(command)
    assert ("less than --budget" in out) == warns


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [[], ["--max_batch"], pytest.param(["--fit"], marks=pytest.mark.slow)]
)
def test_a_budget_replaces_the_capacity(tmp_path, mode):
    flags = "--target=cpu:2", "--per_device_batch=512", f"--budget={2 / 1024}"
    document = planned(tmp_path, *flags, *mode)
    compiled = [row for row in document["rows"] if row["peak_bytes"]]
    assert {row["capacity_bytes"] for row in compiled} == {2 * MIB}
    for row in compiled:
        assert row["fits"] == (row["peak_bytes"] <= 2 * MIB * (1 - document["margin"]))


@pytest.mark.parametrize("budget", ["0", "-3", "nan", "inf", "12GB", "", "1e-20"])
def test_a_malformed_budget_is_refused(budget):
    with pytest.raises(UserError, match=r"--budget: .* is not a number of GiB above 0"):
        plan.main([f"--config={TOY}", f"--budget={budget}"])


def test_a_budget_does_not_let_a_measurement_exhaust_the_machine():
    row = Row("cpu", 1, 8, peak_bytes=2**50)
    row.judge(2**55)
    measure.measure(row, TOY, {}, {})
    assert "would exhaust" in row.notes[0]


def test_the_cpu_is_timed_once_and_shared_by_its_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(detect, "_rates", detect._rates.__wrapped__)
    one = Target("cpu", 1).card
    monkeypatch.setattr(detect, "_seconds", None)
    assert Target("cpu", 1).card == one
    two = Target("cpu", 2).card
    assert (two.bandwidth, two.flops["float32"]) == (one.bandwidth / 2, one.flops["float32"] / 2)


@pytest.mark.parametrize("damage", ["[]", "{}", "null", "0", '"fast"'])
def test_damaged_rates_are_timed_anew(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(detect, "_rates", detect._rates.__wrapped__)
    monkeypatch.setattr(detect, "_seconds", lambda *_: 1.0)
    card = Target("cpu", 1).card
    (path,) = (tmp_path / "jaxmem/cards").iterdir()
    for text in damage, re.sub(r": [\d.e+]+", f": {damage}", path.read_text()):
        path.write_text(text)
        assert Target("cpu", 1).card == card


def test_a_measured_rate_is_the_work_over_the_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(detect, "_seconds", lambda function, x, device: x.nbytes / 1e9)
    assert detect._rates.__wrapped__(jax.devices()[0])["copy"] == pytest.approx(2e9)


@pytest.mark.parametrize(("target", "excess"), [("h200", 1.035), ("cpu", 1.525), ("local", 1.525)])
def test_no_measured_case_of_the_docs_would_have_been_said_to_fit(target, excess):
    """On the H200, these are the steps that ran the towers in the planned order."""
    row = Row(target, 1, peak_bytes=10 * GIB)
    row.judge(int(excess * 10 * GIB))
    assert row.fits is False
    row.judge(int(1.06 * excess * 10 * GIB))
    assert row.fits


@pytest.mark.parametrize(
    ("jaxlib", "environment", "share", "reported"),
    [
        ("0.12.0", {}, 0.75, 0.75),
        ("0.12.1", {}, 0.9, 1),
        ("0.13.0.dev20270101", {}, 0.9, 1),
        ("0.12.1", {"XLA_CLIENT_MEM_FRACTION": "0.6"}, 0.6, 0.6),
        ("0.12.1", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75, 0.75),
        ("0.12.1", {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, 0.75, 0.75),
    ],
)
def test_capacity_follows_the_installed_allocator(
    monkeypatch, jaxlib, environment, share, reported
):
    monkeypatch.setattr("importlib.metadata.version", lambda _: jaxlib)
    os.environ.update(environment)
    whole = Target("h100", 1).card.memory_bytes
    stats = {"bytes_limit": int(reported * whole)}
    real = SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)
    assert Target("h100", 1).capacity() == targets.capacity_of([real]) == int(share * whole)
    devices.leave_gpus_free()
    assert Target("h100", 1).capacity() == int(share * whole)


def test_a_named_gpu_leaves_room_for_the_margin_of_a_present_one(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def fits(target, share):
        row = Row(target, 1, peak_bytes=int(share * 80 * 2**30))
        row.judge(80 * 2**30)
        return row.fits

    assert fits("h100", 0.919)
    assert not fits("h100", 0.921)
    assert fits("local", 0.919 * 1.03)  # The most by which a card has exceeded such a plan.
    assert not fits("local", 0.951)
