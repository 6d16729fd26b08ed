"""Chooses the levers for the devices that are present, or says how to."""

import logging
from collections.abc import Collection

import jax
from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data.opening import open_for_training
from jaxmem.errors import UserError
from jaxmem.loop import kernels
from jaxmem.planner.cache import Cache
from jaxmem.planner.planning import Planner
from jaxmem.planner.report import table
from jaxmem.planner.row import Row
from jaxmem.planner.search import fit, sweep
from jaxmem.planner.targets import Target
from jaxmem.runtime import host_share
from jaxmem.step.settings import with_data


def fastest(config: ConfigDict, devices: int, overrides: Collection[str]) -> ConfigDict:
    """Returns the config with the fastest settings that fit. All hosts call it together."""
    target = Target("local", devices)
    complete = with_data(config, open_for_training(plain(config.input.data)))  # Bad data shows now.
    if target.capacity() is None:
        raise UserError(
            "--fit needs a capacity, and the devices here report none. Use the settings from "
            "python -m jaxmem.plan --fit, with --budget or a --target."
        )
    kernels.try_fused_attention(complete, target.devices())
    host_share.count_sharers()
    sweep.cases(complete, [target], (), None, "fit")
    # Hosts tune their kernels together, so none may skip a compile that it remembers.
    cache = None if jax.process_count() > 1 else Cache()
    planner = Planner(cache, sizes_evaluators=False)
    rows = fit.search(planner, complete, target, fit.chosen_by_user(overrides))
    answer = next((row for row in rows if row.answer), None)
    if answer is None:
        raise UserError(f"--fit found no settings to train with.\n{table.render(rows)}")
    logging.getLogger(__name__).info("--fit chose %s", fit.flags(answer.settings))
    return override(config, answer.settings)


def advice(config: ConfigDict, row: Row) -> str:
    """Says what to change, given the plan of a step that cannot run."""
    if row.fits is None or not row.capacity_bytes:
        return "Other settings of the levers may do, and --fit tries them."
    target = Target("local", row.devices, budget=row.capacity_bytes)
    return fit.advice(Planner(), with_data(config), target, row)
