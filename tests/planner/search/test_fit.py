"""The search for settings, against exhaustive searches of a made-up model and of real compiles."""

import itertools
import json
import logging
import re
import shlex
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from processes import two_hosts
from support import DIGITS, TINY, TOY, flags, read_metrics, tiny_config

from jaxmem import plan, train
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.errors import UserError
from jaxmem.loop import memory
from jaxmem.planner import Row, cards, planning, targets
from jaxmem.planner.planning import Planner
from jaxmem.planner.search import candidates, fit
from jaxmem.planner.targets import Target
from jaxmem.planner.timing.kernels import Attention, Kernel, Matmul
from jaxmem.planner.traced import arithmetic
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.planner.traced.sketch import Sketch
from jaxmem.runtime.compiling import STAND_IN
from jaxmem.step.builder import Step

pytestmark = pytest.mark.usefixtures("default_generator")

REMATS = {"none": (3.0, 30), "dots": (3.1, 10), "attention": (3.5, 6), "full": (3.9, 2)}
"""The seconds and the activations of an example."""


class Model:
    """Stands in for the planner. Its estimates of temporaries are off by the factor `bias`."""

    def __init__(self, state, scores=1, bias=1.0, refused=()):
        self.state, self.scores, self.bias, self.refused = state, scores, bias, refused
        self.compiled, self.estimated = [], []

    def truth(self, setting, target):
        micro, remat, attention, sharding, offload, *loss = setting.values()
        remat = "full" if "activations" in offload else remat
        weights = self.state // (target.count if sharding == "fsdp" else 1)
        moments = 2 * self.state // (1 if sharding == "replicate" else target.count)
        each = REMATS[remat][1] + self.scores * (attention == "auto")
        passes, gathers = 256 // (micro or 256), "all_gather" in loss
        seconds = 256 * (REMATS[remat][0] + bool(micro) + 0.2 * (attention != "auto") - gathers / 5)
        seconds += passes * (10 + 20 * (sharding == "fsdp")) + 5 * (sharding == "optimizer")
        each -= "activations" in offload
        seconds += 200 * ("activations" in offload)
        temporaries = weights + 1000 * each * (micro or 256) + 2000 * gathers
        plain = weights + moments + 25_600, 25_600, weights, temporaries, seconds, 1
        return Estimate(*plain, moments, moments // 9, moments / 2000).offloading(
            offload, passes, 1
        )

    def estimate(self, config, target, witness):
        self.estimated.append(config.setting)
        truth = self.truth(config.setting, target)
        times = dict(seconds=truth.seconds / 2, moments_seconds=truth.moments_seconds / 2)
        return truth._replace(temporaries=truth.temporaries * self.bias, **times)

    def step(self, config, target):
        self.compiled.append(config.setting)
        row, truth = Row(target.name, target.count), self.truth(config.setting, target)
        if len(self.compiled) in self.refused:
            row.error = "INTERNAL: a fault of the compiler"
        else:
            row.peak_bytes, row.step_seconds = truth.peak, truth.seconds
            row.collective_bytes = 3 * 2**30
            row.parts = {"state": truth.resident, "activations": truth.temporaries}
        row.judge(target.capacity())
        return row


@pytest.fixture(scope="module")
def search():
    """Searches a `Model` on 8 devices. Returns the answer, the rows and the true best seconds."""
    config = tiny_config({"input.batch_size": 8 * 256, "loss.tile": 0})
    ladders = candidates.ladders(config, Target("h100", 8))
    every = [dict(zip(ladders, x, strict=True)) for x in itertools.product(*ladders.values())]

    def run(model, budget, held=()):
        target = Target("h100", 8, budget)
        with pytest.MonkeyPatch.context() as patch:  # Checking each config would take too long.
            patch.setattr(candidates, "ladders", lambda *_: dict(ladders))
            patch.setattr(candidates, "override", lambda _, x: SimpleNamespace(setting=x))
            patch.setattr(fit, "_lora_remedy", lambda *_: "")
            rows = fit.search(model, config, target, held)
        truths = [model.truth(setting, target) for setting in every]
        best = min((x.seconds for x in truths if x.peak <= rows[0].limit), default=None)
        return next((row for row in rows if row.answer), None), rows, best

    return run


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(
    budget=st.floats(4.5, 7.2).map(lambda x: int(10**x)),
    state=st.sampled_from([1_000, 50_000, 400_000]),
    scores=st.sampled_from([1, 20]),
    bias=st.sampled_from([0.5, 1, 2]),
)
def test_finds_the_fastest_in_four_compiles(search, budget, state, scores, bias):
    answer, _, best = search(model := Model(state, scores, bias), budget)
    assert len(model.compiled) <= 4
    assert (answer is None) == (best is None)
    if answer:
        assert answer.fits
        assert answer.step_seconds <= 1.03 * best


