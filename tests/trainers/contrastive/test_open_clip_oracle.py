"""open_clip's layout against open_clip itself, from raw files and raw text, in both directions."""

import itertools
import json

import numpy as np
import open_clip_env
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from weights_support import TEXTS, random_run, save_run, write_images

import jaxmem
from jaxmem.config import load_config
from jaxmem.weights import Repo, write_tokenizer
from jaxmem.weights.exporting import export

pytestmark = [pytest.mark.oracle, pytest.mark.full]

CAPTIONS = [
    *TEXTS,
    "Tom &amp;amp; Jerry\u2019s ice_cream, No. 42",
    "IT'S ΟΔΟΣ",
    "cafÃ© ﬁsh \uff21\uff22 &eacute;",  # Only ftfy mends this one.
]
VISION = dict(image_size=32, patch_size=8, width=32, head_width=8, layers=2, mlp_ratio=2.5)
TEXT = dict(context_length=24, width=24, heads=3, layers=2)
BYTES = dict(vocab_size=260, hf_tokenizer_name="unused")
SIGLIP_TEXT = BYTES | dict(
    no_causal_mask=True,
    proj_bias=True,
    pool_type="last",
    norm_kwargs=dict(eps=1e-6),
    tokenizer_kwargs=dict(clean="canonicalize"),
)
TRUNK = dict(embed_dim=16, depth=2, num_heads=2, img_size=32, patch_size=8)
SAVED = {  # What open_clip saves: the parts of its config that differ from those above.
    "clip": dict(model=dict(quick_gelu=True)),
    "siglip": dict(
        model=dict(custom_text=True, init_logit_bias=-10, nonscalar_logit_scale=True),
        vision=dict(timm_pool="map", timm_proj="none"),
        trunk="vit_base_patch16_siglip_224",
        text=SIGLIP_TEXT,
        images=dict(mean=[0.5] * 3, std=[0.4, 0.5, 0.6], resize_mode="squash"),
    ),
    "mean_pooled": dict(
        vision=dict(no_ln_pre=True, pool_type="avg", final_ln_after_pool=True, ls_init_value=0.5),
        text=BYTES | dict(no_causal_mask=True, pool_type="first", ls_init_value=0.5),
        images=dict(resize_mode="longest", fill_color=90, interpolation="bilinear"),
    ),
    "oblong": dict(
        model=dict(custom_text=True, init_logit_bias=-3),
        vision=dict(image_size=[24, 40], pool_type="avg", norm_kwargs=dict(eps=0.1)),
        text=dict(
            proj_bias=True,
            act_kwargs=dict(approximate="tanh"),
            tokenizer_kwargs=dict(clean="whitespace"),
        ),
    ),
    "timm_mean": dict(trunk="vit_base_patch16_224", text=BYTES | dict(pool_type="eos", eos_id=259)),
    "timm_head": dict(
        model=dict(embed_dim=24),
        vision=dict(timm_pool="avg", timm_proj=None),
        trunk="vit_medium_patch16_gap_256",
        text=BYTES | dict(proj_type="none"),
    ),
    "timm_clip": dict(
        vision=dict(timm_pool="token"), trunk="vit_base_patch16_clip_224", text=BYTES
    ),
}
RUNS = {  # What jaxmem trains from scratch.
    "scratch_siglip": {},
    "scratch_token": {"model.image.pool_type": "tok", "model.out_dim": 12},
    "scratch_clip": {"model.form": "clip", "loss.kind": "softmax", "model.out_dim": 12},
}


def write_config(folder, model=(), vision=(), text=(), images=(), trunk=None):
    folder.mkdir()
    vision = VISION | dict(vision)
    if trunk:
        (folder / "trunk").mkdir()
        stored = dict(architecture=trunk, model_args=TRUNK, pretrained_cfg={})
        (folder / "trunk/config.json").write_text(json.dumps(stored))
        vision["timm_model_name"] = f"local-dir:{folder}/trunk"
    if "hf_tokenizer_name" in text:
        write_tokenizer('tokenize(24,"bytes",lower=False)', folder)
    model_cfg = dict(embed_dim=16, vision_cfg=vision, text_cfg=TEXT | dict(text)) | dict(model)
    config = dict(model_cfg=model_cfg, preprocess_cfg=dict(images))
    (folder / "open_clip_config.json").write_text(json.dumps(config))


def finetuned(source, workdir):
    """Writes the workdir of siglip_finetune.py, as it is before the first step."""
    config = load_config(f"configs/siglip_finetune.py:model={source}")
    variables = jaxmem.load(source).variables
    params = {name: x for name, x in variables.params.items() if name != "b"}  # Exports restore it.
    return save_run(workdir, config, variables._replace(params=params))


def ask_open_clip(root, images, models):
    job = dict(images=list(map(str, images)), texts=CAPTIONS, models=models)
    (root / "job.json").write_text(json.dumps(job))
    open_clip_env.run("layouts.py", root / "job.json")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    paths = write_images(folder)
    for width in (35, 37):  # Their margins are rounded up and down.
        paths.append(folder / f"{width}.png")
        Image.open(paths[0]).resize((width, 32)).save(paths[-1])
    return paths


