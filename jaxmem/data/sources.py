"""Sources: raw examples with random access, opened from a config's `data` entry."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxmem.data.registry import Example
from jaxmem.errors import UserError, unknown

_KEYS = ("name", "split", "data_dir")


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
    - `class_names` names the values of "label".
    - `record_name(index)` says where a record is stored.
    - `record_at(seed, position)` gives the record at a position of the endless training stream,
      for a source that knows a better order than a global shuffle.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


def read(source: Source, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
    """Returns the example, or the fault, at each index: in one request if the source can."""
    if hasattr(source, "__getitems__"):
        return source.__getitems__(indices)
    return [_example_or_fault(source, index) for index in indices]


def _example_or_fault(source: Source, index: int) -> Example | BadRecord:
    try:
        return source[index]
    except BadRecord as fault:
        return fault.with_traceback(None)


def record_name(source: Source, index: int) -> str:
    """Names a record for messages: its file, its line in a table, or its shard and key."""
    return source.record_name(index) if hasattr(source, "record_name") else f"record {index}"


def check_data(data: Mapping[str, Any]) -> None:
    """Checks a config's `data` entry without opening anything. Empty values are unset."""
    if not isinstance(data, Mapping):
        raise UserError(f'data must be like dict(name="digit_strips", split="test"), not {data!r}.')
    for key, value in data.items():
        if value and key not in _KEYS:
            raise unknown("data option", key, _KEYS)
    if not data.get("name"):
        raise UserError('data.name is not set. Name a TFDS data set, such as "digit_strips".')


def open_source(data: Mapping[str, Any]) -> Source:
    """Opens the TFDS data set `name`, preparing it if needed. `split` defaults to "train"."""
    check_data(data)
    from jaxmem.data.tfds_source import open_tfds  # TFDS takes seconds to import.

    return open_tfds(data["name"], data.get("split") or "train", data.get("data_dir") or None)
