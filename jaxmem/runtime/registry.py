"""Tables that methods and users add to: of `pp` ops, data sources and evaluators."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from jaxmem.runtime import devices, plugins

_T = TypeVar("_T")

by_users: dict[str, str] = {}
"""The names in any table that are not jaxmem's own, and where each was defined."""


class Registry(Generic[_T]):
    """Entries by name. Any trainer may use those of any shipped method."""

    def __init__(self) -> None:
        self.entries: dict[str, _T] = {}
        self._own: set[str] = set()  # The names that no shipped method may replace.

    def add(self, name: str, entry: _T, function: Callable[..., object]) -> None:
        """Adds the entry of `function`. The later of two wins, but no method's over a user's."""
        module = str(getattr(function, "__module__", ""))
        if not module.startswith("jaxmem."):
            by_users[name] = getattr(sys.modules.get(module), "__file__", None) or module
        if not module.startswith(plugins.SHIPPED):
            self._own.add(name)
        elif name in self._own:
            return
        elif name in self.entries and plugins.browsing.get():
            return  # A method that is only being searched leaves the one in use alone.
        self.entries[name] = entry

    def find(self, name: str) -> _T | None:
        """Returns the entry, if there is one even after the shipped methods are loaded."""
        if name not in self.entries:
            devices.import_jax()  # As they would, but quietly.
            plugins.shipped_modules()
        return self.entries.get(name)
