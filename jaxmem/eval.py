"""Runs a config's evaluators on the newest checkpoint in --workdir, or else on its model_init.

python -m jaxmem.eval --config configs/siglip_digits.py --workdir runs/mine
"""

import json
from collections.abc import Sequence

from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("eval", __doc__)
    parser.add_argument("--workdir", metavar="DIR", help="the folder of a training run")
    cli.add_devices(parser)
    args = parser.parse(argv)

    devices.import_jax()
    from jaxmem.config import load_config
    from jaxmem.loop.offline import evaluate
    from jaxmem.runtime import hosts
    from jaxmem.workdir import storage_faults

    storage_faults.silence_orbax()
    config = load_config(args.config, args.overrides)
    hosts.join(args)
    devices.cache_compiles(local := devices.start(args.fake_devices, config.fake_devices))
    metrics = evaluate(config, local, args.workdir)
    if hosts.leads():
        print(json.dumps(metrics, indent=2))
    return 0


if __name__ == "__main__":
    cli.run(main)
