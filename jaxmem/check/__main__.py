"""Tests on this machine's devices that memory is flat and as planned, and that results are exact.

python -m jaxmem.check                      # run it first on a new card
python -m jaxmem.check --only attention

On several hosts, run the same command on each. The exit status is 1 if a check fails.
"""

import json
import logging
import signal
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence

from jaxmem.check import catalog, table
from jaxmem.check.outcome import Outcome
from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices

_FORMAT = 1
_log = logging.getLogger("jaxmem")


def _parser() -> cli.Parser:
    names = textwrap.fill(f"checks: {', '.join(catalog.CHECKS)}", subsequent_indent="  ")
    parser = cli.Parser("check", __doc__, config=False, epilog=names)
    add = parser.add_argument
    add("--only", action="append", default=[], metavar="NAME", help="one check; may be repeated")
    add("--json", type=cli.writable, metavar="FILE", help="also write the results as JSON")
    add(
        "--workdir",
        metavar="DIR",
        help="where to try saving; all hosts must see it (default: a temporary folder)",
    )
    add(
        "--time_limit",
        type=cli.positive,
        default=300,
        metavar="SECONDS",
        help="after which one check is stopped, and fails (default: 300)",
    )
    cli.add_devices(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse(argv)
    names = catalog.select(args.only)
    began = time.monotonic()

    devices.import_jax()
    from jaxmem.check.runner import Runner
    from jaxmem.check.team import Team

    team = Team(args)
    if any(theirs != names for theirs in team.exchange(names)):
        raise UserError("The hosts were given different checks. Give each the same --only.")
    runner = Runner(team, args.fake_devices, args.workdir, args.time_limit)
    hardware = runner.hardware()
    _log.info("Checking %s.", table.devices_of(hardware.details))
    for note in hardware.notes:
        _log.info(note)
    outcomes = runner.run(names, hardware.details)

    if team.leads:
        notes = list(hardware.notes)
        if not args.fake_devices:
            notes += _calibrate(hardware.details["kind"], outcomes)
        print(table.render(hardware.details, outcomes, notes, time.monotonic() - began))
        if args.json:
            checks = [_entry(name, outcome) for name, outcome in outcomes.items()]
            record = dict(format=_FORMAT, hardware=hardware.details, checks=checks, notes=notes)
            cli.write(args.json, json.dumps(record, indent=2) + "\n")
    return 1 if any(outcome.status == "failed" for outcome in outcomes.values()) else 0


def _entry(name: str, outcome: Outcome) -> dict[str, object]:
    remedy = catalog.CHECKS[name].remedy if outcome.status == "failed" else ""
    return {"name": name} | outcome.as_json() | {"remedy": remedy}


def _calibrate(kind: str, outcomes: Mapping[str, Outcome]) -> list[str]:
    """Stores the times of the checks that did not fail, for later plans. Returns notes on it."""
    from jaxmem.planner.timing import calibration

    steps = {
        name: (outcome.details["predicted_step_seconds"], outcome.details["measured_step_seconds"])
        for name, outcome in outcomes.items()
        if outcome.status != "failed" and outcome.details.get("predicted_step_seconds")
    }
    if not steps:
        return []
    all_were_timed = all(name in outcomes for name, x in catalog.CHECKS.items() if x.is_timed)
    if calibration.load(kind).ratios and not all_were_timed:
        return ["The stored times of an earlier check stay, as --only left out some trainers."]
    try:
        path = calibration.store(kind, steps)
    except UserError as error:
        return [str(error)]
    return [f"Plans for this kind of device will use the measured times, which are in {path}."]


if __name__ == "__main__":
    # As an exception, it also ends the running check and removes its files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli.run(main)