def test_one_compile_is_enough_if_no_other_setting_can_be_told_apart(search):
    for budget in 10**8, 4 * 10**6:  # Without remat, and with it.
        answer, _, best = search(model := Model(1000), budget)
        assert model.compiled == [answer.settings]
        assert answer.step_seconds == best


def test_combinations_that_are_foreseen_to_be_slow_are_not_traced(search):
    search(model := Model(1000), 10**8)
    tried = {
        (x["memory.remat"], x["memory.attention"], x["memory.sharding"]) for x in model.estimated
    }
    assert len(tried) <= 12  # Of 24.


@pytest.mark.parametrize(("patience", "lines"), [(60, 1), (0, 2)])
def test_the_estimated_best_is_logged_before_any_compile(
    search, patience, lines, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "jaxmem")
    monkeypatch.setattr(fit, "_FIRST_WORD_SECONDS", patience)
    model = Model(1000)
    logged, compile_ = [], model.step
    model.step = lambda *args: logged.extend(caplog.messages) or compile_(*args)
    search(model, 4 * 10**6)
    assert len(logged) == lines
    assert logged[-1].startswith("Estimated best on h100:8, not yet compiled")
    assert "--config.memory.remat=dots" in logged[-1]


def test_a_later_plan_recalls_estimates_while_their_witness_stays(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    traced = []
    monkeypatch.setattr(Planner, "_build", lambda *_: None)
    monkeypatch.setattr(
        Estimate, "of", lambda *_: traced.append(1) or Estimate(len(traced), 0, 0, 0.5, 0.1, 0)
    )
    config, target = load_config(TOY), Target("t4", 1)
    witness = Estimate(9, 9, 9, 9, 9, 9)
    first = Planner().estimate(config, target, witness)
    assert Planner().estimate(config, target, witness) == first
    assert Planner().estimate(config, target, witness._replace(seconds=8)) != first
    assert Planner().estimate(config, target) != Planner().estimate(config, target)


def test_a_run_that_fits_is_not_sharded_and_has_runners_up(search):
    answer, _, _ = search(model := Model(1000), 10**8)
    plainest = [0, "none", "auto", "replicate", "none"]
    assert list(answer.settings.values()) == [*plainest, "all_gather", 0]
    assert len(answer.runners_up) == 4
    for other in answer.runners_up:
        truth = model.truth(other["settings"], Target("h100", 8))
        assert other["step_seconds"] == pytest.approx(truth.seconds)
        assert other["slowdown"] == pytest.approx(truth.seconds / answer.step_seconds - 1)
        assert other["compiled"] == (other["settings"] in model.compiled)


def test_fsdp_with_microbatches_is_shown_beside_what_sends_less(search):
    answer, _, _ = search(Model(400_000), 300_000)
    assert (answer.settings["memory.sharding"], len(answer.notes)) == ("fsdp", 1)
    assert re.search(r"sends 3\.00 GiB.*sharding=optimizer.*-\d+%.* needs", answer.notes[0])


@pytest.mark.parametrize(
    ("state", "budget", "offload"),
    [
        (400_000, 3 * 10**6, "none"),
        (1000, 31_200, "inputs"),
        (4 * 10**6, 2 * 10**6, "optimizer"),
        (80_000, 25_800, "inputs+activations+optimizer"),
    ],
)
def test_no_more_is_offloaded_than_the_fastest_way_to_fit_needs(search, state, budget, offload):
    answer, _, best = search(Model(state), budget)
    assert answer.settings["memory.offload"] == offload
    assert answer.step_seconds <= 1.03 * best


@pytest.mark.parametrize("offload", ["inputs", "optimizer", "inputs+optimizer"])
def test_a_trace_without_offloading_foretells_one_with_it(offload):
    keys = {"model.classes": 1000, "input.batch_size": 512, "memory.microbatch": 64}
    plain, traced = (
        Estimate.of(Step(load_config(TOY, keys | more), jax.devices()[:1]), cards.load("t4"))
        for more in ({}, {"memory.offload": offload})
    )
    foretold = plain.offloading(offload, passes=8, prefetch=1)
    assert foretold.resident == traced.resident
    assert foretold.peak == pytest.approx(traced.peak, rel=0.1)
    assert foretold.seconds == pytest.approx(traced.seconds, rel=0.2)


def test_lora_is_named_but_not_chosen_when_nothing_fits():
    config = load_config(TOY, {"model.classes": 4000, "input.batch_size": 2})
    weights = 4 * 576 * 4000
    for budget, verdict in (4 * weights, "would fit"), (weights // 4, "would not fit either"):
        rows = fit.search(Planner(), config, Target("cpu", 1, budget))
        assert not any(row.answer for row in rows)
        notes = " ".join(note for row in rows for note in row.notes)
        assert f"LoRA changes the result, and {verdict}: --config.lora.rank=16" in notes


def test_a_varied_lever_is_held(search):
    answer, _, _ = search(Model(1000), 10**8, held=["loss.collective"])
    assert answer.settings["loss.collective"] == "ppermute"


def test_a_loss_setting_on_the_command_line_is_held(monkeypatch):
    seen = []
    monkeypatch.setattr(fit, "plan", lambda *args: seen.extend(args[-1]) or [Row("cpu", 2)])
    chosen = flags(TINY | {"loss.collective": "psum", "memory.remat": "full"})
    plan.main([f"--config={DIGITS}", *chosen, "--target=cpu:2", "--fit"])
    assert "loss.collective" in seen
    assert "memory.remat" not in seen


def test_a_refusal_rules_out_only_its_own_setting(search):
    answer, rows, best = search(Model(1000, refused=[1]), 10**8)
    assert rows[0].error
    assert answer.step_seconds <= 1.03 * best


def test_says_what_is_too_large_and_how_many_devices_would_do(search):
    answer, (row,), _ = search(Model(5 * 10**6), 10**6, held=["memory.offload"])
    assert answer is None
    assert "largest part is state" in row.notes[0]
    assert "About 32 devices would do" in row.notes[0]


def test_a_sketch_fuses_elementwise_work_and_multiplies_out_loops():
    def layers(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.tanh(2 * (x @ w) + 1), x), x, weights)[1].sum()

    traced = jax.jit(layers).trace(jnp.ones((64, 32)), jnp.ones((10, 32, 32)))
    sketch, x, w = Sketch.of(traced, [], 0, "gpu", 1), 4 * 64 * 32, 4 * 32 * 32
    assert sketch.temporaries == 10 * x + x + w  # All inputs, one product and its weights.
    assert sketch.kernels[Kernel(x + w + x, 2 * 64 * 32 * 32, shape=Matmul(1, 64, 32, 32))] == 10
    assert sketch.kernels.total() == 10 * 4 + 1  # Slice, product, tanh and stacking; the sum.


def attention(q, k):
    call = jax.ffi.ffi_call(STAND_IN, jax.ShapeDtypeStruct(q.shape, q.dtype))
    return call(q, k, flops=2 * 5 * q.size * k.shape[1])


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (jax.lax.batch_matmul, [(2, 3, 7), (2, 7, 5)], Matmul(2, 3, 5, 7)),
        (
            lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"),
            [(2, 3, 6, 6), (8, 3, 3, 3)],
            Matmul(1, 2 * 4 * 4, 8, 3 * 3 * 3),
        ),
        (attention, [(2, 9, 3, 16), (2, 7, 3, 16)], Attention(2 * 3, 9, 7, 16, matmuls=5)),
    ],
)
def test_a_trace_gives_the_shapes_that_the_time_model_takes(function, shapes, expected):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x, "float32") for x in shapes))
    assert arithmetic.product(jaxpr.eqns[-1]) == expected


