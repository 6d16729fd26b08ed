"""Runs a config's evaluators on a checkpoint in --workdir, or else on its model_init.

python -m jaxmem.eval --workdir runs/mine --step best    # with the run's stored config
python -m jaxmem.eval --config configs/siglip_finetune.py --config.input.data.path=pairs.csv
"""

import json
from collections.abc import Sequence

from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("eval", __doc__, stored=True)
    parser.add_argument("--workdir", metavar="DIR", help="the folder of a training run")
    parser.add_argument("--step", metavar="N|best", help="the checkpoint, if not the newest")
    cli.add_devices(parser)
    cli.add_mem_fraction(parser)
    parser.add_argument(
        "--force", action="store_true", help="run even if the plan says that it won't fit"
    )
    args = parser.parse(argv)
    if args.step and not args.workdir:
        parser.error("--step needs the --workdir that has that checkpoint")
    devices.set_mem_fraction(args.mem_fraction)

    devices.import_jax()
    from jaxmem.config import load_config
    from jaxmem.loop.offline import evaluate
    from jaxmem.runtime import hosts
    from jaxmem.workdir import runs, storage_faults
    from jaxmem.workdir.checkpoint import chosen_step, saved_steps
    from jaxmem.workdir.reopening import reopen

    storage_faults.silence_orbax()
    step = chosen_step(runs.locate(args.workdir), args.step) if args.step else 0
    if args.config:
        config = load_config(args.config, args.overrides)
    else:
        workdir = runs.locate(args.workdir)
        config = reopen(workdir, args.overrides, step or max(saved_steps(workdir), default=0))
    hosts.join(args)
    local = devices.start(args.fake_devices, config.fake_devices)
    devices.cache_compiles(local)
    metrics = evaluate(config, local, args.workdir, step, args.overrides, args.force)
    if hosts.leads():
        print(json.dumps(metrics, indent=2))
    return 0


if __name__ == "__main__":
    cli.run(main)
