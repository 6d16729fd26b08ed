"""Expands the planner's flags into cases, and refuses bad ones before anything compiles."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.load import override, plain
from jaxmem.config.values import split_commas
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
    own = config.fake_devices or 1
    cpus = max((target.count or own for target in wanted if target.present), default=1)
    if not any(target.name == "local" for target in wanted):
        devices.start(fake_devices=cpus)
        return wanted
    local = devices.start(without_accelerator=cpus)
    count = own if local[0].platform == "cpu" else len(local)
    return [dataclasses.replace(target, count=target.count or count) for target in wanted]


def _variants(
    config: ConfigDict, flags: Sequence[str]
) -> Iterator[tuple[ConfigDict, dict[str, Any]]]:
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

    def free(variant: ConfigDict, target: targets.Target, held: Collection[str]) -> dict[str, Any]:
        if search == "max_batch":
            return {"input.batch_size": target.count * batch_unit(variant)}
        searched = ladders(variant, target) if search else {}
        return {key: rungs[0] for key, rungs in searched.items() if key not in held}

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
            least = override(variant, free(variant, target, settings))
            check(least, build_trainer(least), target.count, "gpu")  # Any target can plan cudnn.
            found.append(Case(variant, target, settings))
        except UserError as error:
            found.append(Case(variant, target, settings, str(error)))
    if all(case.error for case in found):
        raise UserError(found[0].error)
    return found
