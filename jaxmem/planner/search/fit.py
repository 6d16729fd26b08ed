"""Finds the fastest settings of the levers that fit. Estimates rank them, and compiles confirm."""

import logging
import math
import shlex
import time
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.errors import UserError
from jaxmem.planner import targets
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import Row
from jaxmem.planner.search.candidates import MICROBATCH, Candidates, Setting, is_loss_lever
from jaxmem.runtime import hosts, units
from jaxmem.step import lora

_log = logging.getLogger(__name__)
COMPILES = 4
_FIRST_WORD_SECONDS = 8
"""If estimating takes longer than this, the best so far is shown meanwhile."""
# How much may be traced. A core traces about 4,000 equations a second.
_SEARCH_EQUATIONS = 600_000
_ADVICE_EQUATIONS = 40_000
_TOLD_APART = 0.03
"""The share of a step that another setting must be expected to save, to be worth its compile."""
_CAUTION = 1.05, 1, 1.05, 1.5
"""A factor on the estimated temporaries, for each compile while nothing is known to fit."""
_HOPEFUL = 0.9
"""That factor for a compile that can be spared."""
_CAUTION_OF_ADVICE = 1.05
_OUTSIDE_CHANCE = 0.3
"""That a setting fits, if only `_HOPEFUL` says so."""
_RUNNERS_UP = 4
_SHARDING = "memory.sharding"
_LORA = {"lora.rank": 16, "frozen_dtype": "bfloat16"}


def search(
    planner: Planner, config: ConfigDict, target: targets.Target, held: Collection[str] = ()
) -> list[Row]:
    """Returns a row for each setting that was compiled. The fastest that fits is the `answer`.

    The keys in `held` keep their values. All hosts of a job call this together, and follow the
    choices of the first, whose estimates and capacity may differ a little from their own.
    """
    space = Candidates(planner, config, target, held, _SEARCH_EQUATIONS)
    planner.count, planner.total = 0, f"at most {COMPILES}"
    _show_estimated_best(space)
    while len(space.rows) < COMPILES:
        setting = _agreed(space, _worth_compiling(space))
        if not setting:
            break
        row = planner.step(space.variant(setting), target)
        row.settings = dict(setting)
        space.rows[setting] = row
    best = _agreed(space, _best(space))
    if best:
        space.rows[best].answer = True
        space.rows[best].runners_up = _runners_up(space, best)
        _note_repeated_gathers(space, best)
    else:
        _explain(space)
    return list(space.rows.values())


def plan(
    planner: Planner, config: ConfigDict, target: targets.Target, held: Collection[str]
) -> list[Row]:
    """Returns the rows of `search`, with more figures for the answer.

    Those are the cost per example and, if a compile is left, the loss's own share.
    """
    rows = search(planner, config, target, held)
    for row in rows:
        if row.answer:
            chosen = override(config, row.settings)
            planner.add_slope(row, chosen, target)
            if len(rows) < COMPILES:
                planner.add_loss(row, chosen, target)
    return rows


def advice(planner: Planner, config: ConfigDict, target: targets.Target, row: Row) -> str:
    """Says what to change, given the config's `row` that does not fit. It compiles nothing."""
    space = Candidates(planner, config, target, (), _ADVICE_EQUATIONS)
    space.rows[space.own] = row
    fitting = space.fitting(_CAUTION_OF_ADVICE) or space.fitting()
    if not fitting:
        return f"By estimate, no setting of the levers fits. {_remedies(space, space.leanest())}"
    changes = space.changes(fitting[0])
    peak = units.memory(space.guess(fitting[0]).peak)
    return (
        f"To make it fit, add {flags(changes)} (estimated at {peak}), "
        "or --fit to find the fastest settings."
    )


def chosen_by_user(overrides: Collection[str]) -> list[str]:
    """Returns the overridden keys that a search keeps: the loss's, as it always sets `memory.*`."""
    return [key for key in overrides if is_loss_lever(key)]


