"""Prints the manual's tables of compiled memory and traffic."""

import argparse
import itertools
from typing import Any
from unittest import mock

import tabulate

from jaxmem.config import load_config
from jaxmem.planner import Row
from jaxmem.planner.breakdown import resident_parts
from jaxmem.planner.planning import Planner
from jaxmem.planner.targets import parse
from jaxmem.planner.timing import constants
from jaxmem.runtime import devices, units
from jaxmem.step.builder import Step

CLIP, SIGLIP = "configs/clip_b32.py", "configs/siglip_b16.py"
ACCUMULATE = {"memory.microbatch": 128}
CASES: list[tuple[str, str, int, dict[str, Any], str]] = [
    (CLIP, "rtx4090:8", 8 * 2048, {}, "about 20 GB (open_clip)"),
    (CLIP, "rtx4090:8", 8 * 352, {}, "7 to 8 GB (open_clip)"),
    (SIGLIP, "tpu-v4:4", 12_288, {}, "batch 4,096 fits (SigLIP paper)"),
    (
        SIGLIP,
        "a100-80:8",
        2**21,
        ACCUMULATE | {"prefetch_to_device": 0},
        "batch 800k fits without offloading (Inf-CL)",
    ),
    (SIGLIP, "h100:8", 8 * 256, {}, ""),
    (SIGLIP, "h100:256", 256 * 256, {}, ""),
]
SO400M = f"{SIGLIP}:variant=So400m/14,res=384,max_len=64"
BIG_G: dict[str, Any] = {  # open_clip's ViT-bigG-14.
    "model.image": dict(variant="G/14", patch_dropout=0.0),
    "model.text.variant": "H",
    "model.text.num_heads": 20,
    "model.out_dim": 1280,
}
LORA = {"lora.rank": 16, "frozen_dtype": "bfloat16"}
FLOOR: list[tuple[str, str, int, dict[str, Any], str, int]] = [
    (SIGLIP, "rtx4090:1", 32_768, {}, "none", 128),
    (SIGLIP, "rtx4090:1", 32_768, {}, "inputs", 128),
    (f"{SIGLIP}:variant=L/14", "a100-80:8", 2**24, {}, "inputs", 256),
    (SO400M, "rtx3060:1", 256, {}, "inputs+optimizer", 8),
    (SO400M, "rtx3060:1", 256, LORA, "none", 32),
    (CLIP, "a100-40:1", 1024, BIG_G, "optimizer", 64),
    ("configs/ijepa_h14.py", "a100-80:16", 2048, {}, "optimizer", 32),
    ("configs/ijepa_h14.py", "a100-80:16", 2048, {}, "activations+optimizer", 0),
]
NAFLEX: dict[str, Any] = {  # SigLIP 2's sizes, without a download.
    "model.image.max_patches": 1024,
    "model.text.vocab_size": 256_000,
    "loss.duplicates": "ignore",
    "input.pp": 'decode|resize_to_patches(1024)|value_range(-1,1)|tokenize(256,"gemma")'
    '|keep("image","labels")',
}
NAFLEX_CASES: list[tuple[str, str, dict[str, Any]]] = [
    (
        f"{SIGLIP}:variant=B/16,res=256,max_len=256",
        "rtx3060:1",
        dict(microbatch=32, remat="full", offload="inputs"),
    ),
    (
        f"{SIGLIP}:variant=So400m/16,res=256,max_len=256",
        "rtx4090:1",
        dict(microbatch=8, remat="attention", offload="inputs+optimizer"),
    ),
]
NEGATIVES = {"loss.negatives": 1}
TAUGHT = {"teacher": "google/siglip-base-patch16-224"}
LOCKED: list[tuple[str, Any]] = [("img/.*", None), (".*", {})]
LEVERS: dict[str, dict[str, Any]] = {
    "none": {},
    "`dtype=float32`": {"dtype": "float32"},
    "`memory.remat=dots`": {"memory.remat": "dots"},
    "`memory.remat=attention`": {"memory.remat": "attention"},
    "`memory.remat=full`": {"memory.remat": "full"},
    "`memory.microbatch=16`": {"memory.microbatch": 16},
    "`memory.attention=xla`": {"memory.attention": "xla"},
    "`memory.attention=blockwise`": {"memory.attention": "blockwise"},
    "`memory.sharding=optimizer`": {"memory.sharding": "optimizer"},
    "`memory.sharding=fsdp`": {"memory.sharding": "fsdp"},
    "Adafactor": {"optax_name": "big_vision.scale_by_adafactor", "optax": {}},
    "patch dropout 0.5": {"model.image.patch_dropout": 0.5},
    "`lora.rank=16`": {"lora.rank": 16},
    "locked image tower": {"schedule": LOCKED},
    "`full`, micro-batch 16 and `fsdp`": {
        "memory": dict(remat="full", microbatch=16, sharding="fsdp")
    },
}


