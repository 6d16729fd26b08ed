"""Groups the members of a tar file into samples, and notes where their bytes lie."""

import collections
import contextlib
import io
import json
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from jaxmem.data import splits
from jaxmem.data.pixels import images
from jaxmem.data.source import MAX_RECORD_BYTES, NO_CAPTION
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.data.storage.index_cache import Index
from jaxmem.data.tables import columns
from jaxmem.data.views import checksums
from jaxmem.errors import UserError

FAULTS = ("", "repeated name", "truncated member", "truncated shard")
_TEXTS = ("txt", "caption", "text")
_NOTES = ("readme", "license", "licence")
_PROBES = 32
_MAX_LINKS = 8
_HEAD_BYTES = 4 * 2**20


class Member(NamedTuple):
    offset: int
    size: int


class Sample(NamedTuple):
    key: str
    members: dict[str, Member]
    fault: str = ""


def build_index(
    file: File, image_key: str, caption_key: str, where: str, negative_key: str = ""
) -> Index:
    """Returns the samples of a shard as flat arrays. Raises if it has no usable one."""
    with file.open() as stream:
        members = _members(stream, where)
        samples = _samples(members, image_key, caption_key)
        fields = sorted({field for sample in samples for field in sample.members})
        caption = _find_caption(stream, samples, image_key, caption_key, negative_key, where)
        if members and caption is None and file.size % tarfile.BLOCKSIZE:
            raise UserError(f"{where} is cut short before its first whole sample. Copy it again.")
        if members and caption is None:
            raise _no_pairs(where, [name for name, _ in members], samples, image_key)
        samples = _mark_truncation(stream, samples, file.size)
        sums = [_checksum(stream, sample, image_key) for sample in samples]
        marks = _split_marks(stream, samples)
    if not marks.size and not splits.mark(os.path.basename(where)):
        marks = np.array(splits.folder_marks(sample.key for sample in samples), str)
    numbers = {field: number for number, field in enumerate(fields)}
    rows = [(numbers[f], *member) for sample in samples for f, member in sample.members.items()]
    return {
        "keys": np.array([os.fsencode(sample.key) for sample in samples], bytes),
        "faults": np.array([FAULTS.index(sample.fault) for sample in samples], np.uint8),
        "checksums": np.array(sums, np.uint32),
        "marks": marks,
        "starts": np.cumsum([0] + [len(sample.members) for sample in samples], dtype=np.uint32),
        "members": np.array(rows, [("field", "u4"), ("offset", "i8"), ("size", "i8")]),
        "fields": np.array(fields, str),
        "caption": np.array(caption or ("", ""), str),
    }


def image_field(fields: Iterable[str], image_key: str) -> str | None:
    """Returns which of a sample's fields is its image."""
    wanted = image_key.lower().split(";") if image_key else images.SUFFIXES
    return next((field for field in wanted if field in fields), None)


