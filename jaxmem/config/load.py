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
from jaxmem.config.defaults import declared_keys, default_values, schema, undeclared_own_keys
from jaxmem.config.keys import is_section
from jaxmem.config.overrides import assign, check_eval_names, dotted_names, unknown_key
from jaxmem.config.values import checked, plain
from jaxmem.errors import UserError, in_file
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
    if _holds_text(values, "trainer"):
        values["trainer"] = plugins.resolve(values["trainer"])
    evals = values.get("evals")
    if not isinstance(evals, ConfigDict | Mapping):
        return
    for entry in evals.values():
        if _holds_text(entry, "type") and entry["type"].endswith(".py"):
            entry["type"] = plugins.resolve(entry["type"])


def _holds_text(section: Any, key: str) -> bool:
    return isinstance(section, ConfigDict | dict) and isinstance(section.get(key), str)


def _with_references_updated(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets the overridden numbers and texts, so that fields made with `get_ref` follow them."""
    old = trees.flatten(plain(config), ".")
    new = trees.flatten(plain(override(config, overrides)), ".")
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
    values = plain(config)
    problems: list[str] = []
    is_big_visions = report and "trainer" not in values
    keys = schema(str(overrides.get("trainer") or ported.trainer_of(values)))
    keys |= dict.fromkeys(durations.spellings(*durations.RUN_DURATIONS))
    trainer = keys["trainer"]

    if is_big_visions:  # The keys that only the file has are set before they are translated.
        theirs = trees.flatten(values, ".").keys() - dotted_names(keys)
        for key in theirs & overrides.keys():
            assign(values, {}, key, overrides[key])
        overrides = {key: value for key, value in overrides.items() if key not in theirs}
    dropped = ported.translate(values, keys, problems)
    if declared_keys(trainer) is None:  # Its own keys are then whatever the config file has.
        keys = _with_extra(keys, values) | dict.fromkeys(undeclared_own_keys(values))

    check_eval_names(values.get("evals"), overrides)
    for key, value in overrides.items():
        assign(values, keys, key, value)
    ported.translate(values, keys, problems)  # An override may use big_vision's names in evals.

    values = _complete(values | {"trainer": trainer}, keys, keys, problems)
    check = getattr(plugins.trainer_module(trainer), "check_big_vision", None)
    if is_big_visions and check:
        problems += check(values)
    _refuse(problems)
    if report and dropped:
        logging.getLogger(__name__).info("These keys have no effect here: %s.", ", ".join(dropped))
    durations.check(values, durations.RUN_DURATIONS)
    return ConfigDict(values).lock()


def completed(values: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` checked against declared `keys`, with the defaults that it lacks."""
    problems: list[str] = []
    result = _complete(values, keys, keys, problems)
    _refuse(problems)
    return result


def _refuse(problems: list[str]) -> None:
    distinct = list(dict.fromkeys(problems))
    if len(distinct) > 1:
        briefly = (re.sub(r" (Keys of \S+( config)?|Valid): .*", "", text) for text in distinct)
        raise UserError("\n  ".join([f"The config has {len(distinct)} faults:", *briefly]))
    if distinct:
        raise UserError(distinct[0])


def _with_extra(keys: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `keys`, with each of the `values` that it lacks declared as its own default."""
    extended = {**values, **keys}
    for key, value in values.items():
        if is_section(keys.get(key)) and isinstance(value, Mapping):
            extended[key] = _with_extra(keys[key], value)
    return extended


def _complete(
    values: Mapping[str, Any],
    keys: Mapping[str, Any],
    root: Mapping[str, Any],
    problems: list[str],
    prefix: str = "",
) -> dict[str, Any]:
    """Returns one section of `root`, checked and with its defaults. Faults go to `problems`."""
    result = {}
    for key, value in (default_values(keys) | dict(values)).items():
        with ported.noting(problems):
            if key not in keys:
                raise unknown_key(prefix + key, root)
            spec = keys[key]
            value = checked(prefix + key, value, spec)
            if is_section(spec):
                result[key] = _complete(value, spec, root, problems, f"{prefix}{key}.")
            elif value is not None or not durations.rivals(key):
                result[key] = value
    return result
