"""Sets a value by its dotted key, as `--config.KEY=VALUE` does, and words a key's refusal."""

from collections.abc import Mapping
from typing import Any

from jaxmem import trees
from jaxmem.config import durations, ported
from jaxmem.config.defaults import DATA_KEYS
from jaxmem.config.keys import is_section
from jaxmem.config.values import from_text, plain
from jaxmem.errors import UserError, unknown


def assign(values: dict[str, Any], keys: Mapping[str, Any], key: str, value: Any) -> None:
    """Sets `key` in a plain config whose declared keys are `keys`. Text is read as their type."""
    spec = _declaration(key, keys)
    *parents, leaf = key.split(".")
    nodes = [values]
    for part in parents:
        nodes = [child for node in nodes for child in _children(node, part, key)]
    for node in nodes:
        # An undeclared key that holds text goes on holding text.
        holds_text = spec is None and parents and isinstance(node.get(leaf), str)
        hint = node[leaf] if holds_text else spec
        for rival in durations.rivals(leaf):
            node.pop(rival, None)
        new = from_text(value, hint) if isinstance(value, str) else plain(value)
        node[leaf] = _merged(node.get(leaf), new, spec)


def _declaration(key: str, keys: Mapping[str, Any]) -> Any:
    """Returns what `keys` declares of a dotted key, which is None where any value will do."""
    spec: Any = keys
    for part in key.split("."):
        if is_section(spec) and part in spec:
            spec = spec[part]
        elif spec is None or spec == {}:
            spec = None
        else:
            raise unknown_key(key, keys)
    match key.split("."):
        case ["evals", _, section, leaf] if section.endswith("data"):
            return DATA_KEYS.get(leaf)
    return spec


def _merged(old: Any, new: Any, spec: Any) -> Any:
    """A dict given for a section changes only the keys that it names, at any depth."""
    if not (is_section(spec) and isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), x, spec.get(key)) for key, x in new.items()}


def _children(node: dict[str, Any], part: str, key: str) -> list[dict[str, Any]]:
    """Returns the sections that `part` of a dotted `key` leads to, and makes a missing one."""
    if node.get(part) is None:
        node[part] = {}
    child = node[part]
    if part == "schedule" and isinstance(child, list | tuple):  # Reaches every rule that trains.
        rules = [rule for rule in child if isinstance(rule, list | tuple)]
        return [options for rule in rules for options in rule[1:] if isinstance(options, dict)]
    if not isinstance(child, dict):
        raise UserError(f"Cannot set {key}, because {part} is {child!r}. Set {part} as a whole.")
    return [child]


def check_eval_names(evals: Any, overrides: Mapping[str, Any]) -> None:
    """Refuses overrides that add an evaluator without its type, so that a typo is noticed."""
    known = evals if isinstance(evals, Mapping) else {}
    for key in overrides:
        section, _, rest = key.partition(".")
        name, _, _ = rest.partition(".")
        if section != "evals" or not name or name in known:
            continue
        whole = overrides.get("evals", overrides.get(f"evals.{name}"))
        if str(whole).lower() == "none" and f"evals.{name}.type" not in overrides:
            raise UserError(
                f"{unknown('entry of evals', name, known)} To add one, set evals.{name}.type."
            )


def unknown_key(key: str, keys: Mapping[str, Any]) -> UserError:
    """Returns the error for a dotted key that `keys` lacks, with what may have been meant."""
    if key == "input.data.edition":
        return UserError(
            f"{key} is needless, as a run that resumes reads its data as it always has. Remove it."
        )
    parent, _, leaf = key.rpartition(".")
    if leaf in ported.REPLACEMENTS:
        return UserError(
            f"{key} is big_vision's key. Override {ported.REPLACEMENTS[leaf]} instead."
        )
    if key in ("decay_type", *durations.spellings(*durations.SCHEDULE_DURATIONS)):
        return UserError(f"Unknown config key {key!r}. Did you mean 'schedule.{key}'?")

    names = dotted_names(keys) + [name for name, spec in keys.items() if is_section(spec)]
    same_ending = [name for name in names if name.endswith(f".{leaf}")]
    error = unknown("config key", key, same_ending or names)
    if "Valid:" in str(error):
        return error
    section = _section_at(parent, keys)
    if not is_section(section):
        parent = ""
        section = keys
    listed = [name for name in section if not durations.rivals(name) or name.endswith("_steps")]
    if not parent and "Did you mean" in str(error):  # All of the root's keys would bury that.
        return error
    return UserError(f"{error} Keys of {parent or 'the config'}: {', '.join(listed)}.")


def dotted_names(keys: Mapping[str, Any]) -> list[str]:
    """Returns the names of all declared keys that are no sections."""
    return list(trees.flatten(_with_leaves(keys), "."))


def _with_leaves(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _with_leaves(spec) if is_section(spec) else None for key, spec in keys.items()}


def _section_at(dotted: str, keys: Mapping[str, Any]) -> Any:
    section: Any = keys
    for part in dotted.split("."):
        section = section.get(part) if isinstance(section, Mapping) else None
    return section
