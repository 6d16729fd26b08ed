"""`Source`, which declares all that is asked of raw examples, and the fault of a bad record."""

import abc
import concurrent.futures
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from jaxmem.data import order

Example = dict[str, Any]
_T = TypeVar("_T")

NO_CAPTION = "none"
"""The `caption_key` that asks for images alone."""

NO_MARKS = np.array([], str)
"""The marks of a source whose records do not name their split."""

MAX_RECORD_BYTES = 64 * 2**20
"""A file, shard sample or TFRecord above this size is refused before it is read."""

_REMOTE_READERS = 16
_RECORDS_SAMPLED = 64
_READ_AT_ONCE = 32
_FIELDS_SAMPLED = ("image", "mask", "caption", "label")
_OPTIONAL_METHODS = ("__getitems__", "expect", "record_name", "record_at", "image_hashes")


class BadRecord(Exception):
    """A record that cannot be used. Callers skip it, name it and count it.

    Args:
        reason: The kind of fault, such as "missing file": the same words for all of that kind.
        detail: What is particular to this record.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class Source(abc.ABC):
    """Raw examples: "image" (still encoded), "caption", "label" and whatever else they have.

    A subclass needs only `__len__` and `__getitem__`. It must pickle cheaply, and may be read from
    several threads. `as_source` makes one of a list of dicts, or of anything like it.
    """

    class_names: Sequence[str] = ()
    """The name of each value of "label", if the labels have names."""

    templates: Sequence[str] = ()
    """The prompts for zero-shot classification that come with the data, if any do."""

    label_numbers: Sequence[int] = ()
    """The values of "label" that occur, if they have no names."""

    split: str = ""
    """The `data.split` that chose these records. It is empty if the data has no splits."""

    remote: bool = False
    """Whether a read waits for the network, so that several should be under way."""

    reads_in_bulk: bool = False
    """Whether `read` does better than to fetch each record by itself."""

    blocks: order.Blocks | None = None
    """The shards through which the records are numbered, if they are stored in shards."""

    locality: order.Locality | None = None
    """How training goes through those shards. Without one, all records are shuffled as one."""

    # Reading.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int, /) -> Example:
        """Returns an example, or raises `BadRecord`."""

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        """Returns the example, or the fault, at each index."""
        if not self.remote:
            return [attempt(self.__getitem__, index) for index in indices]
        with concurrent.futures.ThreadPoolExecutor(_REMOTE_READERS) as pool:
            return list(pool.map(lambda index: attempt(self.__getitem__, index), indices))

    def images(self, indices: Sequence[int]) -> Iterator[bytes | None]:
        """Yields the encoded image of each of these records, or None where there is none."""
        for example in self._read_in_turn(indices):
            image = None if isinstance(example, BadRecord) else example.get("image")
            yield image if isinstance(image, bytes) else None

    def expect(self, index: int) -> None:  # noqa: B027 (most sources have nothing to fetch)
        """Begins to fetch what a record needs, which will soon be read. It must not wait."""

    def record_name(self, index: int) -> str:
        """Names a record for messages: its file, its line in a table, or its shard and key."""
        return f"record {index}"

    # Training.

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        """Returns the index of the record at a position of the endless training stream.

        `mixed` says that the source is a part of a mixture.
        """
        return order.shuffled(len(self), seed, position, mixed=mixed)

    def fingerprint(self) -> str:
        """Returns a digest by which a run that resumes notices that its data has been replaced.

        It is the same on every host, and after the data is copied, moved or touched. As it reads
        only `excerpts`, an edit to a few examples among many may leave it as it was.
        """
        digest = hashlib.blake2b(str(len(self)).encode(), digest_size=16)
        for excerpt in self.excerpts():
            digest.update(len(excerpt).to_bytes(8))
            digest.update(excerpt)
        return digest.hexdigest()

    def excerpts(self) -> Iterator[bytes]:
        """Yields a sample of the content, which says nothing of where or when it was stored."""
        for example in self._read_in_turn(evenly(len(self), _RECORDS_SAMPLED)):
            if isinstance(example, BadRecord):
                yield b""
                continue
            names = _FIELDS_SAMPLED if "image" in example else sorted(example)
            yield from (_as_bytes(example.get(name)) for name in names)

    # Dividing into splits.

    def split_marks(self) -> np.ndarray:
        """Returns the split that each record names, as in a column `split`, or `NO_MARKS`."""
        return NO_MARKS

    def folder_marks(self) -> np.ndarray:
        """Returns the folder like `train` or `test` in each row's image path, or `NO_MARKS`."""
        return NO_MARKS

    def image_hashes(self) -> np.ndarray:
        """Returns the hash of each record's image by which `data.holdout` chooses its side."""
        images = enumerate(self.images(range(len(self))))
        return hashes(str(index) if image is None else image for index, image in images)

    def image_checksums(self) -> np.ndarray | None:
        """Returns the `checksums.checksum` of each record's image, if they are at hand."""
        return None

    def image_paths(self) -> Iterator[str]:
        """Yields the whole path of each record's image, or nothing if they are not files."""
        return iter(())

    def image_ids(self) -> Sequence[Hashable] | None:
        """Returns a value that the records of one image share, if an image may have several."""
        return None

    def renumber(self, class_names: Sequence[str]) -> None:  # noqa: B027 (most have no classes)
        """Numbers the classes by their place in a list that has those of all splits."""

    def _read_in_turn(self, indices: Sequence[int]) -> Iterator[Example | BadRecord]:
        """Like `read`, but holds only a few examples at a time."""
        for start in range(0, len(indices), _READ_AT_ONCE):
            yield from self.read(indices[start : start + _READ_AT_ONCE])


