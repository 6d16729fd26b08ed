"""What a run does before its first step: it scores `model_init`, and counts cut captions."""

import logging

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image
from support import TOY, read_metrics

from jaxmem.comparison.costs import DEVICE_PEAK, costs_of
from jaxmem.comparison.history import History
from jaxmem.config import load_config
from jaxmem.data import parse_pp
from jaxmem.data.loader.stream import Stream
from jaxmem.data.opening import open_source
from jaxmem.errors import UserError
from jaxmem.evaluators import register_evaluator
from jaxmem.loop import captions, training
from jaxmem.weights.exporting import export
from jaxmem.workdir.checkpoint import chosen_step

SCORES = [5, 2, 4, 3, 6]
TRAINER = f"""
import dataclasses, runpy
import numpy as np

toy = runpy.run_path({TOY!r})
KEYS = toy["KEYS"]

def load(variables, source):
    head = variables.params["head"] | {{"bias": np.full(16, 0.5, np.float32)}}
    return variables._replace(params={{"head": head}})

def build(config):
    return dataclasses.replace(toy["build"](config), load_pretrained=load)
"""
scored = []


@register_evaluator("counted")
def counted(name, options, config, mesh):
    def evaluate(model):
        scored.append(model.step)
        return {"z/score": SCORES[model.step]}

    return evaluate


@pytest.mark.slow
def test_the_start_is_scored_once_and_keep_best_tells_of_harm(tmp_path):
    trainer = tmp_path / "pretrained_toy.py"
    trainer.write_text(TRAINER)
    run = tmp_path / "run"

    def train(steps):
        entry = dict(type="counted", data=dict(split="test"), pp="decode", log_steps=1)
        keys = dict(trainer=str(trainer), model_init="any", keep_best="z/score", total_steps=steps)
        config = load_config(TOY, keys | {"evals": {"x": entry}})
        return training.train(config, jax.devices()[:1], str(run))

    summary = str(train(3))
    assert "z/score = 3.0000 (5.0000 before training)" in summary
    assert "best: step 2" in summary
    assert "did harm" in summary
    with pytest.raises(UserError, match=r"those of its model_init.*--step 2"):
        chosen_step(epath.Path(run), "best")

    summary = str(train(4))
    assert "z/score = 6.0000 (5.0000 before training)" in summary
    assert "did harm" not in summary
    assert scored.count(0) == 1
    assert [line["step"] for line in read_metrics(run)] == [0, 1, 2, 3, 4]

    out = str(tmp_path / "out.npz")
    assert export(str(run), "npz", out, str(trainer), "best", blend=0) == 4
    assert (np.load(out)["params/head/bias"] == 0.5).all()


@pytest.mark.slow
@pytest.mark.parametrize(("examples", "warns"), [(15, True), (16, False)])
def test_data_that_is_smaller_than_a_batch_gets_a_warning(tmp_path, caplog, examples, warns):
    keys = {"input.data.split": f"train[:{examples}]", "input.batch_size": 16, "total_steps": 1}
    training.train(load_config(TOY, keys), jax.devices()[:1], str(tmp_path))
    assert (f"only {examples} examples, so each batch of 16 repeats" in caplog.text) == warns


@pytest.mark.parametrize(("before", "training_peak"), [(5, 7), (7, None)])
def test_a_peak_that_the_first_evaluation_reached_is_not_trainings(before, training_peak):
    lines = {0: {DEVICE_PEAK: before, "eval/seconds": 1}, 1: {DEVICE_PEAK: 7}}
    assert costs_of(History("run", {}, lines, {})).training_peak == training_peak


@pytest.mark.parametrize(
    ("op", "said"),
    [
        ('tokenize(4,"bytes")', "50% of the captions are cut to 4"),
        ('tokenize(4,"bytes",pad_value=259)', "50% of"),
        ('lower|tokenize(max_len=4,model="bytes",eos="none")', "25% of"),
        ('tokenize(6,"bytes")', " 0% of"),
    ],
)
def test_a_caption_that_just_fits_is_not_cut(tmp_path, caplog, op, said):
    for text in "a", "abc", "abcd", "abcde":
        Image.new("RGB", (2, 2)).save(tmp_path / f"{text}.png")
        (tmp_path / f"{text}.txt").write_text(text)
    stream = Stream(open_source({"path": str(tmp_path)}), parse_pp(f"decode|{op}"), seed=0)
    with caplog.at_level(logging.INFO, "jaxmem"):
        captions.report_cuts(stream, range(4))
    assert said in caplog.text
