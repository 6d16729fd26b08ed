"""From a config file and overrides to a complete, checked config."""

import contextlib
import copy
import functools
import inspect
import logging
import operator
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config import durations, ported
from jaxmem.config.defaults import (
    DATA_KEYS,
    NEEDLESS_EDITION,
    default_values,
    schema,
    undeclared_own_keys,
)
from jaxmem.config.values import checked, from_text
from jaxmem.errors import UserError, in_file, unknown
from jaxmem.runtime import plugins


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the config that `--config SPEC --config.KEY=VALUE ...` would give.

    It may be edited freely. `jaxmem.run` checks it again.

    Args:
        spec: `FILE` or `FILE:arg=value,...`.
        overrides: Values by dotted key. Text is read as it would be on the command line.
    """
    head, colon, arg = spec.partition(".py:")
    path = f"{head}.py" if colon else spec
    module = plugins.config_module(path)
    get_config = module.get_config
    parameters = inspect.signature(get_config).parameters.values()
    if arg and not parameters:
        raise UserError(f"{path} takes no arguments, but got {arg!r}. Use --config.KEY=VALUE.")
    try:
        needs_arg = any(p.default is p.empty for p in parameters)
        with plugins.reading_config(module):
            values = get_config(arg) if arg or needs_arg else get_config()
    except UserError:
        raise
    except Exception as error:
        raise in_file(str(module.__file__), error) from error
    if not isinstance(values, ConfigDict | Mapping):
        raise UserError(f"get_config() in {path} must return a ConfigDict, not {values!r}.")
    with plugins.reading_config(module):
        _resolve_paths(values)
    if overrides and isinstance(values, ConfigDict):
        with contextlib.suppress(UserError):  # The next line names it, with all other mistakes.
            values = _with_references_updated(values, overrides)
    return ConfigDict(plain(override(values, overrides or {}, report=True)), type_safe=False)


def _resolve_paths(values: Any) -> None:
    """Makes the paths of the trainer and of the evaluators' files absolute."""
    evals = values.get("evals")
    entries = evals.values() if isinstance(evals, ConfigDict | Mapping) else ()
    for section, key in (values, "trainer"), *((entry, "type") for entry in entries):
        if isinstance(section, ConfigDict | dict) and isinstance(section.get(key), str):
            is_type_name = key == "type" and not section[key].endswith(".py")
            section[key] = section[key] if is_type_name else plugins.resolve(section[key])


