"""Finds the fastest settings of the levers that fit. Estimates rank them, and compiles confirm."""

import shlex
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.errors import UserError
from jaxmem.planner import targets
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import Row
from jaxmem.planner.search.candidates import MICROBATCH, Candidates, Setting
from jaxmem.runtime import hosts, units
from jaxmem.step import lora

COMPILES = 4
_SEARCH_EQUATIONS, _ADVICE_EQUATIONS = 600_000, 40_000
"""How much may be traced. A core traces about 4,000 equations a second."""
_LONG_PROGRAM, _CLEAR_GAIN = 20_000, 0.03
"""With more equations, a compile takes minutes, so only a clear gain is worth another."""
_DOUBT = 0.08
"""How much faster than its estimate a setting may be, if none of its kind has been compiled."""
_CAUTION = 1.05, 1, 1.05, 1.5
"""A factor on the estimated temporaries, for each compile while nothing is known to fit."""
_HOPEFUL = 0.9
"""That factor for a compile that can be spared."""
_RUNNERS_UP = 4
_LORA = {"lora.rank": 16, "frozen_dtype": "bfloat16"}


def search(
    planner: Planner, config: ConfigDict, target: targets.Target, held: Collection[str] = ()
) -> list[Row]:
    """Returns a row for each setting that was compiled. The fastest that fits is the `answer`.

    The keys in `held` keep their values. All hosts of a job call this together, and follow the
    choices of the first, whose estimates and capacity may differ a little from their own.
    """
    field = Candidates(planner, config, target, held, _SEARCH_EQUATIONS)
    planner.count, planner.total = 0, f"at most {COMPILES}"
    while len(field.rows) < COMPILES and (setting := _agreed(field, _worth_compiling(field))):
        row = planner.step(field.variant(setting), target)
        row.settings, field.rows[setting] = dict(setting), row
    if best := _agreed(field, _best(field)):
        field.rows[best].answer = True
        field.rows[best].runners_up = _runners_up(field, best)
    else:
        _explain(field)
    return list(field.rows.values())


def plan(
    planner: Planner, config: ConfigDict, target: targets.Target, held: Collection[str]
) -> list[Row]:
    """Adds to the answer of `search` its slope and, if a compile is left, the loss's own share."""
    rows = search(planner, config, target, held)
    for row in rows:
        if row.answer:
            planner.add_slope(row, override(config, row.settings), target)
            if len(rows) < COMPILES:
                planner.add_loss(row, override(config, row.settings), target)
    return rows


def advice(planner: Planner, config: ConfigDict, target: targets.Target, row: Row) -> str:
    """Says what to change, given the config's `row` that does not fit. It compiles nothing."""
    field = Candidates(planner, config, target, (), _ADVICE_EQUATIONS)
    field.rows[field.own] = row
    if not (fitting := field.fitting(_CAUTION[2]) or field.fitting()):
        return f"By estimate, no setting of the levers fits. {_remedies(field, field.leanest())}"
    changes = {key: x for key, x in fitting[0].items() if x != field.own[key]}
    peak = units.memory(field.guess(fitting[0]).peak)
    return (
        f"To make it fit, add {flags(changes)} (estimated at {peak}), "
        "or --fit to find the fastest settings."
    )


def chosen_by_user(overrides: Collection[str]) -> list[str]:
    """Returns the overridden keys that a search keeps: the loss's, as it always sets `memory.*`."""
    return [key for key in overrides if key.startswith("loss.")]


def flags(settings: Mapping[str, Any]) -> str:
    """Returns them as they are written on the command line."""
    return shlex.join(f"--config.{key}={value}" for key, value in settings.items())


def _agreed(field: Candidates, setting: Setting | None) -> Setting | None:
    places = [x.index(setting[key]) if setting else 0 for key, x in field.ladders.items()]
    chosen, *places = hosts.everyone(setting is not None, *places)[0]
    rungs = zip(field.ladders.items(), places, strict=True)
    return Setting({key: x[place] for (key, x), place in rungs}) if chosen else None


def _best(field: Candidates) -> Setting | None:
    return min((x for x, row in field.rows.items() if row.fits), key=field.cost, default=None)