def json_fields(data: bytes) -> dict[str, Any]:
    """Returns the object in a .json member, with numbers as written. Empty if there is none."""
    try:
        value = json.loads(data, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _members(stream: IO[bytes], where: str) -> list[tuple[str, Member]]:
    """Returns the name and place of each file. A link has the place of what it points to."""
    try:
        archive = tarfile.open(fileobj=stream, mode="r:")  # noqa: SIM115 (the stream is ours)
    except tarfile.TarError as error:
        raise UserError(f"{where} is not a tar file ({error}). Copy it again.") from None
    archive.ignore_zeros = True  # Reads on past a damaged header, and through joined archives.
    found: list[tuple[str, Member | str]] = []
    with contextlib.suppress(tarfile.ReadError):  # It ends early, which _mark_truncation reports.
        for info in archive:
            name = posixpath.normpath(info.name)
            if info.isreg() and not info.issparse():
                found.append((name, Member(info.offset_data, info.size)))
            elif info.islnk() or info.issym():
                folder = posixpath.dirname(name) if info.issym() else ""
                found.append((name, posixpath.normpath(posixpath.join(folder, info.linkname))))
    stored = dict(found)

    def follow(member: Member | str) -> Member:
        for _ in range(_MAX_LINKS):
            if isinstance(member, Member):
                return member
            member = stored.get(member, member)
        return Member(0, 0)

    return [(name, follow(member)) for name, member in found if not files.is_hidden(name)]


def _key_and_field(name: str, chosen: list[str]) -> tuple[str, str]:
    """Returns the key and the field. A key may have dots: `a.v2.jpg` goes with `a.v2.txt`."""
    field = next((f for f in chosen if name.lower().endswith(f".{f}")), files.suffix(name))
    return (name[: -len(field) - 1] if field else name), field


def _samples(members: list[tuple[str, Member]], image_key: str, caption_key: str) -> list[Sample]:
    """Groups the members by name over the whole shard, so that their order does not matter."""
    chosen = [key for key in f"{image_key};{caption_key}".lower().split(";") if key]
    names = {name for name, _ in members}
    runs: dict[str, list[dict[str, Member]]] = collections.defaultdict(lambda: [{}])
    for name, member in members:
        key, field = _key_and_field(name, chosen)
        if key in names and files.suffix(key) in images.SUFFIXES:  # As in a.jpg.txt.
            key = posixpath.splitext(key)[0]
        if field in runs[key][-1]:
            runs[key].append({})
        runs[key][-1][field] = member
    texts = {*_TEXTS, "json", "cls", caption_key.lower()}
    _fold_extras(runs, image_key, None if caption_key == NO_CAPTION else texts)
    samples = []
    for key, repeats in runs.items():
        # When repeats of a key differ in their fields, nothing says which belong together.
        fault = "repeated name" if any(r.keys() != repeats[0].keys() for r in repeats) else ""
        is_note = posixpath.basename(key).lower() in _NOTES
        samples += [
            Sample(key, fields, fault)
            for fields in repeats
            if image_field(fields, image_key) or (not is_note and fields.keys() & set(_TEXTS))
        ]
    return samples


def _fold_extras(
    runs: dict[str, list[dict[str, Member]]], image_key: str, texts: set[str] | None
) -> None:
    """Makes `a.mask.png` the field "mask.png" of the sample `a`, unless it has its own caption.

    Without `texts` no captions are wanted, so every image is a sample.
    """
    for key, (fields, *repeats) in list(runs.items()):
        folder, slash, base = key.rpartition("/")
        stem, dot, middle = base.partition(".")
        owners = runs.get(folder + slash + stem, [])
        if not dot or repeats or len(owners) != 1 or not image_field(owners[0], image_key):
            continue
        is_own_sample = image_field(fields, image_key) and (texts is None or fields.keys() & texts)
        if not is_own_sample:
            owners[0].update({f"{middle}.{field}": member for field, member in fields.items()})
            del runs[key]


def _find_caption(
    stream: IO[bytes],
    samples: list[Sample],
    image_key: str,
    caption_key: str,
    negative_key: str,
    where: str,
) -> tuple[str, str] | None:
    """Returns the field of the captions and their key in it: empty if none are needed."""
    pictured = [sample.members for sample in samples if image_field(sample.members, image_key)]
    fields = {field for members in pictured for field in members}
    if caption_key == NO_CAPTION:
        return ("", "") if pictured else None
    for field in [caption_key.lower()] if caption_key else _TEXTS:
        if field in fields and field not in ("json", negative_key.lower()):
            return field, ""
    keys: dict[str, Any] = {}
    for member in [members["json"] for members in pictured if "json" in members][:_PROBES]:
        stream.seek(member.offset)
        keys |= json_fields(stream.read(min(member.size, MAX_RECORD_BYTES)))
    wanted = "" if caption_key == "json" else caption_key.removeprefix("json.")
    found = columns.candidates(
        columns.without_negatives(list(keys), negative_key), "caption", wanted
    )
    if len(found) > 1:
        raise UserError(
            f"{where}: the caption could be any of {', '.join(found)} in the .json members. "
            "Choose one with data.caption_key."
        )
    if found:
        return "json", found[0]
    return ("", "") if "cls" in fields and not caption_key else None


def _no_pairs(where: str, names: list[str], samples: list[Sample], image_key: str) -> UserError:
    has_images = any(image_field(sample.members, image_key) for sample in samples)
    kinds = collections.Counter(files.suffix(name) for name in names).most_common(8)
    lacking = "captions for its images" if has_images else "images"
    return UserError(
        f"{where} has no {lacking}. Members found: "
        f"{', '.join(f'{count} .{kind}' for kind, count in kinds)}, such as "
        f"{', '.join(names[:4])}. A sample is like a.jpg with a.txt. data.image_key and "
        f"data.caption_key choose other members; data.caption_key={NO_CAPTION} takes images alone."
    )


def _mark_truncation(stream: IO[bytes], samples: list[Sample], size: int) -> list[Sample]:
    """Returns the samples with a fault on those that are cut, or one more if the end is lost."""
    cut = [any(m.offset + m.size > size for m in sample.members.values()) for sample in samples]
    if any(cut):
        pairs = zip(samples, cut, strict=True)
        return [s._replace(fault="truncated member") if short else s for s, short in pairs]
    stream.seek(size - tarfile.BLOCKSIZE)
    if size % tarfile.BLOCKSIZE or any(stream.read()):  # A whole one ends in a block of zeros.
        return [*samples, Sample("its end", {}, "truncated shard")]
    return samples


def _checksum(stream: IO[bytes], sample: Sample, image_key: str) -> int:
    image = sample.members.get(image_field(sample.members, image_key) or "", Member(0, 0))
    return checksums.checksum(stream, *image)


def _split_marks(stream: IO[bytes], samples: list[Sample]) -> np.ndarray:
    """Returns the split in each sample's .json member, if some of the first or last name one."""

    def fields(sample: Sample) -> dict[str, Any]:
        offset, size = sample.members.get("json", Member(0, 0))
        stream.seek(offset)
        return json_fields(stream.read(min(size, MAX_RECORD_BYTES))) if size else {}

    probed = samples[:_PROBES] + samples[-_PROBES:]
    names = splits.split_columns(sorted({name for sample in probed for name in fields(sample)}))
    return splits.column_marks({x: _each_field(map(fields, samples), x) for x in names})


def _each_field(objects: Iterable[dict[str, Any]], name: str) -> Iterator[object]:
    return (fields.get(name) for fields in objects)


def names_splits(file: File) -> bool:
    """Whether the first samples of a shard name their split. It reads only the file's start."""
    head = io.BytesIO(file.read(0, _HEAD_BYTES))
    with contextlib.suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=head) as archive:
        for info in archive:
            member = archive.extractfile(info) if info.isreg() else None
            if member and files.suffix(info.name) == "json":
                fields = json_fields(member.read(_HEAD_BYTES))
                return bool(splits.column_marks({k: [v] for k, v in fields.items()}).size)
    return False
