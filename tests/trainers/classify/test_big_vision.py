"""Configs in the forms of big_vision's own, which name no trainer and import its package."""

import logging
import sys

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from image_files import flat
from source_files import write
from support import random_variables

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.step.builder import Step

PRETRAINING = """
import big_vision.configs.common as bvcc
import ml_collections as mlc

def get_config(arg=None):
    arg = bvcc.parse_arg(arg, variant="B/16", runlocal=False)
    c = mlc.ConfigDict(dict(seed=0, total_epochs=300, num_classes=4, init_head_bias=-1.4))
    c.loss, c.model_name = "sigmoid_xent", "vit"
    c.model = dict(variant=arg.variant, rep_size=True, pool_type="tok", posemb="learn")
    c.input = dict(batch_size=8, cache="none", cache_raw=False, shuffle_buffer_size=9, prefetch=8)
    c.input.data = dict(name="four_colours", split="train[:99%]")
    end = '|value_range(-1, 1)|onehot(4, key="{}", key_result="labels")|keep("image", "labels")'
    c.input.pp = "decode_jpeg_and_inception_crop(32)|flip_lr|randaug(2,0)|" + end.format("label")
    c.pp_modules, c.prefetch_to_device = ["ops_general", "archive.randaug"], 4
    c.optax_name, c.optax = "scale_by_adam", dict(mu_dtype="bfloat16")
    c.grad_clip_norm, c.lr, c.wd = 1.0, 0.001, 0.0001
    c.schedule, c.mixup = dict(warmup_steps=10_000, decay_type="cosine"), dict(p=0.5, fold_in=None)
    centre = "decode|resize_small(36)|central_crop(32)"
    c.evals = {
        name: dict(
            type="classification", data=dict(name="four_colours", split="validation[:1_0]"),
            pp_fn=centre + end.format(label), loss_name=c.loss, log_steps=2500, cache="final",
        )
        for name, label in dict(val="label", real="real_label").items()
    }
    keep = centre + '|value_range(-1,1)|keep("image", "label")'
    c.evals.fewshot = c.fewshot = dict(
        type="fewshot_lsr", representation_layer="pre_logits", shots=(1, 2), l2_reg=2.0**10,
        num_seeds=2, prefix="", log_steps=25_000, pp_train=keep, pp_eval=keep,
        datasets=dict(a=("four_colours", "train", "validation")), display_first=[("a", 2)],
    )
    return c
"""
TRANSFER_OF_2022 = """
import ml_collections as mlc

def get_config():
    c = mlc.ConfigDict(dict(dataset="four_colours", train_split="train", batch_size=8, wd=None))
    c.shuffle_buffer_size, c.checkpoint_steps, c.checkpoint_timeout = 100, 1000, 600
    c.num_epochs, c.num_classes, c.loss, c.lr, c.mixup = 1, 4, "softmax_xent", 0.01, dict(p=0.0)
    c.optax_name, c.schedule = "big_vision.momentum_hp", dict(warmup_steps=1, decay_type="cosine")
    end = '|value_range(-1, 1)|onehot(4, key="label", key_result="labels")|keep("image", "labels")'
    c.pp_train = "decode|resize_small(72)|random_crop(64)|flip_lr" + end
    c.model_name, c.model_init = "vit", "howto-i21k-B/32"
    c.model = dict(variant="B/32", pool_type="tok", scan=True)
    c.model_load = dict(dont_load=["head/kernel", "head/bias"])
    c.mesh, c.sharding_strategy = [("data", -1)], [(".*", 'fsdp(axis="data")')]
    c.sharding_rules = [("act_batch", ("data",))]
    pp = "decode|resize_small(72)|central_crop(64)" + end
    c.evals = dict(val=dict(type="classification", dataset=c.dataset, split="validation", pp_fn=pp))
    return c
"""
COLOURS = ["red", "green", "blue", "black"]


