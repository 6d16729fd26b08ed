"""`keep_best` and `export --step`, with an evaluator whose values are given."""

import math

import jax
import numpy as np
import pytest
from etils import epath
from support import TOY, read_metrics

from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.evaluators import register_evaluator
from jaxmem.loop import training
from jaxmem.weights.exporting import export
from jaxmem.workdir.best import Best
from jaxmem.workdir.checkpoint import read_variables, saved_steps
from jaxmem.workdir.checkpointer import Checkpoints

SCORES = [9, math.nan, 2, 5, 5, math.inf, 1, 4, 6, 3]
"""By step. That of step 0 is never logged."""


@register_evaluator("scripted")
def scripted(name, options, config, mesh):
    return lambda model: {"score": SCORES[model.step]}


def train(folder, **keys):
    entry = dict(type="scripted", data=dict(split="test"), pp="decode", log_steps=1)
    keys = dict(keep_best="score", ckpt_keep_last=1, evals=dict(x=entry)) | keys
    return training.train(load_config(TOY, keys), jax.devices()[:2], str(folder))


def steps(folder):
    return saved_steps(epath.Path(folder))


def exported(folder, which):
    return export(str(folder), "npz", str(folder / "out.npz"), TOY, which)


def test_the_earliest_finite_best_outlasts_resumes_and_may_change(tmp_path):
    assert "best: step 3, with score = 5.0000" in str(train(tmp_path))
    assert steps(tmp_path) == [3, 6]
    assert train(tmp_path, total_steps=7).best == (3, "score", 5)
    assert (steps(tmp_path), exported(tmp_path, "best")) == ([3, 7], 3)
    saved = read_variables(epath.Path(tmp_path), 3)[1].params["head"]["bias"]
    assert any(np.array_equal(x, saved) for x in np.load(tmp_path / "out.npz").values())
    assert train(tmp_path, total_steps=9, keep_best="min:score").best == (9, "score", 3)
    assert (steps(tmp_path), exported(tmp_path, "best")) == ([3, 9], 9)


def test_no_later_command_costs_the_best_or_a_kept_checkpoint(tmp_path):
    train(tmp_path, total_steps=4, ckpt_steps=1, ckpt_keep_last=1)
    assert train(tmp_path, total_steps=5, keep_best="", evals={}).best == (3, "score", 5)
    assert (steps(tmp_path), exported(tmp_path, "best")) == ([3, 5], 3)
    assert train(tmp_path, total_steps=8, keep_best="", ckpt_keep_last=2).best == (8, "score", 6)
    assert steps(tmp_path) == [5, 8]
    train(tmp_path, total_steps=9, ckpt_keep_last=1)
    assert steps(tmp_path) == [5, 8, 9]


@pytest.mark.parametrize("change", ["no log", "other data"])
def test_the_best_stays_when_values_cannot_be_compared(tmp_path, change):
    train(tmp_path)
    if change == "no log":
        (tmp_path / "metrics.jsonl").unlink()
    split = "test[:5]" if change == "other data" else "test"
    entry = dict(type="scripted", data=dict(split=split), pp="decode", log_steps=1)
    train(tmp_path, total_steps=8, evals=dict(x=entry))
    assert {3, 8} <= set(steps(tmp_path))


LOWER = """training_loss val/loss accuracy/loss loss/output val/loss/feature val/loss/denoising
z/distill/x_task_error negative_logit val/mask/overflows val/error_rate val/fid_score
min:accuracy"""
HIGHER = """accuracy loss/accuracy val/prec@1 z/0shot/loss_accuracy z/retr/x_txt2img_recall@10
z/pets_10shot-seed-0 a/pets_5shot-seed-2 z/knn/x_accuracy z/seg/x_miou z/seg/x_pixel_accuracy
val/positive_logit feature_spread f1_score max:val/loss"""
UNSAID = "temperature bias l2_grads loss_scale mask/context_length loss/x neg_loss anomaly_score"


@pytest.mark.parametrize(("names", "wanted"), [(LOWER, 1), (HIGHER, 3), (UNSAID, None)])
def test_the_name_of_a_metric_says_which_way_is_better(names, wanted):
    for name in names.split():
        best = Best(name)
        for step in 1, 2, 3:
            best.note({"step": step, best.name: step / 10})
        assert (None if best.is_guess else best.among([1, 2, 3])) == wanted, name


def test_the_best_stays_until_a_better_one_is_whole(tmp_path, monkeypatch):
    save = Checkpoints.save

    def die_at_8(self, step, *rest):
        if step == 8:
            raise KeyboardInterrupt
        save(self, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", die_at_8)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, total_steps=9, ckpt_steps=7)
    assert read_metrics(tmp_path)[-1]["score"] == 6
    assert (steps(tmp_path), exported(tmp_path, "best")) == ([3, 7], 3)
    train(tmp_path, total_steps=9, ckpt_steps=7)
    assert (steps(tmp_path), exported(tmp_path, "best")) == ([8, 9], 8)


def test_a_metric_of_the_step_serves_too(tmp_path):
    summary = train(tmp_path, keep_best="training_loss", evals={})
    lowest = min(read_metrics(tmp_path), key=lambda line: line["training_loss"])
    assert summary.best == (lowest["step"], "training_loss", lowest["training_loss"])
    assert steps(tmp_path) == sorted({lowest["step"], 6})


def test_mistakes_name_what_there_is(tmp_path):
    with pytest.raises(UserError, match=r"keep_best 'scor'\. Did you mean 'score'.*training_loss"):
        train(tmp_path / "run", keep_best="min:scor")
    with pytest.raises(UserError, match="Set keep_best=max:l2_grads or keep_best=min:l2_grads"):
        train(tmp_path / "run", keep_best="l2_grads")
    assert not (tmp_path / "run").exists()
    train(tmp_path, keep_best="", ckpt_steps=4, ckpt_keep_last=2)
    for which, message in ("5", "no checkpoint of --step 5"), ("best", "needs keep_best"):
        with pytest.raises(UserError, match=f"{message}.*: 4, 6"):
            exported(tmp_path, which)


def test_a_run_of_the_first_release_keeps_the_highest_loss_that_it_chose(tmp_path):
    train(tmp_path, keep_best="max:training_loss", log_training_steps=1)
    highest = max(read_metrics(tmp_path), key=lambda line: line["training_loss"])["step"]
    assert steps(tmp_path) == [highest, 6] != [6, 6]
    (tmp_path / "config_origin.json").unlink()
    stored = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(stored.replace("max:training_loss", "training_loss"))
    train(tmp_path, keep_best="training_loss", log_training_steps=1, total_steps=7)
    assert highest in steps(tmp_path)
