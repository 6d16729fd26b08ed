"""Trains a model, or resumes the run in --workdir.

python -m jaxmem.train --config configs/siglip_digits.py --config.loss.collective=psum
"""

from collections.abc import Sequence

from jaxmem import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("train", __doc__)
    parser.add_argument(
        "--workdir", metavar="DIR", help="for logs and checkpoints (default: a new one in runs/)"
    )
    parser.add_argument(
        "--fake_devices", type=cli.positive, metavar="N", help="run on N CPU devices"
    )
    args = parser.parse(argv)

    devices.import_jax()
    from jaxmem.config import load_config
    from jaxmem.engine import loop, workdir

    config = load_config(args.config, args.overrides)
    local = devices.start(args.fake_devices, config.fake_devices)
    print(loop.train(config, local, args.workdir or workdir.fresh_name(args.config)))
    return 0


if __name__ == "__main__":
    cli.run(main)
