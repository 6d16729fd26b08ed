"""Embeddings against `transformers`, from raw files and raw text, before and after an export."""

import shutil

# Imported now, because it finds its cache on import, and conftest.py later moves XDG_CACHE_HOME.
import huggingface_hub.constants  # noqa: F401
import jax
import numpy as np
import pytest
from jaxmem.trainers.contrastive import hf
from PIL import Image
from weights_support import TEXTS, random_run, save_run, write_clip_tokenizer, write_images

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.data import pp
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.runtime import hub
from jaxmem.step.builder import Step
from jaxmem.weights import hf_towers, names, saved, write_tokenizer
from jaxmem.weights.exporting import export

pytestmark = pytest.mark.oracle
SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"


def reference(source, paths, texts, **padding):
    """Returns the embeddings of the images and then the texts, and the logits."""
    import torch
    import transformers

    model, info = transformers.AutoModel.from_pretrained(source, output_loading_info=True)
    assert not any(info.values())
    inputs = transformers.AutoProcessor.from_pretrained(source)(
        images=[Image.open(path) for path in paths],
        text=texts,
        padding="max_length",
        truncation=True,
        return_tensors="pt",
        **padding,
    )
    with torch.no_grad():
        out = model(**inputs)
    return torch.cat([out.image_embeds, out.text_embeds]).numpy(), out.logits_per_image.numpy()


def check(model, paths, expected, bias=0):
    embeddings, logits = expected
    images, texts = model.embed_images(paths), model.embed_texts(TEXTS)
    cosines = np.sum(np.concatenate([images, texts]).astype(float) * embeddings, axis=1)
    print(f"largest 1 - cosine: {np.abs(1 - cosines).max():.1e}")
    assert cosines.min() > 0.9999
    params = model.variables.params
    ours = np.exp(params["t"]) * (images @ texts.T) + params.get("b", bias)
    np.testing.assert_allclose(ours, logits, atol=2e-3)


def check_both_ways(source, tmp_path, texts, max_len):
    paths, model = write_images(tmp_path), jaxmem.load(source)
    check(model, paths, reference(source, paths, texts, max_length=max_len))
    config = load_config(f"configs/siglip_finetune.py:model={source}")
    variables = Step(config, jax.devices()[:1]).initializer.pretrained()
    export(save_run(tmp_path / "run", config, variables), "hf", str(tmp_path / "out"))
    check(model, paths, reference(str(tmp_path / "out"), paths, TEXTS))
    for name in ("run", "out"):  # Gigabytes, which pytest would keep.
        shutil.rmtree(tmp_path / name)


def test_released_siglip(tmp_path):
    check_both_ways(SIGLIP, tmp_path, TEXTS, 64)


@pytest.mark.full
def test_released_siglip2(tmp_path):
    """Its own tokenizer leaves the lower-casing to the caller. The exported one does not."""
    check_both_ways(SIGLIP2, tmp_path, [text.lower() for text in TEXTS], 64)


@pytest.fixture
def clip(tmp_path):
    """A small random CLIP, saved as the released ones are."""
    import torch
    import transformers

    (folder := tmp_path / "clip").mkdir()
    size = len(write_clip_tokenizer(folder))
    tower = dict(hidden_size=24, intermediate_size=40, num_hidden_layers=2, num_attention_heads=3)
    text = dict(vocab_size=size, max_position_embeddings=48, eos_token_id=size - 1, bos_token_id=0)
    config = transformers.CLIPConfig(
        vision_config=tower | dict(image_size=32, patch_size=8),
        text_config=tower | text,
        projection_dim=16,
    )
    torch.manual_seed(0)
    model = transformers.CLIPModel(config)
    for x in model.parameters():  # Biases and norms too, which start as constants.
        x.data += 0.2 * torch.randn_like(x)
    model.save_pretrained(folder, max_shard_size="50KB")
    processor = dict(feature_extractor_type="CLIPFeatureExtractor", size=32, crop_size=32)
    processor |= dict(image_mean=[0.48, 0.46, 0.41], image_std=[0.27, 0.26, 0.28])
    hub.write_json(folder / "preprocessor_config.json", processor)
    return folder


def test_small_clip(clip, tmp_path):
    check_both_ways(str(clip), tmp_path, TEXTS, 48)


def test_clip_saved_by_its_processor_and_padded_with_zeros(clip):
    import transformers

    expected = jaxmem.load(clip).embed_texts(TEXTS)
    processor = transformers.AutoProcessor.from_pretrained(clip)
    processor.tokenizer.pad_token = "!"
    (clip / "preprocessor_config.json").unlink()
    processor.save_pretrained(clip)
    load_tokenizer.cache_clear()
    np.testing.assert_allclose(jaxmem.load(clip).embed_texts(TEXTS), expected, atol=1e-5)
    assert load_tokenizer(str(clip)).pad_id == 0


def test_clip_text_alone(clip, tmp_path):
    import transformers

    transformers.CLIPTextModel.from_pretrained(clip).save_pretrained(tmp_path / "text_encoder")
    repo = hub.Repo(str(tmp_path)) / "text_encoder"
    keys = hf_towers.tower_keys("clip", "text", repo.json())
    tensors = {name.removeprefix("text_model."): x for name, x in repo.tensors().items()}
    params = trees.unflatten(names.read(hf_towers.text_links(keys, "", ""), tensors))
    whole = trees.unflatten(hf.read(hub.Repo(str(clip))))["txt"]
    del whole["head"]
    jax.tree.map(np.testing.assert_array_equal, params, whole)
    assert keys == saved.describe(str(clip))["model"]["text"]


@pytest.mark.parametrize("form", ["siglip", "clip"])
def test_a_model_trained_here_loads_there(form, tmp_path):
    overrides = {"model.form": form, "loss.kind": "softmax"}
    workdir, variables = random_run(tmp_path / "run", overrides)
    export(workdir, "hf", out := str(tmp_path / "out"))
    paths = write_images(tmp_path)
    # With no log and no model_init, the bias is the one that makes no pair likely.
    bias = -np.exp(variables.params["t"]) if form == "siglip" else 0
    check(jaxmem.load(workdir), paths, reference(out, paths, TEXTS), bias)


@pytest.mark.parametrize("name", ["c4_en", "gemma"])
def test_big_visions_tokenizers_export_with_the_same_ids(name, tmp_path):
    import transformers

    write_tokenizer(f"tokenize(64,{name!r},pad_value=1)", tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = pp.parse(f"tokenize(64,{name!r},pad_value=1)")
    for text in TEXTS:
        ids = ours.host({"caption": text}, np.random.default_rng(0))["labels"].tolist()
        assert ids == theirs(text, padding="max_length", truncation=True, max_length=64).input_ids
