"""The predicted seconds of one kernel of a known shape, from a card's facts.

The formulas also take arrays of sizes, which is how `benchmarks/time_model.py` fits them.
"""

from jaxmem.planner.cards import Card, Chip
from jaxmem.planner.timing import constants
from jaxmem.planner.timing.constants import FITTED, Fitted
from jaxmem.planner.timing.kernels import Attention, Kernel, Matmul

_HOPPER = (9, 0)
_SMALLEST_TILE = 64  # The side of the block of a matmul's result that one core computes.
_LARGE_TILES = 2 * 128 * 256  # The results in two of the largest tiles.
_BLOCK = 128  # Of queries, and of keys.
_HEAD_STEP = 32  # Attention's kernels exist for widths that are multiples of this.


def seconds(card: Card, kernel: Kernel, fitted: Fitted = FITTED) -> float:
    """Returns the time of a kernel with its launch, in a stream that the host keeps full."""
    chip = card.chip
    if chip is None:
        arithmetic = kernel.flops / card.flops[kernel.dtype]
        traffic = kernel.moved / (card.bandwidth * constants.PLAIN_MEMORY_SHARE)
        return launch_seconds(card) + arithmetic + traffic

    launch = launch_seconds(card, fitted)
    traffic = _traffic(card, chip, kernel.moved, fitted)
    match kernel.shape:
        case Matmul() as shape:
            waiting = fitted.kernels.sum_cycles * shape.depth**0.5 / chip.hertz
            # Tensor cores are fast only on what they load, so this is charged as a pass of its own.
            waiting += _traffic(card, chip, 2 * kernel.computed, fitted)
            arithmetic = _matmul(card, chip, shape, kernel.dtype, fitted)
        case Attention() as shape:
            waiting = fitted.attention.start_cycles / chip.hertz
            arithmetic = _attention(card, chip, shape, kernel.dtype, fitted)
        case _:
            return launch + traffic
    return launch + waiting + _overlapped(arithmetic, traffic, fitted.kernels.overlap)


def launch_seconds(card: Card, fitted: Fitted = FITTED) -> float:
    """Returns the time of a kernel that does nothing."""
    if card.chip is None:
        return constants.PLAIN_LAUNCH_SECONDS
    return fitted.kernels.launch_cycles / card.chip.hertz


def _traffic(card: Card, chip: Chip, moved: float, fitted: Fitted) -> float:
    """A small kernel finds what the one before it wrote in the L2 cache, and writes there too."""
    kernels = fitted.kernels
    share = kernels.memory_share if chip.capability >= _HOPPER else kernels.older_memory_share
    memory_rate = share * card.bandwidth
    cache_rate = max(memory_rate, constants.L2_BYTES_A_CYCLE * chip.cores * chip.hertz)
    overflow = moved / (kernels.cached_share * chip.l2_mib * 2**20)
    cached = moved / (1 + overflow**2)
    return cached / cache_rate + (moved - cached) / memory_rate


def _matmul(card: Card, chip: Chip, shape: Matmul, dtype: str, fitted: Fitted) -> float:
    """Returns the time of the arithmetic, which cores do in whole tiles."""
    kernels = fitted.kernels
    peak = card.flops[dtype]
    rows, columns = (_round_up(side, _SMALLEST_TILE) for side in (shape.rows, shape.columns))
    results = shape.batch * rows * columns
    extra_depth = kernels.tile_depth * (peak / (chip.cores * chip.hertz)) ** 0.5
    at_peak = 2 * results * (shape.depth + extra_depth) / peak
    if chip.capability < _HOPPER:
        at_peak = at_peak * (1 + kernels.older_idling / (1 + results / (chip.cores * _LARGE_TILES)))
    return _throttled(card, at_peak, shape.flops, dtype, fitted)


def _attention(card: Card, chip: Chip, shape: Attention, dtype: str, fitted: Fitted) -> float:
    """Returns the time of the arithmetic. A core takes a block of queries through all the keys."""
    attention = fitted.attention
    blocks = shape.heads * _round_up(shape.queries, _BLOCK) / _BLOCK
    waves = _round_up(blocks, chip.cores) / chip.cores
    scores = _BLOCK * _round_up(shape.keys, _BLOCK)
    flops = chip.cores * 4 * scores * _round_up(shape.width, _HEAD_STEP)
    matmuls = _throttled(card, flops / card.flops[dtype], flops, dtype, fitted)
    cycles = attention.block_cycles + attention.score_cycles * scores
    forward = waves * (matmuls / attention.matmul_share + cycles / chip.hertz)
    return forward * shape.matmuls / 2


def _throttled(card: Card, at_peak: float, flops: float, dtype: str, fitted: Fitted) -> float:
    """The more FLOP/s a card has for its bandwidth, the further it stays below that peak."""
    least = flops / (fitted.kernels.flops_per_byte * card.bandwidth)
    if dtype == "float32":
        return constants.FLOAT32_SLOWDOWN * _overlapped(at_peak, 2 * least, power=2)
    return _overlapped(at_peak, least, power=2)


def _overlapped(one: float, other: float, power: float) -> float:
    """Returns a little more than the longer of two times, and the most so if they are equal."""
    return (one**power + other**power) ** (1 / power)


def _round_up(size: float, step: int) -> float:
    return -(-size // step) * step