def flags(settings: Mapping[str, Any]) -> str:
    """Returns them as they are written on the command line."""
    return shlex.join(f"--config.{key}={value}" for key, value in settings.items())


def _show_estimated_best(space: Candidates) -> None:
    """Estimates the promising settings, and logs the best of them before anything is compiled."""
    caution = _CAUTION[0]
    due = time.monotonic() + _FIRST_WORD_SECONDS

    def show_when_due() -> None:
        nonlocal due
        best = space.best(caution) if time.monotonic() > due else None
        if best:
            _log.info("Estimated best so far %s", _estimated(space, best))
            due = math.inf

    space.explore(caution, show_when_due)
    best = space.best(caution)
    if best:
        _log.info("Estimated best %s", _estimated(space, best))


def _estimated(space: Candidates, setting: Setting) -> str:
    guess = space.guess(setting)
    figures = f"about {units.memory(guess.peak)}"
    if space.target.platform != "tpu":
        figures += f" and {units.seconds(guess.seconds)} a step"
    changes = flags(space.changes(setting)) or "the config as it is"
    return f"on {space.target}, not yet compiled ({figures}): {changes}"


def _agreed(space: Candidates, setting: Setting | None) -> Setting | None:
    """Returns the first host's setting on every host. It is sent as places in the ladders."""
    ladders = space.ladders
    own_places = [ladder.index(setting[key]) if setting else 0 for key, ladder in ladders.items()]
    has_setting, *places = hosts.everyone(setting is not None, *own_places)[0]
    if not has_setting:
        return None
    return Setting({key: ladders[key][place] for key, place in zip(ladders, places, strict=True)})


def _best(space: Candidates) -> Setting | None:
    """Returns the fastest of the compiled settings that fit."""
    fitting = [setting for setting, row in space.rows.items() if row.fits]
    return min(fitting, key=space.cost, default=None)


def _worth_compiling(space: Candidates) -> Setting | None:
    """Returns the most promising setting, unless it cannot beat the best one that is compiled."""
    best = _best(space)
    if best:
        return _rival(space, best)
    fitting = space.fitting(_CAUTION[len(space.rows)])
    if fitting:
        return fitting[0]
    leanest = space.leanest()
    if leanest in space.rows:
        hopefuls = space.fitting(_HOPEFUL)
        return hopefuls[0] if hopefuls else None
    is_any_size_known = any(row.peak_bytes for row in space.rows.values())
    if not is_any_size_known or space.fits(leanest, 1 / max(_CAUTION)):
        return leanest
    return None


def _rival(space: Candidates, best: Setting) -> Setting | None:
    """Returns the setting that is expected to gain the most over `best`, if that gain is clear."""

    def gain(setting: Setting) -> float:
        chance = 1 if space.fits(setting) else _OUTSIDE_CHANCE
        return chance * (1 - space.cost(setting) / space.cost(best))

    rivals = space.fitting() + space.fitting(_HOPEFUL)
    return max((x for x in rivals if gain(x) > _TOLD_APART), key=gain, default=None)


def _runners_up(space: Candidates, best: Setting) -> list[dict[str, Any]]:
    """Returns the next fastest that fit, with only the best micro-batch for each."""
    others: dict[Setting, Setting] = {}
    compiled = [setting for setting, row in space.rows.items() if row.fits]
    for setting in sorted([*compiled, *space.fitting()], key=space.cost):
        if setting != best and not _offloads_in_vain(space, setting):
            others.setdefault(setting.but(MICROBATCH, 0), setting)
    return [_runner_up(space, setting, best) for setting in list(others.values())[:_RUNNERS_UP]]


def _offloads_in_vain(space: Candidates, setting: Setting) -> bool:
    """Whether it offloads inputs or the optimizer, though it fits without that."""
    return setting != setting.traced and space.fits(setting.traced)


