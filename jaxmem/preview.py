"""Shows data as training will read it: counts, what is skipped and why, and a contact sheet.

python -m jaxmem.preview pairs.csv --sheet sheet.png
"""

import contextlib
import os
import sys
from collections.abc import Sequence

from jaxmem.errors import UserError
from jaxmem.runtime import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("preview", __doc__, config=False)
    parser.add_argument(
        "--list",
        action="store_true",
        help="print caption, negatives, width, height and mean_rgb of each example as JSON lines; "
        "the counts then go to stderr",
    )
    parser.add_argument("--sheet", metavar="FILE.png", help="draw examples with their captions")
    cli.add_source(parser)
    args = parser.parse(argv)
    if args.sheet:
        _check_sheet_path(args.sheet)

    from jaxmem.data.negatives import HardNegatives
    from jaxmem.data.opening import open_source
    from jaxmem.data.pixels import images
    from jaxmem.data.preview import contact_sheet, survey

    images.silence_pillow()
    data = {key: vars(args)[key] for key in cli.SOURCE_KEYS}
    source = open_source(data)
    negatives = HardNegatives(data)
    if args.negative_key:
        negatives.check(source)
    listing = sys.stdout if args.list else None
    findings = survey.survey(source, listing, sample=bool(args.sheet), negatives=negatives)
    print(findings, file=sys.stderr if args.list else sys.stdout)
    if not findings.usable:
        raise UserError(f"No example in {args.path} can be used. Repair the faults listed above.")
    if args.sheet:
        try:
            contact_sheet.draw(findings.samples).save(args.sheet, "PNG")
        except OSError as error:
            raise UserError(f"Cannot write the sheet to {args.sheet}: {error}") from None
        print(f"Wrote {args.sheet}", file=sys.stderr)
    return 0


def _check_sheet_path(path: str) -> None:
    if not path.lower().endswith(".png"):
        raise UserError(f"--sheet names the PNG file to write, so {path!r} must end in .png.")
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise UserError(f"--sheet: the folder {folder} does not exist. Make it first.")


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        cli.run(main)
    os._exit(0)  # The reader, such as `head`, has had enough: flushing would only fail again.
