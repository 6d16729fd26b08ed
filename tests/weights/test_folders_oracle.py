"""Model folders mean here what they mean to `transformers` and `peft`, and so do exports."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from weights_support import TEXTS, save_run, write_clip_tokenizer, write_images

import jaxmem
from jaxmem.config import load_config
from jaxmem.data import pp
from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo, write_json
from jaxmem.step.builder import Step
from jaxmem.trainer import Context
from jaxmem.weights import describe, image_pp
from jaxmem.weights.exporting import export

pytestmark = pytest.mark.oracle
TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
VISION = TOWER | dict(image_size=16, patch_size=8)
GREEK = "ΟΔΟΣ 3"


def shaken(model):
    import torch

    torch.manual_seed(0)
    for x in model.parameters():
        if x.requires_grad:
            x.data += 0.2 * torch.randn_like(x)
    return model.eval()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Holds a tiny CLIP, SigLIP and ViT. The first two read 64 letters."""
    import transformers as hf

    root = tmp_path_factory.mktemp("models")
    size = len(write_clip_tokenizer(root))
    tokenizer = hf.AutoTokenizer.from_pretrained(root, model_input_names=["input_ids"])
    ids = dict(bos_token_id=size - 2, eos_token_id=size - 1, pad_token_id=size - 1)
    text = TOWER | ids | dict(vocab_size=size, max_position_embeddings=64)
    towers = dict(vision_config=VISION, text_config=text)
    clip = shaken(hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=8)))
    siglip = shaken(hf.SiglipModel(hf.SiglipConfig(**towers)))
    siglip.logit_bias.data[:] = -12.5
    for name, model in dict(clip=clip, siglip=siglip).items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
        write_json(root / name / "preprocessor_config.json", dict(size=16, crop_size=16))
    shaken(hf.ViTForImageClassification(hf.ViTConfig(**VISION))).save_pretrained(root / "vit")
    return root


def named(kind, **settings):
    return dict(image_processor_type=f"{kind}ImageProcessor", **settings)


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (dict(feature_extractor_type="CLIPFeatureExtractor", size=16, crop_size=16), None),
        (dict(size=20, crop_size=16), dict(processor_class="CLIPProcessor")),
        (named("CLIP"), dict(image_processor=named("CLIP", image_mean=[0.2, 0.3, 0.2]))),
        (named("CLIP", do_center_crop=None, size=[16, 24]), None),
        (named("CLIP", use_square_size=True, crop_size=16), None),
        *((named(kind), None) for kind in ("Beit", "Bit", "DeiT", "Siglip", "ViT")),
        (named("DeiT", size=20, crop_size=16), None),
    ],
)
def test_a_processor_gives_the_pixels_of_transformers(older, newer, tmp_path):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    write_json(tmp_path / "config.json", dict(model_type="clip"))
    write_json(tmp_path / "preprocessor_config.json", older)
    if newer:
        write_json(tmp_path / "processor_config.json", newer)
    path = write_images(tmp_path)[1]
    expected = AutoImageProcessor.from_pretrained(tmp_path)(Image.open(path)).pixel_values[0]
    ours = pp.parse(image_pp(Repo(str(tmp_path))))
    found = ours.device(ours.host({"image": path.read_bytes()}, None))["image"]
    np.testing.assert_allclose(found, np.moveaxis(np.asarray(expected), 0, -1), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (named("ConvNext", size=16), "ConvNextImageProcessor .* image_mean"),
        (named("CLIP", size=dict(shortest_edge=16, longest_edge=20)), "longest_edge"),
        (named("ViT", do_pad=True), "do_pad"),
    ],
)
def test_a_processor_with_other_steps_is_refused(settings, message, tmp_path):
    write_json(tmp_path / "preprocessor_config.json", settings)
    with pytest.raises(UserError, match=message):
        image_pp(Repo(str(tmp_path)))


def adapted(base, folder, **options):
    """Saves a random adapter of `base`, and returns the model that `peft` merges it into."""
    import peft
    import transformers as hf

    auto = hf.AutoModelForImageClassification if base.name == "vit" else hf.AutoModel
    config = peft.LoraConfig(r=2, lora_alpha=6, **options)
    model = shaken(peft.get_peft_model(auto.from_pretrained(base), config))
    model.save_pretrained(folder)
    return model.merge_and_unload()


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("clip", dict(target_modules="all-linear", use_rslora=True, bias="all")),
        ("clip", dict(target_modules=["token_embedding", "patch_embedding"])),
        ("clip", dict(target_modules=["token_embedding", "patch_embedding", "fc1"], use_dora=True)),
        ("siglip", dict(target_modules=["q_proj", "fc2"], lora_bias=True)),
        (
            "siglip",
            dict(target_modules=["fc1", "fc2"], rank_pattern={"fc1": 3}, alpha_pattern={"fc2": 1}),
        ),
        ("vit", dict(target_modules="all-linear", modules_to_save=["classifier"])),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(models, base, options, tmp_path):
    adapted(models / base, tmp_path / "adapter", **options).save_pretrained(tmp_path / "merged")
    expected, found = (Repo(str(tmp_path / name)).tensors() for name in ("merged", "adapter"))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("bare", [pytest.param(False, marks=pytest.mark.full), True])
