"""Files of `torch.save` give their arrays, and never run code."""

import argparse
import pathlib
import sys
import warnings

import numpy as np
import pytest

from jaxmem.errors import UserError
from jaxmem.runtime import tensor_files
from jaxmem.runtime.hub import Repo, write_json


@pytest.fixture
def torch():
    import torch

    return torch


def test_without_pytorch_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"pip install 'torch>=2\.6'"):
        tensor_files.read(tmp_path / "epoch_1.pt")


@pytest.mark.oracle
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_training_checkpoint_gives_the_models_arrays(torch, dtype, is_zip, tmp_path):
    matrix = torch.arange(24.0).reshape(4, 6).to(vars(torch)[dtype])
    model = dict(a=torch.nn.Parameter(matrix), view=matrix.T[1:, ::2], scalar=matrix[1, 1])
    saved = dict(
        epoch=3,
        args=argparse.Namespace(lr=0.1),
        optimizer=dict(state={0: dict(exp_avg=torch.ones(99))}),
        state_dict={f"module.{name}": x for name, x in model.items()},
    )
    torch.save(saved, tmp_path / "epoch_3.pt", _use_new_zipfile_serialization=is_zip)
    found = Repo(str(tmp_path / "epoch_3.pt")).tensors()
    assert found.keys() == model.keys()
    for name, x in model.items():
        assert found[name].dtype.name == dtype
        np.testing.assert_array_equal(found[name].astype("f4"), x.detach().float(), strict=True)


@pytest.mark.oracle
def test_pickled_shards_are_read_where_there_are_no_safetensors(torch, tmp_path):
    for name in "ab":
        torch.save({name: torch.ones(2)}, tmp_path / f"{name}.bin")
    index = dict(weight_map=dict(a="a.bin", b="b.bin"))
    write_json(tmp_path / "pytorch_model.bin.index.json", index)
    assert Repo(str(tmp_path)).tensors().keys() == {"a", "b"}


@pytest.mark.oracle
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_tries_to_run_code_is_refused(torch, is_zip, tmp_path, monkeypatch):
    trace, path = tmp_path / "touched", tmp_path / "epoch_1.pt"

    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (trace,)

    saved = dict(state_dict=dict(a=torch.ones(1)), extra=Touches())
    torch.save(saved, path, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(UserError, match="asks to run"):
        tensor_files.read(path)
    assert not trace.exists()
    torch.load(path, weights_only=False)
    assert trace.exists()


@pytest.mark.oracle
def test_other_files_and_an_old_pytorch_are_refused(torch, tmp_path, monkeypatch):
    path = tmp_path / "x.pt"
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(path)
    with pytest.raises(UserError, match="TorchScript"):
        tensor_files.read(path)
    torch.save([torch.ones(999)], path)
    with pytest.raises(UserError, match="no state_dict"):
        tensor_files.read(path)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(UserError, match="cut short"):
        tensor_files.read(path)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1+cpu"))
    with pytest.raises(UserError, match=r"2\.6 or later"):
        tensor_files.read(path)