def plan(config: str, target: str, batch: int, overrides: dict[str, Any]) -> Row:
    loaded = load_config(config, overrides | {"input.batch_size": batch})
    return Planner().step(loaded, parse(target)[0])


def keys(overrides: dict[str, Any]) -> str:
    return ", ".join(f"`{key}={value}`" for key, value in overrides.items())


def verdict(row: Row) -> str:
    return f"{units.memory(row.peak_bytes)}, {'fits' if row.fits else 'does not fit'}"


def peers() -> None:
    table = []
    for config, target, batch, overrides, published in CASES:
        row = plan(config, target, batch, overrides)
        name = config.removeprefix("configs/")
        table.append([name, target, f"{batch:,}", keys(overrides), verdict(row), published])
    headings = "Config", "Target", "Batch", "Overrides", "jaxmem (compiled)", "Published (measured)"
    print(tabulate.tabulate(table, headings, "github", disable_numparse=True))
    for sharding in "replicate", "fsdp":
        large = load_config(f"{SIGLIP}:variant=L/14", {"memory.sharding": sharding})
        parts = resident_parts(Step(large, parse("h100:16")[0].devices()))
        state = units.memory(parts["weights"] + parts["optimizer_state"])
        print(f"L/14 weights and optimizer state on 16 devices, {sharding}: {state}")


def floor() -> None:
    print("| Config | Target | Batch | Overrides | Peak | Host | Predicted step | Transfers |")
    for config, target, batch, more, offload, microbatch in FLOOR:
        overrides = more | {"memory.offload": offload, "memory.microbatch": microbatch}
        row = plan(config, target, batch, overrides)
        times = row.step_seconds or 0, (row.time_parts or {})["host_transfer"]
        cost = verdict(row), units.memory(row.host_bytes), *map(units.seconds, times)
        print(f"| {config}", target, f"{batch:,}", keys(overrides), *cost, sep=" | ", flush=True)


def naflex() -> None:
    batch = 4096
    print("| Config | Target | Levers | Peak | Host | Predicted step | Hours for a million pairs |")
    for config, target, memory in NAFLEX_CASES:
        row = plan(config, target, batch, NAFLEX | {"memory": memory})
        seconds = row.step_seconds or 0
        hours = seconds * 1e6 / batch / 3600
        cost = verdict(row), units.memory(row.host_bytes), units.seconds(seconds), f"{hours:.1f}"
        print(f"| {config}", target, keys(memory), *cost, sep=" | ", flush=True)


def levers() -> None:
    rows = {
        name: plan(SIGLIP, "a100-80:8", 8 * 128, {"memory.remat": "none"} | overrides)
        for name, overrides in LEVERS.items()
    }
    base = rows["none"].flops or 0
    table = [
        [
            name,
            units.memory(x.peak_bytes),
            f"{(x.flops or 0) / base:.2f}×",
            units.memory(x.collective_bytes),
        ]
        for name, x in rows.items()
    ]
    print(tabulate.tabulate(table, ("Lever", "Peak", "FLOPs", "Collectives"), "github"))


