"""Trains a model, or resumes the run in --workdir.

python -m jaxmem.train --config configs/siglip_digits.py --config.loss.collective=psum
python -m jaxmem.train --workdir runs/mine    # resumes it with its stored config
"""

from collections.abc import Sequence

from jaxmem.config import levers, load_config
from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("train", __doc__, stored=True, epilog=levers.manual())
    parser.add_argument(
        "--workdir", metavar="DIR", help="for logs and checkpoints (default: a new one in runs/)"
    )
    cli.add_devices(parser)
    cli.add_mem_fraction(parser)
    parser.add_argument(
        "--fit", action="store_true", help="choose the fastest settings of the levers that fit"
    )
    parser.add_argument(
        "--force", action="store_true", help="train even if the plan says that the step won't fit"
    )
    parser.add_argument(
        "--change_config", action="store_true", help="resume even if the config alters the run"
    )
    parser.add_argument(
        "--profile",
        type=cli.positive,
        default=0,
        metavar="N",
        help="trace N steps into the workdir",
    )
    args = parser.parse(argv)
    devices.set_mem_fraction(args.mem_fraction)

    devices.import_jax()
    import jax

    from jaxmem.loop import fitting, training
    from jaxmem.loop.memory import DoesNotFit
    from jaxmem.runtime import hosts
    from jaxmem.workdir import claim, resuming, runs, storage_faults
    from jaxmem.workdir.reopening import reopen

    storage_faults.silence_orbax()
    if args.config:
        config = load_config(args.config, args.overrides)
    else:
        config = reopen(runs.locate(args.workdir), args.overrides)
    hosts.join(args)
    local = devices.start(args.fake_devices, config.fake_devices)
    devices.cache_compiles(local)
    if not args.workdir and jax.process_count() > 1:
        raise UserError("Several processes need a --workdir that all of them see.")
    path = args.workdir or claim.fresh_name(args.config)
    if args.fit:
        config = resuming.with_stored_dtype(path, config)
        config = fitting.fastest(config, len(local), args.overrides)
    try:
        summary = training.train(
            config,
            local,
            path,
            force=args.force,
            change_config=args.change_config,
            profile=args.profile,
        )
    except DoesNotFit as error:
        raise UserError(f"{error}\n{fitting.advice(config, error.row)}") from error
    if hosts.leads():
        print(summary)
    return 128 + summary.signal if summary.signal else 0


if __name__ == "__main__":
    cli.run(main)