def _worth_compiling(field: Candidates) -> Setting | None:
    """Returns the most promising setting, unless it cannot beat the best one that is compiled."""
    if best := _best(field):
        return _rival(field, best)
    if fitting := field.fitting(_CAUTION[len(field.rows)]):
        return fitting[0]
    leanest = field.leanest()
    if leanest in field.rows:
        return next(iter(field.fitting(_HOPEFUL)), None)
    sized = any(row.peak_bytes for row in field.rows.values())
    return leanest if not sized or field.fits(leanest, 1 / max(_CAUTION)) else None


def _rival(field: Candidates, best: Setting) -> Setting | None:
    """Returns the setting whose compile is likely to gain the most."""
    long = field.guess(best).equations > _LONG_PROGRAM
    seen = {_kind(setting) for setting in field.rows}

    def gain(setting: Setting) -> float:
        doubt = -_CLEAR_GAIN if long else 0 if _kind(setting) in seen else _DOUBT
        chance = 1 if field.fits(setting) else 0.3
        return chance * (field.cost(best) - field.cost(setting) * (1 - doubt))

    rivals = field.fitting() + ([] if long else field.fitting(_HOPEFUL))
    return max((x for x in rivals if gain(x) > 0), key=gain, default=None)


def _kind(setting: Setting) -> tuple[Any, ...]:
    """Settings of one kind have the same layers, so their estimates err alike."""
    return tuple(x for k, x in setting.traced.items() if k != MICROBATCH and k[:5] != "loss.")


def _runners_up(field: Candidates, best: Setting) -> list[dict[str, Any]]:
    """Returns the next fastest that fit, with only the best micro-batch for each."""
    others: dict[Setting, Setting] = {}
    compiled = [setting for setting, row in field.rows.items() if row.fits]
    for setting in sorted([*compiled, *field.fitting()], key=field.cost):
        if setting != best:
            others.setdefault(setting.but(MICROBATCH, 0), setting)
    return [
        {
            "settings": dict(setting),
            "step_seconds": field.rows[best].step_seconds and field.guess(setting).seconds,
            "slowdown": field.guess(setting).seconds / field.guess(best).seconds - 1,
            "peak_bytes": field.guess(setting).peak,
            "compiled": setting in field.rows,
        }
        for setting in list(others.values())[:_RUNNERS_UP]
    ]


def _explain(field: Candidates) -> None:
    """Notes what is too large, on the smallest row."""
    sized = [setting for setting, row in field.rows.items() if row.parts]
    if not sized:
        return
    setting = min(sized, key=lambda setting: field.guess(setting).peak)
    row = field.rows[setting]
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
        + _remedies(field, setting)
    )


def _remedies(field: Candidates, leanest: Setting) -> str:
    """Says what would help that is no lever."""
    config, target, guess = field.config, field.target, field.guess(leanest)
    state = guess.resident - guess.batches + guess.gradients
    shrinking: float = guess.batches + state * (config.spmd != "pmap")
    if not leanest.get(MICROBATCH):
        shrinking += max(0, guess.temporaries - guess.gradients)
    shrinking = min(shrinking, guess.peak)
    counts = (
        count
        for count in targets.valid_counts(target.name)
        if count > target.count
        and config.input.batch_size % count == 0
        and guess.peak - shrinking * (1 - target.count / count) <= field.limit
    )
    remedy = "No number of these devices is likely to do: the model or input must shrink."
    if count := next(counts, None):
        remedy = f"About {count} devices would do, by estimate."
    spare = guess.batches * config.prefetch_to_device // (1 + config.prefetch_to_device)
    if spare and 2 * spare > guess.peak - field.limit:
        remedy += f" --config.prefetch_to_device=0 saves {units.memory(spare)}."
    return remedy + _lora_remedy(field, leanest)


def _lora_remedy(field: Candidates, leanest: Setting) -> str:
    """LoRA is never chosen, because it trains another model."""
    if lora.is_wanted(field.config):
        return ""
    try:
        peak = field.planner.estimate(override(field.variant(leanest), _LORA), field.target).peak
    except UserError:  # The model has no dense layers.
        return ""
    verdict = "would fit" if peak <= field.limit else "would not fit either"
    return (
        f" LoRA changes the result, and {verdict}: {flags(_LORA)} is estimated at "
        f"{units.memory(peak)}."
    )