@pytest.mark.full
@pytest.mark.slow
def test_against_compiling_every_setting():
    shape = dict(width=32, depth=3, mlp_dim=128, num_heads=2)
    sizes = {"input.batch_size": 121, "model": shape}  # So its micro-batches are 11 and 1.
    config = load_config("configs/vit_digits.py", sizes)
    planner, ladders = Planner(), candidates.ladders(config, Target("cpu", 1))
    held = ["memory.attention"]
    rows = [
        planner.step(
            override(config, {"memory.microbatch": m, "memory.remat": r}), Target("cpu", 1)
        )
        for m, r in itertools.product(ladders["memory.microbatch"], ladders["memory.remat"])
    ]
    for peak in sorted(row.peak_bytes for row in rows)[::2]:
        target = Target("cpu", 1, budget=int(1.02 * peak / (1 - rows[0].margin)))
        (answer,) = [row for row in fit.search(planner, config, target, held) if row.answer]
        best = min(row.step_seconds for row in rows if row.peak_bytes <= answer.limit)
        assert answer.peak_bytes <= answer.limit
        assert answer.step_seconds <= 1.03 * best


@pytest.mark.full
@pytest.mark.compiler
def test_a_smaller_tile_is_chosen_only_if_the_default_does_not_fit():
    """The towers are tiny, so nearly all memory is the loss's."""
    keys = {"model.out_dim": 768, "model.text.vocab_size": 32, "input.pp": "value_range(-1,1)"}
    keys |= {"input.batch_size": 8 * 4096, "memory.remat": "none"}
    config = load_config("configs/siglip_b16.py:variant=mu/16,res=16,max_len=4", keys)
    planner, target = Planner(), Target("h100", 8)
    held = set(candidates.ladders(config, target)) - {"loss.tile"}
    default = planner.step(config, target)

    for share, tile in (1.15, 0), (0.9, 2048):
        budget = int(share * default.peak_bytes / (1 - default.margin))
        rows = fit.search(planner, config, Target("h100", 8, budget), held)
        assert [row.settings["loss.tile"] for row in rows if row.answer] == [tile]


