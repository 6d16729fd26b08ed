"""Plots and tabulates the sigmoid loss's compiled memory and traffic, for each variant.

python benchmarks/loss_plot.py --svg docs/loss_memory.svg
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import tabulate

from jaxmem.config import load_config
from jaxmem.planner import Row
from jaxmem.planner.planning import Planner
from jaxmem.planner.report import plots
from jaxmem.planner.search import sweep
from jaxmem.runtime import cli, units

CONFIG = Path(__file__).parent.parent / "configs" / "siglip_b16.py"
VARY = ["loss.backward=fused,autodiff", "loss.collective=ppermute,psum,all_gather"]
EXAMPLES = 4096
TITLE = f"Sigmoid loss and its gradient, for {EXAMPLES:,} × 768 bfloat16 embeddings per device"


def name(row: Row) -> str:
    return f"{row.settings['loss.collective']}, {row.settings['loss.backward']}"


def mib(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:,.{0 if size >= 10 << 20 else 1}f}"


def temporaries(row: Row) -> str:
    text = "refused" if row.error else mib(row.loss_bytes)
    return f"{text} ({mib(row.loss_peak_bytes)})" if row.loss_peak_bytes else text


def markdown(rows: Sequence[Row]) -> str:
    """Returns a line for each variant: its memory at each count, and its price at the last."""
    lines: dict[str, list[Row]] = {}
    for row in rows:
        lines.setdefault(name(row), []).append(row)
    first = next(iter(lines.values()))
    prices: dict[str, Callable[[Row], str]] = {
        "FLOPs": lambda row: units.count(row.flops) if row.flops else "-",
        "collectives": lambda row: f"{row.collective_count:,}" if row.collective_count else "-",
        "MiB sent": lambda row: mib(row.collective_bytes),
    }
    headings = ["MiB, compiled", *(f"{row.target} ×{row.devices}" for row in first)]
    headings += [f"{price} at ×{first[-1].devices}" for price in prices]
    cells = [
        [text, *map(temporaries, line), *(price(line[-1]) for price in prices.values())]
        for text, line in lines.items()
    ]
    align = ["left"] + ["right"] * (len(headings) - 1)
    text = tabulate.tabulate(cells, headings, "pipe", disable_numparse=True, colalign=align)
    if any(row.loss_peak_bytes for row in rows):
        text += "\n\nIn brackets: the compiler's peak, with arguments and on-chip memory."
    return text


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="h100", help="as for jaxmem.plan, without counts")
    parser.add_argument("--counts", default="8,32,128", help="numbers of devices")
    parser.add_argument("--svg", type=Path, help="where to write the plot")
    args = parser.parse_args()
    config = load_config(str(CONFIG), {})
    targets = sweep.start_targets([f"{args.target}:{args.counts}"], config)
    planner, rows = Planner(), []
    cases = sweep.cases(config, targets, VARY, EXAMPLES)
    planner.expect([case.config for case in cases], only_loss=True)
    for case in cases:
        rows.append(planner.loss(case.config, case.target))
        rows[-1].settings = case.settings
    print(markdown(rows))
    svg = plots.scaling(rows, TITLE, name) if args.svg else None
    if svg:
        args.svg.write_text(svg, encoding="utf-8")
    return 0


if __name__ == "__main__":
    cli.run(main)