def _with_references_updated(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets the overridden numbers and texts, so that fields made with `get_ref` follow them."""
    old, new = (trees.flatten(plain(x), ".") for x in (config, override(config, overrides)))
    config = copy.deepcopy(config)
    for key in overrides:
        if key in old and isinstance(new.get(key), int | float | str):
            *parents, leaf = key.split(".")
            node = functools.reduce(operator.getitem, parents, config)
            if isinstance(node, ConfigDict):
                with node.ignore_type():
                    node[leaf] = new[key]
    return config


def override(config: Any, overrides: Mapping[str, Any], *, report: bool = False) -> ConfigDict:
    """Returns a checked copy of `config`, with its defaults filled in and `overrides` applied.

    With `report`, a config of big_vision's is checked in full, and its dropped keys are named.
    """
    values, problems = plain(config), list[str]()
    foreign = report and "trainer" not in values
    keys, declared = schema(str(overrides.get("trainer") or ported.trainer_of(values)))
    keys |= dict.fromkeys(durations.spellings(*durations.RUN_DURATIONS))
    if foreign:  # The keys that only the file has are set before they are translated.
        theirs = trees.flatten(values, ".").keys() - trees.flatten(_with_leaves(keys), ".").keys()
        for key in theirs & overrides.keys():
            _assign(values, {}, key, overrides[key])
        overrides = {key: x for key, x in overrides.items() if key not in theirs}
    dropped = ported.translate(values, keys, problems)
    if not declared:  # The trainer's own keys are then whatever the config file has.
        keys = _with_extra(keys, values) | dict.fromkeys(undeclared_own_keys(values))
    _check_eval_names(values.get("evals"), overrides)
    for key, value in overrides.items():
        _assign(values, keys, key, value)
    ported.translate(values, keys, problems)  # An override may use big_vision's names in evals.
    values = _complete(values | {"trainer": keys["trainer"]}, keys, keys, problems)
    check = getattr(plugins.trainer_module(keys["trainer"]), "check_big_vision", None)
    if foreign and check:
        problems += check(values)
    _refuse(problems)
    if report and dropped:
        logging.getLogger(__name__).info("These keys have no effect here: %s.", ", ".join(dropped))
    durations.check(values, durations.RUN_DURATIONS)
    return ConfigDict(values).lock()


def completed(values: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` checked against declared `keys`, with the defaults that it lacks."""
    result = _complete(values, keys, keys, problems := list[str]())
    _refuse(problems)
    return result


def _refuse(problems: list[str]) -> None:
    if len(distinct := list(dict.fromkeys(problems))) > 1:
        briefly = (re.sub(r" (Keys of \S+( config)?|Valid): .*", "", text) for text in distinct)
        raise UserError("\n  ".join([f"The config has {len(distinct)} faults:", *briefly]))
    if distinct:
        raise UserError(distinct[0])


def plain(value: Any) -> Any:
    """Returns a deep copy made of plain dicts, lists and tuples."""
    if isinstance(value, ConfigDict | Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return copy.copy(value)


def _is_section(spec: Any) -> bool:
    return isinstance(spec, Mapping) and bool(spec)


def _with_extra(keys: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    sections = [k for k in values if _is_section(keys.get(k)) and isinstance(values[k], Mapping)]
    return {**values, **keys, **{key: _with_extra(keys[key], values[key]) for key in sections}}


def _check_eval_names(evals: Any, overrides: Mapping[str, Any]) -> None:
    """An override may add an evaluator only with its type, so that a misspelt name is noticed."""
    known = evals if isinstance(evals, Mapping) else {}
    for key in overrides:
        section, name, *_ = [*key.split("."), ""]
        if section != "evals" or not name or name in known:
            continue
        whole = overrides.get("evals", overrides.get(f"evals.{name}"))
        if str(whole).lower() == "none" and f"evals.{name}.type" not in overrides:
            raise UserError(
                f"{unknown('entry of evals', name, known)} To add one, set evals.{name}.type."
            )


def _unknown_key(key: str, keys: Mapping[str, Any]) -> UserError:
    if key == "input.data.edition":
        return UserError(f"{key} {NEEDLESS_EDITION}")
    if replacement := ported.REPLACEMENTS.get(key.rpartition(".")[2]):
        return UserError(f"{key} is big_vision's key. Override {replacement} instead.")
    in_schedule = ["decay_type", *durations.spellings(*durations.SCHEDULE_DURATIONS)]
    if key in in_schedule:
        return UserError(f"Unknown config key {key!r}. Did you mean 'schedule.{key}'?")
    names = [*trees.flatten(_with_leaves(keys), "."), *(k for k in keys if _is_section(keys[k]))]
    same_ending = [name for name in names if name.endswith("." + key.rpartition(".")[2])]
    error = unknown("config key", key, same_ending or names)
    parent, section = key.rpartition(".")[0], keys
    for part in parent.split(".") if parent else ():
        section = section.get(part, {}) if isinstance(section, Mapping) else {}
    if "Valid:" in str(error):
        return error
    if not _is_section(section):
        parent, section = "", keys
    listed = [name for name in section if not durations.rivals(name) or name.endswith("_steps")]
    return UserError(f"{error} Keys of {parent or 'the config'}: {', '.join(listed)}.")


def _with_leaves(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _with_leaves(spec) if _is_section(spec) else None for key, spec in keys.items()}


def _assign(values: dict[str, Any], keys: Mapping[str, Any], key: str, value: Any) -> None:
    *parents, leaf = parts = key.split(".")
    spec: Any = keys
    for part in parts:
        if _is_section(spec) and part in spec:
            spec = spec[part]
        elif spec is None or spec == {}:
            spec = None
        else:
            raise _unknown_key(key, keys)
    if len(parts) == 4 and parts[0] == "evals" and parts[2].endswith("data"):
        spec = DATA_KEYS.get(leaf)
    nodes = [values]
    for part in parents:
        nodes = [child for node in nodes for child in _children(node, part, key)]
    for node in nodes:
        hint = node[leaf] if spec is None and parents and isinstance(node.get(leaf), str) else spec
        for rival in durations.rivals(leaf):
            node.pop(rival, None)
        new = from_text(value, hint) if isinstance(value, str) else plain(value)
        node[leaf] = _merged(node.get(leaf), new, spec)


def _merged(old: Any, new: Any, spec: Any) -> Any:
    """A dict given for a section changes only the keys that it names, at any depth."""
    if not (_is_section(spec) and isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), x, spec.get(key)) for key, x in new.items()}


def _children(node: dict[str, Any], part: str, key: str) -> list[dict[str, Any]]:
    if node.get(part) is None:
        node[part] = {}
    child = node[part]
    if part == "schedule" and isinstance(child, list | tuple):  # Reaches every rule that trains.
        rules = [rule for rule in child if isinstance(rule, list | tuple)]
        return [options for rule in rules for options in rule[1:] if isinstance(options, dict)]
    if not isinstance(child, dict):
        raise UserError(f"Cannot set {key}, because {part} is {child!r}. Set {part} as a whole.")
    return [child]


def _complete(
    values: Mapping[str, Any],
    keys: Mapping[str, Any],
    root: Mapping[str, Any],
    problems: list[str],
    prefix: str = "",
) -> dict[str, Any]:
    result = {}
    for key, value in (default_values(keys) | dict(values)).items():
        with ported.noting(problems):
            if key not in keys:
                raise _unknown_key(prefix + key, root)
            spec, value = keys[key], checked(prefix + key, value, keys[key])
            if _is_section(spec):
                result[key] = _complete(value, spec, root, problems, f"{prefix}{key}.")
            elif value is not None or not durations.rivals(key):
                result[key] = value
    return result