@pytest.fixture(scope="module")
def root(tmp_path_factory, images):
    """Holds each saved model, with open_clip's embeddings in NAME.npz."""
    root = tmp_path_factory.mktemp("open_clip")
    models = []
    for name, parts in SAVED.items():
        write_config(root / name, **parts)
        save = str(root / name / "open_clip_model.safetensors")
        models.append(dict(name=f"local-dir:{root / name}", save=save, out=str(root / name)))

    (root / "run/checkpoints").mkdir(parents=True)
    params = "force_image_size: 64\nforce_quick_gelu: True\nimage_mean: [0.1, 0.2, 0.3]\n"
    (root / "run/params.txt").write_text(
        f"{params}image_std: None\nmodel: ViT-S-32\npretrained: \n"
    )
    options = dict(force_image_size=64, force_quick_gelu=True, image_mean=[0.1, 0.2, 0.3])
    save = str(root / "run/checkpoints/epoch_1.pt")
    models.append(dict(name="ViT-S-32", save=save, out=str(root / "run"), options=options))
    ask_open_clip(root, images, models)
    return root


@pytest.fixture(scope="module")
def exported(root, images):
    """Holds each run in NAME.run and its export in NAME.out, with open_clip's embeddings."""
    for name in SAVED:
        finetuned(root / name, root / f"{name}.run")
    for name, overrides in RUNS.items():
        pp = 'decode|resize(16,"bicubic",True)|value_range(-1,1)|tokenize(8,"bytes",clean="lower")'
        random_run(root / f"{name}.run", overrides | {"input.pp": pp})
    models = []
    for name in (*SAVED, *RUNS):
        out = str(root / f"{name}.out")
        export(str(root / f"{name}.run"), "open_clip", out)
        models.append(dict(name=f"local-dir:{out}", out=out))
    ask_open_clip(root, images, models)
    return root


def assert_alike(source, results, images, atol=2e-5):
    model = jaxmem.load(source)
    theirs = np.load(results)
    ids = [model.tower("text").prepare(text, text) for text in CAPTIONS]
    np.testing.assert_array_equal(ids, theirs["ids"])
    np.testing.assert_allclose(model.embed_texts(CAPTIONS), theirs["text"], atol=atol)
    np.testing.assert_allclose(model.embed_images(images), theirs["image"], atol=atol)
    np.testing.assert_allclose(model.variables.params["t"], theirs["t"])


@pytest.mark.parametrize("name", SAVED)
def test_a_folder_that_open_clip_saved(root, images, name):
    assert_alike(root / name, root / f"{name}.npz", images)


def test_a_checkpoint_with_the_flags_of_its_run(root, images):
    assert_alike(root / "run/checkpoints/epoch_1.pt", root / "run.npz", images, atol=1e-4)


@pytest.mark.parametrize("name", [*SAVED, *RUNS])
def test_open_clip_loads_an_export(exported, images, name):
    assert_alike(exported / f"{name}.run", exported / f"{name}.out.npz", images)
    assert_alike(exported / f"{name}.out", exported / f"{name}.out.npz", images)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_transformers_loads_a_run_that_began_in_open_clip(root, images, name, tmp_path):
    import transformers

    export(finetuned(root / name, tmp_path / "run"), "hf", str(tmp_path / "hf"))
    model = transformers.AutoModel.from_pretrained(tmp_path / "hf")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "hf")
    options = dict(padding="max_length", max_length=24, truncation=True, return_tensors="pt")
    inputs = processor(text=CAPTIONS[:-1], images=[Image.open(images[-1])], **options)
    outputs = model(**inputs)
    theirs = np.load(root / f"{name}.npz")
    np.testing.assert_array_equal(inputs["input_ids"], theirs["ids"][:-1])
    np.testing.assert_allclose(outputs.text_embeds.detach(), theirs["text"][:-1], atol=2e-5)
    np.testing.assert_allclose(outputs.image_embeds.detach(), theirs["image"][-1:], atol=2e-5)


def test_released_siglip_in_both_directions(images, tmp_path):
    photos = [*images[:2], *load_sample_images().filenames]
    sources = {"timm": "hf-hub:timm/ViT-B-16-SigLIP", "google": "google/siglip-base-patch16-224"}
    for file in ("open_clip_model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        Repo(sources["timm"]).file(file)
    cached = Repo(sources["timm"]).file("open_clip_config.json").parent
    models = [dict(name=f"local-dir:{cached}", out=str(tmp_path / "released"))]
    for name, source in sources.items():
        out = str(tmp_path / name)
        export(finetuned(source, tmp_path / f"{name}.run"), "open_clip", out)
        models.append(dict(name=f"local-dir:{out}", out=out))
    ask_open_clip(tmp_path, photos, models)

    # transformers' SigLIP mends no text, so only clean ones are alike there.
    for name, results, count in [("timm", ["released", "timm"], None), ("google", ["google"], 4)]:
        model = jaxmem.load(sources[name])
        ours = dict(image=model.embed_images(photos), text=model.embed_texts(CAPTIONS[:count]))
        for result, (tower, z) in itertools.product(results, ours.items()):
            cosines = (z * np.load(tmp_path / f"{result}.npz")[tower][: len(z)]).sum(axis=1)
            assert cosines.min() > 0.9999
