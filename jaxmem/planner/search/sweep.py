"""Expands the planner's flags into cases, and refuses bad ones before anything compiles."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.config.values import plain, split_commas
from jaxmem.errors import UserError
from jaxmem.planner import targets
from jaxmem.planner.planning import batch_unit, with_device_batch
from jaxmem.planner.search.candidates import ladders
from jaxmem.runtime import devices
from jaxmem.step.settings import build_trainer, check


@dataclasses.dataclass(frozen=True)
class Case:
    """One variant of the config on one target. `error` says why it cannot run there."""

    config: ConfigDict
    target: targets.Target
    settings: dict[str, Any]
    error: str | None = None


def start_targets(flags: Sequence[str], config: ConfigDict) -> list[targets.Target]:
    """Returns the targets of the `--target` flags, with JAX started so as to serve them all."""
    wanted = [target for flag in flags for target in targets.parse(flag)]
    configured_cpus = config.fake_devices or 1
    cpus = max((target.count or configured_cpus for target in wanted if target.present), default=1)
    if not any(target.name == "local" for target in wanted):
        devices.start(fake_devices=cpus)
        return wanted
    local = devices.start(without_accelerator=cpus)
    all_local = configured_cpus if local[0].platform == "cpu" else len(local)
    return [dataclasses.replace(target, count=target.count or all_local) for target in wanted]


def _variants(
    config: ConfigDict, flags: Sequence[str]
) -> Iterator[tuple[ConfigDict, dict[str, Any]]]:
    """Yields the config for each combination of the `--vary` flags, with the varied values."""
    axes: dict[str, list[str]] = {}
    for flag in flags:
        key, _, values = flag.partition("=")
        if not values:
            raise UserError(
                f"--vary takes KEY=A,B, as in loss.collective=ppermute,psum, not {flag!r}."
            )
        axes.setdefault(key.removeprefix("config."), []).extend(split_commas(values))
    for texts in itertools.product(*axes.values()):
        given = dict(zip(axes, texts, strict=True))
        variant = override(config, given)
        yield variant, {key: _read(variant, key, text) for key, text in given.items()}


def _read(config: ConfigDict, key: str, text: str) -> Any:
    """Returns the value as the config has understood it."""
    value = plain(config)
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return text
        value = value[part]
    return value


def cases(
    config: ConfigDict,
    on: Sequence[targets.Target],
    vary: Sequence[str],
    per_device_batch: int | None,
    search: str | None = None,
) -> list[Case]:
    """Returns every variant on every target. If none can run, that is the user's error.

    A `search`, "max_batch" or "fit", chooses some keys itself, so their values cannot be wrong.
    """
    if search and any(target.capacity() is None for target in on):
        raise UserError(
            f"--{search} needs a capacity, and the devices here report none. "
            "Name the hardware instead, as in --target h100:8."
        )
    found = []
    for (variant, settings), target in itertools.product(_variants(config, vary), on):
        if per_device_batch:
            if "input.batch_size" in settings:
                raise UserError("Give --per_device_batch or --vary input.batch_size, not both.")
            variant = with_device_batch(variant, target, per_device_batch)
        try:
            checked = override(variant, _searched_keys(search, variant, target, held=settings))
            # Any target can plan cudnn.
            check(checked, build_trainer(checked), target.count, "gpu")
            found.append(Case(variant, target, settings))
        except UserError as error:
            found.append(Case(variant, target, settings, str(error)))
    if all(case.error for case in found):
        raise UserError(found[0].error)
    return found


def _searched_keys(
    search: str | None, config: ConfigDict, target: targets.Target, held: Collection[str]
) -> dict[str, Any]:
    """Returns a value that is always valid for each key that the search will choose."""
    if search == "max_batch":
        return {"input.batch_size": target.count * batch_unit(config)}
    if search == "fit":
        return {
            key: values[0] for key, values in ladders(config, target).items() if key not in held
        }
    return {}
