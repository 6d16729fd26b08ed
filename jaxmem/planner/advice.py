"""What decides a run's speed besides the levers: the cores that decode, and the dtype."""

import math

from ml_collections import ConfigDict

from jaxmem.planner.cards import Card
from jaxmem.planner.row import Row
from jaxmem.step.builder import Step
from jaxmem.step.dtypes import AUTO

IMAGES_A_CORE = 800
"""The JPEGs of `DECODED_SIDE` pixels a side that one core loads in a second.

`docs/benchmarks.md` has the measurement, from shards on a disk with two workers.
"""
DECODED_SIDE = 256
_WORTH_SAYING = 0.8  # The largest share of the time that another dtype may take, to be advised.


def decode_cores(row: Row, step: Step, card: Card) -> int | None:
    """Returns how many cores of each host must decode to feed the step, if it decodes at all.

    Images are taken to be stored with `DECODED_SIDE` pixels a side, or as large as they are used.
    """
    if not row.examples_per_second or "decode" not in step.config.input.pp:
        return None
    image = step.batches.whole.get("image")
    pixels = 0 if image is None else math.prod(image.shape[1:]) // 3
    images_a_core = IMAGES_A_CORE / max(1, pixels / DECODED_SIDE**2)
    hosts_share = min(1, card.devices_per_host / row.devices)
    images = row.examples_per_second * hosts_share * step.batches.pieces.reads
    return math.ceil(images / images_a_core)


def faster_dtype(config: ConfigDict, card: Card) -> str | None:
    """Returns the dtype of 16 bits that the card multiplies faster than this run's float32."""
    if config.dtype != "float32" or card.platform != "gpu":
        return None
    faster = (name for name in ("bfloat16", "float16") if card.flops[name] > card.flops["float32"])
    return next(faster, None)


def on_auto(config: ConfigDict, row: Row) -> list[str]:
    """Returns a note of what `dtype=auto` is on the row's target, if the config has that."""
    if config.dtype != AUTO:
        return []
    return [f"dtype=auto is {row.dtype} on {row.target}."]


def on_dtype(dtype: str, share: float) -> list[str]:
    """Returns a note if `dtype`, which takes this share of float32's time, saves much."""
    if share > _WORTH_SAYING:
        return []
    return [
        f"--config.dtype={dtype} would take {share:.0%} of this time, by estimate. "
        "It changes the rounding, so --fit never chooses it."
    ]
