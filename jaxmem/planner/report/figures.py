"""The looks that all plots share, and their way into a page."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

INK = "#1f2933"
_FAINT = "#e4e7eb"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#52606d")
MARKERS = ("o", "s", "D", "^", "v", "P", "X", "h")
_DASHES = ((), (5, 3), (1.5, 2.5))
_WIDTH = 10.0
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxmem",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def line_style(index: int, count: int) -> dict[str, Any]:
    """Returns a line's looks. Later ones are thinner, so that none hides an earlier one."""
    depth = 1 - index / max(count - 1, 1)
    dashes = _DASHES[index % len(_DASHES)]
    return dict(
        color=COLOURS[index % len(COLOURS)],
        marker=MARKERS[index % len(MARKERS)],
        markersize=5 + min(7, 3 * (count - 1)) * depth,
        markerfacecolor="none",
        markeredgewidth=1.3,
        linewidth=1.3 + 0.7 * depth,
        linestyle=(0, dashes) if dashes else "-",
    )


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Gives the figures that are made within it the project's fonts and colours."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        yield


def with_legend(height: float, keys: dict[str, Any]) -> Figure:
    """Returns a figure with a legend below `height` inches for its panels."""
    labels = [textwrap.fill(text, 115, max_lines=3) for text in keys]
    columns = max(1, min(4, 115 // (max(map(len, labels)) + 9)))
    down = math.ceil(len(labels) / columns)
    lines = down + sum(label.count("\n") for label in labels)
    layout = ConstrainedLayoutEngine(h_pad=0.09, w_pad=0.12)
    figure = Figure((_WIDTH, height + 0.15 + 0.25 * lines), layout=layout)
    figure.legend(
        list(keys.values()),
        labels,
        loc="outside lower center",
        ncols=math.ceil(len(labels) / down),
        handlelength=3,
        labelspacing=0.8,
    )
    return figure


def svg(figure: Figure) -> str:
    """Returns the figure as an element of a page, with no date or other metadata."""
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    text = buffer.getvalue()
    return "".join(line.strip() + "\n" for line in text[text.index("<svg") :].splitlines())
