"""The error that stands for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A bad flag, config, path or data. Commands print it and exit with status 2."""


def unknown(what: str, given: object, valid: Iterable[object]) -> UserError:
    """Returns the error for a name outside `valid`, with the nearest valid one."""
    names = [str(name) for name in valid]
    nearest = difflib.get_close_matches(str(given), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Valid: {', '.join(names)}." if 0 < len(names) <= 40 else ""
    return UserError(f"Unknown {what} {given!r}.{hint}{listing}")
