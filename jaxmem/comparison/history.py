"""Reads what a comparison needs from each workdir."""

import dataclasses
import json
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from etils import epath

from jaxmem import trees
from jaxmem.config.defaults import ENGINE_KEYS, default_values, schema
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.workdir import runs
from jaxmem.workdir.best import Best
from jaxmem.workdir.exact_values import as_json
from jaxmem.workdir.starts import Setup, read_starts
from jaxmem.workdir.storage_faults import brief, names_in, reported

LOSS = "training_loss"
_BOOKKEEPING = (
    r"step|img/sec/core(_predicted)?|eval/seconds|input/(share|seconds)_waited"
    r"|memory/(host|device|device_peak)_bytes"
)
_log = logging.getLogger(__name__)

Line = dict[str, float]
"""The metrics of one step. A value that was not finite is NaN."""


@dataclasses.dataclass(frozen=True)
class History:
    """One run, as far as it has got.

    Attributes:
        name: As much of the workdir's path as tells it from the others.
        config: The values of its latest config, by dotted key.
        lines: The metrics of each step that was logged, in order.
        starts: The setup of each start, by the steps done before it, if the run recorded them.
    """

    name: str
    config: dict[str, Any]
    lines: dict[int, Line]
    starts: dict[int, Setup]

    @property
    def last_step(self) -> int:
        return max(self.lines, default=0)

    def curve(self, metric: str) -> dict[int, float]:
        """Returns a metric's values by step."""
        return {step: line[metric] for step, line in self.lines.items() if metric in line}

    def best(self, metric: str) -> tuple[int, float] | None:
        """Returns the step and value that `keep_best` would choose, if it knows the direction."""
        best = Best(str(self.config.get("keep_best")))
        if best.name != metric:
            best = Best(metric)
            if best.is_guess:
                return None
        for line in self.lines.values():
            best.note(line)
        step = best.among(self.lines)
        return (step, best.values[step]) if step in best.values else None


def read_all(paths: Sequence[str]) -> list[History]:
    """Returns the runs in these workdirs. One that is given twice counts once."""
    given: dict[str, str] = {}
    for path in paths:
        given.setdefault(str(runs.locate(path)), path)
    distinct = list(given.values())
    return [_read(path, name) for path, name in zip(distinct, _names(distinct), strict=True)]


def metric_names(histories: Sequence[History]) -> list[str]:
    """Returns the metrics of any run, but for those of memory and speed. The loss comes first."""
    names = {name: None for run in histories for line in run.lines.values() for name in line}
    results = [name for name in names if not re.fullmatch(_BOOKKEEPING, name)]
    return sorted(results, key=lambda name: name != LOSS)


def differing_keys(histories: Sequence[History]) -> list[str]:
    """Returns the config keys whose value is not the same in all runs. An absent one is None."""
    first, *others = (run.config for run in histories)
    keys = {key for run in histories for key in run.config}
    return sorted(key for key in keys if any(x.get(key) != first.get(key) for x in others))


def printable(text: str) -> str:
    """Returns the text with escapes in place of line breaks and other control characters."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _names(paths: Sequence[str]) -> list[str]:
    """Returns for each path the shortest ending that no other has."""
    full = [PurePath(path if "://" in path else os.path.abspath(path)).parts for path in paths]
    names = []
    for path, parts in zip(paths, full, strict=True):
        name = path
        for count in range(1, len(parts) - 1):
            ending = parts[-count:]
            if [other[-count:] for other in full].count(ending) == 1:
                name = "/".join(ending)
                break
        names.append(printable(name))
    return names


def _read(path: str, name: str) -> History:
    workdir = runs.locate(path)
    with reported(f"read {path}"):
        _refuse_without_config(workdir, path)
        return History(name, _config(workdir), _lines(workdir), read_starts(workdir))


def _refuse_without_config(workdir: epath.Path, path: str) -> None:
    present = names_in(workdir)
    if runs.CONFIG in present:
        return
    if not workdir.exists():
        raise UserError(f"{path} does not exist. Give the --workdir of a training run.")
    if ".lock" in present and "metrics.jsonl" not in present:
        raise UserError(f"The run in {path} has stored nothing yet. Wait for its first step.")
    raise UserError(
        f"{path} is not the workdir of a training run, as it holds no {runs.CONFIG}. Give each "
        "run's own folder, as in runs/*. The name of a page to write goes after --report."
    )


def _config(workdir: epath.Path) -> dict[str, Any]:
    """Returns the stored values, with the defaults of keys that came after the run's release."""
    try:
        stored = runs.stored_config(workdir)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{workdir / runs.CONFIG} is damaged. Restore it.") from error
    trainer = stored["trainer"]
    is_shipped = trainer in plugins.shipped_trainers()  # No other trainer's code may be run.
    if not is_shipped and "ckpt_keep_last" not in stored:  # Other programs have a "trainer" too.
        raise UserError(f"{workdir} has the config.json of something else. Give another workdir.")
    defaults = as_json(default_values(schema(trainer) if is_shipped else ENGINE_KEYS))
    return trees.flatten(defaults, ".") | trees.flatten(stored, ".")


def _lines(workdir: epath.Path) -> dict[int, Line]:
    """Returns the log by step. Where it goes back to an earlier step, the later lines hold."""
    path = workdir / "metrics.jsonl"
    if path.name not in names_in(workdir):
        return {}
    try:
        texts = path.read_bytes().split(b"\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {brief(error)}.") from error
    lines: dict[int, Line] = {}
    for number, text in enumerate(texts, 1):
        if not text.strip(b"\0 \r"):  # A loss of power can leave zeros.
            continue
        try:
            record = json.loads(text)
        except ValueError:
            record = None
        if record is None and text.startswith(b"{"):
            if number < len(texts):  # The last may still be being written.
                _log.warning("Line %d of %s is cut short, and is left out.", number, path)
            continue
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            raise UserError(f"Line {number} of {path} is not a step's metrics. Remove that line.")
        step = record["step"]
        while lines and next(reversed(lines)) > step:
            lines.popitem()
        lines.setdefault(step, {}).update(_numbers(record))
    return lines


def _numbers(record: dict[str, Any]) -> Line:
    """Returns the numbers in a line of the log, which has null for one that was not finite."""
    line = {}
    for name, value in record.items():
        if isinstance(value, int | float) and math.isfinite(value):
            line[name] = value
        elif value is None or isinstance(value, float):
            line[name] = math.nan
    return line
