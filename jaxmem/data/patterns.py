"""Expands the braces and `*` in a `data.path`, and tells what the user has spelled out."""

import os
import posixpath
import re
from typing import NamedTuple

import braceexpand

from jaxmem.data import splits
from jaxmem.data.storage import files
from jaxmem.errors import UserError

_MAX_FILES = 10**6
_BRACE_TOKEN = re.compile(
    r"\\.|\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(?:\.\.-?(?P<step>\d+))?\}|[{,}]"
)


class Match(NamedTuple):
    """A file or folder, and what the user typed for it, which may hold `*` but no braces."""

    path: str
    typed: str

    @classmethod
    def literal(cls, path: str) -> "Match":
        return cls(path, path)

    def is_spelled_out(self, root: str) -> bool:
        """Whether it took no `*` to match a word like `test` below `root`, as with `test-*.tar`."""
        if "*" not in self.typed:
            return True
        found = _test_words(posixpath.basename(self.path))
        typed = _test_words(posixpath.basename(self.typed))
        if len(found) > max(len(typed), 1):  # `blood_test-*` does not ask for `blood_test-test`.
            return False
        start = len(root)
        return set(_test_words(self.path[start:])) <= set(_test_words(self.typed[start:]))

    def is_named_test(self) -> bool:
        """Whether the user asked for validation or test data, as with `test.csv` or `val/*.tar`."""
        folder, name = posixpath.split(self.typed)
        if not files.suffix(name):
            return splits.is_test_folder(name)
        return splits.is_test(name) or splits.is_test_folder(posixpath.basename(folder))


def expand(pattern: str) -> list[Match]:
    """Returns what the braces and `*` stand for, unless a file has that very name."""
    if "{" not in pattern:
        pattern = files.absolute(pattern)
    if not set("{*") & set(pattern) or files.exists(pattern):
        return [Match.literal(files.absolute(pattern))]
    try:
        names = list(braceexpand.braceexpand(pattern)) if _count(pattern) <= _MAX_FILES else []
    except (IndexError, RecursionError, ValueError):
        raise UserError(f"The braces in {pattern} are not like {{0000..0575}}.") from None
    if not names:
        raise UserError(f"{pattern} stands for more than {_MAX_FILES:,} files. Check its braces.")
    found = []
    for name in map(files.absolute, names):
        paths = files.matching(name) if "*" in name else [name]
        if not paths:
            raise UserError(f"No file matches {name}.")
        found += [Match(path, name) for path in paths]
    return found


def fixed_folder(matches: list[Match]) -> str:
    """Returns the folder that was typed for all, up to its last slash and before any wildcard."""
    common = os.path.commonprefix([x.typed for x in matches])  # noqa: RUF071 (it keeps gs://)
    if "*" in common:
        common = re.split(r"[*?\[]", common)[0]
    return common[: common.rfind("/") + 1]


def _test_words(path: str) -> list[str]:
    """Returns "validation" or "test" for each word of a path that means it."""
    words = re.split(r"(?<!held)(?<!hold)[\W_]", path)
    return [splits.mark(word) for word in words if splits.is_test(word)]


def _count(pattern: str) -> int:
    """Counts the names without making them: `braceexpand` holds each range whole in memory."""
    levels = [[1]]  # For each open brace, the number of names in each of its alternatives.
    for token in _BRACE_TOKEN.finditer(pattern):
        if token["first"]:
            ends = token.group("first", "last")
            first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
            step = max(int(token["step"] or 1), 1)
            levels[-1][-1] *= abs(last - first) // step + 1
        elif token.group() == "{":
            levels.append([1])
        elif token.group() == "," and len(levels) > 1:
            levels[-1].append(1)
        elif token.group() == "}":
            alternatives = levels.pop()
            levels[-1][-1] *= sum(alternatives)
    [[count]] = levels
    return count
