"""The errors that commands print without a traceback, and help with wording them."""

import difflib
import os
import traceback
from collections.abc import Iterable

__all__ = ["UserError", "unknown"]


class UserError(ValueError):
    """A bad flag, config, path or data. Commands print it and exit with status 2."""


class RunFailed(RuntimeError):
    """A run that cannot go on, though its checkpoints are whole. Commands exit with status 1."""


def unknown(what: str, given: object, valid: Iterable[object]) -> UserError:
    """Returns the error for a name outside `valid`, with the nearest valid one."""
    names = [str(name) for name in valid]
    nearest = difflib.get_close_matches(str(given), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Valid: {', '.join(names)}." if 0 < len(names) <= 40 else ""
    if hint and len(listing) > 400:  # It would bury the hint.
        listing = ""
    return UserError(f"Unknown {what} {given!r}.{hint}{listing}")


def in_file(file: str, error: Exception) -> UserError:
    """Returns the error for an exception that a user's Python file raised, with its line."""
    frames = traceback.extract_tb(error.__traceback__)
    near = [x for x in frames if os.path.dirname(x.filename) == os.path.dirname(file)]
    where = f"{near[-1].filename}, line {near[-1].lineno}" if near else file
    return UserError(f"{where}: {type(error).__name__}: {error}")
