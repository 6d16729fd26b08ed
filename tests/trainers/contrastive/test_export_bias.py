"""The bias that an export gives to a SigLIP model after training with the softmax loss."""

import json

import numpy as np
import pytest
from jaxmem.trainers.contrastive import bias, trainer
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from support import tiny_config
from weights_support import random_run

from jaxmem.runtime.hub import Repo
from jaxmem.trainer import Variables
from jaxmem.weights.exporting import export


def row(margin):
    """Returns the logits of a true pair and of 255 wrong ones, and their softmax loss."""
    logits = np.random.default_rng(0).normal(1.5, 1, 256)
    logits[0] = 1.5 + margin
    return logits, logsumexp(logits) - logits[0]


@pytest.mark.parametrize("margin", [0, 6, 15])
def test_the_fitted_bias_minimises_the_sigmoid_loss(margin):
    logits, loss = row(margin)
    signs = np.r_[-1, np.ones(255)]
    best = minimize_scalar(lambda b: np.logaddexp(0, signs * (logits + b)).sum(), (-30, 0)).x
    assert bias.fitted(logits[0], loss) == pytest.approx(best, abs=0.05)


@pytest.mark.parametrize(
    ("margin", "shift", "kept"), [(12, 0, True), (2, 0, True), (12, 15, False), (12, -15, False)]
)
def test_the_earlier_bias_is_kept_unless_the_logits_have_moved(margin, shift, kept):
    logits, loss = row(margin)
    chosen = bias.choose(-12.9, logits[0] + shift, loss)
    assert (chosen == -12.9) == kept
    assert (logits[1:] + shift + chosen).max() < -3
    assert margin < 12 or logits[0] + shift + chosen > 0


def test_a_relative_model_init_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("start.npz", b=[-12.5])
    workdir, _ = random_run(tmp_path / "run", {"loss.kind": "softmax", "model_init": "start.npz"})
    monkeypatch.chdir(workdir)
    export(workdir, "hf", str(tmp_path / "out"))
    assert Repo(str(tmp_path / "out")).tensors()["logit_bias"] == -12.5


def test_an_export_takes_it_from_the_log_of_its_step(tmp_path):
    workdir, variables = random_run(tmp_path / "run", {"loss.kind": "softmax"})
    same = dict(training_loss=1.0, temperature=float(np.exp(variables.params["t"][0])))
    lines = [dict(step=step, positive_logit=step + 4.0, **same) for step in (1, 3, 9)]
    (tmp_path / "run" / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"st')
    export(workdir, "hf", str(tmp_path / "out"))
    found = Repo(str(tmp_path / "out")).tensors()["logit_bias"]
    np.testing.assert_allclose(found, [bias.fitted(7.0, 1.0)], rtol=1e-5)


@pytest.mark.parametrize(("start", "expected"), [({"b": [-12.5]}, [-12.5]), ({"t": [1.0]}, [])])
def test_open_clips_layout_gets_a_bias_only_if_the_start_had_one(tmp_path, start, expected):
    np.savez(tmp_path / "start.npz", **start)
    config = tiny_config({"loss.kind": "softmax", "model_init": str(tmp_path / "start.npz")})
    exported = trainer.before_export_open_clip(config, Variables({"t": np.ones(1)}, {}, {}), [])
    assert list(exported.params.get("b", [])) == expected
