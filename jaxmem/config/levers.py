"""The levers. The validator, the rule for resuming, `--fit` and `--help` all read these tables."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config import limits
from jaxmem.config.keys import Choice, Lever, Number, Situation, choice
from jaxmem.errors import UserError

DTYPES = ("float32", "bfloat16", "float16", "auto")
REMATS = ("none", "dots", "attention", "full")
SHARDINGS = ("replicate", "optimizer", "fsdp")
COLLECTIVES = ("ppermute", "psum", "all_gather")
OFFLOADS = ("inputs", "activations", "optimizer")


def divisors(number: int) -> list[int]:
    """Returns them in ascending order."""
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def offloaded(config: ConfigDict) -> set[str]:
    """Returns the parts of `memory.offload`."""
    return set(str(config.memory.offload).split("+")) & set(OFFLOADS)


def _check_microbatch(run: Situation) -> None:
    size = run.config.memory.microbatch
    examples = run.config.input.batch_size // run.devices
    if size and run.batch_statistics:
        raise UserError(
            "memory.microbatch would change this model's batch statistics, and so the result. "
            "Leave it at 0, and save memory with memory.remat=dots or full."
        )
    if size and examples % size:
        nearest_first = sorted(divisors(examples), key=lambda d: abs(math.log(d / size)))
        near = sorted(nearest_first[:4])
        raise UserError(
            f"memory.microbatch={size} does not divide the {examples} examples on each device. "
            f"Use {', '.join(map(str, near))}, or 0 for all at once."
        )


def _microbatches(run: Situation) -> list[int]:
    if run.batch_statistics:
        return [0]
    *smaller, _ = divisors(run.config.input.batch_size // run.devices)
    return [0, *reversed(smaller)]


def _check_attention(run: Situation) -> None:
    if run.config.memory.attention != "cudnn":
        return
    if run.config.dtype == "float32":
        raise UserError(
            "memory.attention=cudnn needs dtype=bfloat16 or float16. "
            "For float32 use auto, blockwise or xla."
        )
    if run.platform != "gpu":
        raise UserError(
            f"memory.attention=cudnn needs an NVIDIA GPU, not a {run.platform.upper()}. "
            "Use auto, blockwise or xla."
        )


def _attentions(run: Situation) -> list[str]:
    """`auto` is the fastest form, and only `blockwise` can be smaller."""
    return ["cudnn"] if run.config.memory.attention == "cudnn" else ["auto", "blockwise"]


def _check_sharding(run: Situation) -> None:
    sharding = run.config.memory.sharding
    if run.config.spmd == "pmap" and sharding != "replicate":
        raise UserError(
            f"spmd=pmap cannot do memory.sharding={sharding}. "
            "Use spmd=shard_map, or memory.sharding=replicate."
        )


def _shardings(run: Situation) -> tuple[str, ...]:
    return SHARDINGS if run.config.spmd != "pmap" and run.devices > 1 else ("replicate",)


def _offloads(run: Situation) -> list[str]:
    """Inputs are split as micro-batches are, and a CPU's compiler keeps activations in place."""
    useless = {"inputs": run.batch_statistics, "activations": run.platform == "cpu"}
    parts = [part for part in OFFLOADS if not useless.get(part)]
    return ["none", *("+".join(x) for n in (1, 2, 3) for x in itertools.combinations(parts, n))]


def _collectives(run: Situation) -> list[str]:
    return list(COLLECTIVES) if run.devices > 1 else []


def _tiles(run: Situation) -> list[int]:
    """The backend's own tile, and a larger one and smaller ones where they would differ."""
    usual, others = (512, (2048, 128)) if run.platform == "cpu" else (4096, (8192, 2048, 512))
    batch = run.config.input.batch_size
    configured = run.config.get("loss", {}).get("tile")
    sides = {side for side in others if batch > min(side, usual)}
    if configured:
        sides.add(configured)
    return [0, *sorted(sides, reverse=True)] if sides else []


def _backwards(run: Situation) -> list[str]:
    """Leads from `autodiff`, whose memory grows, to `fused`, and never back."""
    return ["autodiff", "fused"] if run.config.loss.backward == "autodiff" else []


ENGINE_LEVERS: dict[str, Any] = {
    "memory": {
        "microbatch": Lever(
            Number(0),
            "examples on a device in one pass; 0 is all",
            _check_microbatch,
            _microbatches,
        ),
        "remat": Lever(choice(*REMATS), "what is computed twice", ladder=lambda run: REMATS),
        "attention": Lever(
            choice("auto", "xla", "blockwise", "cudnn"), "its kernel", _check_attention, _attentions
        ),
        "sharding": Lever(
            choice(*SHARDINGS), "what is split over the devices", _check_sharding, _shardings
        ),
        "offload": Lever(
            choice(
                "none",
                *("+".join(x) for n in (1, 2, 3) for x in itertools.permutations(OFFLOADS, n)),
            ),
            "what the host holds; join several with +",
            ladder=_offloads,
        ),
        "hold_inputs_mib": Lever(Number(128), "a larger offloaded batch is read twice"),
    },
    "prefetch_to_device": Lever(Number(1), "batches that wait on the device"),
    "input": {"workers": Lever(Number(-1, -1, limits.DEPTH), "loading processes; -1 chooses")},
    "spmd": Lever(choice("shard_map", "pmap"), "how the step is mapped over the devices"),
    "dtype": Lever(choice(*DTYPES), "changes the rounding", resumable=False),
    "frozen_dtype": Lever(
        choice("float32", "bfloat16"), "rounds the weights that never change", resumable=False
    ),
    "lora": {
        "rank": Lever(
            Number(0, high=limits.WIDTH), "trains adapters only: another result", resumable=False
        ),
    },
}

LOSS_LEVERS = {
    "collective": Lever(choice(*COLLECTIVES), "how embeddings travel", ladder=_collectives),
    "backward": Lever(
        choice("fused", "autodiff"), "only fused keeps the loss's memory flat", ladder=_backwards
    ),
    "tile": Lever(Number(0), "the side of a tile of logits; 0 chooses", ladder=_tiles),
}
"""The `loss` keys of a trainer that calls `jaxmem.losses`."""


def among(keys: Mapping[str, Any]) -> dict[str, Lever]:
    """Returns the levers in a tree of keys, by their dotted names."""
    return {key: x for key, x in trees.flatten(keys, ".").items() if isinstance(x, Lever)}


def manual() -> str:
    """Returns the part of `--help` that lists the levers."""
    lines = ["levers, which change what a run costs (set one with --config.KEY=VALUE):"]
    for key, lever in among(ENGINE_LEVERS | {"loss": LOSS_LEVERS}).items():
        values = "N"
        if isinstance(lever.values, Choice):
            values = "|".join(x for x in lever.values.values if "+" not in x)
        setting = f"{key}={values}"
        lines.append(f"  {setting:<48} {lever.help}")
    return "\n".join(lines)
