"""The forms in which a config key is declared."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict


@dataclasses.dataclass(frozen=True)
class Choice:
    """A key with a fixed set of values. The first is the default."""

    values: tuple[str, ...]

    @property
    def default(self) -> str:
        return self.values[0]


@dataclasses.dataclass(frozen=True)
class Number:
    """A key that takes a number of its default's type, from `low` up to but excluding `high`.

    With a default of None, it takes a whole number or None.
    """

    default: float | None
    low: float = 0
    high: float = float("inf")


def size(default: int | None, limit: int) -> Number:
    """Declares a whole number from 1 up to one of the `limits`."""
    return Number(default, low=1, high=limit)


def choice(*values: str) -> Choice:
    """Declares a key with a fixed set of values, the default first."""
    return Choice(values)


class Situation(NamedTuple):
    """What a lever's checks and its ladder may depend on."""

    config: ConfigDict
    devices: int
    platform: str
    batch_statistics: bool


@dataclasses.dataclass(frozen=True)
class Lever:
    """A key that changes what a run costs.

    Attributes:
        values: What it takes.
        help: What it does. `--help` shows that of the shared levers.
        check: Raises `UserError` if its value cannot serve.
        ladder: The values that `--fit` may try, from the plainest to the leanest. With none,
            it keeps the config's.
        resumable: Whether it leaves the result as it is, so that a resumed run may change it.
    """

    values: Choice | Number
    help: str = ""
    check: Callable[[Situation], None] | None = None
    ladder: Callable[[Situation], Sequence[Any]] | None = None
    resumable: bool = True


def without_lever(spec: Any) -> Any:
    """Returns what a lever takes, and the declaration of any other key as it is."""
    return spec.values if isinstance(spec, Lever) else spec


def is_section(spec: Any) -> bool:
    """Whether a declaration lists further keys. An empty dict instead takes any keys."""
    return isinstance(spec, Mapping) and bool(spec)
