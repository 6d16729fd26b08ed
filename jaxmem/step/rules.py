"""big_vision's lists of (regex, value) rules, for parameters whose layers may be stacked."""

import logging
import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from jaxmem.errors import UserError


def first_matches(
    key: str, rules: Any, params: Mapping[str, Any], stacked: str, freezing: Container[Any] = ()
) -> dict[str, np.ndarray]:
    """Returns the number of each parameter's first matching rule, or -1, for each of its layers.

    The numbers broadcast against the parameter. A rule that applies to nothing gets a warning.

    Args:
        key: The config key that holds the rules.
        rules: Its value.
        params: Shapes by name.
        stacked: Regex for the parameters that have a leading depth axis.
        freezing: The values that stop training. Such a rule is an error if it applies to nothing.
    """
    if not isinstance(rules, list | tuple) or not all(
        isinstance(rule, list | tuple) and len(rule) == 2 and isinstance(rule[0], str)
        for rule in rules
    ):
        raise UserError(f"{key} must be a list of (regex, value) pairs, not {rules!r}.")
    first = {name: np.array(-1) for name in params}
    frozen = [number for number, (_, value) in enumerate(rules) if value in freezing]
    for number, (regex, _) in enumerate(rules):
        try:
            found = {name: matches(regex, name, x.shape, stacked) for name, x in params.items()}
        except re.error as error:
            raise UserError(f"{key}: {regex!r} is not a regex ({error}).") from error
        for name, earlier in first.items():
            first[name] = np.where(found[name] & (earlier < 0), number, earlier)

        # A rule that freezes has done its job if any such rule takes what it matches.
        same_effect = frozen if number in frozen else [number]
        applies = any((found[name] & np.isin(first[name], same_effect)).any() for name in params)
        if applies or regex == ".*":
            continue
        problem = f"{key}: {regex!r} matches no parameter, such as {next(iter(params))}."
        if any(x.any() for x in found.values()):
            problem = f"{key}: earlier rules take all that {regex!r} matches."
        if number in frozen:
            raise UserError(f"{problem} It would freeze nothing: mend, move or remove it.")
        logging.getLogger(__name__).warning(problem)
    return {name: _collapsed(numbers) for name, numbers in first.items()}


def _collapsed(numbers: np.ndarray) -> np.ndarray:
    """Returns a single number if all layers have the same."""
    return numbers.flat[0] if numbers.min() == numbers.max() else numbers


def stack_of(name: str, stacked: str) -> str:
    """Returns the start of a stacked parameter's name that all in its stack share."""
    slashes = [slash.start() for slash in re.finditer("/", name)]
    return next((name[:i] for i in slashes if re.fullmatch(stacked, name[: i + 1])), name)


def matches(regex: str, name: str, shape: tuple[int, ...], stacked: str) -> np.ndarray:
    """Returns whether the regex matches a parameter, or for a stacked one each of its layers.

    Layer 3 of `a/block/kernel` also has the name `a/block_3/kernel`, as it would if not stacked.
    """
    whole = np.array(bool(re.fullmatch(regex, name)))
    if not re.fullmatch(stacked, name):
        return whole
    end = len(stack_of(name, stacked))
    layers = [bool(re.fullmatch(regex, f"{name[:end]}_{i}{name[end:]}")) for i in range(shape[0])]
    # A regex is read in one naming only, or one that excludes a name would match the other.
    stack = name[:end].rpartition("/")[2]
    if f"{stack}_" in regex or (any(layers) and f"{stack}/" not in regex):
        return np.reshape(layers, (-1, *[1] * (len(shape) - 1)))
    return whole
