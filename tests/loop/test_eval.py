"""`python -m jaxmem.eval`, from a workdir and from `model_init`."""

import json

import numpy as np
import pytest
from PIL import Image
from support import DIGITS, TINY, flags
from weights_support import SQUARE, random_run

import jaxmem.eval
from jaxmem import trees
from jaxmem.errors import UserError
from jaxmem.loop import memory
from jaxmem.planner.row import MARGINS


def evaluate(overrides, *more):
    jaxmem.eval.main(["--config", DIGITS, *flags(TINY | SQUARE | overrides), *more])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A workdir, the same weights as a .npz, and the overrides that add an evaluator."""
    folder = tmp_path_factory.mktemp("eval")
    workdir, variables = random_run(folder / "run")
    np.savez(folder / "x.npz", **trees.flatten(variables.params))
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(13, 4, 4, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")
    rows = (f"{i}.png,{i} cats\n" for i in range(13))
    (folder / "pairs.csv").write_text("image,caption\n" + "".join(rows))
    data, pp = dict(path=str(folder / "pairs.csv")), "decode|resize(16)|value_range(-1,1)"
    return (
        workdir,
        str(folder / "x.npz"),
        {"evals": dict(x=dict(type="retrieval", data=data, pp=pp))},
    )


def test_model_init_scores_as_the_checkpoint_does(run, capsys):
    workdir, npz, evals = run
    evaluate(evals, "--workdir", workdir)
    trained = json.loads(capsys.readouterr().out)
    evaluate(evals | {"model_init": npz, "seed": 1})
    assert json.loads(capsys.readouterr().out) == trained | {"step": 0}
    assert trained["step"] == 3
    assert 0 < trained["z/retr/x_img2txt_recall@10"] < 1


def test_mistakes(run, tmp_path):
    workdir, npz, evals = run
    with pytest.raises(UserError, match="no evals"):
        evaluate({"model_init": npz})
    with pytest.raises(UserError, match="Give --workdir, or set model_init"):
        evaluate(evals)
    with pytest.raises(UserError, match="no checkpoint"):
        evaluate(evals, "--workdir", str(tmp_path))
    with pytest.raises(UserError, match=r"txt/Embed_0/embedding: has \(260, 8\)"):
        evaluate(evals | {"model.text.vocab_size": 300}, "--workdir", workdir)


def test_an_evaluator_that_cannot_fit_is_refused_unless_forced(run, monkeypatch, capsys):
    workdir, npz, evals = run
    weights = sum(x.nbytes for x in np.load(npz).values())
    monkeypatch.setattr(memory, "capacity_of", lambda _: int(weights * 1.04 / (1 - MARGINS["cpu"])))
    with pytest.raises(UserError, match=r"evals\.x needs .* --config\.memory\.microbatch"):
        evaluate(evals, "--workdir", workdir)
    evaluate(evals, "--workdir", workdir, "--force")
    assert json.loads(capsys.readouterr().out)["step"] == 3
    monkeypatch.setattr(memory, "capacity_of", lambda _: weights // 2)
    with pytest.raises(UserError, match="The model needs"):
        evaluate(evals | {"model_init": npz})


def test_a_loss_is_planned_for_the_examples_that_there_are(run, monkeypatch, capsys):
    workdir, _, evals = run
    monkeypatch.setattr(memory, "capacity_of", lambda _: 2**23)
    loss = dict(type="loss", data=evals["evals"]["x"]["data"], batch_size=300_000)
    evaluate({"evals": dict(val=loss)}, "--workdir", workdir)
    assert json.loads(capsys.readouterr().out)["val/loss"] > 0
