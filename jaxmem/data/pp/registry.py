"""The table of `pp` ops, and the decorator that adds to it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxmem.data.source import Example
from jaxmem.errors import UserError, unknown
from jaxmem.runtime.registry import Registry

Transform = Callable[[Any, np.random.Generator], Any]
"""Returns a new value. It leaves the old one unchanged and draws only from the generator."""

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Op:
    """One op of a `pp` string, with its arguments. Without keys, it maps whole examples."""

    name: str
    transform: Callable[..., Any]
    inkey: str = ""
    outkey: str = ""
    scales: bool = False

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if not self.inkey:
            return self.transform(example, rng)
        if self.inkey not in example:
            raise UserError(
                f"The pp op {self.name} reads {self.inkey!r}, but the example has only "
                f"{sorted(example)}. Name one of those with inkey=."
            )
        value = example[self.inkey]
        value = self.transform(value) if self.scales else self.transform(value, rng)
        return {**example, self.outkey: value}


@dataclasses.dataclass(frozen=True)
class Definition:
    """A registered op. `register` explains the fields."""

    name: str
    factory: Callable[..., Any]
    inkey: str
    outkey: str
    scales: bool

    def build(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Op:
        """Checks the arguments and returns the op."""
        signature = inspect.signature(self.factory)
        valid = list(signature.parameters)
        if self.inkey:
            valid += ["key", "inkey", "outkey"]
        takes_any_name = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        if not takes_any_name:
            for name in kwargs:
                if name not in valid:
                    raise unknown(f"argument of the pp op {self.name}:", name, valid)
        kwargs = dict(kwargs)
        inkey = outkey = ""
        try:
            if self.inkey:
                inkey, outkey = self._pop_keys(kwargs)
            signature.bind(*args, **kwargs)
            transform = self.factory(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise UserError(f"In the pp op {self.name}: {error}") from None
        if isinstance(transform, Op):
            return transform
        return Op(self.name, transform, inkey, outkey, self.scales)

    def _pop_keys(self, kwargs: dict[str, Any]) -> tuple[str, str]:
        if "key" in kwargs and ("inkey" in kwargs or "outkey" in kwargs):
            raise ValueError("give key, or inkey and outkey, but not both.")
        key = kwargs.pop("key", None)
        inkey = kwargs.pop("inkey", key or self.inkey)
        outkey = kwargs.pop("outkey", key or self.outkey)
        require_names(inkey, outkey)
        return inkey, outkey


_OPS = Registry[Definition]()


def register(
    name: str, *, inkey: str = "", outkey: str = "", scales: bool = False
) -> Callable[[_Factory], _Factory]:
    """Returns a decorator that makes a function usable in `pp` strings.

    The function takes the op's arguments, raises ValueError for bad ones, and returns a
    `Transform`, or an `Op` if it picks its keys itself. It runs whenever a string is parsed, so
    it should load nothing. It travels to worker processes by value if a config file defines it.

        @register_op("invert", inkey="image")
        def invert(probability=0.5):
            return lambda image, rng: 255 - image if rng.random() < probability else image

    Args:
        name: The op's name. A later registration replaces an earlier one.
        inkey: The entry that the op reads by default. With it, the op accepts `key`, `inkey`
            and `outkey`. Without it, the transform gets and returns the whole example.
        outkey: The entry that the op writes by default, if that is not `inkey`.
        scales: Whether the transform is arithmetic that gives float32, which can wait until the
            batch is on the device. It then takes no generator, and must work on one NumPy
            example and on a JAX batch alike.
    """

    def decorator(factory: _Factory) -> _Factory:
        _OPS.add(name, Definition(name, factory, inkey, outkey or inkey, scales), factory)
        return factory

    return decorator


def lookup(name: str) -> Definition:
    """Returns the op of that name."""
    definition = _OPS.find(name)
    if definition is None:
        raise unknown("pp op", name, sorted(_OPS.entries))
    return definition


def require_size(name: str, value: object, limit: int) -> None:
    """Refuses anything but a whole number from 1 up to one of `config.limits`."""
    if not (isinstance(value, int) and 0 < value < limit):
        raise UserError(f"{name} is a positive integer below {limit:,}, not {value!r}.")


def require_names(*keys: object) -> None:
    """Raises ValueError unless each key can name an entry of an example."""
    for key in keys:
        if not (isinstance(key, str) and key):
            raise ValueError(f'a key is a name in quotes, such as "image", not {key!r}.')