@pytest.fixture
def small_devices(monkeypatch):
    """The flags of a toy run that fits its device only in micro-batches."""
    for module in targets, memory:
        monkeypatch.setattr(module, "capacity_of", lambda _: 2**21)
    return [f"--config={TOY}", "--config.input.batch_size=512", "--config.total_steps=2"]


@pytest.mark.slow
def test_the_printed_command_trains(small_devices, tmp_path, capsys):
    assert plan.main([*small_devices, "--target=cpu:1", "--fit"]) == 0
    out = capsys.readouterr().out
    words = shlex.split(out.splitlines()[-1])
    assert words[:3] == ["python", "-m", "jaxmem.train"]
    assert train.main([*words[3:], f"--workdir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["memory"]["microbatch"] > 1
    assert len(read_metrics(tmp_path)) == 2


@pytest.mark.slow
def test_plan_and_train_say_what_to_change(small_devices, tmp_path, capsys, monkeypatch):
    with pytest.raises(UserError, match="To make it fit") as refusal:
        train.main([*small_devices, "--fake_devices=1", f"--workdir={tmp_path}"])
    advice = re.findall(r"--config\.\S+", str(refusal.value))
    compiles, compile_traced = [], planning.compile_traced
    monkeypatch.setattr(
        planning, "compile_traced", lambda *x, **k: compiles.append(x) or compile_traced(*x, **k)
    )
    assert plan.main([*small_devices, "--target=cpu:1"]) == 0
    assert re.findall(r"--config\.\S+", capsys.readouterr().out) == advice
    assert len(compiles) <= 1
    assert train.main([*small_devices, *advice, "--fake_devices=1", f"--workdir={tmp_path}"]) == 0


@pytest.mark.slow
def test_train_fits_itself_and_resumes_on_larger_devices(
    small_devices, tmp_path, monkeypatch, caplog
):
    def microbatch(*more):
        argv = [*small_devices, "--fake_devices=1", f"--workdir={tmp_path}", "--fit", *more]
        assert train.main(argv) == 0
        return json.loads((tmp_path / "config.json").read_text())["memory"]["microbatch"]

    caplog.set_level(logging.INFO, "jaxmem")
    assert (chosen := microbatch()) > 1
    assert f"--fit chose --config.memory.microbatch={chosen} " in caplog.text
    for module in targets, memory:
        monkeypatch.setattr(module, "capacity_of", lambda _: 2**30)
    assert microbatch("--config.total_steps=3") == 0
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3]


UNEVEN_HOSTS = f"""
import jax
from jaxmem.config import load_config
from jaxmem.planner import targets

targets.capacity_of = lambda _: 2**30 if jax.process_index() else 2**21

def get_config():
    return load_config({TOY!r}, {{"input.batch_size": 2048, "total_steps": 1, "spmd": "pmap"}})
"""


@pytest.mark.full
@pytest.mark.slow
def test_hosts_that_would_choose_differently_follow_the_first(tmp_path):
    (file := tmp_path / "config.py").write_text(UNEVEN_HOSTS)
    with two_hosts(f"--config={file}", f"--workdir={tmp_path}/run", "--fit") as pair:
        leader, _ = (process.ends_with(0) for process in pair)
    assert re.search(r"--fit chose --config.memory.microbatch=[1-9]", leader)
    assert "Trained 1 steps" in leader


def test_when_nothing_fits_the_status_is_1(capsys):
    assert plan.main([f"--config={TOY}", "--target=cpu:1", "--budget=1e-5", "--fit"]) == 1
    assert "Nothing fits" in capsys.readouterr().out


@pytest.mark.compiler
def test_cudnn_is_planned_with_a_stand_in_and_says_so(capsys):
    cudnn = flags(TINY | {"memory.attention": "cudnn", "dtype": "bfloat16", "loss.tile": 0})
    cudnn.append("--config.model.image.num_heads=1")
    held = "--vary=memory.remat=none", "--vary=memory.microbatch=0"
    argv = [f"--config={DIGITS}", *cudnn, *held, "--target=h100:1", "--mem_fraction=0.9"]
    assert plan.main([*argv, "--fit"]) == 0
    out = capsys.readouterr().out
    assert "a call with the same buffers" in " ".join(out.split())
    assert "--config.memory.attention=cudnn" in out
    assert "--mem_fraction=0.9" in out
