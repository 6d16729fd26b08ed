"""Reading a model takes at most 1.5 times its size in host memory."""

import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from weights_support import make_step, save_run, write_clip_tokenizer

import jaxmem
from jaxmem.runtime import resident
from jaxmem.runtime.hub import Repo, write_json, write_tensors
from jaxmem.weights import names
from jaxmem.weights.exporting import export

TOWER = dict(width=384, depth=6, mlp_dim=1536, num_heads=2)
KEYS = {f"model.{name}.{key}": x for name in ("image", "text") for key, x in TOWER.items()} | {
    "model.out_dim": (None, 384),
    "model.text.vocab_size": 40_000,
}
"""They give 155 MB, of which the table of tokens is two fifths, nearly as in SigLIP 2."""


def test_arrays_are_copied_once_from_their_file(tmp_path):
    matrix = np.arange(2**21, dtype=np.float32).reshape(1024, -1)
    stored = {f"{i}.weight": matrix + i for i in range(4)} | {"t.weight": np.tile(matrix, (6, 1))}
    write_tensors(tmp_path / "model.safetensors", stored)
    layers = [names.dense(f"encoderblock_{i}/x", str(i)) for i in range(4)]
    links = [link for layer in [*layers, names.dense("table", "t")] for link in layer]
    before = resident.restart()
    found = names.read(links, Repo(str(tmp_path)).tensors())
    assert resident.peak() - before < 1.5 * sum(x.nbytes for x in stored.values())
    np.testing.assert_array_equal(found["encoderblock/x/kernel"][3], matrix.T + 3)
    np.testing.assert_array_equal(found["table/kernel"], stored["t.weight"].T)


def noise_like(shapes):
    """Returns arrays that a checkpoint cannot compress much, as it cannot real weights."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, "f4").astype(x.dtype), shapes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    write_clip_tokenizer(root)
    pp = f'decode|resize(16,"bicubic",True)|value_range(-1,1)|tokenize(8,"{root}")'
    step = make_step(KEYS | {"input.pp": pp})
    run = save_run(root / "run", step.config, noise_like(step.state.variables))
    adapted = make_step(KEYS | {"input.pp": pp, "lora.rank": 2, "frozen_dtype": "bfloat16"})
    save_run(root / "adapted", adapted.config, noise_like(adapted.state.variables))
    export(run, "hf", str(root / "hf"))
    export(run, "npz", str(root / "x.npz"))
    jaxmem.load(root / "hf")  # It imports all that reading needs.
    return root


def shards(tensors, folder):
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        write_tensors(folder / shard, {k: x for k, x in tensors.items() if places[k] == shard})
    write_json(folder / "model.safetensors.index.json", dict(weight_map=places))


def half(tensors, folder):
    halves = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    write_tensors(folder / "model.safetensors", halves)


def adapter(tensors, folder):
    write_tensors(folder / "model.safetensors", tensors)
    parts = {}
    for name, x in tensors.items():
        if ".layers." in name and x.ndim == 2:
            parts[name.replace(".weight", ".lora_A.weight")] = x[:2]
            parts[name.replace(".weight", ".lora_B.weight")] = x[:, :2]
    write_tensors(folder / "adapter_model.safetensors", parts)
    write_json(folder / "adapter_config.json", dict(peft_type="LORA"))


def pickled(tensors, folder):
    import torch

    model = {name: torch.tensor(x) for name, x in tensors.items()}
    moments = {name: x + 1 for name, x in model.items()}
    torch.save(dict(optimizer=moments, state_dict=model), folder / "pytorch_model.bin")


def check_both_ways(source):
    initializer = make_step(KEYS | {"model_init": str(source)}).initializer
    for read in (
        lambda: jaxmem.load(source).variables,
        lambda: initializer.variables(initializer.pretrained()),
    ):
        before = resident.restart()
        size = sum(x.nbytes for x in jax.tree.leaves(jax.block_until_ready(read())))
        assert size / 2 < resident.peak() - before < 1.5 * size


@pytest.mark.full
@pytest.mark.parametrize(
    "write", [shards, half, adapter, pytest.param(pickled, marks=pytest.mark.oracle)]
)
def test_a_folder(root, write, tmp_path):
    folder = tmp_path / write.__name__
    shutil.copytree(root / "hf", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    write(Repo(str(root / "hf")).tensors(), folder)
    check_both_ways(folder)


@pytest.mark.full
@pytest.mark.parametrize("name", ["hf", "x.npz", "run", "adapted"])
def test_a_workdir_or_an_export(root, name):
    check_both_ways(root / name)
