"""Finds classes by name in another list of classes."""

import collections
import re
import unicodedata
from collections.abc import Callable, Sequence


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Returns the place of each name among the `known` ones, or None where it is not there.

    The same spelling is preferred. Failing that, letter case, `_` and `-` do not matter, and
    "tabby" is found in a list of synonyms such as "tabby, tabby cat" if no other class has it.
    No place is given twice: a name that both lists repeat is paired in order.
    """
    places: dict[int, int] = {}
    _pair_equal(names, known, str, places)
    _pair_equal(names, known, _plain, places)

    owners = collections.defaultdict(set)
    for place, name in enumerate(known):
        for synonym in str(name).split(","):
            owners[_plain(synonym)].add(place)
    taken = set(places.values())
    for number, name in enumerate(names):
        candidates = owners[_plain(name)] - taken
        if number not in places and len(candidates) == 1:
            places[number] = candidates.pop()
            taken.add(places[number])
    return [places.get(number) for number in range(len(names))]


def _pair_equal(
    names: Sequence[str], known: Sequence[str], spell: Callable[[str], str], places: dict[int, int]
) -> None:
    """Adds to `places` the names that are left and that `spell` makes equal."""
    taken = set(places.values())
    free = collections.defaultdict(list)
    for place, name in enumerate(known):
        if place not in taken:
            free[spell(name)].append(place)
    for number, name in enumerate(names):
        if number not in places and free[spell(name)]:
            places[number] = free[spell(name)].pop(0)


def _plain(name: str) -> str:
    """Returns the name in lower case, with single spaces between its words.

    A hyphen counts as a space only inside a name, so that "A-" is not "A", nor "-1" "1".
    """
    spaced = re.sub(r"_|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFC", str(name)))
    return " ".join(spaced.casefold().split())
