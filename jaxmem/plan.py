"""Says whether a run fits, and where its memory goes, for hardware that need not be here.

python -m jaxmem.plan --config configs/siglip_b16.py --target h100:8,64 --per_device_batch 256
"""

import argparse
import contextlib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from jaxmem.config import levers
from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices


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
    add(
        "--examples",
        type=_examples,
        metavar="N",
        help="the examples of an epoch, for the hours of a run whose data is not here",
    )
    add("--measure", action="store_true", help="also run a few steps of each row on this machine")
    add("--json", type=cli.writable, metavar="FILE", help="write the rows as JSON")
    add("--report", type=cli.writable, metavar="FILE.html", help="write a page with plots")
    return parser


def _gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        size = float(text) * 2**30
        if 1 <= size < 2**60:
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB above 0, such as 10.5")


def _examples(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 1e15:
            return round(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of examples, such as 50000 or 4e8")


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
        common_price = prices[0] if prices else None
        return [(name, common_price) for name in names or ["local"]]
    pairs: list[tuple[str, float | None]] = []
    unpriced = None
    for value in hardware:
        if isinstance(value, str):
            pairs.append((value, None))
            unpriced = value
        elif unpriced is not None:
            pairs[-1] = unpriced, value
            unpriced = None
        else:
            raise UserError(
                f"--price {value:g} has no --target of its own. Put each price after its target, "
                "as in --target a100-80:8 --price 1.50 --target h100:8 --price 2.50."
            )
    return pairs


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse(argv)
    if args.only and args.measure:
        raise UserError("--measure runs whole steps, so leave out --only loss.")
    priced_targets = _priced_targets(args.hardware)
    devices.set_mem_fraction(args.mem_fraction)
    for_measuring = dict(os.environ)  # Those runs may take the GPUs that this process leaves free.
    devices.leave_gpus_free()

    devices.import_jax()
    from jaxmem.planner import command

    return command.run(args, priced_targets, for_measuring)


if __name__ == "__main__":
    cli.run(main)
