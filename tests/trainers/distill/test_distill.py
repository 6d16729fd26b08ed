import functools
import json
import logging

import jax
import numpy as np
import pytest
from jaxmem.trainers.distill.unet import UNet, student_params
from PIL import Image
from support import (
    assert_trees_close,
    controls,
    make_mesh,
    random_batch,
    random_variables,
    tiny_distill,
)
from weights_support import save_run

from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.config.values import plain
from jaxmem.data import pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Model
from jaxmem.evaluators.registry import build_evaluator
from jaxmem.models import Compute
from jaxmem.step.builder import Step
from jaxmem.trainer import Clock, Context


@functools.cache
def make_step(student="base"):
    return Step(tiny_distill({"model.student": student}), jax.devices()[:1])


def count(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


@pytest.mark.slow
def test_stable_diffusions_parameter_counts():
    step = Step(load_config("configs/distill_sd14.py"), jax.devices()[:1])
    variables = step.state.variables
    teacher = variables.frozen["teacher"]
    assert [count(student_params(teacher, x)) for x in ("full", "base", "small", "tiny")] == [
        859_520_964,
        579_384_964,
        482_346_884,
        323_384_964,
    ]
    assert (count(variables.frozen["vae"]), count(variables.frozen["text"])) == (
        83_653_863,
        123_060_480,
    )
    assert {str(x.dtype) for x in jax.tree.leaves(variables.frozen)} == {"bfloat16"}
    assert count(step.state.optimizer) == 2 * 579_384_964 + 1

    inputs = (
        np.zeros((1, 8, 8, 4), np.float32),
        np.zeros(1, int),
        np.zeros((1, 77, 768), np.float32),
    )
    tiny = UNet((320, 640, 1280, 1280), 8, 32, Compute(), "tiny")
    shapes = jax.eval_shape(tiny.init, jax.random.key(0), *inputs)["params"]
    kept = student_params(teacher, "tiny")
    assert not trees.describe_mismatch(trees.flatten(kept), trees.flatten(shapes))


def test_the_ema_warms_up_as_the_originals():
    variables = make_step().state.variables._make(({"w": 1.0}, {"ema": {"w": 0.0}}, {}))
    moved = [
        make_step().trainer.after_update(variables, Clock(np.int32(k - 1), 0)).state["ema"]["w"]
        for k in (1, 2, 91, 10**6)
    ]
    assert 1 - np.array(moved) == pytest.approx([0, 2 / 11, 0.91, 0.9999], abs=1e-6)


@pytest.mark.slow
def test_memory_settings_and_devices_change_nothing():
    def gradients(memory, devices):
        vae = dict(widths=(4, 4), units=1, groups=2)
        overrides = {"memory": memory, "model.student": "tiny", "model.vae": vae}
        step = Step(tiny_distill(overrides), jax.devices()[:devices])
        variables = jax.tree.map(lambda x: 0.5 * x, random_variables(step))
        out = jax.jit(step.single.gradients)(variables, random_batch(step), controls(step))
        return out.params, out.metrics

    lean = dict(microbatch=2, remat="full", attention="blockwise", sharding="fsdp")
    for a, b in zip(gradients(lean, 2), gradients(dict(vae_chunk=8), 1), strict=True):
        assert_trees_close(a, b, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("default_generator")
def test_a_student_equal_to_its_teacher_has_nothing_to_distil(tmp_path):
    teacher = make_step("none")
    run = save_run(tmp_path, teacher.config, trained := random_variables(teacher))
    step = Step(tiny_distill({"model.student": "full", "model_init": run}), jax.devices()[:1])
    variables, keys = step.initializer.pretrained(), jax.random.split(jax.random.key(0), 8)
    assert_trees_close(variables.frozen["teacher"], trained.state["ema"], 0)
    batch = step.pipeline.device(random_batch(step))
    terms = jax.jit(lambda *x: step.trainer.forward(*x, Context(keys)))(variables, batch)
    assert terms["denoising"].min() > 0.1
    assert max(terms["output"].max(), terms["feature"].max()) == 0


def test_a_students_run_can_teach_once_the_config_has_its_size(tmp_path, caplog):
    small = make_step("small")
    trained = random_variables(small)
    run = save_run(tmp_path, small.config, trained)
    with pytest.raises(UserError, match=r"model\.teacher=small"):
        make_step().trainer.load_pretrained(make_step().state.variables, run)
    config = tiny_distill({"model.teacher": "small", "model_init": run})
    variables = Step(config, jax.devices()[:1]).initializer.pretrained()
    assert_trees_close(variables.params, trained.state["ema"], 0)
    assert_trees_close(variables.frozen["teacher"], trained.state["ema"], 0)
    assert "The teacher is small, so the student is too" in caplog.text


def test_a_random_teacher_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING, "jaxmem"):
        make_step("none").initializer.pretrained()
        assert not caplog.text
        make_step().initializer.pretrained()
    assert "teacher is random" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.image.res": 500}, "multiples of 64.*Use 512"),
        ({"model.unet.groups": 7}, "groups=7 must divide"),
        ({"model.unet.widths": (32, 64), "model.student": "tiny"}, "last two"),
        ({"loss": dict(denoising=0, output=0, feature=0)}, "No term"),
    ],
)
def test_impossible_models_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        Step(load_config("configs/distill_sd14.py", overrides), jax.devices()[:1])


