"""What the commands share. It imports nothing heavy, so that `--help` answers at once."""

import argparse
import logging
import os
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from jaxmem.errors import RunFailed, UserError, unknown

_NAMED_SOURCE_KEYS = ("image_key", "caption_key", "negative_key", "encoding", "split")
SOURCE_KEYS = ("path", *_NAMED_SOURCE_KEYS, "caption_lines")
_PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    """A parser whose errors are short, and which can take `--config.KEY=VALUE`.

    With `stored`, the config that the command's `--workdir` stores may stand in for `--config`.
    An `action` takes the place of argparse's default one, which stores a flag's last value.
    """

    def __init__(
        self,
        command: str,
        description: str | None,
        *,
        config: bool = True,
        stored: bool = False,
        epilog: str = "",
        action: type[argparse.Action] | None = None,
    ) -> None:
        super().__init__(
            prog=f"python -m jaxmem.{command}",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if action:
            self.register("action", None, action)
        self._takes_config = config
        self._takes_stored = stored
        if config:
            self.add_argument(
                "--config",
                required=not stored,
                metavar="FILE[:arg=value,...]",
                help="a config file; override any of its keys with --config.KEY=VALUE",
            )
        if stored:
            self.add_argument(
                "--trainer", metavar="PATH", help="the run's trainer, if it is your own; it is run"
            )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Returns the flags, with the config's `overrides` as a dict of text."""
        words = list(sys.argv[1:] if argv is None else argv)
        overrides: dict[str, str] = {}
        if self._takes_config:
            overrides, words = _split_overrides(words)
        args, extra = self.parse_known_args(words)
        if extra:
            flags = [flag for action in self._actions for flag in action.option_strings]
            hint = [f"{_PREFIX}KEY=VALUE"] if self._takes_config else []
            flag, _, _ = extra[0].partition("=")
            raise unknown("flag", flag, flags + hint)
        if self._takes_stored and not (args.config or args.workdir):
            self.error("Give a --config, or the --workdir of a run to use its stored config")
        if self._takes_stored and args.trainer:
            overrides["trainer"] = args.trainer
        args.overrides = overrides
        return args


def _split_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the values of `--config.KEY=VALUE` and `--config.KEY VALUE`, and the other words."""
    overrides = {}
    rest = []
    words = iter(argv)
    for word in words:
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals:
            value = next(words, "--")
            if value.startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        overrides[key] = value
    return overrides, rest


def positive(text: str) -> int:
    """The type of a flag that takes a count."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def writable(text: str) -> Path:
    """The type of a flag that takes a file to write."""
    path = Path(text).expanduser()
    try:  # Only an attempt tells: to root, every folder seems writable.
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif not path.is_fifo():  # Its reader would take the attempt for the whole output.
            path.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(
            f"cannot write {text} ({error.strerror}); give a file in an existing folder"
        ) from None
    return path


def write(path: Path, text: str) -> None:
    """Writes the file that a flag has named. Its disk may have filled since it was checked."""
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give another file.") from error


def add_devices(parser: Parser) -> None:
    """Adds the flags that `train`, `eval` and `check` share."""
    parser.add_argument("--fake_devices", type=positive, metavar="N", help="run on N CPU devices")
    group = parser.add_argument_group(
        "many hosts (found unaided under Slurm, Open MPI and on TPUs)"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num_processes", type=positive, metavar="N", help="1 for no others")
    group.add_argument("--process_id", type=int, metavar="I", help="from 0 to N - 1")
    group.add_argument(
        "--host_timeout",
        type=positive,
        default=60,
        metavar="SECONDS",
        help="of silence from a host, before all others exit (default: 60)",
    )


def add_source(parser: Parser) -> None:
    """Adds the `SOURCE_KEYS`, which `preview` and `embed` share."""
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a folder, WebDataset shards, a CSV, TSV, JSON Lines or Parquet table, COCO or "
        "Karpathy JSON, or the id of a Hugging Face data set",
    )
    for key in _NAMED_SOURCE_KEYS:
        parser.add_argument(f"--{key}", metavar="NAME", help=f"as input.data.{key}")
    parser.add_argument(
        "--caption_lines", action="store_true", help="each line of a caption file is a caption"
    )


def add_mem_fraction(parser: Parser) -> None:
    """Adds the flag that `train`, `eval` and `plan` share."""

    def fraction(text: str) -> float:
        if not 0 < float(text) <= 1:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
        return float(text)

    parser.add_argument(
        "--mem_fraction",
        type=fraction,
        metavar="F",
        help="JAX's share of each GPU (default: the environment's, else JAX's own)",
    )


def command_line(
    command: str, config: str, overrides: Mapping[str, object], fraction: float | None, *more: str
) -> str:
    """Returns a command to paste into a shell."""
    words = [f"{_PREFIX}{key}={value}" for key, value in overrides.items()]
    if fraction:
        words.append(f"--mem_fraction={fraction}")
    return shlex.join(["python", "-m", f"jaxmem.{command}", "--config", config, *words, *more])


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def run(main: Callable[[], int]) -> NoReturn:
    """Runs a command with progress on stderr, and exits with status 2 on a user's mistake."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("jaxmem")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        sys.exit(main())
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        status = 130
    except Exception:
        traceback.print_exc()
        status = 1
    if "jax.distributed" in sys.modules and sys.modules["jax.distributed"].is_initialized():
        # An ordinary exit would wait for the other hosts, while they wait for this one's next step.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
