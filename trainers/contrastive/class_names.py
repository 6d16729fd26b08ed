"""Pairs the names that a user gives for the prompts with the data's own classes."""

import logging
import re
from collections.abc import Mapping

from jaxmem.errors import UserError, unknown

_SHOWN = 5


def read(given: object) -> list[str] | dict[str, str]:
    """Returns a list, or a dict whose keys are text, as config.json would store them."""
    items = list(given.items()) if isinstance(given, Mapping) else given
    if isinstance(items, list | tuple):
        if all(isinstance(x, str) for x in items):
            return list(items)
        if all(isinstance(x, list | tuple) and len(x) == 2 and type(x[1]) is str for x in items):
            return {str(key): name for key, name in items}
    raise UserError(
        f"class_names is a list of strings, or a dict of them, or a file, not {given!r:.60}."
    )


def by_label(given: object, own: list[str]) -> list[str]:
    """Returns the prompt's name for each label. Any further names are rivals with no examples."""
    names = read(given)
    if isinstance(names, dict):
        return _from_mapping(names, own)
    if names and own:
        return _from_list(names, own)
    return names or own


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _from_mapping(names: dict[str, str], own: list[str]) -> list[str]:
    """Looks each class up by its name in the data, or else by its label.

    A class that `names` leaves out keeps its own name.
    """
    labels = [str(label) for label in range(len(own) or len(names))]
    if not own and names.keys() != set(labels):
        raise UserError(
            f"The data does not name its classes, so the keys of class_names are 0 to {labels[-1]}."
        )
    known = set(map(_key, own))
    keyed = {_key(key): name for key, name in names.items()}
    if own and (keyed.keys() <= known or known <= keyed.keys()):
        return [names.get(name, keyed.get(_key(name), name)) for name in own]
    if names.keys() <= set(labels):
        return [names.get(label, name) for label, name in zip(labels, own or labels, strict=True)]
    stranger = next(key for key in names if _key(key) not in known)
    raise unknown("class in class_names:", stranger, own)


def _from_list(names: list[str], own: list[str]) -> list[str]:
    """Matches by name if all the data's names occur, and by place if none occurs elsewhere."""
    ours, theirs = list(map(_key, own)), list(map(_key, names))
    places = {label: label for label, key in enumerate(theirs[: len(own)]) if key == ours[label]}
    free = {key: place for place, key in enumerate(theirs) if place not in places}
    moved = {i: free.pop(key) for i, key in enumerate(ours) if i not in places and key in free}
    places |= moved
    others = [i for i in range(len(own)) if i not in places]
    if not others:
        rivals = sorted(set(range(len(names))) - set(places.values()))
        return [names[places[i]] for i in range(len(own))] + [names[i] for i in rivals]
    if not places and set(own) == set(map(str, range(len(names)))):
        return [names[int(number)] for number in own]  # The folder "10" sorts before "2".
    if moved or len(names) > len(own):
        raise UserError(
            f"class_names lacks the data's {own[others[0]]!r}, and its order or length is not the "
            f"data's. Give a dict from the data's names, as in {{{own[others[0]]!r}: 'a name'}}."
        )
    pairs = [f"{own[i]!r} as {names[i]!r}" for i in others if i < len(names)]
    if pairs:
        more = f", and {len(pairs) - _SHOWN} more" if len(pairs) > _SHOWN else ""
        logging.getLogger(__name__).info(
            "class_names is paired with the data's classes by place: %s%s.",
            ", ".join(pairs[:_SHOWN]),
            more,
        )
    return names
