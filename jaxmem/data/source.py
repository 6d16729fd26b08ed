"""Sources: raw examples with random access, and the fault of a record that cannot be used."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

Example = dict[str, Any]
_T = TypeVar("_T")

_REMOTE_READERS = 16

NO_CAPTION = "none"
"""The `caption_key` that asks for images alone."""

MAX_RECORD_BYTES = 64 * 2**20
"""A file, shard sample or TFRecord above this size is refused before it is read."""


class BadRecord(Exception):
    """A record that cannot be used. Callers skip it, name it and count it.

    Args:
        reason: The kind of fault, such as "missing file": the same words for all of that kind.
        detail: What is particular to this record.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class Source(Protocol):
    """Raw examples: "image" (still encoded), "caption", "label" and whatever else they have.

    A list of dicts is a source. Indexing raises `BadRecord` for a record that cannot be used.
    Sources pickle cheaply and may be read from several threads. These are optional:

    - `__getitems__(indices)` reads many at once, and returns each `BadRecord` in its place.
    - `class_names` names the values of "label", or `label_numbers` lists those that occur.
    - `record_name(index)` says where a record is stored.
    - `record_at(seed, position)` gives the record at a position of the endless training stream,
      for a source that knows a better order than a global shuffle.
    - `image_hashes()` identifies each record's image, so that `holdout` need not read them all.
    - `remote` is true if a read waits for the network, so that several should be under way.
    - `expect(index)` is told of a record that will soon be read, and must not wait.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@runtime_checkable
class InFiles(Protocol):
    """A source that has a file for each image."""

    def image_paths(self) -> Iterator[str]:
        """Yields the whole path of each record's image."""


def read(source: Source, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
    """Returns the example, or the fault, at each index: in one request if the source can."""
    if hasattr(source, "__getitems__"):
        return source.__getitems__(indices)
    return read_singly(source, indices)


def read_singly(source: Source, indices: Sequence[int]) -> list[Example | BadRecord]:
    """Like `read`, with a request for each record."""
    if getattr(source, "remote", False):
        with concurrent.futures.ThreadPoolExecutor(_REMOTE_READERS) as pool:
            return list(pool.map(lambda index: attempt(source.__getitem__, index), indices))
    return [attempt(source.__getitem__, index) for index in indices]


def expect(source: Source, index: int) -> None:
    """Lets the source begin to fetch what that record needs."""
    if hasattr(source, "expect"):
        source.expect(index)


def attempt(function: Callable[..., _T], *arguments: Any) -> _T | BadRecord:
    """Returns the function's result, or its fault as a plain one that keeps no frames alive."""
    try:
        return function(*arguments)
    except BadRecord as fault:
        return BadRecord(fault.reason, fault.detail)


def record_name(source: Source, index: int) -> str:
    """Names a record for messages: its file, its line in a table, or its shard and key."""
    return source.record_name(index) if hasattr(source, "record_name") else f"record {index}"
