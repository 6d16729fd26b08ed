"""Sources: raw examples with random access, opened from a config's `data` entry."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxmem.data.registry import Example
from jaxmem.errors import UserError, unknown

_KEYS = ("name", "split", "data_dir")


class Source(Protocol):
    """Raw examples, with their images still encoded. A list of dicts is a source.

    A source may also have `__getitems__(indices)`, which reads many at once, and `class_names`,
    which names the values of "label".
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


def read(source: Source, indices: Sequence[int]) -> Sequence[Example]:
    """Returns the examples at `indices`, in one request if the source can do that."""
    if hasattr(source, "__getitems__"):
        return source.__getitems__(indices)
    return [source[index] for index in indices]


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
