"""Plans count the evaluators, and evaluators honour the micro-batch."""

import json

import jax
import numpy as np
import pytest
from planning import GIB, MIB
from support import (
    TOY,
    random_batch,
    random_variables,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
)

from jaxmem import plan, train
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import memory
from jaxmem.planner import Row, evaluation, planning
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.evaluation import EvaluatorPlan
from jaxmem.planner.planning import Planner
from jaxmem.planner.search import max_batch
from jaxmem.planner.targets import Target, parse
from jaxmem.step.builder import Step
from jaxmem.trainer import Context

GREEDY = """
import dataclasses
import jax.numpy as jnp
import toy_trainer
from toy_trainer import KEYS

def get_config():
    config = toy_trainer.get_config()
    config.trainer = __file__
    config.evals.big = dict(type="probe", data={}, fit_data={}, pp=config.input.pp)
    return config

def build(config):
    toy = toy_trainer.build(config)

    def image(variables, batch, ctx):
        waves = jnp.sin(toy.forward(variables, batch, ctx)[:, :1] + jnp.arange(2.0**18))
        return jnp.sort(waves)[:, -2:]

    return dataclasses.replace(toy, predict={"image": image})
"""
"""Each example takes 1 MiB in evaluation, and next to nothing in training."""


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    file = tmp_path_factory.mktemp("trainer") / "greedy.py"
    file.write_text(GREEDY)
    return str(file)


def rows_of(config, folder, *flags):
    out = folder / "plan.json"
    assert plan.main([f"--config={config}", "--target=cpu:1", f"--json={out}", *flags]) == 0
    return json.loads(out.read_text())["rows"]


def planned(config, devices=1):
    return EvaluatorPlan(Step(config, jax.devices()[:devices]))


@pytest.mark.slow
def test_a_step_that_fits_beside_an_evaluator_that_does_not(greedy, tmp_path, capsys):
    report = tmp_path / "plan.html"
    (row,) = rows_of(greedy, tmp_path, f"--budget={12 / 1024}", f"--report={report}")
    assert row["peak_bytes"] < MIB
    assert 16 * MIB < row["eval_bytes"] < 3.1 * 16 * MIB
    assert row["fits"] is False
    out = capsys.readouterr().out
    assert "evaluators" in out.splitlines()[0]
    assert "The step fits, but evals.big needs" in out
    assert "--config.memory.microbatch=" in out
    assert "<th>evaluators</th>" in report.read_text()
    (row,) = rows_of(greedy, tmp_path, f"--budget={12 / 1024}", "--config.evals.big=None")
    assert (row["eval_bytes"], row["fits"]) == (None, True)


def test_fit_finds_a_microbatch_for_the_evaluator(greedy, tmp_path):
    rows = rows_of(greedy, tmp_path, f"--budget={12 / 1024}", "--fit")
    (answer,) = [row for row in rows if row["answer"]]
    assert answer["settings"]["memory.microbatch"] in (2, 4, 8)
    limit = (1 - Row("cpu", 1).margin) * 12 * MIB
    assert 0.4 * limit < answer["eval_bytes"] <= limit


@pytest.mark.parametrize("start", [1, 64, 4096])
def test_the_largest_batch_is_that_of_the_evaluator(start):
    def compiled(size):
        row = Row("cpu", 1, peak_bytes=1000 + size, eval_bytes=1000 + 70 * min(size, 256))
        row.parts = {"activations_and_temporaries": size}
        row.judge(round(8000 / (1 - row.margin)))
        return row

    rows = max_batch.probe(compiled, start)
    assert 97 <= max(size for size, row in rows.items() if row.fits) <= 100


@pytest.mark.slow
def test_training_stops_before_an_evaluator_that_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "capacity_of", lambda _: 12 * MIB)
    loss = 'dict(type="loss", data=dict(split="test[:4]"), batch_size=30_000)'
    argv = [f"--config={TOY}", f"--workdir={tmp_path}", f"--config.evals.val={loss}"]
    with pytest.raises(UserError, match=r"(?s)evals.val needs .* --force.*memory.microbatch"):
        train.main(argv)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_training_compiles_no_evaluator_that_is_far_from_the_limit(greedy):
    row = Row("cpu", 1)
    planned(load_config(greedy)).add_to(row, lambda *_: pytest.fail("It compiled."), GIB)
    assert row.eval_bytes is None


