import html
import json
import math
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from planning import GIB, MIB, plan
from support import (
    DIGITS,
    ROOT,
    TINY,
    TOY,
    flags,
    make_mesh,
    read_metrics,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
)

from jaxmem import plan as plan_command
from jaxmem import train as train_command
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import memory, training
from jaxmem.planner import Row, compilers, plan_function, planning, target_mesh, targets
from jaxmem.planner.compiled.footprint import _refusal
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import PARTS
from jaxmem.planner.search import max_batch, sweep
from jaxmem.planner.targets import Target

pytestmark = pytest.mark.usefixtures("default_generator")

SMALL_CONFIGS = {
    "classify": tiny_classify,
    "contrastive": tiny_config,
    "ijepa": tiny_ijepa,
    "distill": tiny_distill,
    "segment": tiny_segment,
}
"""One for each shipped trainer."""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def no_compiles(monkeypatch):
    monkeypatch.setattr(planning, "compile_traced", lambda *_, **__: pytest.fail("It compiled."))


def rows_of(tmp_path, config, *more, status=0):
    out = tmp_path / "plan.json"
    assert plan_command.main([f"--config={config}", f"--json={out}", *more]) == status
    return json.loads(out.read_text())["rows"]


def test_every_trainer_has_a_small_config():
    assert {path.parent.name for path in ROOT.glob("trainers/*/trainer.py")} == set(SMALL_CONFIGS)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", SMALL_CONFIGS)
def test_the_planned_program_is_the_trained_program(trainer, tmp_path, monkeypatch):
    programs = []

    def record(traced, mesh, **_):
        programs.append(traced.lower().as_text())
        raise InterruptedError

    monkeypatch.setattr(planning, "compile_traced", record)
    monkeypatch.setattr(memory, "compile_traced", record)
    with pytest.raises(InterruptedError):
        Planner().step(SMALL_CONFIGS[trainer](), Target("cpu", 4))
    with pytest.raises(InterruptedError):
        training.train(SMALL_CONFIGS[trainer](), jax.devices()[:4], str(tmp_path))
    planned, trained = programs
    assert "all_reduce" in planned
    assert planned == trained


@pytest.mark.slow
def test_parts_are_the_arrays_and_sum_to_the_peak():
    frozen_text = {"schedule": [("txt/.*", None), (".*", {})], "prefetch_to_device": 2}
    row = Planner().step(tiny_config(frozen_text), Target("cpu", 2))
    block = 2 * 16 + 4 * (8 * 8 + 8) + (8 * 16 + 16) + (16 * 8 + 8)
    image = (8 * 8 * 3 * 8 + 8) + 3 * 8 + block + 16
    text = 16 * 8 + 4 * 8 + block + 16 + (8 * 8 + 8)
    assert row.parts["weights"] == row.parts["gradients"] == 4 * (image + 2)
    assert row.parts["optimizer_state"] == 2 * 4 * (image + 2) + 2 * 4  # And two step counters.
    assert row.parts["ema_and_frozen"] == 4 * text
    assert row.parts["input_batches"] == 3 * 8 * (8 * 24 * 3 + 4 * 4)
    assert min(row.parts.values()) > 0
    assert sum(row.parts.values()) == row.peak_bytes


def test_a_sweep_of_a_users_trainer(tmp_path, capsys):
    report = tmp_path / "plan.html"
    sweep = "--target=cpu:2,5", "--vary=spmd=shard_map,pmap", f"--report={report}"
    rows = rows_of(tmp_path, TOY, *sweep, "--config.input.batch_size=64")
    assert [(row["settings"]["spmd"], row["devices"], row["fits"]) for row in rows] == [
        ("shard_map", 2, True),
        ("shard_map", 5, None),
        ("pmap", 2, True),
        ("pmap", 5, None),
    ]
    assert "Use 60 or 65" in rows[1]["error"]
    assert rows[0]["peak_bytes"] == rows[0]["fixed_bytes"] + 32 * rows[0]["bytes_per_example"]
    assert rows[0]["loss_bytes"] is None
    *_, remarks, conclusion = capsys.readouterr().out.split("\n\n")
    assert "compiled" in remarks
    assert conclusion.startswith("On cpu:2, spmd=")
    assert " ".join(conclusion.split()) in html.unescape(report.read_text())