@pytest.mark.parametrize(
    ("kind", "unet", "message"),
    [
        ("StableDiffusionXLPipeline", {}, "is a StableDiffusionXLPipeline"),
        ("StableDiffusionPipeline", {"use_linear_projection": True}, "use_linear_projection"),
        ("StableDiffusionPipeline", {"attention_head_dim": [5, 10, 20, 20]}, "attention_head_dim"),
        ("StableDiffusionPipeline", {"in_channels": 9}, "in_channels=9"),
        ("StableDiffusionPipeline", {"layers_per_block": 3}, "layers_per_block=3"),
        ("StableDiffusionPipeline", {"mid_block_type": None}, "mid_block_type=None"),
    ],
)
def test_other_pipelines_are_refused_with_what_is_supported(tmp_path, kind, unet, message):
    files = {"unet/config.json": unet, "vae/config.json": {}, "scheduler/scheduler_config.json": {}}
    for name, value in (files | {"model_index.json": {"_class_name": kind}}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(value))
    with pytest.raises(UserError, match=rf"{message}.*Stable Diffusion 1\.x"):
        load_config(f"configs/distill_sd14.py:teacher={tmp_path}")


def test_the_grid_has_a_column_for_each_prompt_and_a_row_for_each_model(tmp_path):
    def predict(name, batch, finish):
        shade = batch["labels"][:, :1] * 10 + batch["empty"][:, :1] * np.arange(2)
        return (shade[..., None, None, None] * np.ones((8, 8, 3))).astype(np.uint8)

    options = dict(type="samples", prompts=["one", "five", "nine"])
    config = plain(tiny_distill({"input.pp": 'blank(1)|tokenize(2,"digits")'}))
    assert build_evaluator("x", options, config, make_mesh(2))(Model(predict, 7, tmp_path)) == {}
    grid = np.asarray(Image.open(tmp_path / "pictures" / "x-0000007.png"))
    assert grid[::66, ::66, 0].tolist() == [[20, 60, 100], [35, 75, 115]]


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 13), (4, 8)])
def test_held_out_errors_count_each_example_once_with_its_own_seed(devices, batch_size):
    config = load_config("configs/distill_small.py")
    data = dict(name="digit_strips", split="test[:13]")
    options = plain(config.evals.heldout) | dict(data=data, batch_size=batch_size)
    evaluator = build_evaluator("x", options, plain(config), make_mesh(devices))
    model = Model(lambda name, batch, finish: {"output": batch["seed"]}, 0, None)
    assert evaluator(model) == {"z/distill/x_output_error": 6}


def test_blank_empties_its_share_of_captions():
    pipeline, rng = pp.parse("blank(0.25)"), np.random.default_rng(0)
    captions = [pipeline.host({"caption": "a"}, rng)["caption"] for _ in range(2000)]
    assert (captions.count(""), captions.count("a")) == pytest.approx((500, 1500), abs=60)


def test_the_preprocessing_follows_the_pipeline_and_the_size():
    config = load_config(
        "configs/distill_sd14.py", {"model_init": "./mine", "model.image.res": "256"}
    )
    assert '"./mine/tokenizer"' in config.input.pp
    assert "central_crop(256)" in config.input.pp
    assert (
        "central_crop((512, 768))" in load_config("configs/distill_sd14.py:res=(512,768)").input.pp
    )
