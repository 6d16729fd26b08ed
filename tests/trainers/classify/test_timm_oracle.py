"""Classifiers against timm, from raw image files, before and after an export."""

import json

# Imported now, because it finds its cache on import, and conftest.py later moves XDG_CACHE_HOME.
import huggingface_hub.constants
import numpy as np
import open_clip_env
import pytest
from classify_support import CLASSES, TIMM_MODELS, exported, predictions, random_classifier, started
from weights_support import write_images

import jaxmem
from jaxmem.weights import timm

pytestmark = [pytest.mark.oracle, pytest.mark.full]
RELEASED = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
LABELS = ["kite", "seal", "bass"]
TINY = dict(embed_dim=16, depth=2, num_heads=2, patch_size=4, img_size=20, num_classes=3)
PLAIN = "vit_tiny_patch16_224"
CASES = {  # The architecture, its arguments, and its preprocessing.
    "plain": (PLAIN, {}, {}),
    "mean": (PLAIN, dict(global_pool="avg", reg_tokens=2), dict(crop_mode="squash")),
    "unbiased": (PLAIN, dict(qkv_bias=False, fc_norm=True), dict(interpolation="bilinear")),
    "bars": (PLAIN, dict(final_norm=False), dict(crop_mode="border", crop_pct=1.0)),
    "oblong": (PLAIN, dict(img_size=(12, 20)), dict(crop_pct=1.0)),
    "map_with_token": (PLAIN, dict(global_pool="map", mlp_ratio=2.6), {}),
    "deit3": ("deit3_small_patch16_224", {}, {}),
    "clip": ("vit_base_patch32_clip_quickgelu_224", {}, {}),
    "clip_unplaced": ("vit_base_patch32_clip_224", dict(no_embed_class=True), {}),
    "siglip": ("vit_base_patch32_siglip_256", {}, dict(crop_mode="squash", crop_pct=1.0)),
    "siglip_gap": ("vit_base_patch16_siglip_gap_224", {}, {}),
    "dinov2": ("vit_giant_patch14_reg4_dinov2", dict(embed_dim=24), {}),
    "registers": ("vit_wee_patch16_reg1_gap_256", {}, {}),
}


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """The folder of all models, the image files, timm's results, and our exports' own logits."""
    root = tmp_path_factory.mktemp("timm")
    paths = write_images(root)
    exports = {}
    for name, overrides in TIMM_MODELS.items():
        config, variables = random_classifier(overrides)
        exports[exported(config, variables, root / name)] = predictions(config, variables, paths)
    models = {
        str(root / "saved" / name): dict(
            architecture=architecture, model_args=TINY | args, pretrained_cfg=pp, label_names=LABELS
        )
        for name, (architecture, args, pp) in CASES.items()
    }
    job = dict(images=list(map(str, paths)), models=models, sources=[RELEASED], res=28)
    job |= dict(exports=list(exports), names=timm._NAME.pattern)
    (root / "job.json").write_text(json.dumps(job))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)
        results = json.loads(open_clip_env.run("timm_vits.py", root / "job.json"))
    return root / "saved", paths, results, exports


@pytest.mark.parametrize("name", [*CASES, RELEASED])
def test_a_model_embeds_and_classifies_as_in_timm(name, peer):
    root, paths, results, _ = peer
    source = str(root / name) if name in CASES else name
    expected = results["outputs"][source]
    model = jaxmem.load(source)
    features = np.array(expected["features"])
    cosines = (model.embed_images(paths) * features).sum(1) / np.linalg.norm(features, axis=1)
    print(f"largest 1 - cosine: {np.abs(1 - cosines).max():.1e}")
    assert cosines.min() > 0.9999
    assert list(model.config.class_names) == (LABELS if name in CASES else [])
    logits = started(source, paths, "logits", ",keep_head")
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-4)


def test_positions_are_resized_as_in_timm(peer):
    root, paths, results, _ = peer
    logits = started(root / "plain", paths, "logits", ",keep_head,res=28")
    np.testing.assert_allclose(logits, results["resized"]["logits"], atol=2e-4)


def test_timm_and_transformers_load_the_exports_that_need_timm(peer):
    _, paths, results, exports = peer
    for folder, logits in exports.items():
        wrapped = results["wrapped"][folder]
        assert tuple(wrapped["labels"]) == CLASSES
        for theirs in (wrapped, results["outputs"][folder]):
            np.testing.assert_allclose(logits, theirs["logits"], atol=2e-4)
        again = started(f"{folder}_again", paths, "logits", ",keep_head")
        np.testing.assert_allclose(again, wrapped["logits"], atol=2e-4)


def test_every_name_that_is_read_means_what_timm_builds(peer):
    _, _, results, _ = peer
    activations = dict(gelu="GELU", gelu_tanh="GELUTanh", quick_gelu="QuickGELU", swiglu="SiLU")
    assert len(results["architectures"]) > 100
    for name, theirs in results["architectures"].items():
        tower = timm.tower_keys(name, {}, "It")
        shapes = theirs.pop("shapes")
        assert theirs == dict(
            num_heads=tower["num_heads"],
            activation=activations[tower["activation"]],
            epsilon=tower["epsilon"],
            pool=dict(tok="token", gap="avg", map="map")[tower["pool_type"]],
            pools_prefix=False,
        ), name
        links = timm.links(tower)
        assert {link.theirs for link in links} == shapes.keys(), name
        width, patch = tower["width"], tower["patch_size"]
        assert shapes["patch_embed.proj.weight"] == [width, 3, patch, patch], name
        assert shapes["blocks.0.mlp.fc2.weight"] == [width, tower["mlp_dim"]], name
        assert shapes.get("reg_token", [1, 0, width]) == [1, tower["registers"], width], name
        (positions,) = (link for link in links if link.ours == "pos_embedding")
        _, patches, _ = positions.read(np.empty(shapes["pos_embed"])).shape
        assert patches == (tower["res"] // patch) ** 2, name
