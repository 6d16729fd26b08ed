"""A path that is stored with weights runs only when the user asks for that trainer."""

import json
import shutil

import jax
import numpy as np
import pytest
from support import ROOT

import jaxmem
from jaxmem import export
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.errors import UserError
from jaxmem.loop import training
from jaxmem.loop.offline import evaluate
from jaxmem.step.builder import Step
from jaxmem.weights import describe
from jaxmem.workdir.runs import locate, read_config

RUN = ROOT / "tests" / "workdirs" / "format1"
MARKS = "\nimport pathlib; pathlib.Path(__file__).with_name('ran').touch()\n"


@pytest.fixture
def download(tmp_path):
    """A workdir whose config names a file beside it, which leaves a mark when it runs."""
    folder = shutil.copytree(RUN, tmp_path / "download")
    shutil.copytree(ROOT / "trainers" / "contrastive", folder, dirs_exist_ok=True)
    (folder / "own.py").write_text((folder / "trainer.py").read_text() + MARKS)
    values = json.loads((RUN / "config.json").read_text())
    values |= {"trainer": str(folder / "own.py"), "reference_batch_size": 1000}
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def own_config(**overrides):
    return override(read_config(locate(str(RUN))), overrides)


def export_to(out, workdir, form, *more):
    return export.main([f"--workdir={workdir}", f"--format={form}", f"--out={out}", *more])


def test_weights_are_read_without_their_trainer(download, tmp_path):
    export_to(tmp_path / "x.npz", download, "npz")
    expected = jaxmem.load(RUN).variables.params
    for source in download, tmp_path / "x.npz":
        found = (
            Step(own_config(model_init=str(source)), jax.devices()[:1])
            .initializer.pretrained()
            .params
        )
        jax.tree.map(np.testing.assert_array_equal, found, jax.device_get(expected))
    assert not (download / "ran").exists()


def test_what_needs_the_trainer_is_refused_and_names_the_argument(download, tmp_path):
    export_to(tmp_path / "x.npz", download, "npz")
    for source in download, tmp_path / "x.npz":
        with pytest.raises(UserError, match="trainer=PATH"):
            jaxmem.load(source)
    with pytest.raises(UserError, match="--trainer PATH"):
        export_to(tmp_path / "hf", download, "hf")
    for source in download, tmp_path / "x.npz":
        with pytest.raises(UserError, match="may not run code"):
            override(describe(str(source)), {})
    assert load_config(f"configs/siglip_finetune.py:model={download}").trainer == "contrastive"
    config = load_config("configs/distill_small.py", {"model_init": str(download)})
    with pytest.raises(UserError, match="no teacher"):
        Step(config, jax.devices()[:1]).initializer.pretrained()
    assert not (download / "ran").exists()


@pytest.mark.slow
def test_evaluating_or_resuming_runs_only_the_trainer_of_the_users_config(download):
    pairs = dict(type="retrieval", data=dict(split="test[:4]"), pp="decode|value_range(-1,1)")
    assert evaluate(own_config(evals=dict(x=pairs)), jax.devices()[:1], str(download))["step"] == 2
    config = own_config(total_steps=3)
    with pytest.raises(UserError, match="trainer: was"):
        training.train(config, jax.devices()[:1], str(download))
    assert training.train(config, jax.devices()[:1], str(download), change_config=True).steps == 3
    assert not (download / "ran").exists()


def test_a_trainer_that_the_user_names_runs(download):
    expected = json.loads((RUN / "expected.json").read_text())["embedding"]
    for trainer in download / "own.py", None:  # Once it is loaded, it need not be named again.
        found = jaxmem.load(download, trainer=trainer).embed_texts(["one two three"])[0]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert (download / "ran").exists()
