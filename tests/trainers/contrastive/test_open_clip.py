"""open_clip's layout, without open_clip. test_open_clip_oracle.py compares with it."""

import gzip
import json
import shutil

import chex
import jax
import numpy as np
import pytest
from ml_collections import ConfigDict
from weights_support import make_step

from jaxmem.config import plain
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.models import ImageTower, TextTower, Transformer
from jaxmem.runtime import open_clip_files, plugins
from jaxmem.weights import describe, open_clip, write_tensors

CLIP = {"model.form": "clip", "loss.kind": "softmax", "model.out_dim": 12}


def run_op(spec, **example):
    return parse_pp(spec).host(example, np.random.default_rng(0))


def exported(folder, overrides):
    """Writes random weights into `folder`, and returns their step, their shapes and them."""
    step = make_step(overrides)
    shapes = jax.eval_shape(step.trainer.init, jax.random.key(0))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.random(x.shape, np.float32), shapes)
    write = plugins.trainer_module("contrastive").export_open_clip
    write(ConfigDict(plain(step.config)), variables, folder)
    return step, shapes, variables


def folder_with(folder, model=(), vision=(), text=(), images=()):
    model_cfg = dict(embed_dim=16, vision_cfg=dict(vision), text_cfg=dict(text)) | dict(model)
    config = dict(model_cfg=model_cfg, preprocess_cfg=dict(images))
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    return folder, *exported(folder, CLIP)


@pytest.fixture
def checkpoint(clip, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    weights = clip[0] / "open_clip_model.safetensors"
    return str(shutil.copy(weights, tmp_path / "checkpoints/epoch_2.safetensors"))


def test_an_exported_siglip_is_read_back_wherever_it_is_moved(tmp_path):
    (tmp_path / "first").mkdir()
    step, shapes, variables = exported(tmp_path / "first", {})
    moved = str((tmp_path / "first").rename(tmp_path / "moved"))
    chex.assert_trees_all_equal(step.trainer.load_pretrained(shapes, moved), variables)
    assert describe(moved)["loss"]["kind"] == "sigmoid"


def test_a_checkpoint_without_a_config_needs_the_users_keys(clip, checkpoint, caplog):
    _, step, shapes, variables = clip
    with pytest.raises(UserError, match=r"number of heads.*open_clip_config.json beside it"):
        describe(checkpoint)
    chex.assert_trees_all_equal(step.trainer.load_pretrained(shapes, checkpoint), variables)
    assert "read as your model keys say" in caplog.text


def test_a_checkpoint_takes_the_flags_of_its_run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(open_clip_files, "find", lambda name: None)
    params = "force_quick_gelu: True\nimage_std: None\nmodel: ViT-H-14\nsiglip: True\npretrained: "
    (tmp_path / "params.txt").write_text(params + "dfn5b\n")
    values = describe(checkpoint)
    image = values["model"]["image"]
    assert (image["num_heads"], image["activation"]) == (16, "quick_gelu")
    assert values["loss"]["kind"] == "sigmoid"
    assert "resize(224,'bicubic',True)" in values["input"]["pp"]

    (tmp_path / "params.txt").write_text(params + "some_tag\n")
    with pytest.raises(UserError, match="preprocessing of the tag some_tag"):
        describe(checkpoint)


def test_a_folder_without_its_towers_is_named_as_open_clips(clip, tmp_path):
    _, step, shapes, _ = clip
    write_tensors(tmp_path / "open_clip_model.safetensors", {"logit_scale": np.ones(1)})
    with pytest.raises(UserError, match="layout of open_clip, but neither of the towers"):
        step.trainer.load_pretrained(shapes, folder_with(tmp_path))


def test_a_recorded_activation_must_be_the_models(clip):
    folder, _, shapes, _ = clip
    step = make_step(CLIP | {"model.text.activation": "quick_gelu"})
    with pytest.raises(UserError, match=r"model.text.activation=gelu"):
        step.trainer.load_pretrained(shapes, str(folder))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (dict(vision=dict(layers=[3, 4, 6, 3])), "a ResNet"),
        (dict(vision=dict(timm_model_name="convnext_base")), "convnext_base"),
        (dict(vision=dict(timm_model_name="eva02_base_patch16_clip_224")), "eva02"),
        (dict(vision=dict(timm_proj="mlp")), "timm_proj='mlp'"),
        (dict(vision=dict(qk_norm=True)), "vision_cfg.qk_norm"),
        (dict(vision=dict(head_width="wide")), "wrong kind"),
        (dict(model=dict(multimodal_cfg=dict(width=8))), "CoCa"),
        (dict(model=dict(novelty=1)), "model_cfg.novelty"),
        (dict(text=dict(hf_model_name="roberta-base")), "text tower from transformers"),
        (dict(text=dict(pool_type="eos", eos_id=1)), "eos_id"),
        (dict(text=dict(norm_kwargs=dict(bias=False))), "bias in text_cfg"),
        (dict(text=dict(tokenizer_kwargs=dict(reduction_mask="syntax"))), "reduction_mask"),
        (dict(images=dict(resize_mode="tile")), "resize_mode"),
        (dict(images=dict(crop_pct=0.9)), "crop_pct"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, parts, message):
    with pytest.raises(UserError, match=message):
        describe(folder_with(tmp_path, **parts))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_siglip_of_the_released_size_is_exported_under_timms_name(activation):
    spec = Transformer(768, 12, 3072, 12, activation)
    towers = ImageTower(spec, (16, 16)), TextTower(spec, 32_000, out_dim=768)
    config = open_clip.config_of(*towers, (256, 256), 64, logit_bias=True)
    assert config.model_cfg["vision_cfg"]["timm_model_name"] == "vit_base_patch16_siglip_256"


def test_an_export_names_what_open_clip_lacks(tmp_path):
    with pytest.raises(UserError, match="text pool type"):
        exported(tmp_path, {"model.text.pool_type": "mean"})


@pytest.mark.parametrize(
    ("clean", "expected"),
    [
        ("whitespace", "A_b & Café's"),
        ("lower", "a_b & café's"),
        ("canonicalize", "a b cafés"),
    ],
)
def test_texts_are_cleaned_as_in_open_clip(clean, expected):
    spec = f"tokenize(20,'bytes',lower=False,clean={clean!r})"
    cleaned = run_op(spec, caption=" A_b  &amp;amp; CafÃ©\u2019s\n")
    plain_ids = run_op("tokenize(20,'bytes',lower=False)", caption=expected)
    np.testing.assert_array_equal(cleaned["labels"], plain_ids["labels"])


def test_a_list_of_merges_is_a_whole_tokenizer(tmp_path):
    path = tmp_path / "merges.txt.gz"
    path.write_bytes(gzip.compress(b"#version\nc a\nca t</w>"))
    ids = run_op(f"tokenize(5,{str(path)!r})", caption="Cat!")["labels"]
    assert ids.tolist() == [514, 513, 256, 515, 0]


def test_crops_and_bars_are_placed_as_in_torchvision():
    columns = np.broadcast_to(np.arange(7, dtype=np.uint8)[:, None], (4, 7, 3))
    assert run_op("central_crop(4)", image=columns)["image"][0, 0, 0] == 1
    assert run_op("central_crop(4,'even')", image=columns)["image"][0, 0, 0] == 2
    padded = run_op("resize_to_fit(7,fill=9)", image=columns)["image"]
    assert padded[:, 0, 0].tolist() == [9, 0, 0, 0, 0, 9, 9]
