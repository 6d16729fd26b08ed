"""Each layout is read as the model that it holds, or refused by its name."""

import json
import shutil

import jax
import numpy as np
import pytest
from weights_support import random_run, write_clip_tokenizer

import jaxmem
from jaxmem.errors import UserError
from jaxmem.runtime import tensor_files
from jaxmem.runtime.hub import Repo, write_json, write_tensors
from jaxmem.weights import describe, read_pretrained, split_source
from jaxmem.weights.exporting import export
from jaxmem.workdir.anchoring import anchored

ONE = np.ones(1, np.float32)
TRANSFORMERS = {"config.json": dict(model_type="clip")}
TIMM = {"config.json": dict(architecture="vit_tiny_patch16_224")}
OPEN_CLIP = {"open_clip_config.json": {}}


def folder_of(folder, files):
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        if name.endswith(".safetensors"):
            write_tensors(folder / name, value)
        else:
            (folder / name).write_text(json.dumps(value))
    return str(folder)


@pytest.mark.parametrize(
    ("files", "layout"),
    [
        (TRANSFORMERS | OPEN_CLIP, "transformers"),
        ({"config.json": dict(model_type="clip", auto_map={})} | OPEN_CLIP, "open_clip"),
        (OPEN_CLIP, "open_clip"),
        (TIMM, "timm"),
        ({"model_index.json": {}}, "diffusers"),
        ({"model.onnx": ""}, "ONNX"),
    ],
)
def test_a_layout_goes_to_its_reader_or_is_refused_by_name(files, layout, tmp_path):
    source = folder_of(tmp_path, files)
    others = {} if layout == "transformers" else {layout: lambda repo: layout}
    assert read_pretrained(source, lambda repo: "transformers", **others) == layout
    with pytest.raises(UserError, match=f"layout of {layout}, .* as other saves it"):
        Repo(source).expect("other")


def test_of_two_layouts_in_one_folder_each_reader_gets_its_own_weights(tmp_path):
    weights = {"model.safetensors": {"a": ONE}, "open_clip_model.safetensors": {"b": ONE}}
    source = folder_of(tmp_path, TIMM | OPEN_CLIP | weights)
    assert read_pretrained(source, None, timm=Repo.tensors, open_clip=None).keys() == {"a"}
    assert read_pretrained(source, None, open_clip=Repo.tensors).keys() == {"b"}


def test_a_file_of_weights_is_known_by_its_names(tmp_path):
    files = {"a.safetensors": {"module.visual.proj": ONE}, "b.safetensors": {"unheard": ONE}}
    folder_of(tmp_path, files)
    assert Repo(f"{tmp_path}/a.safetensors").layout == "open_clip"
    with pytest.raises(UserError, match="none that jaxmem knows"):
        describe(f"{tmp_path}/b.safetensors")
    with pytest.raises(UserError, match="There is no file"):
        describe("logs/epoch_1.pt")
    folder_of(tmp_path / "checkpoints", {"epoch_9.pt": "", "epoch_10.pt": ""})
    for folder in (tmp_path, tmp_path / "checkpoints"):
        with pytest.raises(UserError, match=r"run of open_clip.*epoch_10\.pt"):
            describe(str(folder))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("local-dir:other/model", "There is no folder other/model"),
        ("hf-hub:mine", "needs a Hugging Face id.*local-dir:"),
        ("ViT-B-32", "does not say which weights"),
        ("vit_base_patch16_224.augreg_in21k", "does not say which weights"),
    ],
)
def test_a_name_that_gives_no_model_is_told_what_would(source, message):
    with pytest.raises(UserError, match=message):
        Repo(source)


def test_the_names_of_wrappers_are_dropped_wherever_they_are(tmp_path):
    stored = ["module._orig_mod.a", "_orig_mod.module.b", "c._orig_mod.d", "submodule.e"]
    path = tmp_path / "x.safetensors"
    write_tensors(path, dict.fromkeys(stored, ONE))
    assert tensor_files.read(path).keys() == {"a", "b", "c.d", "submodule.e"}
    write_tensors(path, {"module.a": ONE, "a": ONE})
    with pytest.raises(UserError, match="differ only"):
        tensor_files.read(path)


def test_a_scheme_says_where_to_look_and_is_no_subtree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "some/model").mkdir(parents=True)
    assert Repo("local-dir:some/model").source == str(tmp_path / "some/model")
    assert (Repo("hf-hub:some/model") / "part").source == "some/model/part"
    assert Repo("hf_hub:some/model").source == "hf_hub:some/model"
    assert Repo("hf-hub:a/b/x.bin").weights_file == "x.bin"
    for source in ("hf-hub:some/model", "local-dir:some/model"):
        assert split_source(source) == (source, "")
        assert split_source(f"{source}:img") == (source, "img")
    init = dict(image="hf-hub:some/model:img", text="local-dir:some/model:txt")
    found = anchored(dict(model_init=init), [tmp_path])["model_init"]
    assert found == init | dict(text=f"local-dir:{tmp_path}/some/model:txt")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    size = len(write_clip_tokenizer(root))
    pp = f'decode|resize(16,"bicubic",True)|value_range(-1,1)|tokenize(8,"{root}")'
    run, variables = random_run(root / "run", {"input.pp": pp, "model.text.vocab_size": size})
    export(run, "hf", str(root / "hf"))
    return root / "hf", variables


def sentence_model(exported, folder, path, *later):
    shutil.copytree(exported[0], folder / path, dirs_exist_ok=True)
    kinds = [f"sentence_transformers.models.{name}" for name in ("CLIPModel", *later)]
    return folder_of(folder, {"modules.json": [dict(path=path, type=kind) for kind in kinds]})


@pytest.mark.parametrize("path", ["", "0_CLIPModel"])
def test_the_model_inside_one_of_sentence_transformers_is_read(exported, path, tmp_path):
    source = sentence_model(exported, tmp_path, path, "Normalize")
    found = jaxmem.load(f"local-dir:{source}").variables.params
    jax.tree.map(np.testing.assert_array_equal, found, exported[1].params)


@pytest.mark.parametrize(
    ("later", "settings", "named"),
    [
        (["Dense"], {}, "models.Dense"),
        ([], dict(truncate_dim=4), "truncate_dim=4"),
        ([], dict(prompts=dict(q="a photo of"), default_prompt_name="q"), "a photo of"),
    ],
)
def test_what_changes_a_sentence_embedding_is_refused(exported, later, settings, named, tmp_path):
    source = sentence_model(exported, tmp_path, "", *later)
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    with pytest.raises(UserError, match=f"sentence-transformers with .*{named}"):
        jaxmem.load(source)


def test_an_export_is_not_hidden_by_an_earlier_sentence_model(exported, tmp_path):
    source = sentence_model(exported, tmp_path, "0_CLIPModel")
    export(str(exported[0].with_name("run")), "hf", source)
    assert Repo(source).file("model.safetensors").parent == tmp_path
