"""From a config file and overrides to a complete, checked, locked config."""

import copy
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem import plugins, trees
from jaxmem.config import durations, ported
from jaxmem.config.defaults import default_values, schema
from jaxmem.config.values import checked, from_text
from jaxmem.errors import UserError, unknown


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the config that `--config SPEC --config.KEY=VALUE ...` would give.

    Args:
        spec: `FILE` or `FILE:arg=value,...`.
        overrides: Values by dotted key. Text is read as it would be on the command line.
    """
    head, colon, arg = spec.partition(".py:")
    path = f"{head}.py" if colon else spec
    get_config = plugins.config_module(path).get_config
    takes_arg = bool(inspect.signature(get_config).parameters)
    if arg and not takes_arg:
        raise UserError(f"{path} takes no arguments, but got {arg!r}. Use --config.KEY=VALUE.")
    try:
        values = get_config(arg or None) if takes_arg else get_config()
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f.lineno for f in frames if f.filename == get_config.__code__.co_filename]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error
    if not isinstance(values, ConfigDict | Mapping):
        raise UserError(f"get_config() in {path} must return a ConfigDict, not {values!r}.")
    return override(values, overrides or {})


def override(config: Any, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a checked copy of `config`, with its defaults filled in and `overrides` applied."""
    values = plain(config)
    ported.translate(values)
    keys, declared = schema(str(overrides.get("trainer", values.get("trainer", "contrastive"))))
    keys |= dict.fromkeys(durations.spellings(*durations.RUN_DURATIONS))
    if not declared:  # The trainer's own keys are then whatever the config file has.
        keys = _with_extra(keys, values)
    for key, value in overrides.items():
        _assign(values, keys, key, value)
    values = _complete(values, keys, keys)
    durations.check(values, durations.RUN_DURATIONS)
    return ConfigDict(values).lock()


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


def _unknown_key(key: str, keys: Mapping[str, Any]) -> UserError:
    names = trees.flatten(_with_leaves(keys), ".")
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
    nodes = [values]
    for part in parents:
        nodes = [child for node in nodes for child in _children(node, part, key)]
    for node in nodes:
        hint = node[leaf] if spec is None and parents and isinstance(node.get(leaf), str) else spec
        for rival in durations.rivals(leaf):
            node.pop(rival, None)
        new = from_text(value, hint) if isinstance(value, str) else plain(value)
        merges = _is_section(spec) and isinstance(new, dict) and isinstance(node.get(leaf), dict)
        node[leaf] = node[leaf] | new if merges else new


def _children(node: dict[str, Any], part: str, key: str) -> list[dict[str, Any]]:
    if node.get(part) is None:
        node[part] = {}
    child = node[part]
    if part == "schedule" and isinstance(child, list | tuple):  # Reaches every rule that trains.
        return [options for _, options in child if options is not None]
    if not isinstance(child, dict):
        raise UserError(f"Cannot set {key}, because {part} is {child!r}. Set {part} as a whole.")
    return [child]


def _complete(
    values: Mapping[str, Any], keys: Mapping[str, Any], root: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    for key in values:
        if key not in keys:
            raise _unknown_key(prefix + key, root)
    result = {}
    for key, value in (default_values(keys) | dict(values)).items():
        spec, value = keys[key], checked(prefix + key, value, keys[key])
        if _is_section(spec):
            result[key] = _complete(value, spec, root, f"{prefix}{key}.")
        elif value is not None or not durations.rivals(key):
            result[key] = value
    return result
