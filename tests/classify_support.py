"""Tiny random classifiers, for the tests of their weights."""

import jax
import numpy as np
from support import random_variables
from weights_support import save_run

from jaxmem.config import load_config
from jaxmem.data import parse_pp
from jaxmem.step.builder import Step
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import Context
from jaxmem.weights import describe
from jaxmem.weights.exporting import export

CLASSES = ("owl", "éléphant", "sea lion", *"abcdefghi")
RESIZE = "decode|resize({},'bicubic',True)|value_range(-1,1)"
CROP = "decode|resize_small(15,'bilinear',True)|central_crop(12)|normalize(100,[50,60,70])"
EVEN_CROP = CROP.replace("central_crop(12)", "central_crop(12,'even')")
MODELS = {
    "vit": {"model.pool_type": "tok", "input.pp": RESIZE.format((8, 12))},
    "vit_waves": {"model.pool_type": "tok", "model.posemb": "sincos2d", "loss": "sigmoid_xent"},
    "dinov2": {"model.pool_type": "tok_gap", "model.layer_scale": 0.1, "input.pp": CROP},
    "dinov2_token": {"model.pool_type": "tok", "model.layer_scale": 0.1},
    "dinov2_unscaled": {"model.pool_type": "tok_gap", "model.epsilon": 1e-2},
    "siglip": {"model.pool_type": "gap", "model.posemb": "sincos2d", "model.epsilon": 1e-2},
    "registers": {"model": dict(pool_type="tok_gap", registers=3, activation="swiglu")},
    "swiglu": {"model": dict(pool_type="tok", activation="swiglu", mlp_dim=24)},
    "clip": {"model": dict(pool_type="gap", pre_norm=True, registers=1, final_norm="none")},
}
"""Overrides for each way in which a classifier is exported for `transformers` alone."""
TIMM_MODELS = {
    "map": {"model": dict(pool_type="map", registers=2, mlp_dim=13), "input.pp": EVEN_CROP},
    "pre_norm": {"model": dict(pool_type="tok", pre_norm=True, epsilon=1e-5, posemb="sincos2d")},
    "oblong": {"model.final_norm": "after_pool", "input.pp": RESIZE.format((8, 12))},
    "gated": {"model": dict(activation="swiglu", final_norm="none"), "loss": "sigmoid_xent"},
    "cropped": {"model.pool_type": "tok", "input.pp": EVEN_CROP},
    "scaled": {"model": dict(layer_scale=0.1, activation="quick_gelu")},
}
"""The same for those that need timm."""


def random_classifier(overrides):
    """Returns a config and its variables."""
    tiny = {
        "model": dict(width=8, depth=2, mlp_dim=16, num_heads=2, patch_size=4, posemb="learn"),
        "input.pp": RESIZE.format(12),
        "num_classes": len(CLASSES),
        "class_names": CLASSES,
        "evals": {},
    }
    model = {"model": tiny["model"] | overrides.get("model", {})}
    config = load_config("configs/vit_digits.py", tiny | overrides | model)
    return config, random_variables(Step(config, jax.devices()[:1]))


def exported(config, variables, folder):
    export(save_run(folder / "run", config, variables), "hf", str(folder / "out"))
    return str(folder / "out")


def predictions(config, variables, paths, name="logits"):
    """Returns the logits or the features of image files, through the config's own `pp`."""
    pipeline, predict = parse_pp(config.input.pp).only("image"), build_trainer(config).predict[name]
    rng = np.random.default_rng(0)
    images = [pipeline.host({"image": path.read_bytes()}, rng)["image"] for path in paths]
    run = jax.jit(lambda variables, batch: predict(variables, pipeline.device(batch), Context()))
    return np.asarray(run(variables, {"image": np.stack(images)}))


def started(source, paths, name, arguments=""):
    """Returns what the fine-tuning config computes before its first step."""
    config = load_config(f"configs/vit_finetune.py:model={source}{arguments}")
    if name == "logits":
        config.num_classes = describe(str(source), "classify")["num_classes"]
    variables = Step(config, jax.devices()[:1]).initializer.pretrained()
    return predictions(config, variables, paths, name)
