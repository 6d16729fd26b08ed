"""An evaluator's held-out split comes from the split that the run trains on."""

import jax
from source_files import write
from support import TOY

from jaxmem.config import load_config
from jaxmem.data import open_for_training, open_source
from jaxmem.loop import evaluation
from jaxmem.step.builder import Step


def test_a_run_on_val_holds_out_a_share_of_val(tmp_path, monkeypatch):
    write(tmp_path, {f"{x}/cat/{n}.jpg": f"{x}{n}" for x in ("train", "val") for n in range(40)})
    data = dict(path=str(tmp_path), split="val", holdout=0.3)
    keys = {f"input.data.{key}": value for key, value in data.items()}
    config = load_config(TOY, keys | {"evals.held": dict(type="loss", data=dict(split="heldout"))})
    given = []
    monkeypatch.setattr(evaluation, "build_evaluator", lambda _, options, *x: given.append(options))
    evaluation.Evaluation(Step(config, jax.devices()[:1]), None)
    sources = open_for_training(data), open_source(given[0]["data"])
    images = [source[n]["image"].decode() for source in sources for n in range(len(source))]
    assert sorted(images) == sorted(f"val{n}" for n in range(40))
