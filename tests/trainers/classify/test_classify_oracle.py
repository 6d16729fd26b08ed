"""Classifiers against `transformers`, from raw image files, before and after an export."""

# Imported now, because it finds its cache on import, and conftest.py later moves XDG_CACHE_HOME.
import huggingface_hub.constants  # noqa: F401
import jax
import numpy as np
import pytest
from classify_support import MODELS, exported, predictions, random_classifier, started
from PIL import Image
from support import only_in_full
from weights_support import write_images

import jaxmem
from jaxmem.config import load_config
from jaxmem.step.builder import Step
from jaxmem.weights import describe, resize_grid

pytestmark = pytest.mark.oracle
SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4)


def reference(auto, source, paths, size=None, **options):
    """Returns the model in `source`, and its output for the files."""
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model, info = getattr(transformers, auto).from_pretrained(source, output_loading_info=True)
    assert not any(info.values())
    processor = AutoImageProcessor.from_pretrained(source)
    sizes = dict(size=dict(height=size, width=size)) if size else {}
    inputs = processor([Image.open(path) for path in paths], return_tensors="pt", **sizes)
    with torch.no_grad():
        tower = model.vision_model if hasattr(model, "text_model") else model
        return model, tower(**inputs, **options)


def assert_parallel(ours, theirs):
    a, b = (np.asarray(x, float) for x in (ours, theirs))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    print(f"largest 1 - cosine: {np.abs(1 - cosines).max():.1e}")
    assert cosines.min() > 0.9999


def assert_equal_logits(ours, output):
    print(f"largest difference of logits: {np.abs(ours - output.logits.numpy()).max():.1e}")
    np.testing.assert_allclose(ours, output.logits, atol=2e-4)


@pytest.mark.full
def test_released_vit(tmp_path):
    source, paths = "google/vit-base-patch16-224", write_images(tmp_path)
    model, out = reference(
        "AutoModelForImageClassification", source, paths, output_hidden_states=True
    )
    ours = jaxmem.load(source)
    assert list(ours.config.class_names) == list(model.config.id2label.values())
    features = model.vit.layernorm(out.hidden_states[-1])[:, 0].detach()
    assert_parallel(ours.embed_images(paths), features)
    assert_equal_logits(started(source, paths, "logits", ",keep_head"), out)


@pytest.mark.parametrize("name", ["dinov2-small", only_in_full("dinov2-with-registers-small")])
def test_released_dinov2(name, tmp_path):
    source, paths = f"facebook/{name}", write_images(tmp_path)
    out = reference("AutoModel", source, paths)[1]
    assert_parallel(jaxmem.load(source).embed_images(paths), out.pooler_output)
    both = np.hstack([out.pooler_output, out.last_hidden_state[:, -256:].mean(1)])
    assert_parallel(started(source, paths, "image"), both)


def test_released_siglip(tmp_path):
    source, paths = "google/siglip-base-patch16-224", write_images(tmp_path)
    out = reference("AutoModel", source, paths)[1]
    assert describe(source)["trainer"] == "contrastive"
    assert_parallel(jaxmem.load(source, "classify").embed_images(paths), out.pooler_output)
    assert_parallel(started(source, paths, "image"), out.last_hidden_state.mean(1))


def saved(name, folder, **options):
    """Saves a small random model of this class of `transformers`, with a processor."""
    import torch
    import transformers

    cls = getattr(transformers, name)
    tower = SIZES | dict(image_size=20) | options
    tower |= dict(mlp_ratio=3) if "Dinov2" in name else dict(intermediate_size=24)
    if cls.config_class in (transformers.SiglipConfig, transformers.CLIPConfig):
        tower = dict(vision_config=tower)
    torch.manual_seed(0)
    model = cls(cls.config_class(**tower))
    for x in model.parameters():  # Biases and norms too, which start as constants.
        x.data += 0.2 * torch.randn_like(x)
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=dict(height=20, width=20)).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("ViT", dict(qkv_bias=False)),
        ("Dinov2", {}),
        ("Siglip", {}),
        ("CLIP", {}),
        ("Dinov2WithRegisters", dict(use_swiglu_ffn=True)),
    ],
)
def test_a_classifier_loads_with_its_head_at_another_resolution(form, settings, tmp_path):
    name, paths = f"{form}ForImageClassification", write_images(tmp_path)
    source = saved(name, tmp_path / "model", **settings)
    options = {} if "Dinov2" in form else dict(interpolate_pos_encoding=True)
    out = reference(name, source, paths, 28, **options)[1]
    assert_equal_logits(started(source, paths, "logits", ",keep_head,res=28"), out)


@pytest.mark.parametrize(
    "name", ["ViTModel", "Dinov2Model", "SiglipVisionModel", "CLIPVisionModel"]
)
def test_a_model_without_a_head_embeds(name, tmp_path):
    source, paths = saved(name, tmp_path / "model"), write_images(tmp_path)
    out, model = reference(name, source, paths)[1], jaxmem.load(source)
    expected = out.last_hidden_state[:, 0] if name == "ViTModel" else out.pooler_output
    assert_parallel(model.embed_images(paths), expected)


def test_clips_tower_embeds_with_its_projection_and_is_fine_tuned_without(tmp_path):
    name, paths = "CLIPVisionModelWithProjection", write_images(tmp_path)
    source = saved(name, tmp_path / "model", projection_dim=6)
    _, out = reference(name, source, paths)
    assert_parallel(jaxmem.load(source).embed_images(paths), out.image_embeds)
    assert_parallel(started(source, paths, "image"), out.last_hidden_state[:, 1:].mean(1))


def test_vits_pooler_is_the_layer_of_rep_size(tmp_path):
    source, paths = saved("ViTModel", tmp_path / "model"), write_images(tmp_path)
    config = load_config(f"configs/vit_finetune.py:model={source}", {"model.rep_size": True})
    ours = predictions(
        config, Step(config, jax.devices()[:1]).initializer.pretrained(), paths, "image"
    )
    assert_parallel(ours, reference("ViTModel", source, paths)[1].pooler_output)


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_an_export(name, tmp_path):
    (config, variables), paths = random_classifier(MODELS[name]), write_images(tmp_path)
    folder = exported(config, variables, tmp_path)
    model, out = reference("AutoModelForImageClassification", folder, paths)
    assert model.config.id2label == dict(enumerate(config.class_names))
    assert model.config.label2id == {x: n for n, x in enumerate(config.class_names)}
    assert_equal_logits(predictions(config, variables, paths), out)


@pytest.mark.parametrize("new", [(2, 3), (5, 7), (16, 11)])
@pytest.mark.parametrize("antialias", [False, True])
def test_bicubic_positions_are_pytorchs(new, antialias):
    import torch

    x = np.random.default_rng(0).normal(size=(1, 5, 7, 3)).astype(np.float32)
    expected = torch.nn.functional.interpolate(
        torch.tensor(x).permute(0, 3, 1, 2), new, mode="bicubic", antialias=antialias
    )
    ours = resize_grid(x.reshape(1, 35, 3), (5, 7), new, bicubic=True, antialias=antialias)
    np.testing.assert_allclose(ours, expected.flatten(2).transpose(1, 2), atol=1e-5)