COUPLED = """
import dataclasses
import jax
import toy_trainer
from toy_trainer import KEYS

def build(config):
    toy = toy_trainer.build(config)

    def loss(variables, logits, batch, ctx):
        noise = jax.vmap(lambda key: jax.random.normal(key, logits.shape[1:]))(ctx.keys)
        return toy.loss(variables, logits + noise, batch, ctx)

    return dataclasses.replace(toy, loss=loss, couples_examples=True)
"""


@pytest.fixture
def coupled(tmp_path):
    """The flag for a trainer whose loss couples examples and draws random numbers."""
    (tmp_path / "coupled.py").write_text(COUPLED)
    return f"--config.trainer={tmp_path / 'coupled.py'}"


def test_a_coupled_loss_gets_its_keys(tmp_path, coupled):
    (row,) = rows_of(tmp_path, TOY, coupled, "--only=loss")
    assert row["loss_bytes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("couples", "more", "counts"),
    [
        (True, ["--only=loss", "--target=cpu:1,3,2"], ["1 of 2", "2 of 2"]),  # 3 is refused.
        (True, [], ["1 of 2", "2 of 2"]),
        (False, [], ["1 of 1"]),
        (True, ["--fit", "--target=cpu:1"], ["1 of at most 4", "2 of at most 4"]),
    ],
)
def test_compiles_are_counted(couples, more, counts, coupled, tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(planning._log, "info", lambda text, *values: lines.append(text % values))
    rows_of(tmp_path, TOY, *[coupled] * couples, *more)
    assert re.findall("Compiling (.*?): the", "\n".join(lines)) == counts


def test_the_slope_predicts_another_batch(tmp_path):
    small, large = (
        rows_of(tmp_path, TOY, "--target=cpu:2", f"--per_device_batch={n}")[0] for n in (256, 8192)
    )
    predicted = small["fixed_bytes"] + 8192 * small["bytes_per_example"]
    assert predicted == pytest.approx(large["peak_bytes"], rel=0.1)


def test_only_loss_leaves_the_whole_step_null(tmp_path):
    (row,) = rows_of(tmp_path, DIGITS, *flags(TINY), "--only=loss")
    assert (row["target"], row["devices"], row["batch_size"]) == ("local", 4, 16)
    assert row["peak_bytes"] is row["parts"] is row["fits"] is row["measured_bytes"] is None
    assert row["loss_bytes"] > 0


READS_A_FILE = """
from pathlib import Path
import toy_trainer
from toy_trainer import KEYS

def build(config):
    config = config.copy_and_resolve_references()
    config.model.classes = int(Path(__file__).with_suffix(".txt").read_text())
    return toy_trainer.build(config)
"""


def test_asking_again_compiles_nothing_until_the_program_changes(tmp_path, monkeypatch):
    trainer, classes = tmp_path / "mine.py", tmp_path / "mine.txt"
    trainer.write_text(READS_A_FILE)
    classes.write_text("16")
    config, target = load_config(TOY, {"trainer": str(trainer)}), Target("cpu", 2)
    first, rough = Planner().step(config, target), Planner().estimate(config, target)
    with monkeypatch.context() as patch:
        patch.setattr(planning, "compile_traced", lambda *_, **__: pytest.fail("It compiled."))
        assert Planner().step(config, target) == first
    classes.write_text("1600")
    assert Planner().step(config, target).parts["weights"] == 100 * first.parts["weights"]
    assert Planner().estimate(config, target).gradients == 100 * rough.gradients


@pytest.mark.parametrize(
    ("given", "prices"),
    [
        ("--target=cpu:1 --price=2 --target=cpu:1,1 --price=5", [2, 5, 5]),
        ("--target=cpu:1 --price=2 --target=cpu:1 --target=cpu:1 --price=0", [2, None, 0]),
        ("--target=cpu:1 --price=2 --target=cpu:1", [2, 2]),
        ("--price=2 --target=cpu:1 --target=cpu:1", [2, 2]),
    ],
)
def test_a_price_belongs_to_the_target_before_it(given, prices, tmp_path, monkeypatch):
    figures = dict(parts=dict.fromkeys(PARTS, 1), step_seconds=3600, step_seconds_range=[1, 9000])
    monkeypatch.setattr(Planner, "everything", lambda *_: Row("cpu", 3, 3, **figures))
    rows = rows_of(tmp_path, TOY, "--config.total_steps=10", *given.split())
    assert [row["run_cost"] for row in rows] == [price and 30 * price for price in prices]


@pytest.mark.parametrize("flag", ["--budget", "--mem_fraction", "--per_device_batch", "--config"])
def test_a_second_value_does_not_replace_the_first(flag):
    second = "0.5" if flag == "--mem_fraction" else "2"
    with pytest.raises(UserError, match=f"{flag} has two values"):
        plan_command.main([f"--config={TOY}", "--target=cpu", flag, "1", flag, second])


@pytest.mark.parametrize(
    "given", ["--price=1 --target=cpu:1 --price=2", "--target=cpu:1 --price=1 --price=2"]
)
def test_a_price_without_a_target_of_its_own_is_refused(given):
    with pytest.raises(UserError, match="no --target of its own"):
        plan_command.main([f"--config={TOY}", *given.split()])


@settings(max_examples=200)
@given(
    fixed=st.floats(0.01, 0.7),
    largest=st.integers(1, 100_000),
    start=st.sampled_from([1, 32, 256, 4096, 32768]),
    plateau=st.floats(1.0, 1.2),
)
def test_the_search_finds_the_limit(fixed, largest, start, plateau):
    """Peaks are affine, but at small batches only the input grows: the optimizer sets the rest."""
    limit = Row("cpu", 1, capacity_bytes=16 * GIB).limit
    slope = (1 - fixed) * limit / (largest + 0.5)

    def compile_(size):
        peak = int(max(fixed * limit * plateau + 0.02 * slope * size, fixed * limit + slope * size))
        row = Row("cpu", 1, peak_bytes=peak)
        row.parts = {"activations_and_temporaries": peak - int(0.8 * fixed * limit)}
        row.judge(16 * GIB)
        return row

    rows = max_batch.probe(compile_, start)
    assert len(rows) <= 5
    assert 0.97 * largest <= max(size for size, row in rows.items() if row.fits) <= largest


@pytest.mark.slow
def test_max_batch_is_confirmed_by_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "capacity_of", lambda _: 4 * MIB)
    rows = rows_of(tmp_path, TOY, "--target=cpu:2", "--max_batch")
    (answer,) = [row for row in rows if row["answer"]]
    assert len(rows) <= 5
    assert answer["fits"]
    more = math.ceil(answer["batch_size"] / 2 * 1.03)
    assert not rows_of(tmp_path, TOY, "--target=cpu:2", f"--per_device_batch={more}")[0]["fits"]


