"""Whole steps of the published recipes, from the GPU and TPU compilers."""

import pytest
from planning import GIB, MIB, spread

from jaxmem.config import load_config
from jaxmem.planner.breakdown import resident_parts
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import parse
from jaxmem.step.builder import Step

pytestmark = pytest.mark.compiler


def plan(config, target, batch, **overrides):
    loaded = load_config(f"configs/{config}", {"input.batch_size": batch} | overrides)
    return Planner().step(loaded, parse(target)[0])


@pytest.mark.full
def test_clip_at_2048_on_each_24_gb_card():
    assert plan("clip_b32.py", "rtx4090:8", 8 * 2048).peak_bytes <= 10 * GIB


@pytest.mark.tpu
def test_siglip_at_12288_on_four_tpu_v4():
    assert plan("siglip_b16.py", "tpu-v4:4", 12_288).fits


@pytest.mark.full
def test_siglip_at_32768_on_one_24_gb_card_and_in_a_third_of_that_when_streamed():
    held, streamed = (
        plan("siglip_b16.py", "rtx4090:1", 32_768, memory=dict(microbatch=128, offload=offload))
        for offload in ("none", "inputs")
    )
    assert held.fits
    assert streamed.peak_bytes <= 5.5 * GIB
    assert streamed.step_seconds <= 1.1 * held.step_seconds
    assert (streamed.flops, streamed.mfu) == pytest.approx((held.flops, held.mfu), rel=0.02)


@pytest.mark.full
def test_l14_at_sixteen_million_on_eight_a100():
    memory = dict(microbatch=256, offload="inputs")
    row = plan("siglip_b16.py:variant=L/14", "a100-80:8", 2**24, memory=memory)
    assert row.fits
    checkpoint = row.parts["weights"] + row.parts["optimizer_state"]
    assert row.host_bytes - checkpoint <= 2 * GIB


@pytest.mark.full
def test_so400m_at_384_px_on_a_12_gb_card():
    case = "siglip_b16.py:variant=So400m/14,res=384,max_len=64", "rtx3060:1", 256
    whole = plan(*case, memory=dict(microbatch=8, offload="inputs+optimizer"))
    assert whole.fits
    moments = 2 * whole.parts["weights"]
    assert 8 * GIB < 2 * moments < 16 * GIB  # So the pinned pool doubles to 16 GiB.
    two_batches = 2 * 256 * (384 * 384 * 3 + 64 * 4)
    assert whole.host_bytes == 16 * GIB + whole.parts["weights"] + two_batches
    assert whole.time_parts["host_transfer"] > moments / parse(case[1])[0].card.host_bandwidth
    adapted = plan(*case, memory=dict(microbatch=32), lora=dict(rank=16), frozen_dtype="bfloat16")
    assert adapted.peak_bytes <= 6 * GIB


@pytest.mark.full
@pytest.mark.parametrize(
    ("size", "target", "memory"),
    [
        ("B", "rtx3060:1", dict(microbatch=32, remat="full", offload="inputs")),
        ("So400m", "rtx4090:1", dict(microbatch=8, remat="attention", offload="inputs+optimizer")),
    ],
    ids=["B", "So400m"],
)
def test_naflex_at_1024_patches_and_256_tokens_on_one_card(size, target, memory):
    keys = {
        "model.image.max_patches": 1024,
        "model.text.vocab_size": 256_000,
        "loss.duplicates": "ignore",
        "input.pp": 'decode|resize_to_patches(1024)|value_range(-1,1)|tokenize(256,"gemma")'
        '|keep("image","labels")',
    }
    config = f"siglip_b16.py:variant={size}/16,res=256,max_len=256"
    assert plan(config, target, 4096, memory=memory, **keys).fits


@pytest.mark.full
def test_big_g_on_one_40_gb_card():
    model = dict(image=dict(variant="G/14", patch_dropout=0), text=dict(variant="H", num_heads=20))
    memory = dict(microbatch=64, offload="optimizer")
    row = plan("clip_b32.py", "a100-40:1", 1024, model=model | dict(out_dim=1280), memory=memory)
    assert 4 * row.parts["weights"] == pytest.approx(37.8 * GIB, rel=0.005)
    assert row.fits


@pytest.mark.full
def test_ijepa_h14_with_its_activations_and_optimizer_on_the_host():
    row = plan("ijepa_h14.py", "a100-80:16", 2048, memory=dict(offload="activations+optimizer"))
    assert row.peak_bytes <= 9 * GIB


@pytest.mark.full
def test_siglip_at_two_million_on_eight_a100():
    row = plan(
        "siglip_b16.py", "a100-80:8", 2**21, memory={"microbatch": 128}, prefetch_to_device=0
    )
    assert row.fits


def test_the_whole_step_is_flat_from_8_to_256_devices():
    assert spread(plan("siglip_b16.py", f"h100:{n}", 256 * n).peak_bytes for n in (8, 256)) <= 0.02


def test_fsdp_divides_the_state_of_l14():
    def state(sharding):
        config = load_config("configs/siglip_b16.py:variant=L/14", {"memory.sharding": sharding})
        parts = resident_parts(Step(config, parse("h100:16")[0].devices()))
        return parts["weights"] + parts["optimizer_state"]

    assert state("fsdp") <= state("replicate") / 12


@pytest.mark.full
@pytest.mark.parametrize(("sharding", "gib"), [("replicate", 20), ("fsdp", 10)])
def test_ijepa_h14_on_sixteen_a100(sharding, gib):
    row = plan("ijepa_h14.py", "a100-80:16", 2048, memory={"sharding": sharding})
    assert row.peak_bytes <= gib * GIB


@pytest.mark.full
def test_bk_sdm_takes_at_most_seven_tenths_of_the_published_memory_at_microbatch_2():
    row = plan("distill_sd14.py", "a100-80:1", 8, memory={"microbatch": 2})
    assert row.peak_bytes <= 0.70 * 20_515 * MIB


@pytest.mark.full
def test_synchronizing_costs_no_memory_and_dots_saves_some():
    def deeplab(norm, remat):
        overrides = {
            "model.norm": norm,
            "memory.remat": remat,
            "model.backbone.depths": (1, 1, 8, 1),
        }
        return plan("segment_deeplabv3.py", "a100-80:4", 16, **overrides)

    sync, local, dots = deeplab("sync", "none"), deeplab("local", "none"), deeplab("sync", "dots")
    assert sync.peak_bytes <= 1.02 * local.peak_bytes
    part = "activations_and_temporaries"
    assert dots.parts[part] <= 0.85 * sync.parts[part]
    assert dots.flops == sync.flops