@pytest.mark.parametrize(("capacity", "expected"), [(GIB, ["large"]), (4 * MIB, ["large", "less"])])
def test_a_clearly_smaller_program_is_compiled_only_near_the_limit(capacity, expected, monkeypatch):
    monkeypatch.setattr(evaluation, "fingerprint", lambda traced: traced)
    evaluators = planned(load_config(TOY))
    sizes = {"large": 3 * MIB, "less": MIB}
    evaluators._calls = [evaluation._Call(name, name, 0, size) for name, size in sizes.items()]
    row, compiled = Row("cpu", 1, capacity_bytes=capacity), []
    evaluators.add_to(row, lambda name, _: compiled.append(name) or Footprint(sizes[name]))
    assert compiled == expected
    assert row.eval_name == "large"


def test_equal_programs_are_compiled_once(greedy, monkeypatch):
    compiled, compile_traced = [], planning.compile_traced

    def counting(*arguments, **options):
        compiled.append(arguments)
        return compile_traced(*arguments, **options)

    monkeypatch.setattr(planning, "compile_traced", counting)
    config = load_config(greedy)
    config.evals.other = dict(config.evals.big, pp="decode|value_range(-1,1)")
    assert Planner(cache=None).step(config, Target("cpu", 1)).eval_bytes
    assert len(compiled) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "entry"),
    [
        (tiny_config, dict(type="retrieval")),
        (tiny_config, dict(type="loss")),
        (tiny_classify, dict(type="classification", ema=True)),
        (tiny_ijepa, dict(type="probe", fit_data={})),
        (tiny_segment, dict(type="segmentation")),
        (tiny_distill, dict(type="denoising")),
        (tiny_distill, dict(type="samples", prompts=["one"])),
    ],
)
def test_shipped_evaluators_are_planned_without_data(make, entry):
    config = make({"input.data.name": "", "ema_decay": 0.9})
    data = {} if "prompts" in entry else dict(data=dict(split="test"), pp=config.input.pp)
    config.evals.x = entry | data
    evaluators = planned(config, 2)
    assert evaluators.notes == []
    assert evaluators.estimate > 0


def test_an_evaluator_is_planned_at_the_size_of_its_own_pictures():
    def estimate(side):
        pp = f"decode|decode_mask(11)|paired_fit({side})|value_range(-1,1)"
        return planned(
            tiny_segment({"evals.x": dict(type="segmentation", data={}, pp=pp)})
        ).estimate

    assert estimate(256) == pytest.approx(16 * estimate(64), rel=0.2)


def test_a_users_evaluator_is_planned_or_said_not_to_be(greedy, tmp_path):
    def plan_of(trainer, name, more=""):
        (tmp_path / name).write_text(f"{more}\ndef build(name, options, config, mesh): ...")
        entry = dict(type=str(tmp_path / name), data={}, pp="decode|value_range(-1,1)")
        config = load_config(trainer)
        config.evals = {"mine": entry}
        return planned(config)

    declared, silent = plan_of(greedy, "a.py", "NEEDS = ['image']"), plan_of(greedy, "b.py")
    assert declared.estimate == silent.estimate > 16 * MIB
    assert declared.notes == []
    assert "evals.mine does not say which" in silent.notes[0]
    assert "evals.mine is not planned" in plan_of(TOY, "b.py").notes[0]


def test_predict_takes_any_batch_a_microbatch_at_a_time(greedy):
    step = Step(load_config(greedy, {"memory.microbatch": 2}), jax.devices()[:2])
    variables, finish = random_variables(step), step.pipeline.device
    batch = {name: x[:14] for name, x in random_batch(step).items()}
    program = (
        step.predict.trace(variables, "image", step.batches.put(batch), finish).lower().compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 7 * MIB
    wanted = step.trainer.predict["image"](variables, finish(batch), Context())
    np.testing.assert_allclose(program(variables, step.batches.put(batch)), wanted, rtol=1e-3)


def test_a_coupled_loss_holds_outputs_and_no_images():
    def estimate(batch_size):
        keys = {"input.batch_size": batch_size, "memory.microbatch": 4, "loss.tile": 16}
        return planned(tiny_config(keys | {"evals.val": dict(type="loss", data={})})).estimate

    image_bytes = 8 * 24 * 3
    assert estimate(8192) - estimate(4096) < 4096 * image_bytes / 2


@pytest.mark.full
@pytest.mark.compiler
def test_the_loss_evaluator_of_b16_fits_where_its_step_does():
    keys = {"memory.offload": "inputs", "memory.microbatch": 128}
    keys["evals.val"] = dict(type="loss", data=dict(split="test"))
    row = Planner().step(load_config("configs/siglip_b16.py", keys), parse("rtx3060:1")[0])
    assert row.fits
    assert row.eval_bytes < row.peak_bytes < 5 * GIB
