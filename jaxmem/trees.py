"""Nested dicts of arrays, addressed by big_vision's names such as `img/embedding/kernel`."""

from collections.abc import Mapping
from typing import Any

__all__ = ["Tree", "flatten", "unflatten"]

Tree = dict[str, Any]
_MOST_LISTED = 12


def flatten(tree: Mapping[str, Any], separator: str = "/") -> dict[str, Any]:
    """Returns the leaves by their joined names."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}{separator}{k}": v for k, v in flatten(value, separator).items()}
        else:
            flat[key] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> Tree:
    """Undoes `flatten`."""
    tree: Tree = {}
    for name, value in flat.items():
        *parents, leaf = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def replace(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """Returns `tree` with the leaves of these joined names replaced."""
    return unflatten({**flatten(tree), **leaves})


def describe_mismatch(found: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Lists the names and shapes that differ between two flat dicts of arrays, if any do."""

    def shape(arrays: dict[str, Any], name: str) -> str:
        return str(tuple(arrays[name].shape)) if name in arrays else "nothing"

    lines = [
        f"\n  {name}: has {shape(found, name)}, the model needs {shape(wanted, name)}"
        for name in sorted(found.keys() | wanted.keys(), key=lambda k: (k.startswith("optim"), k))
        if shape(found, name) != shape(wanted, name)
    ]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"\n  and {len(lines) - _MOST_LISTED} more"]
    return "".join(lines)
