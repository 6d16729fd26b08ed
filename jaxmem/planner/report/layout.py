"""Tables and remarks as text that stays within a terminal's width."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import tabulate

WIDTH = 120
_FLAGS = re.compile(r"'?--config\.\S+(?: '?--config\.\S+)*")
_GLUE = "\0"


class Table(NamedTuple):
    """Texts to show. `cells` has a list for each line."""

    headings: list[str]
    cells: list[list[str]]

    def columns(self, places: Sequence[int]) -> "Table":
        """Returns the table of these columns alone."""
        cells = [[line[place] for place in places] for line in self.cells]
        return Table([self.headings[place] for place in places], cells)

    @property
    def text(self) -> str:
        """The table in one piece, however wide."""
        return tabulate.tabulate(self.cells, self.headings, disable_numparse=True, stralign="right")

    @property
    def width(self) -> int:
        return max(map(len, self.text.splitlines()), default=0)


def folded(table: Table, leading: int) -> str:
    """Returns the table in as many pieces as the width needs. Each has the `leading` columns."""
    if table.width > WIDTH:
        table = table._replace(headings=[_in_two_lines(text) for text in table.headings])
    repeated = list(range(leading))
    pieces = [list(repeated)]
    for place in range(leading, len(table.headings)):
        if table.columns([*pieces[-1], place]).width > WIDTH:
            pieces.append(list(repeated))
        pieces[-1].append(place)
    return "\n\n".join(table.columns(piece).text for piece in pieces)


def _in_two_lines(heading: str) -> str:
    """Breaks a heading after its first word, or after the first part of a key."""
    return re.sub(r" |(?<=\.)", "\n", heading, count=1)


def wrapped(text: str, indent: str = "  ") -> str:
    """Breaks a paragraph into lines. A run of flags stays on one, so that it can be copied."""
    glued = _FLAGS.sub(lambda flags: flags[0].replace(" ", _GLUE), text)
    lines = textwrap.fill(
        glued, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
    return lines.replace(_GLUE, " ")