def test_an_adapter_brings_its_own_classifier(models, bare, tmp_path):
    import peft
    import torch
    import transformers as hf

    base = tmp_path / "base"
    auto = hf.AutoModel if bare else hf.AutoModelForImageClassification
    auto.from_pretrained(models / "vit").save_pretrained(base)
    write_json(base / "preprocessor_config.json", dict(size=16))
    options = dict(num_labels=5, ignore_mismatched_sizes=True)
    model = hf.AutoModelForImageClassification.from_pretrained(base, **options)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], modules_to_save=["classifier"])
    model = shaken(peft.get_peft_model(model, lora))
    model.save_pretrained(tmp_path / "adapter")

    config = load_config(
        f"configs/vit_finetune.py:model={tmp_path / 'adapter'},keep_head", {"dtype": "float32"}
    )
    config.num_classes = describe(config.model_init)["num_classes"]
    step = Step(config, jax.devices()[:1])
    pixels = np.random.default_rng(0).normal(size=(2, 16, 16, 3)).astype(np.float32)
    predict = jax.jit(lambda x, batch: step.trainer.predict["logits"](x, batch, Context()))
    found = predict(step.initializer.pretrained(), {"image": pixels})
    expected = model(torch.tensor(pixels).permute(0, 3, 1, 2)).logits.detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("change", [dict(peft_type="IA3"), dict(init_lora_weights="pissa")])
def test_other_adapters_are_refused(change, tmp_path):
    write_json(tmp_path / "adapter_config.json", dict(peft_type="LORA") | change)
    with pytest.raises(UserError, match=r"PEFT adapter .* merge_and_unload"):
        Repo(str(tmp_path)).tensors()


def text_embeddings(folder, texts, **padding):
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt", **padding)
    z = hf.AutoModel.from_pretrained(folder).get_text_features(**ids).pooler_output.detach()
    return (z / z.norm(dim=1, keepdim=True)).numpy()


def untrained_run(folder, arguments, overrides=None):
    config = load_config(f"configs/siglip_finetune.py:{arguments}", overrides or {})
    return save_run(folder, config, Step(config, jax.devices()[:1]).initializer.pretrained())


def test_an_adapter_counts_once_before_and_after_an_export_beside_it(models, tmp_path):
    import transformers as hf

    texts, folder = [*TEXTS, GREEK], shutil.copytree(models / "clip", tmp_path / "beside")
    adapted(models / "clip", tmp_path / "alone", target_modules=["q_proj", "v_proj"])
    shutil.copytree(tmp_path / "alone", folder, dirs_exist_ok=True)
    expected = text_embeddings(folder, texts, max_length=64)
    assert np.abs(expected - text_embeddings(models / "clip", texts, max_length=64)).max() > 0.01
    for source in folder, tmp_path / "alone":
        np.testing.assert_allclose(jaxmem.load(source).embed_texts(texts), expected, atol=1e-5)

    export(untrained_run(tmp_path / "run", f"model={folder}"), "hf", str(folder))
    np.testing.assert_allclose(text_embeddings(folder, texts), expected, atol=1e-5)

    export(str(tmp_path / "run"), "hf", str(tmp_path / "out"))
    (tmp_path / "out" / "tokenizer.json").unlink()  # As `transformers` 4 reads it.
    from_pairs = hf.CLIPTokenizer.from_pretrained(tmp_path / "out")
    original = hf.AutoTokenizer.from_pretrained(models / "clip")
    assert from_pairs(texts).input_ids == original(texts).input_ids


@pytest.mark.parametrize("form", ["clip", "siglip"])
def test_a_shortened_softmax_run_works_in_the_zero_shot_pipeline(models, form, tmp_path):
    import transformers as hf

    arguments, out = f"model={models / form},max_len=16", tmp_path / "out"
    run = untrained_run(tmp_path / "run", arguments, {"loss.kind": "softmax"})
    export(run, "hf", str(out))
    expected = jaxmem.load(run).embed_texts(TEXTS)
    np.testing.assert_allclose(text_embeddings(out, TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(jaxmem.load(out).embed_texts(TEXTS), expected, atol=1e-5)

    image, labels = Image.new("RGB", (16, 16), "red"), ["a cat", "a rather long name"]
    scores = []
    for folder in out, models / form:
        answers = hf.pipeline("zero-shot-image-classification", str(folder))(image, labels)
        scores.append(sorted((x["label"], x["score"]) for x in answers))
    found, original = ([score for _, score in pairs] for pairs in scores)
    np.testing.assert_allclose(found, original, rtol=0.1)
    assert json.loads((out / "tokenizer_config.json").read_text())["model_max_length"] == 16


@pytest.mark.full
@pytest.mark.parametrize("form", ["clip", "siglip"])
def test_an_export_carries_a_greater_length(models, form, tmp_path):
    import transformers as hf

    run = untrained_run(tmp_path / "run", f"model={models / form},max_len=100")
    out = tmp_path / "out"
    export(run, "hf", str(out))
    assert hf.AutoConfig.from_pretrained(out).text_config.max_position_embeddings == 100
    processor = hf.AutoProcessor.from_pretrained(out)
    ids = processor(text=TEXTS, padding="max_length", truncation=True, return_tensors="np")
    assert ids["input_ids"].shape == (len(TEXTS), 100)
    expected = jaxmem.load(run).embed_texts(TEXTS)
    np.testing.assert_allclose(text_embeddings(out, TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(jaxmem.load(out).embed_texts(TEXTS), expected, atol=1e-5)
