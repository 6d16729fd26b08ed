"""A workdir opens whole after the model that its run started from is gone."""

import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from weights_support import TEXTS, random_run, write_images

import jaxmem
from jaxmem import eval as eval_command
from jaxmem.config import load_config
from jaxmem.data import load_tokenizer
from jaxmem.loop import training
from jaxmem.weights.exporting import export
from jaxmem.workdir import reopening, runs
from jaxmem.workdir.checkpoint import read_variables


@pytest.fixture
def base(tmp_path):
    run, _ = random_run(tmp_path / "first")
    export(run, "hf", str(tmp_path / "base"))
    return tmp_path / "base"


def remove(folder):
    shutil.rmtree(folder)
    load_tokenizer.cache_clear()


@pytest.mark.parametrize("name", ["base", "base/tokenizer.json"])
def test_the_workdirs_copy_replaces_a_tokenizer_that_is_gone(base, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    pp = f'decode|resize(16)|value_range(-1,1)|tokenize(8,"{name}")|keep("image","labels")'
    random_run(tmp_path / "run", {"input.pp": pp})
    assert reopening.reopen(epath.Path(tmp_path / "run"), {}).input.pp == pp
    wanted = [load_tokenizer(name).encode(text) for text in TEXTS]

    remove(base)
    moved = epath.Path((tmp_path / "run").rename(tmp_path / "moved"))
    config = reopening.reopen(moved, {})
    copy = config.input.pp.split("'")[1]
    assert copy.startswith(str(moved))
    assert [load_tokenizer(copy).encode(text) for text in TEXTS] == wanted
    assert runs.changes(moved, config, ignored="") == []


@pytest.mark.full
def test_a_lora_run_resumes_scores_loads_and_exports(base, tmp_path, capsys):
    picture = write_images(tmp_path)[1]
    for index in range(8):
        (tmp_path / f"{index}.png").write_bytes(picture.read_bytes() + bytes(index))
    rows = "".join(f"{index}.png,{index} cats\n" for index in range(8))
    (tmp_path / "pairs.csv").write_text(f"image,caption\n{rows}")
    keys = {
        "input": dict(batch_size=2, workers=0),
        "input.data": dict(path=str(tmp_path / "pairs.csv"), holdout=0.4),
        "total_steps": 2,
        "lr": 0.01,
        "lora.rank": 2,
        "keep_best": "z/retr/heldout_img2txt_recall@1",
    }
    run = tmp_path / "run"
    config = load_config(f"configs/siglip_finetune.py:model={base}", keys)
    training.train(config, jax.devices()[:1], str(run))
    wanted = jaxmem.load(str(run)).embed_texts(TEXTS)
    assert len(list(run.glob("checkpoints/frozen-*"))) == 1

    remove(base)
    np.testing.assert_array_equal(jaxmem.load(str(run)).embed_texts(TEXTS), wanted)
    export(str(run), "hf", str(tmp_path / "out"))
    exported = jaxmem.load(str(tmp_path / "out")).embed_texts(TEXTS)
    np.testing.assert_allclose(exported, wanted, atol=1e-5)

    capsys.readouterr()
    eval_command.main([f"--workdir={run}", "--step=best"])
    assert keys["keep_best"] in json.loads(capsys.readouterr().out)

    before = read_variables(epath.Path(run), 2)[1].params["img"]["embedding"]["kernel"]
    longer = reopening.reopen(epath.Path(run), {"total_steps": 3, "ckpt_keep_last": 9})
    training.train(longer, jax.devices()[:1], str(run))
    step, variables = read_variables(epath.Path(run))
    assert step == 3
    np.testing.assert_array_equal(variables.params["img"]["embedding"]["kernel"], before)

    again = load_config(f"configs/siglip_finetune.py:model={run}", keys)
    training.train(again, jax.devices()[:1], str(tmp_path / "next"))
    assert read_variables(epath.Path(tmp_path / "next"))[0] == 2
