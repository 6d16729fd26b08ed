"""Classifiers in Hugging Face's layout, and the config that fine-tunes them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from classify_support import (
    CLASSES,
    EVEN_CROP,
    MODELS,
    RESIZE,
    TIMM_MODELS,
    exported,
    predictions,
    random_classifier,
    started,
)
from PIL import Image
from support import only_in_full, random_variables, read_metrics, tiny_config
from weights_support import save_run, write_clip_tokenizer, write_images

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.data import open_source, parse_pp
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.weights import describe, read_run
from jaxmem.weights.exporting import export

FINETUNE = "configs/vit_finetune.py"
TIMM_VIT = "vit_tiny_patch16_224"


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    """An exported folder, and its parameters."""
    config, variables = random_classifier(MODELS["dinov2"])
    return exported(config, variables, tmp_path_factory.mktemp("dinov2")), variables.params


def pretrained(spec, overrides=None):
    return Step(load_config(spec, overrides), jax.devices()[:1]).initializer.pretrained().params


@pytest.mark.parametrize(
    "name",
    [
        "vit",
        "siglip",
        "registers",
        "cropped",
        *map(
            only_in_full, ("dinov2_token", "swiglu", "clip", "map", "pre_norm", "oblong", "gated")
        ),
    ],
)
def test_an_export_loads_back_with_its_head_and_classes(name, tmp_path):
    config, variables = random_classifier((MODELS | TIMM_MODELS)[name])
    paths = write_images(tmp_path)
    model = jaxmem.load(exported(config, variables, tmp_path))
    assert tuple(model.config.class_names) == CLASSES
    logits = predictions(model.config, model.variables, paths)
    np.testing.assert_allclose(logits, predictions(config, variables, paths), atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model.rep_size": True}, "model.rep_size"),
        ({"model.pool_type": "map", "model.epsilon": 1e-3}, "model.pool_type=map"),
        ({"model.pool_type": "0"}, "model.pool_type=0"),
        ({"model.proj_dim": 4}, "model.proj_dim"),
        ({"model.pool_type": "tok_gap", "input.pp": RESIZE.format((8, 12))}, "not square"),
        ({"model.pool_type": "tok_gap", "model.mlp_dim": 12}, "no multiple of the width"),
    ],
)
def test_what_transformers_lacks_is_refused(overrides, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*--format npz"):
        exported(*random_classifier(overrides), tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(architecture="resnet50"), "timm's resnet50.*plain ViTs"),
        (dict(architecture="deit_base_distilled_patch16_224"), "deit_base_distilled"),
        (dict(architecture=TIMM_VIT, model_args=dict(qk_norm=True)), "qk_norm=True"),
        (dict(architecture=TIMM_VIT, model_args=dict(attn_layer="diff")), "attn_layer='diff'"),
        (dict(architecture=TIMM_VIT, global_pool="max"), "global_pool='max'"),
        (dict(model_type="vit", hidden_act="relu"), "hidden_act"),
        (dict(model_type="resnet"), "type 'resnet'"),
    ],
)
def test_other_architectures_are_refused(settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=cause):
        load_config(f"{FINETUNE}:model={tmp_path}")
    with pytest.raises(UserError, match=cause):
        pretrained("configs/vit_digits.py", {"model_init": str(tmp_path)})


@pytest.mark.parametrize(("key", "value"), [("interpolation", "lanczos"), ("crop_pct", 1.15)])
def test_preprocessing_that_only_timm_has_is_refused(key, value, tmp_path):
    settings = dict(architecture=TIMM_VIT, pretrained_cfg={key: value})
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=f"{key}='?{value}"):
        describe(str(tmp_path))


@pytest.mark.parametrize("form", ["clip", only_in_full("siglip")])
def test_the_image_tower_of_open_clip_is_taken_without_its_projection(form, tmp_path):
    write_clip_tokenizer(tmp_path)
    model = dict(
        form=form,
        image=dict(res=12, patch_size=4, pool_type="tok"),
        text=dict(max_len=8, vocab_size=600),
    )
    pp = f"{EVEN_CROP.replace('15', '12')}|tokenize(8,{str(tmp_path)!r})"
    config = tiny_config({"model": model, "input.pp": pp, "evals": {}})
    variables = random_variables(Step(config, jax.devices()[:1]))
    folder, paths = str(tmp_path / "out"), write_images(tmp_path)
    export(save_run(tmp_path / "run", config, variables), "open_clip", folder)
    assert describe(folder)["trainer"] == "contrastive"
    features = started(folder, paths, "image")
    head = variables.params["img"].get("head")
    if head:
        features = features @ head["kernel"] + head.get("bias", 0)
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    np.testing.assert_allclose(features, jaxmem.load(folder).embed_images(paths), atol=1e-5)


def test_the_head_is_new_unless_it_is_kept_and_then_follows_the_names(dinov2):
    source, params = dinov2
    classes = {"num_classes": 2, "class_names": ("sea lion", "owl")}
    assert pretrained(f"{FINETUNE}:model={source}", classes)["head"]["kernel"] is None
    kept = pretrained(f"{FINETUNE}:model={source},keep_head", classes)["head"]
    np.testing.assert_array_equal(kept["kernel"], params["head"]["kernel"][:, [2, 0]])
    np.testing.assert_array_equal(kept["bias"], params["head"]["bias"][[2, 0]])
    with pytest.raises(UserError, match="For other classes"):
        pretrained(f"{FINETUNE}:model={source},keep_head", classes | {"class_names": ("x", "y")})


@pytest.mark.parametrize("form", ["hf", "workdir", "npz"])
def test_a_kept_head_follows_shifted_and_recased_names(dinov2, form, tmp_path, caplog):
    folder, params = dinov2
    sources = dict(hf=folder, workdir=str(Path(folder).parent / "run"), npz=f"{tmp_path}/x.npz")
    if form == "npz":
        export(sources["workdir"], "npz", sources["npz"])
    names = ("Éléphant", "Sea_Lion", *"abcdefghi", "yak")
    keys = {"class_names": names, "init_head_bias": -3.0}
    kept = pretrained(f"{FINETUNE}:model={sources[form]},keep_head", keys)["head"]
    kernel, bias = params["head"]["kernel"], params["head"]["bias"]
    np.testing.assert_array_equal(kept["kernel"], np.pad(kernel[:, 1:], ((0, 0), (0, 1))))
    np.testing.assert_array_equal(kept["bias"], np.append(bias[1:], -3))
    assert "start anew: yak." in caplog.text


def test_lists_of_labels_need_the_argument_that_the_refusal_names(dinov2, tmp_path):
    image = write_images(tmp_path)[0].name
    rows = [dict(image=image, label=x) for x in (["rust", "scab"], ["mildew"], ["rust"])]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec, data = f"{FINETUNE}:model={dinov2[0]}", dict(path=str(tmp_path / "data.jsonl"))
    source = open_source(data)
    with pytest.raises(UserError, match=r"lists of labels.*multilabel=3"):
        with_data(load_config(spec), source)
    config = with_data(load_config(f"{spec},multilabel=3"), source)
    assert list(config.class_names) == ["mildew", "rust", "scab"]
    example = parse_pp(config.input.pp).host(source[0], np.random.default_rng(0))
    assert example["labels"].tolist() == [0, 1, 1]


def test_the_default_model_needs_no_network_and_no_data(monkeypatch):
    monkeypatch.delattr("jaxmem.runtime.downloads.download")
    params = Step(load_config(FINETUNE), jax.devices()[:1]).state.variables.params
    # ViTForImageClassification's count, less the position of its class token.
    assert sum(x.size for x in jax.tree.leaves(params)) == 86_567_656 - 768


@pytest.mark.slow
@pytest.mark.parametrize("locked", [False, True])
def test_a_folder_of_classes_trains_and_exports(locked, dinov2, tmp_path):
    (source, before), rng = dinov2, np.random.default_rng(0)
    for name, level in ("dark", 0), ("light", 200):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        for index in range(40):
            pixels = level + rng.integers(50, size=(9, 14, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    spec, run = f"{FINETUNE}:model={source},res=8,lock_image={locked}", str(tmp_path / "run")
    overrides = {"input.data.path": str(tmp_path / "data"), "input.workers": 0, "lr": 1e-3}
    jaxmem.run(load_config(spec, overrides), run)
    assert read_metrics(run)[-1]["val/prec@1"] == 1
    after = read_run(run).params
    old, new = (trees.flatten(x["Transformer"]) for x in (before, after))
    name = "encoderblock/layer_scale_1"
    assert np.array_equal(old[name], new[name]) == locked
    export(run, "hf", out := str(tmp_path / "out"))
    assert describe(out)["class_names"] == ["dark", "light"]
    assert json.loads(Path(out, "config.json").read_text())["image_size"] == 8
