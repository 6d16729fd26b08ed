"""Captions in a file for each image: text, or a field of JSON."""

import json
import posixpath
from typing import Any

from jaxmem.data.folders.listing import Listing, some, spread, stem
from jaxmem.data.source import NO_CAPTION, BadRecord, Example, attempt
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.storage.text import Decoder
from jaxmem.data.tables import columns

_TEXTS = ("txt", "caption")
_PROBES = 32
_COUNTED = 2000


class Sidecars:
    """Reads caption files.

    Args:
        path: The folder.
        data: What was asked for. Its `caption_key` is an ending, or else a field of the JSON.
    """

    def __init__(self, path: str, data: Request) -> None:
        self._path = path
        self._decoder = Decoder(path, data.encoding)
        self._key = data.caption_key
        self._negative_key = data.negative_key
        self._lines = data.caption_lines
        self._is_plain = data.plain_folder
        self._field = ""
        self.in_doubt = False
        """Whether the .json files have several fields that could be the caption."""

    def pair(self, listing: Listing) -> list[str]:
        """Returns the caption file of each image, or "" where it has none."""
        if self._key == NO_CAPTION:
            return [""] * len(listing.images)
        ending = self._key.lstrip(".").lower()
        texts = _pair(listing, (ending,) if ending else _TEXTS, self._is_plain)
        # The .json files are not looked at where text files settle the matter.
        is_settled = all(texts) or (any(texts) if self._key else self._is_plain)
        if is_settled and ending != "json":
            return texts
        objects = _pair(listing, ("json",), self._is_plain)
        if not self._find_field([name for name in objects if name], listing):
            return [""] * len(texts) if ending == "json" else texts
        # Where most images have a text file, the JSON beside them is not a second opinion.
        if 2 * len(list(filter(None, texts))) >= len(texts):
            return texts
        return [text or other for text, other in zip(texts, objects, strict=True)]

    def read(self, name: str) -> Example:
        """Returns a caption file's "caption", and all of its "json". It may raise `BadRecord`."""
        text = self._text(name)
        if files.suffix(name) != "json":
            lines = text.splitlines()
            # Unless they are used, later lines may be in any encoding.
            return {"caption": columns.caption_of(lines if self._lines else lines[:1])}
        value = _parsed(text, name)
        if isinstance(value, dict):
            found = columns.candidates(list(value), "caption", self._field)
            value = value[found[0]] if found else None
        return {"caption": columns.caption_of(value)} | _as_member(text)

    def json_of(self, name: str) -> Example:
        """Returns the entry "json" with the content of a file, or no entry if it is unreadable."""
        text = attempt(self._text, name)
        return {} if isinstance(text, BadRecord) else _as_member(text)

    def have_negatives(self, listing: Listing) -> bool:
        """Whether the .json files may hold hard negatives, judging by a sample of them."""
        names = [name for name in listing.others if files.suffix(name) == "json"]
        if self._negative_key:
            return bool(names)
        fields = (field for name in spread(names, _PROBES) for field in self.fields(name))
        return any(columns.is_negative(field, "") for field in fields)

    def fields(self, name: str) -> dict[str, Any]:
        """Returns the object in a .json file. It is empty if there is none."""
        value = attempt(self._json, name)
        return value if isinstance(value, dict) else {}

    def note_more_lines(self, names: list[str], listing: Listing) -> None:
        """Counts the files whose later lines are not used, in a sample if there are many."""
        texts = [name for name in names if name and files.suffix(name) != "json"]
        if self._lines:
            return
        sample = spread(texts, _PROBES if files.is_remote(self._path) else _COUNTED)
        contents = ((name, attempt(self._text, name)) for name in sample)
        longer = [
            name for name, text in contents if isinstance(text, str) and text.splitlines()[1:]
        ]
        if longer:
            listing.notes.append(
                f"{len(longer):,} of {len(sample):,} caption files "
                f"{'sampled ' if len(sample) < len(texts) else ''}in {self._path} have more than "
                f"one line ({some(longer)}), and only the first is used. data.caption_lines=True, "
                "or --caption_lines in a preview, makes each line a caption."
            )

    def _find_field(self, names: list[str], listing: Listing) -> bool:
        """Returns whether these JSON files hold captions."""
        values = [attempt(self._json, name) for name in spread(names, _PROBES)]
        keys = {columns.canonical(k): k for x in values if isinstance(x, dict) for k in x}
        wanted = "" if self._key.lstrip(".").lower() == "json" else self._key.removeprefix("json.")
        texts = columns.without_negatives(list(keys.values()), self._negative_key)
        found = columns.candidates(texts, "caption", wanted)
        plain = [key for key in found if columns.canonical(key) in ("caption", "captions")]
        likeliest = plain or found
        if len(likeliest) > 1:
            self.in_doubt = True
            listing.notes.append(
                f"The caption could be any of {', '.join(found)} in the .json files of "
                f"{self._path}. Choose one with data.caption_key."
            )
            return False
        self._field = likeliest[0] if likeliest else ""
        return bool(self._field or (not wanted and any(map(_is_text, values))))

    def _text(self, name: str) -> str:
        try:
            return self._decoder.text(files.read_whole(f"{self._path}/{name}"))
        except BadRecord as fault:
            if fault.reason == "empty file":
                raise BadRecord("empty caption") from None
            raise

    def _json(self, name: str) -> Any:
        return _parsed(self._text(name), name)


def _parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        raise BadRecord("caption file is not JSON", name) from None


def _as_member(text: str) -> Example:
    """Returns a JSON text as a shard's sample holds it."""
    return {"json": text.encode(errors="surrogatepass")}


def _pair(listing: Listing, endings: tuple[str, ...], only_beside: bool) -> list[str]:
    """Returns the file with one of these endings for each image, or "" where there is none.

    It lies beside the image, or else in a folder like `captions` beside the folder of images.
    """
    by_stem = {stem(name): name for name in listing.others if files.suffix(name) in endings}
    if not by_stem:
        return [""] * len(listing.images)

    def find(image: str) -> str:
        return by_stem.get(image) or by_stem.get(stem(image), "")

    tops = {name.partition("/")[0] for name in by_stem if "/" in name}
    apart = min(columns.candidates(list(tops), "caption"), default="")
    if only_beside or not apart:
        return [find(image) for image in listing.images]
    image_tops = {name.partition("/")[0] for name in listing.images if "/" in name} - {apart}

    def find_apart(image: str) -> str:
        inner = image if len(image_tops) > 1 else image.split("/", 1)[-1]
        return find(posixpath.join(apart, inner))

    return [find(image) or find_apart(image) for image in listing.images]


def _is_text(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) for item in items)