class FourColours(tfds.core.GeneratorBasedBuilder):
    """Has the features of imagenet2012 and imagenet2012_real."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(names=COLOURS)
        features = dict(image=tfds.features.Image(encoding_format="jpeg"), label=label)
        features |= dict(real_label=tfds.features.Sequence(label), file_name=tfds.features.Text())
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return dict(train=self._generate_examples(16), validation=self._generate_examples(12))

    def _generate_examples(self, count):
        for i in range(count):
            image = flat(COLOURS[i % 4], (50, 40 + i), "JPEG")
            yield i, dict(image=image, label=i % 4, real_label=[i % 4, 0][: i % 3], file_name="x")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    package = {"big_vision/configs/common.py": "from jaxmem.config import parse_arg"}
    write(tmp_path, package | {"pretraining.py": PRETRAINING, "transfer.py": TRANSFER_OF_2022})
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("big_vision")]:
        del sys.modules[name]


def test_they_plan_without_data_and_name_the_keys_without_effect_once(folder, caplog):
    with caplog.at_level(logging.INFO, "jaxmem"):
        config = load_config(f"{folder}/pretraining.py:variant=S/16", {"input.data.name": "gone"})
    (line,) = caplog.messages
    assert all(x in line for x in ("input.shuffle_buffer_size", "pp_modules", "evals.val.cache"))
    step = Step(config, jax.devices()[:2])
    assert (step.batches.whole["image"].shape, step.batches.whole["labels"].shape) == (
        (8, 32, 32, 3),
        (8, 4),
    )
    assert step.state.variables.params["pre_logits"]["kernel"].shape == (384, 384)

    config = load_config(f"{folder}/transfer.py")
    assert (config.memory.remat, config.memory.sharding, config.total_epochs) == ("full", "fsdp", 1)


def test_a_files_keys_are_overridden_under_their_own_names(folder):
    theirs = {"num_epochs": "3", "shuffle_buffer_size": "5", "evals.val.split": "test"}
    config = load_config(f"{folder}/transfer.py", theirs | {"evals.val.pp_fn": "decode"})
    assert (config.total_epochs, config.evals.val.data.split, config.evals.val.pp) == (
        3,
        "test",
        "decode",
    )
    config = load_config(f"{folder}/pretraining.py", {"input.data.data_dir": "here"})
    assert config.evals.real.data.data_dir == "here"


@pytest.mark.slow
def test_pretraining_trains_and_evaluates(folder):
    keys = {"total_steps": 2, "fake_devices": 1, "evals.val.data.split": "validation"}
    config = load_config(f"{folder}/pretraining.py:variant=mu/16", keys)
    metrics = jaxmem.run(config, folder / "run").metrics
    # With a head of zeros, only the bias counts.
    assert metrics["val/loss"] == pytest.approx(4 * np.logaddexp(0, -1.4) + 1.4, abs=0.05)
    assert metrics.keys() >= {"real/prec@1", "z/a_1shot-seed-0"}
    assert metrics["a/a_2shot-seed-1"] == 1
    assert "tensorflow" not in sys.modules


@pytest.mark.slow
def test_transfer_starts_from_a_npz(folder):
    small = {"model.variant": "mu/32", "fake_devices": 2}
    upstream = small | {"num_classes": 9, "input.pp": "decode|resize(32)"}
    step = Step(load_config(f"{folder}/transfer.py", upstream), jax.devices()[:1])
    np.savez(folder / "up.npz", **trees.flatten(random_variables(step).params))
    config = load_config(f"{folder}/transfer.py", small | {"model_init": f"{folder}/up.npz"})
    assert jaxmem.run(config, folder / "run").metrics["val/loss"] < np.log(4)


def test_all_that_has_no_equivalent_is_named_in_one_message(folder):
    changes = """
    c.model.update(pool_type="none", remat_policy="offload", stochdepth=0.1)
    c.loss, c.mesh, c.mixup.fold_in = "weighted_xent", [("a", 2), ("b", -1)], None
    c.input.pp += "|color_jitter(0.4)|cutout(8)"
    c.evals.mean = dict(type="mean")
    c.evals.val.update(tta=2, pred="features")
    return c
"""
    (folder / "odd.py").write_text(PRETRAINING.replace("    return c\n", changes))
    with pytest.raises(UserError) as refusal:
        load_config(f"{folder}/odd.py", {"lr": "0.1"})
    named = "pool_type offload stochdepth weighted_xent mesh color_jitter cutout 'mean' tta pred"
    assert [word for word in named.split() if word not in str(refusal.value)] == []


def test_another_model_is_refused_by_name(folder):
    (folder / "bit.py").write_text(TRANSFER_OF_2022.replace('"vit", ', '"bit_paper", '))
    with pytest.raises(UserError, match=r"model_name 'bit_paper'.*Valid: vit"):
        load_config(f"{folder}/bit.py")
