"""Looks at the files that a layout does not use, for images and captions that would be lost."""

import collections
import posixpath
import re
from collections.abc import Collection, Sequence

from jaxmem.data.folders.listing import Listing, spread, stem
from jaxmem.data.pixels import images
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.errors import UserError

_PROBES = 32
_EDGE_BYTES = 2**16
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_NOT_IMAGES = (
    *("txt", "caption", "json", "jsonl", "csv", "tsv"),
    *("xml", "parquet", "md", "npy", "npz"),
)
_NOTES = re.compile(r"read_?me|licen[cs]e|copying|citation|changelog|thumbs\.db|desktop\.ini")
_CAPTION_NAME = re.compile(r"caption|descri|prompt|\.(xlsx?|ods|parquet|arrow|feather)$")
_IMAGE_NAME = re.compile(rf"\.({'|'.join(files.IMAGE_SUFFIXES)})\b", re.IGNORECASE)
_PROSE = re.compile(
    r"caption|\btext\b|\b[^\W\d_]+,? [^\W\d_]{2,}\b(?!=)|[\u3040-\u9fff]{4}", re.IGNORECASE
)


def note_images(listing: Listing) -> None:
    """Counts and names the files that look like images, but have an ending that is not read."""
    for ending, names in _by_ending(listing.others).items():
        if ending in images.UNREAD_SUFFIXES:
            remedy = images.UNREAD_SUFFIXES[ending]
            listing.leave_out(names, f".{ending} images", f"to use them, {remedy}")
    known = {*_NOT_IMAGES, *images.SUFFIXES, *images.UNREAD_SUFFIXES}
    rest = [name for name in listing.others if files.suffix(name) not in known]
    sample = spread(rest, _PROBES if files.is_remote(listing.path) else 8 * _PROBES)
    verdicts = {name: bool(_IMAGE_START.match(_edges(f"{listing.path}/{name}"))) for name in sample}
    endings = {files.suffix(name) for name in sample if verdicts[name]}
    found = [name for name in rest if verdicts.get(name, files.suffix(name) in endings)]
    listing.leave_out(found, "images with no known ending", "give them one, such as .jpg")


def unread(listing: Listing, used: Collection[str]) -> list[str]:
    """Returns the whole paths of the files that might say something about the images."""
    names = [name for name in listing.others if name not in used]
    pictures = {*images.SUFFIXES, *images.UNREAD_SUFFIXES}
    return [
        path
        for path in [*listing.whole(names), *listing.outside]
        if files.suffix(path) not in pictures and not _NOTES.match(posixpath.basename(path).lower())
    ]


def like_captions(paths: Sequence[str], listing: Listing) -> list[str]:
    """Returns some files that are named like captions, or that tie words to these images."""
    stems = {stem(posixpath.basename(name)) for name in listing.images}

    def is_like(path: str) -> bool:
        name = posixpath.basename(path)
        if _CAPTION_NAME.search(name.lower()):
            return True
        text = ends_of(path)
        if "\0" in text:
            return False
        tied = {stem(name), stem(stem(name)), *re.findall(r"[\w-]{4,}", text)} & stems
        return bool((tied or _IMAGE_NAME.search(text)) and _PROSE.search(text))

    groups = list(_by_ending(paths).values())[:_PROBES]
    return [path for group in groups for path in spread(group, _PROBES) if is_like(path)]


def ends_of(path: str) -> str:
    """Returns the start and the end of a file as text that is good enough to search."""
    data = _edges(path)
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if wide else "utf-8", "replace")


def _edges(path: str) -> bytes:
    try:
        file = File.at(path)
        if file.size <= 2 * _EDGE_BYTES:
            return file.read(0, file.size) if file.size else b""
        return file.read(0, _EDGE_BYTES) + file.read(file.size - _EDGE_BYTES, _EDGE_BYTES)
    except UserError:  # A broken link, a pipe or a private file says nothing.
        return b""


def _by_ending(names: Sequence[str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[files.suffix(name)].append(name)
    return groups