def test_max_batch_exits_1_when_nothing_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "capacity_of", lambda _: 16)
    rows = rows_of(tmp_path, TOY, "--target=cpu:2", "--max_batch", status=1)
    assert rows
    assert not any(row["answer"] or row["fits"] for row in rows)


@pytest.mark.slow
def test_training_stops_if_the_step_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "capacity_of", lambda _: 16)
    argv = [f"--config={TOY}", f"--workdir={tmp_path}", "--config.lr=0.5", "--fake_devices=2"]
    with pytest.raises(
        UserError, match=r"(?s)of 16 B free. --force.*no setting of the levers fits"
    ):
        train_command.main(argv)
    assert not (tmp_path / "metrics.jsonl").exists()
    assert train_command.main([*argv, "--force"]) == 0
    assert read_metrics(tmp_path)[-1]["memory/host_bytes"] > 50 * MIB


def test_any_function_can_be_planned():
    mesh = target_mesh("cpu:4")
    assert mesh == make_mesh(4)
    x = jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    w = jax.ShapeDtypeStruct((256, 512), jnp.float32)
    row = plan_function(jnp.matmul, x, w, target="cpu:4")
    assert row.parts["arguments_and_outputs"] == 4 * (256 * 256 + 256 * 512 + 256 * 512)
    assert sum(row.parts.values()) == row.peak_bytes
    assert row.fits


