"""What `python -m jaxmem.plan` does once its flags are read and JAX is imported."""

import argparse
import dataclasses
import json
import math
import textwrap
from collections.abc import Sequence

from ml_collections import ConfigDict

from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.planner import measure
from jaxmem.planner.planning import Planner
from jaxmem.planner.report import comparison, page, table
from jaxmem.planner.row import FORMAT, PARTS, Row
from jaxmem.planner.search import fit, max_batch, sweep
from jaxmem.planner.targets import Target, parse
from jaxmem.planner.whole_run import WholeRun
from jaxmem.runtime import cli, devices
from jaxmem.step.settings import with_data

_MOST_FRACTION = 0.9
"""CUDA and NCCL need the rest of a card."""


def run(
    args: argparse.Namespace,
    priced_targets: Sequence[tuple[str, float | None]],
    for_measuring: dict[str, str],
) -> int:
    """Plans every case and shows the rows. Returns 1 if a search found nothing that fits, else 0.

    Args:
        args: The flags.
        priced_targets: The text of each `--target`, with its `--price`.
        for_measuring: The environment of the runs that `--measure` starts.
    """
    config = with_data(load_config(args.config, args.overrides))
    targets = _start_targets(priced_targets, config, args.budget)
    search = _search_name(args)
    cases = sweep.cases(config, targets, args.vary, args.per_device_batch, search)
    planner = Planner()
    whole_run = WholeRun(args.examples)
    if not search:
        planner.expect([case.config for case in cases if not case.error], only_loss=bool(args.only))

    rows: list[Row] = []
    advised: set[str] = set()  # It takes a trace, so each card gets that advice once.
    status = 0
    for case in cases:
        found = _plan_case(planner, case, args)
        for row in found:
            row.settings = case.settings | row.settings
            whole_run.add_to(row, case.config, case.target.price)
            if args.measure and row.peak_bytes and (row.answer or not search):
                measure.measure(row, args.config, args.overrides, for_measuring)
        if not args.only and case.target.name not in advised:
            for row in found:
                if row.step_seconds and (row.answer or not search):
                    planner.add_dtype_advice(row, _config_of(row, case), case.target)
                    advised.add(case.target.name)
        if search and not any(row.answer for row in found):
            status = 1
        rows += found

    print(table.render(rows))
    commands = [_how_to_train(args, row, config.input.batch_size) for row in rows if row.answer]
    for command in commands:
        print(command)
    conclusions = comparison.conclusions(rows, cases[0].settings, search)
    for paragraph in conclusions:
        print("\n" + textwrap.fill(paragraph, 100, break_on_hyphens=False))
    if args.json:
        cli.write(args.json, _as_json(rows))
    if args.report:
        cli.write(args.report, page.render(rows, args.config, conclusions, commands))
    return status


def _start_targets(
    priced_targets: Sequence[tuple[str, float | None]], config: ConfigDict, budget: int | None
) -> list[Target]:
    """Returns a target for each device count of each flag, with its price and the budget."""
    targets = sweep.start_targets([text for text, _ in priced_targets], config)
    prices = [price for text, price in priced_targets for _ in parse(text)]
    return [
        dataclasses.replace(target, budget=budget, price=price)
        for target, price in zip(targets, prices, strict=True)
    ]


def _search_name(args: argparse.Namespace) -> str | None:
    if args.max_batch:
        return "max_batch"
    return "fit" if args.fit else None


def _plan_case(planner: Planner, case: sweep.Case, args: argparse.Namespace) -> list[Row]:
    """Returns one row, or for a search, a row for each compile."""
    config, target = case.config, case.target
    if case.error:
        return [Row(target.name, target.count, config.input.batch_size, error=case.error)]
    if args.fit:
        held = [*case.settings, *fit.chosen_by_user(args.overrides)]
        return fit.plan(planner, config, target, held)
    if args.max_batch:
        return max_batch.search(planner, config, target)
    row = planner.loss(config, target) if args.only else planner.everything(config, target)
    if row.fits is False:
        row.notes.append(fit.advice(planner, config, target, row))
    return [row]


def _config_of(row: Row, case: sweep.Case) -> ConfigDict:
    """Returns the config that a row was compiled from, with what a search chose."""
    chosen = {key: value for key, value in row.settings.items() if key not in case.settings}
    return override(case.config, chosen | {"input.batch_size": row.batch_size})


def _how_to_train(args: argparse.Namespace, answer: Row, configured_batch: int) -> str:
    """Returns the command that trains with a search's answer, under a heading."""
    card = Target(answer.target, answer.devices).card
    overrides = args.overrides | answer.settings
    if answer.batch_size != configured_batch:
        overrides["input.batch_size"] = answer.batch_size
    fraction = devices.mem_fraction(args.mem_fraction) if card.platform == "gpu" else None
    warning = ""
    if fraction and args.budget and card.memory_bytes:
        budgeted = math.ceil(100 * args.budget / card.memory_bytes) / 100
        fraction = args.mem_fraction or min(budgeted, _MOST_FRACTION)
        if fraction < budgeted:
            warning = "\nThat gives JAX less than --budget, so it may not fit."
    more = [f"--fake_devices={answer.devices}"] if card.platform == "cpu" else []
    command = cli.command_line("train", args.config, overrides, fraction, *more)
    return f"\nTo train on a host with {answer.devices} x {answer.target}:\n  {command}{warning}"


def _as_json(rows: Sequence[Row]) -> str:
    margins = {row.target: row.margin for row in rows}
    document = {
        "format": FORMAT,
        "margin": max(margins.values()),
        "margins": margins,
        "part_kinds": PARTS,
        "rows": [dataclasses.asdict(row) for row in rows],
    }
    return json.dumps(document, indent=2) + "\n"
