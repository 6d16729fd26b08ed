import textwrap

import pytest
from jaxmem.trainers.contrastive import two_towers
from support import DIGITS

from jaxmem.config import load_config, parse_arg, ported
from jaxmem.config.defaults import schema
from jaxmem.config.durations import Timescale
from jaxmem.config.load import override
from jaxmem.config.rescale import rescale
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.models import Compute

BIG_VISION = """
    from ml_collections import ConfigDict

    def get_config(arg="S/16"):
        config = ConfigDict()
        config.input = dict(batch_size=64, shuffle_buffer_size=250_000, pp="decode|resize(32)")
        config.input.data = dict(name="coco_captions", split="train")
        config.total_epochs = 2
        config.init_shapes = [(1, 32, 48, 3), (1, 12)]
        config.init_types = ["float32", "int32"]
        config.pp_modules = ["ops_general"]
        config.model_name = "proj.image_text.two_towers"
        config.model_load = {}
        config.model = dict(image_model="vit", out_dim=(None, 384), bias_init=-2.71)
        config.model.image = dict(variant=arg.upper(), head_zeroinit=False, dtype_mm="bfloat16")
        config.model.text = dict(variant=None, width=16, depth=1, mlp_dim=32, num_heads=2)
        config.lr = 1e-3
        config.wd = config.get_ref("lr") * 0.1
        config.grad_clip_norm = None
        config.schedule = [
            ("img/.*", None),
            ("txt/.*", dict(decay_type="cosine", warmup_epochs=1)),
            (".*", dict(decay_type="linear", warmup_steps=100)),
        ]
        return config
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="config.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("lr", "1", 1.0),
        ("total_steps", "1_000", 1000),
        ("input.batch_size", "1e3", 1000),
        ("input.data.split", "2017", "2017"),
        ("grad_clip_norm", "None", 0.0),
        ("model.image.res", "8,16", (8, 16)),
        ("optax.nesterov", "true", True),
        ("schedule", "dict(decay_type='linear')", {"decay_type": "linear"}),
        ("schedule", "[('t', None), ('.*', dict(mult=2))]", [("t", None), (".*", {"mult": 2})]),
        ("evals.digits.data.split", "test[:10%]", "test[:10%]"),
        ("evals.digits", "None", None),
        ("evals.more.type", "retrieval", "retrieval"),
    ],
)
def test_overrides_are_read_in_the_keys_type(key, text, expected):
    value = plain(load_config(DIGITS, {key: text})[key])
    assert (value, type(value)) == (expected, type(expected))


def test_overriding_makes_a_copy():
    config = load_config(DIGITS)
    assert override(config, {"loss.collective": "psum"}).loss.collective == "psum"
    assert config.loss.collective == "ppermute"


def test_a_duration_in_one_unit_replaces_any_other():
    overrides = {"total_epochs": "2", "schedule.warmup_steps": "7", "evals.digits.log_steps": "5"}
    config = load_config(DIGITS, overrides)
    assert Timescale.of(config, examples_per_epoch=1280).total_steps == 20
    assert plain(config.schedule) == {"decay_type": "cosine", "warmup_steps": 7}
    assert [key for key in config.evals.digits if key.startswith("log")] == ["log_steps"]
    config = override(config, {"schedule.timescale_steps": 5})
    assert "timescale_steps" not in override(config, {"schedule.timescale": 9}).schedule


def test_a_run_needs_a_length():
    with pytest.raises(UserError, match="Set total_steps"):
        Timescale.of(load_config(DIGITS, {"total_steps": "0"}), 100)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("loss.colective", "psum", "Did you mean 'loss.collective'"),
        ("batch_size", "8", "Did you mean 'input.batch_size'"),
        ("total_step", "8", "Did you mean 'total_steps'"),
        ("warmup_steps", "8", "Did you mean 'schedule.warmup_steps'"),
        ("inputs", "{}", "Did you mean 'input'"),
        ("model.image.dtype_mm", "bfloat16", "Override dtype instead"),
        ("evals.digit.log_steps", "5", "Did you mean 'digits'"),
        ("evals.pair", "None", "Did you mean 'pairs'"),
        ("loss.collective", "pmute", "Did you mean 'ppermute'"),
        ("trainer", "contrastiv", "Did you mean 'contrastive'"),
        ("lr", "fast", "lr must be a number"),
        ("lr", "None", "lr must be a number"),
        ("lr", "-1", "lr must be at least 0"),
        ("lr.base", "1", "Unknown config key 'lr.base'"),
        ("input.batch_size", "2.5", "whole number"),
        ("loss", "softmax", "loss must be a dict"),
        ("ckpt_percent", "10", "write 0.1"),
    ],
)
def test_bad_overrides_name_the_cause_and_remedy(key, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config(DIGITS, {key: text})
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def get_config(:", "SyntaxError"),
        ("x = 1\ny = z", "line 2: NameError"),
        ("def get_config():\n  return {}['lr']", "line 2: KeyError"),
        ("import big_vision.configs.common as bvcc", "parse_arg from jaxmem.config"),
        ("config = {}", "must define get_config"),
        ("def get_config(): pass", "must return a ConfigDict"),
        ("def get_config(): return dict(loss=dict(kynd='x'))", "Did you mean 'loss.kind'"),
        ("def get_config(): return dict(total_steps=1, total_epochs=1)", "both set"),
    ],
)
def test_bad_files_name_the_cause(write, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(text))


def test_shipped_configs_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_config("configs/siglip_b16.py:variant=L/14,res=112").model
    assert (model.image.variant, model.image.res, model.text.variant) == ("L/14", 112, "L")
    with pytest.raises(UserError, match=r"Did you mean 'configs/siglip_digits\.py'"):
        load_config("configs/siglip_digit.py")
    with pytest.raises(UserError, match="takes no arguments"):
        load_config("configs/siglip_digits.py:res=8")


def test_argument_string():
    def parse(arg):
        return tuple(parse_arg(arg, res=224, runlocal=False, size=(1, 1)).values())

    assert parse(None) == (224, False, (1, 1))
    assert parse("128") == (128, False, (1, 1))
    assert parse("runlocal") == (224, True, (1, 1))
    assert parse("size=(2,3),res=96,runlocal") == (96, True, (2, 3))
    with pytest.raises(UserError, match="Did you mean 'res'"):
        parse("ress=96")
    with pytest.raises(UserError, match="res must be a number"):
        parse("res=large")


def test_a_big_vision_config_loads_as_it_is(write):
    config = load_config(write(BIG_VISION))
    image, text = two_towers.towers(config.model, Compute(config.dtype))
    assert (image.spec.width, image.patch_size, image.spec.compute.dtype) == (
        384,
        (16, 16),
        "bfloat16",
    )
    assert (text.spec.width, text.out_dim) == (16, 384)
    assert (config.model.image.res, config.model.text.max_len) == ((32, 48), 12)
    assert (config.grad_clip_norm, config.loss.kind) == (0, "sigmoid")


def test_overrides_reach_references_and_every_schedule_that_trains(write):
    config = load_config(write(BIG_VISION), {"lr": "0.03", "schedule.warmup_percent": "0.5"})
    assert config.wd == pytest.approx(0.003)
    assert plain(config.schedule) == [
        ("img/.*", None),
        ("txt/.*", dict(decay_type="cosine", warmup_percent=0.5)),
        (".*", dict(decay_type="linear", warmup_percent=0.5)),
    ]


@pytest.mark.parametrize(
    ("config", "memory"),
    [
        (dict(model=dict(image=dict(scan=True))), dict(remat="full")),
        (dict(model=dict(image=dict(scan=False))), dict(remat="none")),
        (dict(model=dict(image=dict(scan=True), text=dict(scan=False))), dict(remat="full")),
        (dict(model=dict(scan=True, remat_policy="dots_saveable")), dict(remat="dots")),
        (dict(sharding_strategy=[(".*", "replicate")]), dict(sharding="replicate")),
        (
            dict(sharding_strategy=[("t", "replicate"), (".*", "fsdp(axis='data')")]),
            dict(sharding="fsdp"),
        ),
    ],
)
def test_big_visions_memory_keys_are_mapped(config, memory):
    config = plain(config)
    ported.translate(config, schema("contrastive"), [])
    assert config["memory"] == memory


@pytest.mark.parametrize(
    ("config", "replacement"),
    [
        (dict(model=dict(remat_policy="offload")), "memory.remat"),
        (dict(model=dict(dtype_mm="float64")), "set dtype"),
        (
            dict(model=dict(image=dict(dtype_mm="bfloat16"), text=dict(dtype_mm="float32"))),
            "set dtype",
        ),
        (dict(sharding_strategy=[(".*", "logical_partitioning")]), "memory.sharding"),
        (dict(model=dict(text_model="proj.paligemma.gemma_bv")), "set trainer"),
        (dict(model=dict(bias_init=None)), "loss.kind"),
        (dict(init_shapes=[(1, 8, 8, 3)]), "model.image.res"),
    ],
)
def test_big_vision_values_without_an_equivalent_name_the_replacement(config, replacement):
    with pytest.raises(UserError, match=replacement):
        override(config, {})


def test_a_trainer_that_declares_no_keys_keeps_those_of_its_config(write):
    trainer = write("def build(config): pass", "trainer.py")
    own = dict(trainer=trainer, model_name="mlp", probe_steps=5, probe_examples=100)
    config = override(own, {"probe_steps": "7"})
    assert (config.model_name, config.probe_steps, config.probe_examples) == ("mlp", 7, 100)
    with pytest.raises(UserError, match="Did you mean 'probe_steps'"):
        override(own, {"prob_steps": "7"})


def test_a_nested_dict_changes_only_the_keys_that_it_names():
    config = load_config("configs/clip_b32.py", {"model": "dict(image=dict(res=256))"})
    assert (config.model.image.res, config.model.image.variant) == (256, "B/32")


def test_an_evaluators_data_keys_hold_text():
    changes = {"evals.pairs.data.caption_key": "none", "evals.pairs.data.path": "2024"}
    data = load_config("configs/siglip_digits.py", changes).evals.pairs.data
    assert (data.caption_key, data.path) == ("none", "2024")


def test_a_trainer_may_declare_one_of_big_visions_names(tmp_path):
    (file := tmp_path / "mine.py").write_text("KEYS = {'model': {'scan': False}}\nbuild = print\n")
    values = dict(trainer=str(file), model=dict(scan=True), memory=dict(remat="dots"))
    config = override(values, {})
    assert (config.model.scan, config.memory.remat) == (True, "dots")


def test_distillations_ema_is_rescaled():
    changes = {"reference_batch_size": 64, "input.batch_size": 128, "ema_decay": 0.9}
    config = load_config("configs/distill_sd14.py", changes)
    assert rescale(config)[0].ema_decay == pytest.approx(0.81)
