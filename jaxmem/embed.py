"""Writes the embeddings of a data set's images and captions to a .npz file.

python -m jaxmem.embed --model google/siglip-base-patch16-224 pairs.csv --out pairs.npz
"""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("embed", __doc__, config=False)
    parser.add_argument(
        "--model",
        required=True,
        metavar="SOURCE",
        help="a workdir, a Hugging Face id or folder, a big_vision .npz, or a .pt or .safetensors",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE.npz",
        help="gets image, text and key, with a row for each example in source order",
    )
    parser.add_argument(
        "--trainer", metavar="PATH", help="the model's trainer, if it is your own; its code is run"
    )
    parser.add_argument(
        "--batch_size", type=cli.positive, default=32, metavar="N", help="default: 32"
    )
    cli.add_source(parser)
    args = parser.parse(argv)
    out = Path(os.path.realpath(os.path.expanduser(args.out)))
    if "://" in args.out or not args.out.endswith(".npz") or os.path.isdir(out):
        raise UserError(f"--out {args.out} must name a local file that ends in .npz.")
    if str(out) == os.path.realpath(os.path.expanduser(args.model)):
        raise UserError(f"--out {args.out} would replace the model's weights. Give another file.")

    devices.import_jax()
    from jaxmem.data.opening import open_source
    from jaxmem.data.pixels import images
    from jaxmem.weights import embedding, inference

    images.silence_pillow()
    source = open_source({key: vars(args)[key] for key in cli.SOURCE_KEYS})
    devices.start()
    model = inference.load(args.model, args.trainer)
    rows = embedding.write(model, source, out, args.batch_size)
    print(f"Wrote {rows:,} rows to {args.out}, and skipped {len(source) - rows:,} bad records")
    return 0


if __name__ == "__main__":
    cli.run(main)
