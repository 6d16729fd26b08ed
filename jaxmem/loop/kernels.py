"""Tries the fused attention kernel before a run relies on it."""

import functools
import logging
from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from jaxmem.errors import UserError
from jaxmem.runtime import compiling, hosts, trials
from jaxmem.step import dtypes
from jaxmem.step.settings import build_trainer

_log = logging.getLogger(__name__)


def try_fused_attention(config: ConfigDict, devices: Sequence[jax.Device]) -> None:
    """Does without the kernel from here on, if it fails on any host at the model's kinds of call.

    All hosts call it together, before they build a step.
    """
    own_device = next(x for x in devices if x.process_index == jax.process_index())
    chip = compiling.Chip.of(own_device)
    if not (chip.capability and chip.trusts_cudnn):
        return
    # For an absent chip the kernel's stand-in is traced, which nothing can refuse.
    with compiling.tracing_for(chip._replace(present=False)), trials.collecting() as wanted:
        init = build_trainer(dtypes.resolved(config, devices[0])).init
        jax.eval_shape(lambda key: init(key), jax.random.key(0))  # JAX must not reuse a trace.
    fault = next(filter(None, map(_fault, wanted)), None)
    has_failed = [failed for (failed,) in hosts.everyone(fault is not None)]
    if not any(has_failed):
        return

    reason = fault or f"see the log of process {has_failed.index(1)}"
    failure = f"cuDNN's fused attention failed its trial: {reason}."
    remedy = "Other versions of cuDNN and the driver may mend it."
    if config.memory.attention == "cudnn":
        raise UserError(f"{failure} Set memory.attention to auto, blockwise or xla. {remedy}")
    compiling.distrust_cudnn()
    _log.warning("%s Going on without it, which takes more time and memory. %s", failure, remedy)


@functools.cache
def _fault(trial: trials.Trial) -> str | None:
    return trial.fault()
