"""Stores the config values that plain JSON would alter, such as tuples and numbers as keys."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem.config.values import plain


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for a value that only code can make, such as a function. config.json has `shown`."""

    shown: Any


def as_json(value: Any) -> Any:
    """Returns the value as config.json shows it."""
    return json.loads(json.dumps(plain(value), sort_keys=True, default=_shown))


def _shown(value: Any) -> Any:
    if isinstance(value, Lost):
        return value.shown
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    return getattr(value, "__name__", str(value))


def encoded(value: Any) -> Any:
    """Returns JSON in which each object names the type of the value that it stands for."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [encoded(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encoded(item) for item in value]}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {"array": [value.tolist(), value.dtype.str]}
    return {"lost": as_json(value)}


def decoded(value: Any) -> Any:
    """Undoes `encoded`. What would need code comes back as `Lost`."""
    match value:
        case {"dict": pairs}:
            return {decoded(key): decoded(item) for key, item in pairs}
        case {"tuple": items}:
            return tuple(map(decoded, items))
        case {"path": text}:
            return Path(text)
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
        case {"lost": shown}:
            return Lost(shown)
        case list():
            return [decoded(item) for item in value]
    return value


def restored(stored: Any, exact: Any) -> Any:
    """Returns config.json's values in their exact form, except where that file has been edited."""
    if as_json(exact) == stored:
        return exact
    if isinstance(stored, dict) and isinstance(exact, dict):
        return {key: restored(item, exact.get(key)) for key, item in stored.items()}
    return stored


def lost_keys(value: Any, key: str = "") -> Iterator[str]:
    """Yields the dotted keys of a plain config whose values hold something `Lost`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from lost_keys(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        if any(any(lost_keys(item, key)) for item in value):
            yield key
    elif isinstance(value, Lost):
        yield key
