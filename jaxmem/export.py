"""Writes a checkpoint of a run for other libraries to load.

python -m jaxmem.export --workdir runs/mine --format hf --out my-siglip
"""

from collections.abc import Sequence

from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("export", __doc__, config=False)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")
    parser.add_argument(
        "--format",
        required=True,
        choices=("hf", "npz", "open_clip", "peft"),
        help="a Hugging Face folder, big_vision's .npz, open_clip's folder, or LoRA's adapters",
    )
    parser.add_argument("--out", required=True, metavar="PATH", help="the folder or file to write")
    parser.add_argument(
        "--trainer", metavar="PATH", help="the run's trainer, if it is your own; it is run"
    )
    parser.add_argument(
        "--step", default="", metavar="N|best", help="the checkpoint, if not the newest"
    )
    parser.add_argument("--ema", action="store_true", help="write the weights' moving average")
    parser.add_argument(
        "--blend",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="write this share of the trained weights, and the rest from model_init",
    )
    args = parser.parse(argv)

    devices.import_jax()
    from jaxmem.weights.exporting import export

    devices.start(fake_devices=1)  # A run in progress keeps its accelerator.
    step = export(
        args.workdir, args.format, args.out, args.trainer, args.step, args.ema, args.blend
    )
    what = "the average at step" if args.ema else "step"
    if args.blend < 1:
        what = f"a blend, {args.blend:g} of the way from model_init to {what}"
    print(f"Wrote {what} {step:,} of {args.workdir} to {args.out}")
    return 0


if __name__ == "__main__":
    cli.run(main)
