"""Says whether a run fits, and where its memory goes, for hardware that need not be here.

python -m jaxmem.plan --config configs/siglip_b16.py --target h100:8,64 --per_device_batch 256
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmem.config import levers, load_config
from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices

if TYPE_CHECKING:
    from jaxmem.planner import Row
    from jaxmem.planner.cards import Card

_MOST_FRACTION = 0.9
"""CUDA and NCCL need the rest of a card."""


class _Once(argparse.Action):
    """Stores a flag's value. A second one would silently replace it, in the rows of all targets."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        if vars(namespace)[self.dest] not in (None, value):
            parser.error(f"{flag} has two values, but one serves the whole plan. Plan each apart")
        setattr(namespace, self.dest, value)


def _parser() -> cli.Parser:
    parser = cli.Parser("plan", __doc__, epilog=levers.manual(), action=_Once)
    add = parser.add_argument
    # Importing the planner would import JAX.
    cards = tomllib.loads((Path(__file__).parent / "planner" / "cards.toml").read_text())
    add(
        "--target",
        action="append",
        dest="hardware",
        default=[],
        metavar="NAME:COUNT[,COUNT]",
        help=f"local (default), cpu, {', '.join(cards)}, or a FILE.toml that describes a card, "
        "with numbers of JAX devices; may be repeated",
    )
    add(
        "--per_device_batch", type=cli.positive, metavar="N", help="use a global batch of N x COUNT"
    )
    add(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a row for each value of a config key; several give their product",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--only", choices=["loss"], help="compile only a loss over all pairs, and its gradient")
    mode("--max_batch", action="store_true", help="find the largest batch that fits")
    mode("--fit", action="store_true", help="find the fastest settings of the levers that fit")
    cli.add_mem_fraction(parser)
    add("--budget", type=_gibibytes, metavar="GIB", help="replace each device's capacity")
    add(
        "--price",
        action="append",
        dest="hardware",  # One list keeps the order of both flags.
        type=_price,
        metavar="PER_DEVICE_HOUR",
        help="also predict what the run costs on the --target before it; one alone serves all",
    )
    add("--measure", action="store_true", help="also run a few steps of each row on this machine")
    add("--json", type=_writable, metavar="FILE", help="write the rows as JSON")
    add("--report", type=_writable, metavar="FILE.html", help="write a page with plots")
    return parser


def _gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= (size := float(text) * 2**30) < 2**60:
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB above 0, such as 10.5")


def _price(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e100:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not the price of one device for an hour; give a plain number, such as 2.50"
    )


def _priced_targets(hardware: Sequence[str | float]) -> list[tuple[str, float | None]]:
    """Pairs each `--target` with its `--price`, given the values of both flags in their order."""
    names = [value for value in hardware if isinstance(value, str)]
    prices = [value for value in hardware if isinstance(value, float)]
    if len(prices) <= 1:
        return [(name, prices[0] if prices else None) for name in names or ["local"]]
    pairs: list[tuple[str, float | None]] = []
    for value in hardware:
        if isinstance(value, str):
            pairs.append((value, None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = pairs[-1][0], value
        else:
            raise UserError(
                f"--price {value:g} has no --target of its own. Put each price after its target, "
                "as in --target a100-80:8 --price 1.50 --target h100:8 --price 2.50."
            )
    return pairs


def _writable(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}; give a file in an existing folder")
    return path


def _how_to_train(args: argparse.Namespace, row: "Row", configured_batch: int, card: "Card") -> str:
    overrides = args.overrides | row.settings
    if row.batch_size != configured_batch:
        overrides["input.batch_size"] = row.batch_size
    fraction = devices.mem_fraction(args.mem_fraction) if card.platform == "gpu" else None
    warning = ""
    if fraction and args.budget and card.memory_bytes:
        share = math.ceil(100 * args.budget / card.memory_bytes) / 100
        fraction = args.mem_fraction or min(share, _MOST_FRACTION)
        warning = "\nThat gives JAX less than --budget, so it may not fit." * (fraction < share)
    more = [f"--fake_devices={row.devices}"] if card.platform == "cpu" else []
    command = cli.command_line("train", args.config, overrides, fraction, *more)
    return f"\nTo train on a host with {row.devices} x {row.target}:\n  {command}{warning}"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse(argv)
    if args.only and args.measure:
        raise UserError("--measure runs whole steps, so leave out --only loss.")
    priced = _priced_targets(args.hardware)
    devices.set_mem_fraction(args.mem_fraction)
    for_measuring = dict(os.environ)
    devices.leave_gpus_free()

    devices.import_jax()
    from jaxmem.planner import measure
    from jaxmem.planner.planning import Planner
    from jaxmem.planner.report import comparison, table
    from jaxmem.planner.report import page as report
    from jaxmem.planner.row import FORMAT, PARTS, Row
    from jaxmem.planner.search import fit, max_batch, sweep
    from jaxmem.planner.targets import Target, parse
    from jaxmem.step.settings import with_data

    config = with_data(load_config(args.config, args.overrides))
    targets = sweep.start_targets([text for text, _ in priced], config)
    prices = [price for text, price in priced for _ in parse(text)]
    targets = [
        dataclasses.replace(target, budget=args.budget, price=price)
        for target, price in zip(targets, prices, strict=True)
    ]
    search = "max_batch" if args.max_batch else "fit" if args.fit else None
    cases = sweep.cases(config, targets, args.vary, args.per_device_batch, search)
    planner, rows, unanswered = Planner(), [], 0
    if not search:
        planner.expect([case.config for case in cases if not case.error], only_loss=bool(args.only))
    for case in cases:
        if case.error:
            batch = case.config.input.batch_size
            found = [Row(case.target.name, case.target.count, batch, error=case.error)]
        elif args.fit:
            held = [*case.settings, *fit.chosen_by_user(args.overrides)]
            found = fit.plan(planner, case.config, case.target, held)
        elif args.max_batch:
            found = max_batch.search(planner, case.config, case.target)
        else:
            found = [(planner.loss if args.only else planner.everything)(case.config, case.target)]
            if found[0].fits is False:
                found[0].notes.append(fit.advice(planner, case.config, case.target, found[0]))
        for row in found:
            row.settings = case.settings | row.settings
            if case.target.price is not None and row.run_hours is not None:
                row.run_cost = case.target.price * row.devices * row.run_hours
            if args.measure and row.peak_bytes and (row.answer or not search):
                measure.measure(row, args.config, args.overrides, for_measuring)
        unanswered += bool(search) and not any(row.answer for row in found)
        rows += found

    print(table.render(rows))
    for row in rows:
        if row.answer:
            card = Target(row.target, row.devices).card
            print(_how_to_train(args, row, config.input.batch_size, card))
    conclusions = comparison.conclusions(rows, cases[0].settings, search)
    for sentence in conclusions:
        print("\n" + textwrap.fill(sentence, 100, break_on_hyphens=False))
    if args.json:
        margins = {row.target: row.margin for row in rows}
        document = {"format": FORMAT, "margin": max(margins.values()), "margins": margins}
        document["part_kinds"] = PARTS
        document["rows"] = [dataclasses.asdict(row) for row in rows]
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    if args.report:
        args.report.write_text(report.render(rows, args.config, conclusions), encoding="utf-8")
    return 1 if unanswered else 0


if __name__ == "__main__":
    cli.run(main)
