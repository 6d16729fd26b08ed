"""The process of one check. It writes the `Outcome` to a file, as libraries may print anything."""

import argparse
import dataclasses
import faulthandler
import json
import pkgutil
import signal
from pathlib import Path

from jaxmem.check import catalog
from jaxmem.check.outcome import Bench, Outcome
from jaxmem.runtime import cli, devices

_ORPHANS_SECONDS = 30
"""This long after its time limit, a process whose command is gone ends itself."""


def main() -> int:
    parser = cli.Parser("check.child", __doc__, config=False)
    parser.add_argument("name")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--result", type=Path)
    parser.add_argument("--time_limit", type=int)
    cli.add_devices(parser)
    args = parser.parse(None)

    devices.import_jax()
    faulthandler.enable()  # The log then shows where a crash or a hang was.
    faulthandler.dump_traceback_later(0.98 * args.time_limit)
    signal.alarm(args.time_limit + _ORPHANS_SECONDS)
    outcome = _outcome(args)
    args.result.write_text(json.dumps(dataclasses.asdict(outcome)))
    return 0


def _outcome(args: argparse.Namespace) -> Outcome:
    from jaxmem.check import hardware
    from jaxmem.runtime import hosts

    hosts.join(args)
    if args.name == catalog.HARDWARE:
        return hardware.describe(args.fake_devices)
    check = catalog.CHECKS[args.name]
    if not check.is_timed:
        devices.leave_gpus_free()  # Other checks may be running.
    found = devices.start(args.fake_devices, 0 if check.is_timed else hardware.CPU_DEVICES)
    function = pkgutil.resolve_name(f"jaxmem.check.{check.function}")
    return function(Bench(found, args.folder), *check.arguments)


if __name__ == "__main__":
    cli.run(main)
