"""`export --blend`."""

import json

import chex
import jax
import numpy as np
import pytest
from etils import epath
from support import random_variables
from weights_support import make_step, save_run

import jaxmem
from jaxmem import export, trees
from jaxmem.errors import UserError
from jaxmem.weights import exporting
from jaxmem.weights.saved import read_run
from jaxmem.workdir import signature


@pytest.fixture(scope="module")
def start():
    return trees.flatten(random_variables(make_step(), seed=1).params)


def tuned(folder, start, keys=None, parts=None):
    """Writes a run with random weights, as if it had started from `start`."""
    path = str(folder / "start.npz")
    np.savez(path, **start)
    step = make_step({"model_init": dict.fromkeys(parts, path) if parts else path, **(keys or {})})
    run = save_run(folder / "run", step.config, random_variables(step))
    given = step.initializer.pretrained()
    signature.write(epath.Path(run), signature.of(given))
    return run, trees.flatten(given.params)


def blend(run, share):
    out = f"{run}.npz"
    export.main(["--workdir", run, "--format", "npz", "--out", out, "--blend", str(share)])
    return trees.flatten(read_run(out).params)


def test_the_ends_are_exact_and_between_is_a_line(start, tmp_path):
    run, _ = tuned(tmp_path, start)
    end = trees.flatten(read_run(run).params)
    chex.assert_trees_all_equal(blend(run, 0), start)
    chex.assert_trees_all_equal(blend(run, 1), end)
    between = {name: 0.75 * x + 0.25 * end[name] for name, x in start.items()}
    chex.assert_trees_all_close(blend(run, 0.25), between, atol=1e-6)


def test_adapters_other_sizes_and_parts_that_started_at_random(start, tmp_path, caplog):
    keys = {"lora.rank": 2, "model.image.res": 24, "frozen_dtype": "bfloat16"}
    run, given = tuned(tmp_path, start, keys, parts=["image"])
    end = trees.flatten(read_run(run).params)
    found = blend(run, 0.5)
    assert "stay as they were trained" in caplog.text
    assert found.keys() == end.keys()
    for name, x in found.items():
        begin = given[name].astype("f4") if name.startswith("img/") else end[name]
        np.testing.assert_allclose(x, (begin + end[name]) / 2, atol=5e-3, err_msg=name)


@pytest.mark.full
def test_a_folder_holds_the_blend_at_a_greater_length(start, tmp_path):
    pp = 'decode|resize(16)|value_range(-1,1)|tokenize(12,"bytes")|keep("image","labels")'
    run, _ = tuned(tmp_path, start, {"model.text.max_len": 12, "input.pp": pp})
    exporting.export(run, "hf", str(tmp_path / "hf"), blend=0.5)
    step = make_step({"model_init": str(tmp_path / "hf"), "model.text.max_len": 12, "input.pp": pp})
    found = trees.flatten(step.initializer.pretrained().params)
    chex.assert_trees_all_equal(found, blend(run, 0.5))
    assert jaxmem.load(f"{run}.npz").config.model.text.max_len == 12


def test_a_trainer_that_only_the_workdir_names_is_not_run(start, tmp_path):
    run, _ = tuned(tmp_path, start)
    (tmp_path / "own.py").write_text("raise SystemExit('It was run.')")
    file = tmp_path / "run" / "config.json"
    values = json.loads(file.read_text()) | {"trainer": str(tmp_path / "own.py")}
    file.write_text(json.dumps(values))
    with pytest.raises(UserError, match="add --trainer"):
        blend(run, 0.5)


def test_a_start_that_is_changed_or_gone_is_refused(start, tmp_path):
    run, _ = tuned(tmp_path, start)
    np.savez(tmp_path / "start.npz", **jax.tree.map(lambda x: x + np.float32(1e-5), start))
    with pytest.raises(UserError, match="has changed since"):
        blend(run, 0.5)
    (tmp_path / "start.npz").unlink()
    with pytest.raises(UserError, match="Put them back"):
        blend(run, 0.5)
    for share in 1.5, "nan":
        with pytest.raises(UserError, match="from 0 to 1"):
            blend(run, share)
    assert not (tmp_path / "run.npz").exists()