@pytest.mark.compiler
@pytest.mark.parametrize("split", [True, False])
def test_an_argument_on_the_host_stays_there(split):
    mesh = target_mesh("t4:2").abstract_mesh if split else make_mesh(1)
    on_host = NamedSharding(mesh, P("data"), memory_kind="pinned_host")
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32, sharding=on_host)

    def first_row(x):
        return jax.device_put(x, jax.memory.Space.Device)[0]

    row = plan_function(first_row, x, target="t4:2")
    assert row.host_bytes == (4 if split else 8) * MIB
    assert row.parts["arguments_and_outputs"] < MIB


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: the total memory required (65.25G) exceeds available HBM (15.75G).",
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 65.25G of 15.75G hbm.",
    ],
)
def test_a_tpu_overflow_gives_its_size(message):
    assert _refusal(message).peak == 65.25 * GIB


@pytest.mark.usefixtures("no_compiles")
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=h10:8", "Did you mean 'h100'.* tpu-v6e"),
        ("--target=tpu-v5e:12", "Valid counts: 1, 4, 8, 16, 32, 64, 128, 256"),
        ("--target=cpu:0", "from 1 to"),
        ("--target=cpu:3", "Use 126 or 129"),
        ("--vary=loss.colective=psum", "Did you mean 'loss.collective'"),
        ("--vary=loss.collective=psum,ring", "Valid: ppermute, psum, all_gather"),
        ("--vary=loss.tile", "KEY=A,B"),
        ("--mem_fraction=90", "at most 1"),
        ("--json=no/such/folder.json", "existing folder"),
    ],
)
def test_bad_input(flag, message):
    with pytest.raises(UserError, match=message):
        plan_command.main([f"--config={DIGITS}", flag])


@pytest.mark.parametrize(("target", "extra"), [("h100:8", "plan-gpu"), ("tpu-v4:8", "plan-tpu")])
def test_a_missing_compiler_gives_the_command(target, extra, monkeypatch):
    monkeypatch.setattr(compilers, "_version", {"jax": "1.2", "jaxlib": "1.2"}.get)
    with pytest.raises(UserError, match=re.escape(f'pip install ".[{extra}]"')):
        targets.parse(target)


def test_gpu_capacity_follows_the_allocators_share(monkeypatch):
    target = Target("a100-80", 8)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # No version's pool then grows.
    assert target.capacity() == pytest.approx(0.75 * 79.25 * GIB, rel=1e-3)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    assert target.capacity() == pytest.approx(0.9 * 79.25 * GIB, rel=1e-3)
    assert target.capacity(0.5) == pytest.approx(0.5 * 79.25 * GIB, rel=1e-3)


def measured_over_compiled(*more, **variables):
    """Runs one of the CPU cases of docs/benchmarks.md."""
    plain = "--config.dtype=float32", "--config.memory.remat=none", "--target=cpu:1", "--measure"
    (row,) = plan("configs/siglip_b16.py:variant=Ti/16", *plain, *more, environment=variables)
    print(f"planned {row['peak_bytes'] / GIB:.3f} GiB, measured {row['measured_bytes'] / GIB:.3f}")
    assert row["peak_bytes"] > GIB
    assert row["measured_step_seconds"] > 0
    return row["measured_bytes"] / row["peak_bytes"]


@pytest.mark.full
@pytest.mark.slow
def test_the_plan_is_within_10_percent_of_a_measured_run():
    assert measured_over_compiled("--per_device_batch=24") == pytest.approx(1, abs=0.1)


@pytest.mark.full
@pytest.mark.slow
def test_a_shallow_model_is_off_by_more_only_through_what_malloc_keeps():
    shallow = *flags({"model.image.depth": 2, "model.text.depth": 2}), "--per_device_batch=160"
    assert 1 < measured_over_compiled(*shallow) < 1.25
    assert 1 < measured_over_compiled(*shallow, MALLOC_MMAP_THRESHOLD_="65536") < 1.1


def test_a_variant_that_the_trainer_refuses_is_a_row():
    config = load_config("configs/segment_small.py")
    whole, split = sweep.cases(config, [Target("cpu", 1)], ["memory.microbatch=0,2"], None)
    assert whole.error is None
    assert "batch statistics" in split.error
    even, odd = sweep.cases(tiny_config(), [Target("cpu", 1)], ["model.text.num_heads=2,3"], None)
    assert even.error is None
    assert "must divide" in odd.error