def _runner_up(space: Candidates, setting: Setting, best: Setting) -> dict[str, Any]:
    guess = space.guess(setting)
    is_timed = bool(space.rows[best].step_seconds)  # A TPU's plan is not.
    return {
        "settings": dict(setting),
        "step_seconds": guess.seconds if is_timed else None,
        "slowdown": guess.seconds / space.guess(best).seconds - 1,
        "peak_bytes": guess.peak,
        "compiled": setting in space.rows,
    }


def _note_repeated_gathers(space: Candidates, best: Setting) -> None:
    """Shows what `fsdp` with micro-batches sends, and the memory that sending less would take."""
    row = space.rows[best]
    if best.get(_SHARDING) != "fsdp" or not best.get(MICROBATCH) or not row.collective_bytes:
        return
    guess = space.guess(best.but(_SHARDING, "optimizer"))
    slowdown = guess.seconds / space.guess(best).seconds - 1
    row.notes.append(
        "Under fsdp, each micro-batch gathers the weights and reduces their gradients, so a step "
        f"sends {units.memory(row.collective_bytes)}. With {_SHARDING}=optimizer they travel once "
        f"a step. By estimate, that changes the time by {slowdown:+.0%}, and needs "
        f"{units.memory(guess.peak)}."
    )


def _explain(space: Candidates) -> None:
    """Notes what is too large, on the smallest row."""
    sized = [setting for setting, row in space.rows.items() if row.parts]
    if not sized:
        return
    setting = min(sized, key=lambda setting: space.guess(setting).peak)
    row = space.rows[setting]
    assert row.parts is not None
    if row.evaluators_overflow and row.needed_bytes > sum(row.parts.values()):
        row.notes.append(
            f"Nothing fits. Even with these settings, evals.{row.eval_name} needs "
            f"{units.memory(row.eval_bytes)}, which is more than the step."
        )
        return
    name, size = max(row.parts.items(), key=lambda part: part[1])
    row.notes.append(
        f"Nothing fits. Of the {units.memory(row.peak_bytes)} that these settings need, "
        f"the largest part is {name.replace('_', ' ')}, at {units.memory(size)}. "
        + _remedies(space, setting)
    )


def _remedies(space: Candidates, leanest: Setting) -> str:
    """Says what would help besides the levers."""
    count = _enough_devices(space, leanest)
    if count:
        remedy = f"About {count} devices would do, by estimate."
    else:
        remedy = "No number of these devices is likely to do: the model or input must shrink."
    guess = space.guess(leanest)
    prefetch = space.config.prefetch_to_device
    prefetched = guess.batches * prefetch // (1 + prefetch)
    if prefetched and 2 * prefetched > guess.peak - space.limit:
        remedy += f" --config.prefetch_to_device=0 saves {units.memory(prefetched)}."
    return remedy + _lora_remedy(space, leanest)


def _enough_devices(space: Candidates, leanest: Setting) -> int | None:
    """Returns the fewest devices on which the same global batch is likely to fit."""
    config = space.config
    target = space.target
    guess = space.guess(leanest)
    divisible: float = guess.batches  # The bytes that more devices would share.
    if config.spmd != "pmap":  # The state and its gradients can be sharded.
        divisible += guess.resident - guess.batches + guess.gradients
    if not leanest.get(MICROBATCH):
        divisible += max(0, guess.temporaries - guess.gradients)
    divisible = min(divisible, guess.peak)
    for count in targets.valid_counts(target.name):
        if count > target.count and config.input.batch_size % count == 0:
            peak = guess.peak - divisible * (1 - target.count / count)
            if peak <= space.limit:
                return count
    return None


def _lora_remedy(space: Candidates, leanest: Setting) -> str:
    """Says whether LoRA would fit. A search never chooses it, because it trains another model."""
    if lora.is_wanted(space.config):
        return ""
    try:
        peak = space.planner.estimate(override(space.variant(leanest), _LORA), space.target).peak
    except UserError:  # The model has no dense layers.
        return ""
    verdict = "would fit" if peak <= space.limit else "would not fit either"
    return (
        f" LoRA changes the result, and {verdict}: {flags(_LORA)} is estimated at "
        f"{units.memory(peak)}."
    )