class Examples(Protocol):
    """Anything with `len` and indexing that gives dicts, such as a list or a PyTorch data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


def as_source(examples: Examples) -> Source:
    """Returns the examples as a `Source`.

    If they have them, it uses their `class_names`, `label_numbers`, `remote`, `record_name`,
    `record_at`, `image_hashes` and `expect`, and their `__getitems__` for `read`.
    """
    return examples if isinstance(examples, Source) else _Adapted(examples)


class _Adapted(Source):
    """A user's own object. This is the one place that looks for what such an object can do."""

    def __init__(self, examples: Any) -> None:
        self._examples = examples
        self._offered = {name for name in _OPTIONAL_METHODS if hasattr(examples, name)}
        self.class_names = getattr(examples, "class_names", ())
        self.label_numbers = getattr(examples, "label_numbers", ())
        self.remote = getattr(examples, "remote", False)
        self.reads_in_bulk = "__getitems__" in self._offered

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def read(self, indices: Sequence[int]) -> Sequence[Example | BadRecord]:
        if self.reads_in_bulk:
            return self._examples.__getitems__(indices)
        return super().read(indices)

    def expect(self, index: int) -> None:
        if "expect" in self._offered:
            self._examples.expect(index)

    def record_name(self, index: int) -> str:
        if "record_name" in self._offered:
            return self._examples.record_name(index)
        return super().record_name(index)

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        if "record_at" in self._offered:
            return int(self._examples.record_at(seed, position))
        return super().record_at(seed, position, mixed=mixed)

    def image_hashes(self) -> np.ndarray:
        if "image_hashes" in self._offered:
            return self._examples.image_hashes()
        return super().image_hashes()


def attempt(function: Callable[..., _T], *arguments: Any) -> _T | BadRecord:
    """Returns the function's result, or its fault as a plain one that keeps no frames alive."""
    try:
        return function(*arguments)
    except BadRecord as fault:
        return BadRecord(fault.reason, fault.detail)


def hashes(images: Iterable[str | bytes]) -> np.ndarray:
    """Returns the `hash_of` each name or content."""
    return np.fromiter(map(hash_of, images), np.uint64)


def hash_of(image: str | bytes) -> int:
    """Returns 64 bits for an image's name or content, the same in every process and release."""
    data = image.encode(errors="surrogatepass") if isinstance(image, str) else image
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def evenly(count: int, most: int) -> list[int]:
    """Returns up to `most` evenly spaced indices below `count`, with the first and the last."""
    if count <= most:
        return list(range(count))
    return [number * (count - 1) // (most - 1) for number in range(most)]


def _as_bytes(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, list | tuple):
        return b"\0".join(map(_as_bytes, value))
    array = np.asarray(value)
    return b"" if array.dtype.hasobject else array.tobytes()
