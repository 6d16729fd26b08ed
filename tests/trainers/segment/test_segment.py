import contextlib
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jaxmem.trainers.segment.deeplab import Mode, ResNet
from support import (
    assert_trees_close,
    controls,
    random_batch,
    random_variables,
    relative_error,
    tiny_segment,
)

from jaxmem.config import load_config
from jaxmem.config.durations import Timescale
from jaxmem.data.opening import open_source
from jaxmem.errors import UserError
from jaxmem.loop.inputs import Inputs
from jaxmem.models import Compute
from jaxmem.step.builder import Step
from jaxmem.step.state import shardings
from jaxmem.trainer import Context


@functools.cache
def compiled(devices=1, norm="sync", **memory):
    step = Step(tiny_segment({"model.norm": norm, "memory": memory}), jax.devices()[:devices])
    return step, jax.jit(step.single.gradients)


def gradients(*args, ignore_all=False, **memory):
    step, function = compiled(*args, **memory)
    batch = random_batch(step)
    batch["mask"][:3] = batch["mask"][5, 7:] = 255  # Devices differ in their valid pixels.
    batch["mask"] |= np.uint8(255 * ignore_all)
    return function(random_variables(step), batch, controls(step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "norm", "memory"),
    [(8, "sync", dict(remat="dots")), (2, "sync", dict(remat="full", sharding="fsdp"))],
    ids=str,
)
def test_any_devices_give_plain_batch_norm_on_one(devices, norm, memory):
    for found, expected in zip(
        gradients(devices, norm, **memory), gradients(1, "local"), strict=True
    ):
        assert_trees_close(found, expected, 1e-4)


def small_step(devices):
    config = load_config("configs/segment_small.py", {"total_steps": 4})
    return Step(config, jax.devices()[:devices])


@functools.cache
def start_of_small_run():
    """Returns the initial state, and each step's batch and controls, on the host."""
    step = small_step(1)
    source = open_source(step.config.input.data.to_dict())
    rates = step.optimizer.rates(Timescale.of(step.config, len(source)))
    with contextlib.ExitStack() as stack:
        inputs = Inputs(step, source, 0, stack)
        steps = [(inputs.next(), step.controls(i, 4, rates(i))) for i in range(4)]
        return jax.device_get((step.initializer.state(), steps))


def small_run(devices):
    """Returns a function from a first state to the gradient norms of the run's four steps."""
    step = small_step(devices)
    program = step.single.trace().lower().compile()

    def norms(state):
        state, found = jax.device_put(jax.tree.map(np.array, state), shardings(step.state)), []
        for batch, given in start_of_small_run()[1]:
            state, metrics = program(state, step.batches.put(batch), given)
            found.append(float(metrics["l2_grads"]))
        return np.array(found)

    return norms


def drift_from_the_last_bit(norms):
    """Returns how far the norms part, at most, once each weight is moved to a float next to it."""
    state, rng = start_of_small_run()[0], np.random.default_rng(0)

    def nudge(x):
        return np.nextafter(x, x * rng.choice(np.float32([0, 2]), x.shape))

    def nudged():
        params = jax.tree.map(nudge, state.variables.params)
        return state._replace(variables=state.variables._replace(params=params))

    expected = norms(state)
    return max(abs(norms(nudged()) / expected - 1).max() for _ in range(12))


@pytest.mark.full
@pytest.mark.slow
def test_runs_part_only_where_rounding_crosses_a_kink(monkeypatch):
    """The last bit parts runs on one device. Without kinks, neither it nor the devices do."""
    assert drift_from_the_last_bit(small_run(1)) > 1e-3
    monkeypatch.setattr(nn, "relu", nn.gelu)
    monkeypatch.setattr(nn, "max_pool", nn.avg_pool)
    one, eight, state = small_run(1), small_run(8), start_of_small_run()[0]
    assert drift_from_the_last_bit(one) < 1e-5
    np.testing.assert_allclose(eight(state), one(state), rtol=1e-5)


