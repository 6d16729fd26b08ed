"""The account of the bad records that training skips: their count, their names and the limit."""

import dataclasses
import logging
import math
import sys
from collections.abc import Iterable

from jaxmem.errors import UserError

_log = logging.getLogger(__name__)

NAMED_IN_FULL = 10
"""This many bad records are named; after that, one each time their number has doubled."""

_SMALLEST_SAMPLE = 1000
_MOST_REMEMBERED = 2**25


@dataclasses.dataclass(frozen=True)
class Skip:
    """A bad record's index, and its name with its fault."""

    index: int
    description: str


class Tally:
    """Counts the bad records that one host meets, in one bit for each record of the source.

    A huge source has no bits, and a record that is met again in a later epoch counts again.

    Attributes:
        skipped: The slots that took a substitute. A bad record adds one each epoch.
        repeating: While it is set, nothing is counted, as the slots have been seen before.
    """

    repeating = False

    def __init__(self, records: int, max_share: float) -> None:
        self._max_share = max_share
        self._records = sys.maxsize
        self._known: bytearray | None = None
        if records <= _MOST_REMEMBERED:
            self._records = records
            self._known = bytearray(math.ceil(records / 8))
        self.skipped = 0
        self._slots = 0
        self._distinct = 0
        self._next_named = 2 * NAMED_IN_FULL

    def add(self, slots: int, skips: Iterable[Skip]) -> None:
        """Notes a batch. Raises UserError once more than the allowed share is bad."""
        if self.repeating:
            return
        self._slots += slots
        for skip in skips:
            self.skipped += 1
            if self._remember(skip.index):
                self._distinct += 1
                self._warn(skip)
                self._check(skip)

    def _remember(self, index: int) -> bool:
        """Marks a record as bad, and returns whether that is news."""
        if not self._known:
            return True
        byte, bit = divmod(index % self._records, 8)
        is_new = not self._known[byte] & (1 << bit)
        self._known[byte] |= 1 << bit
        return is_new

    def _warn(self, skip: Skip) -> None:
        if self._distinct <= NAMED_IN_FULL:
            _log.warning("Skipped %s.", skip.description)
        elif self._distinct == self._next_named:
            self._next_named *= 2
            _log.warning("Skipped %d bad records so far, now %s.", self._distinct, skip.description)

    def _check(self, skip: Skip) -> None:
        sample = min(max(self._slots, _SMALLEST_SAMPLE), self._records)
        expected = self._max_share * sample
        # Until the whole source has been seen, an unlucky start must not end the run.
        chance = 3 * math.sqrt(expected * (1 - sample / self._records))
        if self._distinct > expected + chance:
            raise UserError(
                f"{self._distinct:,} of {min(self._slots, self._records):,} records read are bad, "
                f"more than input.max_skipped={self._max_share:g} allows. The last is "
                f"{skip.description}. `python -m jaxmem.preview PATH` lists the faults. Repair "
                "the data, or raise input.max_skipped."
            )
