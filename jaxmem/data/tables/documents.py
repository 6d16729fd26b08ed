"""The rows of a file that is one JSON object, as COCO's and Karpathy's annotations are."""

import collections
import posixpath
from typing import Any

from jaxmem.data import splits
from jaxmem.data.pixels import images
from jaxmem.data.storage import files

Row = dict[str, Any]


def rows_of(document: Row) -> list[Row]:
    """Returns a row for each image. There are none if the object is itself a row, or unknown."""
    lists = {key: value for key, value in document.items() if _is_rows(value)}
    if document and all(map(_names_image, document)):
        return [
            {**value, "image": name} if isinstance(value, dict) else dict(image=name, caption=value)
            for name, value in document.items()
        ]
    if any(map(_names_image, document.values())):
        return []
    if "images" in lists and "annotations" in lists:
        return _coco(lists["images"], lists["annotations"])
    if "images" in lists and any("sentences" in image for image in lists["images"]):
        return [_karpathy(image) for image in lists["images"]]
    if len(lists) > 1 and all(map(splits.mark, lists)):
        return [row | {"split": split} for split, rows in lists.items() for row in rows]
    if len(lists) == 1:
        return next(iter(lists.values()))
    return lists.get("images", [])


def _coco(pictures: list[Row], annotations: list[Row]) -> list[Row]:
    """Returns a row for each image, and one that will be skipped for captions without theirs."""
    captions: dict[str, list[Any]] = collections.defaultdict(list)
    for annotation in annotations:
        if "caption" in annotation:
            captions[str(annotation.get("image_id"))] += _listed(annotation["caption"])
    if not captions:  # These are boxes or keypoints.
        return [{"image": _path(image), "image_id": image.get("id")} for image in pictures]
    named = [(_path(image), image.get("id")) for image in pictures]
    known = {str(key) for _, key in named}
    named += [("", key) for key in captions if key not in known]
    return [dict(image=name, caption=captions[str(key)], image_id=key) for name, key in named]


def _karpathy(image: Row) -> Row:
    texts = [_sentence(entry) for entry in _listed(image.get("sentences"))]
    return {"image": _path(image), "caption": texts, "split": image.get("split")}


def _sentence(entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    return entry.get("raw") or " ".join(map(str, entry.get("tokens") or ()))


def _path(image: Row) -> str:
    folder = str(image.get("filepath") or image.get("file_path") or "")
    name = str(image.get("file_name") or image.get("filename") or "")
    return folder if _names_image(folder) else posixpath.join(folder, name)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _names_image(value: object) -> bool:
    return isinstance(value, str) and files.suffix(value) in images.SUFFIXES