@pytest.mark.slow
def test_only_ignored_pixels_give_zero_loss_and_gradient():
    out = gradients(1, "local", ignore_all=True)
    assert out.metrics["training_loss"] == 0
    assert not any(x.any() for x in out.params.values())


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "each"), [("sync", 2), ("flax_sync", 2), ("local", 0)])
def test_remat_dots_repeats_no_convolution_and_no_collective(norm, each):
    def counts(remat, norm):
        step = compiled(4, norm, remat=remat)[0]
        program = step.single.trace().lower().as_text()
        return [program.count(f"stablehlo.{name}") for name in ("convolution", "all_reduce")]

    layers, (convolutions, without_norms) = 9, counts("none", "local")
    assert convolutions == 3 * (layers + 1) - 1  # The classifier is one; the image has no gradient.
    assert counts("dots", norm) == [convolutions, without_norms + each * layers]


def test_deeplabv3_has_torchvisions_sizes():
    """Its models have 60,996,202 and 42,004,074 parameters, with an auxiliary head's 2,365,205."""
    for depth, published in (101, 60_996_202), (50, 42_004_074):
        config = load_config(f"configs/segment_deeplabv3.py:depth={depth}")
        params = Step(config, jax.devices()[:1]).state.variables.params
        assert sum(x.size for x in jax.tree.leaves(params)) == published - 2_365_205


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"memory.microbatch": 2}, "batch statistics"),
        ({"model.backbone.output_stride": 12}, "4, 8, 16 or 32"),
        ({"model.head.rates": (0,)}, "rates must be at least 1"),
    ],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        Step(tiny_segment(overrides), jax.devices()[:1])


@pytest.mark.oracle
def test_the_loss_is_pytorchs():
    import torch

    step = compiled()[0]
    mask = np.random.default_rng(0).choice(np.uint8([0, 3, 10, 255]), (2, 32, 32))
    logits = np.random.default_rng(1).normal(size=(2, 5, 5, 11)).astype(np.float32)
    loss = step.trainer.loss(None, (logits, {"batch_stats": {}}), {"mask": mask}, Context())
    whole = torch.nn.functional.interpolate(
        torch.tensor(logits).permute(0, 3, 1, 2), 32, mode="bilinear"
    )
    expected = torch.nn.functional.cross_entropy(whole, torch.tensor(mask).long(), ignore_index=255)
    assert relative_error(np.divide(*loss.value), expected) < 1e-5


@pytest.mark.oracle
def test_the_released_backbone_matches_transformers_and_dilation_only_adds_places():
    import torch
    import transformers

    step = Step(load_config("configs/segment_deeplabv3.py:depth=50"), jax.devices()[:1])
    loaded = step.initializer.pretrained()
    variables = dict(params=loaded.params["backbone"], batch_stats=loaded.state["backbone"])
    image = np.random.default_rng(0).normal(size=(1, 97, 65, 3)).astype(np.float32)
    theirs = transformers.ResNetModel.from_pretrained("microsoft/resnet-50").requires_grad_(False)
    expected = theirs(torch.tensor(image).permute(0, 3, 1, 2)).last_hidden_state.permute(0, 2, 3, 1)
    for stride in 32, 8:
        found = jax.jit(ResNet(Mode(Compute()), (3, 4, 6, 3), 64, stride).apply)(variables, image)
        assert relative_error(found[:, :: 32 // stride, :: 32 // stride], expected) < 1e-4


def test_the_preprocessing_follows_the_models_keys():
    config = load_config(
        "configs/segment_deeplabv3.py", {"model.num_classes": "40", "model.image.res": "65"}
    )
    assert "decode_mask(40)|paired_rescale(0.5,2,65)|paired_crop(65)" in config.input.pp
    assert "decode_mask(40)|paired_fit(65)" in config.evals.heldout.pp
    assert "(2,remap={255:1})" in load_config("configs/segment_deeplabv3.py:binary").input.pp


def test_black_and_white_masks_are_warned_of_once(caplog):
    check = Step(tiny_segment(), jax.devices()[:1]).trainer.check_batch
    for _ in range(2):
        check({"mask": np.uint8([0, 255])})
    assert caplog.text.count("remap={255: 1}") == 1
