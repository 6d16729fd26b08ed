"""Corrects predicted times by what `python -m jaxmem.check` has measured on the same card."""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from jaxmem.errors import UserError
from jaxmem.runtime.devices import cache_folder

_CHECK = "python -m jaxmem.check"
_MOST_OFF = 100
"""No device that works is this many times faster or slower than predicted."""


class Timed(NamedTuple):
    """The seconds of one step. `predicted` is without any calibration: see `uncalibrated`."""

    predicted: float
    measured: float


class Calibration(NamedTuple):
    """What is known of one kind of device.

    Attributes:
        ratios: Measured over predicted, for each step. It is empty if there is nothing to use.
        note: What a plan must say about it, if anything.
    """

    ratios: tuple[float, ...] = ()
    note: str = ""

    @property
    def factor(self) -> float:
        """What predicted times are multiplied by."""
        return statistics.median(self.ratios) if self.ratios else 1.0


def store(device_kind: str, steps: Mapping[str, tuple[float, float]]) -> Path:
    """Replaces the calibration of a kind of device, and returns its file.

    Args:
        device_kind: What JAX calls the device.
        steps: By a trainer's name, its `Timed`. Each should take 20 ms or more.

    Raises:
        UserError: If the times are not plausible, or the file cannot be written.
    """
    timed = {name: Timed(*map(float, seconds)) for name, seconds in steps.items()}
    if not _is_plausible(timed):
        raise UserError(
            "The measured times are too far from the predicted ones, so plans will not use them."
        )
    record = {"model": _model(), "steps": {name: x._asdict() for name, x in timed.items()}}
    path = _path(device_kind)
    draft = path.with_suffix(f".{platform.node()}.{os.getpid()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=2))
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise UserError(
            f"Cannot write the calibration file {path}: {error.strerror}. "
            "Delete what has that name, or set XDG_CACHE_HOME to a folder that can be written."
        ) from None
    return path


def load(device_kind: str) -> Calibration:
    """Returns the stored calibration. One that cannot be used is empty, and its note says why."""
    path = _path(device_kind)
    try:
        record = json.loads(path.read_text())
        if record["model"] != _model():
            return Calibration(
                note=f"The times in {path} were measured for another version of jaxmem, so they "
                f"are not used. Run {_CHECK} on that card again, or delete the file."
            )
        ratios = _ratios({name: Timed(**x) for name, x in dict(record["steps"]).items()})
    except (FileNotFoundError, NotADirectoryError):
        return Calibration()
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return Calibration(
            note=f"The calibration file {path} is damaged or unreadable, so it is not used. "
            f"Delete it, or run {_CHECK} on that card to write it anew."
        )
    factor = Calibration(ratios).factor
    note = f"Times are calibrated: multiplied by {factor:.2f}, as {_CHECK} measured ({path})."
    return Calibration(ratios, note)


def uncalibrated(device_kind: str, seconds: float) -> float:
    """Returns what the model alone predicts, given the `step_seconds` of a plan just made."""
    return seconds / load(device_kind).factor


def stored() -> list[tuple[str, Calibration]]:
    """Returns all that is stored, so that a cache of plans can tell when it has changed."""
    return [(path.name, load(unquote(path.stem))) for path in sorted(_folder().glob("*.json"))]


def _ratios(steps: Mapping[str, Timed]) -> tuple[float, ...]:
    if not _is_plausible(steps):
        raise ValueError(f"These are not the times of steps: {steps}.")
    return tuple(step.measured / step.predicted for step in steps.values())


def _is_plausible(steps: Mapping[str, Timed]) -> bool:
    seconds = [x for step in steps.values() for x in step]
    if not seconds or not all(type(x) in (int, float) and 0 < x < math.inf for x in seconds):
        return False
    return all(max(step) < _MOST_OFF * min(step) for step in steps.values())


def _folder() -> Path:
    return cache_folder() / "calibration"


def _path(device_kind: str) -> Path:
    return _folder() / f"{quote(device_kind, safe=' ')}.json"


@functools.cache
def _model() -> str:
    """Returns a digest of the code and the facts that predictions are made from."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for file in [*sorted(here.glob("*.py")), here.parent / "cards.toml"]:
        digest.update(file.read_bytes())
    return digest.hexdigest()
