"""Sets training runs side by side: the keys that differ, their metrics, memory and speed.

python -m jaxmem.compare runs/ppermute runs/psum --report comparison.html
"""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxmem.comparison import REPORT_TITLE
from jaxmem.errors import UserError
from jaxmem.runtime import cli, devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("compare", __doc__, config=False)
    parser.add_argument(
        "workdirs",
        nargs="+",
        metavar="WORKDIR",
        help="the folder of a run, finished or not; the others are held against the first",
    )
    parser.add_argument("--report", metavar="FILE.html", help="also write a page with the curves")
    args = parser.parse_intermixed_args(argv)
    report = None if args.report is None else _report_path(args.report)

    devices.import_jax()  # The readers of a workdir import it, but start no backend.
    from jaxmem.comparison import history, tables, verdict

    runs = history.read_all(args.workdirs)
    sections = tables.sections(runs)
    sentences = verdict.sentences(runs)
    print(tables.as_text(runs, sections, sentences))
    if report:
        from jaxmem.comparison import page  # Matplotlib is slow to import.

        cli.write(report, page.render(runs, sections, sentences))
    return 0


def _report_path(text: str) -> Path:
    """Returns where to write the page. The only file that it may replace is an earlier one."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report needs the page's name, such as comparison.html, not {text!r}.")
    if not os.path.exists(path):
        if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
            raise UserError(f"Cannot write {text}. Give --report a file in an existing folder.")
        return path
    try:
        with path.open("rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise UserError(f"Cannot replace {text}: {error.strerror}. Give another name.") from error
    if head and f"<title>{REPORT_TITLE}</title>".encode() not in head:
        raise UserError(f"{text} is not a comparison of runs, so it is kept. Give another name.")
    return path


if __name__ == "__main__":
    cli.run(main)
