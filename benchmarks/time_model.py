"""Fits the time model to measured kernels, and prints its error on each card, left out of the fit.

python benchmarks/time_model.py FOLDER

FOLDER holds three Parquet tables of 16-bit kernels. Each has the columns `card`, a name as for
--target, and `seconds`, and besides:

    matmuls.parquet      m, n, k
    attention.parquet    batch, tokens, heads, head_width    (a forward pass without a mask)
    collectives.parquet  collective, devices, bytes          (as nccl-tests names and counts them)
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet
import scipy.optimize
import tabulate

from jaxmem.planner import cards
from jaxmem.planner.timing import kernel_time, rates
from jaxmem.planner.timing.constants import FITTED, Fitted
from jaxmem.planner.timing.kernels import Attention, Kernel, Matmul

Columns = dict[str, Any]  # Arrays, which the model takes in place of single numbers.
Table = dict[str, Columns]
"""The measurements of each card."""

MOST_ROWS = 2000  # Of one card in a fit, so that all cards weigh alike.
LEAST_BYTES = 2**20
KINDS = {
    "all_gather": "all-gather",
    "all_reduce": "all-reduce",
    "alltoall": "all-to-all",
    "reduce_scatter": "reduce-scatter",
}


def matmul_seconds(card: cards.Card, x: Columns, fitted: Fitted) -> np.ndarray:
    m, n, k = x["m"], x["n"], x["k"]
    shape = Matmul(1, m, n, k)
    kernel = Kernel(2 * (m * k + n * k + m * n), shape.flops, "float16", shape=shape)
    return np.asarray(kernel_time.seconds(card, kernel, fitted))


def attention_seconds(card: cards.Card, x: Columns, fitted: Fitted) -> np.ndarray:
    shape = Attention(x["batch"] * x["heads"], x["tokens"], x["tokens"], x["head_width"])
    moved = 4 * 2 * shape.heads * shape.queries * shape.width
    kernel = Kernel(moved, shape.flops, "float16", shape=shape)
    return np.asarray(kernel_time.seconds(card, kernel, fitted))


def collective_seconds(card: cards.Card, x: Columns, fitted: Fitted) -> np.ndarray:
    times = []
    for name, devices, size in zip(x["collective"], x["devices"], x["bytes"], strict=True):
        operand = size / devices if name == "all_gather" else size
        times.append(rates.collective_seconds(card, KINDS[name], operand, devices, 1, fitted))
    return np.array(times)


class Part(NamedTuple):
    """A field of `Fitted`, the measurements that bear on it, and the model of those."""

    field: str
    table: Table
    predict: Callable[[cards.Card, Columns, Fitted], np.ndarray]

    def ratios(self, name: str, fitted: Fitted) -> np.ndarray:
        """Returns predicted over measured, for each row of a card."""
        columns = self.table[name]
        return self.predict(cards.load(name), columns, fitted) / columns["seconds"]

    def refitted(self, fitted: Fitted, without: str) -> Fitted:
        """Minimises the errors of the logarithms. Those beyond 10% count in proportion."""
        table = {name: sample(x) for name, x in self.table.items() if name != without}
        if not table:
            return fitted
        seen = self._replace(table=table)
        start = fitted._asdict()[self.field]

        def changed(logarithms: np.ndarray) -> Fitted:
            values = [float(x) for x in np.exp(logarithms)]
            return fitted._replace(**{self.field: type(start)(*values)})

        def errors(logarithms: np.ndarray) -> np.ndarray:
            return np.log(np.concatenate([seen.ratios(x, changed(logarithms)) for x in table]))

        found = scipy.optimize.least_squares(errors, np.log(start), loss="soft_l1", f_scale=0.1)
        return changed(found.x)


def sample(columns: Columns) -> Columns:
    chosen = np.random.default_rng(0).permutation(len(columns["seconds"]))[:MOST_ROWS]
    return {key: values[chosen] for key, values in columns.items()}


def read(path: Path) -> Table:
    """Returns a file's measurements, without the collectives that are too small to matter."""
    lists = pyarrow.parquet.read_table(path).to_pydict()
    columns = {key: np.array(values) for key, values in lists.items()}
    large = columns.get("bytes", LEAST_BYTES) >= LEAST_BYTES
    return {
        name: {key: values[(columns["card"] == name) & large] for key, values in columns.items()}
        for name in sorted(set(lists["card"]))
    }


def parts(folder: Path) -> list[Part]:
    """Returns the parts in the order of fitting, since each builds on those before it."""
    collectives = read(folder / "collectives.parquet")
    nvlink = {name: x for name, x in collectives.items() if cards.load(name).has_nvlink}
    pcie = {name: x for name, x in collectives.items() if name not in nvlink}
    return [
        Part("kernels", read(folder / "matmuls.parquet"), matmul_seconds),
        Part("attention", read(folder / "attention.parquet"), attention_seconds),
        Part("nvlink", nvlink, collective_seconds),
        Part("pcie", pcie, collective_seconds),
    ]


def fit(all_parts: list[Part], without: str = "") -> Fitted:
    fitted = FITTED
    for part in all_parts:
        fitted = part.refitted(fitted, without)
    return fitted


def median_error(ratios: np.ndarray) -> str:
    return f"{np.median(np.abs(ratios - 1)):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    all_parts = parts(parser.parse_args().folder)
    for record in fit(all_parts):
        values = ", ".join(f"{key}={value:.3g}" for key, value in record._asdict().items())
        print(f"{type(record).__name__}({values})")

    names = {name for part in all_parts for name in part.table}
    unseen = {name: fit(all_parts, without=name) for name in names}
    cells = []
    for part in all_parts:
        in_use = {name: part.ratios(name, FITTED) for name in part.table}
        if len(part.table) == 1:  # No other card is left to fit on.
            cells += [[part.field, name, "", median_error(x)] for name, x in in_use.items()]
            continue
        left_out = {name: part.ratios(name, unseen[name]) for name in part.table}
        for by_card in left_out, in_use:
            by_card["all"] = np.concatenate(list(by_card.values()))
        for name, ratios in left_out.items():
            cells.append([part.field, name, median_error(ratios), median_error(in_use[name])])
    headings = "Part", "Card", "Median error, left out", "With the constants in use"
    print(f"\n{tabulate.tabulate(cells, headings, 'github', disable_numparse=True)}")


if __name__ == "__main__":
    main()
