"""big_vision's schedules. They run on the host, so the step compiles without knowing durations."""

import bisect
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxmem.config import durations
from jaxmem.config.keys import Number
from jaxmem.config.values import checked
from jaxmem.errors import UserError, unknown

_DECAYS = ("stair", "linear", "polynomial", "cosine", "rsqrt")
_NUMBERS = ("mult", "end", "linear_end", "power", "timescale", "warmup_start", "warmup_offset")
_KEYS = ("decay_type", "steps", "mults", "scale_with_batchsize", *_NUMBERS)


def check(options: Any, where: str) -> None:
    """Refuses a schedule with an unknown key or an impossible value."""
    if not isinstance(options, Mapping):
        raise UserError(
            f"{where} must be a dict such as dict(decay_type='cosine'), not {options!r}."
        )
    valid = [*_KEYS, *durations.spellings(*durations.SCHEDULE_DURATIONS)]
    for key, value in options.items():
        if key not in valid:
            raise unknown(f"key of {where}", key, valid)
        if key in _NUMBERS and value is not None:
            checked(f"{where}.{key}", value, Number(0.0, low=1e-9 if key == "timescale" else 0))
    durations.check(options, durations.SCHEDULE_DURATIONS, f"{where}.")
    if options.get("decay_type") not in (*_DECAYS, None):
        raise unknown(f"value of {where}.decay_type", options["decay_type"], _DECAYS)
    steps, mults = (checked(f"{where}.{k}", options.get(k), ()) for k in ("steps", "mults"))
    if len(steps) != len(mults):
        raise UserError(f"{where}.steps and {where}.mults must be equally long.")
    for key, numbers in (("steps", steps), ("mults", mults)):
        for number in numbers:
            checked(f"Each of {where}.{key}", number, Number(1.0))
    if list(steps) != sorted(steps):
        raise UserError(f"{where}.steps must rise, as in {sorted(steps)}.")
    if steps and options.get("decay_type") not in ("stair", None):
        raise UserError(f"{where}.steps and {where}.mults need decay_type='stair'. Or remove them.")


def make(options: Mapping[str, Any], scale: durations.Timescale) -> Callable[[int], float]:
    """Returns the multiplier as a function of the number of updates done."""
    options = {key: value for key, value in options.items() if value is not None}
    total, decay = scale.total_steps, options.get("decay_type", "stair")
    warmup, cooldown = scale.steps(options, "warmup"), scale.steps(options, "cooldown")
    if warmup > total:
        logging.getLogger(__name__).warning(
            "The warm-up of %d steps is longer than the run, so it is clipped to %d.", warmup, total
        )
        warmup = total
    timescale = scale.steps(options, "timescale") or options.get("timescale", 10_000)
    end, start = options.get("end", options.get("linear_end", 0)), options.get("warmup_start", 0)
    offset = options.get("warmup_offset", 0)
    mult = options.get("mult", 1.0)
    if options.get("scale_with_batchsize"):
        mult *= scale.batch_size / 256

    def multiplier(step: int) -> float:
        progress = min(max((step - warmup) / max(total - warmup, 1), 0), 1)
        if decay == "cosine":
            value = end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2
        elif decay == "rsqrt":
            value = (1 + max(step - warmup, 0) / timescale) ** -0.5
        elif decay == "stair":
            stairs = [1.0, *options.get("mults", ())]
            value = stairs[bisect.bisect(options.get("steps", ()), step)]
        else:
            value = end + (1 - end) * (1 - progress) ** options.get("power", 1)
        if warmup:
            value *= start + (1 - start) * min(1, (step + offset) / warmup)
        if cooldown:
            value *= min(1, (total - step) / cooldown)
        return mult * value

    return multiplier