def loss() -> None:
    """The loss alone. Without the cores that collectives take, their time is all waiting."""
    cases: list[tuple[str, int, dict[str, Any]]] = [
        ("h100:1", 16_384, {}),
        *((f"h100:{count}", 4096, {}) for count in (2, 64, 256)),
        ("h100:64", 4096, {"loss.tile": 2048}),
        *((f"h100:{count}", 4096, more) for more in (NEGATIVES, TAUGHT) for count in (8, 256)),
    ]
    print("| Target | Each device | Overrides | Memory | Bytes a pair | Predicted | Waiting |")
    for text, examples, overrides in cases:
        (target,) = parse(text)
        config = load_config(SIGLIP, overrides | {"input.batch_size": examples * target.count})
        row = Planner().loss(config, target)
        moved = (row.moved_bytes or 0) / (examples * config.input.batch_size)
        with mock.patch.object(constants, "COLLECTIVE_CORES", 0):
            parts = Planner(cache=None).loss(config, target).time_parts or {}
        waiting = parts["communication"] / sum(parts.values())
        cost = units.memory(row.loss_bytes), f"{moved:.1f}", units.seconds(row.step_seconds or 0)
        print(f"| {text}", examples, keys(overrides), *cost, f"{waiting:.0%} |", sep=" | ")


def traffic() -> None:
    cases: list[tuple[str, int, dict[str, Any]]] = [
        (SIGLIP, 256, {"memory.attention": "xla"}),
        *((SIGLIP, 256, {"memory.remat": x}) for x in ("full", "attention", "dots", "none")),
        ("configs/vit_s16_i1k.py", 1024, {}),
        ("configs/ijepa_h14.py", 128, {}),
        ("configs/distill_sd14.py", 8, {"memory.microbatch": 2}),
    ]
    print("| Config | Batch | Overrides | MB an example | Peak | Predicted step | MFU |")
    for config, batch, overrides in cases:
        row = plan(config, "h100:1", batch, overrides)
        moved = f"{(row.moved_bytes or 0) / batch / 1e6:,.0f}"
        cost = moved, units.memory(row.peak_bytes), units.seconds(row.step_seconds or 0)
        print(f"| {config}", batch, keys(overrides), *cost, f"{row.mfu:.0%} |", sep=" | ")


def ijepa() -> None:
    cases: list[tuple[str, dict[str, Any]]] = [
        ("a100-80:16", {}),
        ("a100-80:16", {"memory.sharding": "fsdp"}),
        ("a100-80:16", {"memory.remat": "none"}),
        ("a100-80:16", {"memory.remat": "none", "mask.enc_mask_scale": (0.7, 0.8)}),
        ("a100-80:16", {"mask.enc_mask_scale": (0.7, 0.8)}),
        ("rtx4090:8", {"memory.microbatch": 32}),
    ]
    print("| Target | Overrides | Peak (compiled) | FLOPs |\n|---|---|---|---|")
    for target, overrides in cases:
        row = plan("configs/ijepa_h14.py", target, 2048, overrides)
        flops = units.count(row.flops or 0)
        print(f"| {target} | {keys(overrides)} | {verdict(row)} | {flops} |", flush=True)


def distill() -> None:
    """The published table's settings: four accumulation steps on one A100-80."""
    for attention, remat in itertools.product(("auto", "xla"), ("full", "none")):
        for microbatch in 2, 16, 64:
            memory = dict(attention=attention, remat=remat, microbatch=microbatch)
            _print_parts(
                memory,
                plan("configs/distill_sd14.py", "a100-80:1", 4 * microbatch, {"memory": memory}),
            )


def segment() -> None:
    for remat, norm in itertools.product(("none", "dots"), ("local", "sync")):
        overrides = {"memory.remat": remat, "model.norm": norm}
        _print_parts(overrides, plan("configs/segment_deeplabv3.py", "a100-80:4", 16, overrides))


def _print_parts(overrides: dict[str, Any], row: Row) -> None:
    parts = ", ".join(f"{name} {size >> 20:,}" for name, size in (row.parts or {}).items())
    print(f"{keys(overrides)}: {(row.peak_bytes or 0) >> 20:,} MiB, {verdict(row)}; {parts}")
    print(
        f"  {units.count(row.flops or 0)} FLOPs, {row.collective_count} collectives",
        *row.notes,
        flush=True,
    )


if __name__ == "__main__":
    printers = peers, floor, naflex, levers, loss, traffic, ijepa, distill, segment
    tables = {x.__name__: x for x in printers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    chosen = tables[parser.parse_args().table]
    devices.start(fake_devices=1)
    chosen()
