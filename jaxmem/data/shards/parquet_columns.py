"""Finds the image, caption, label and mask in a Parquet schema, by type as well as by name."""

import contextlib
import json
import re
from typing import Any, NamedTuple

import pyarrow as pa

from jaxmem.data.source import NO_CAPTION
from jaxmem.data.splits import Request
from jaxmem.data.tables import columns
from jaxmem.errors import UserError

_MASK = re.compile(r"mask|annotation|label|segmentation")


class Fields(NamedTuple):
    """The columns to read. `class_names` are those stored for a label column of numbers."""

    columns: columns.Columns
    mask: str
    class_names: list[str]

    @classmethod
    def of(cls, schema: pa.Schema, data: Request, where: str) -> "Fields":
        """Returns the fields that a schema has, or raises if they are in doubt."""
        image_key = data.image_key
        caption_key = data.caption_key
        pictures = [field.name for field in schema if _holds_bytes(field.type)]
        masks = [x for x in pictures if _MASK.fullmatch(columns.canonical(x)) and x != image_key]
        images = [name for name in pictures if name not in masks]
        images = columns.candidates(images, "image") or images
        if len(images) == 1 and not (image_key or columns.candidates(images, "caption")):
            image_key = images[0]  # A picture is preferred to a file's name.
        objects = [field.name for field in schema if _holds_objects(field.type)]
        names = [x for x in schema.names if x not in masks + columns.candidates(objects, "label")]
        classes = _stored_classes(schema)
        labels = [caption_key] if caption_key in classes else columns.candidates(names, "label")
        labels = labels or list(classes)
        label = labels[0] if len(labels) == 1 else ""
        texts = columns.without_negatives(names, data.negative_key)
        uncaptioned = not caption_key and not columns.candidates(texts, "caption")
        if caption_key in classes or (uncaptioned and (masks or label)):
            caption_key = NO_CAPTION
        chosen = columns.choose(names, image_key, caption_key, where, data.negative_key)
        label = "" if label == chosen.caption else label
        return cls(chosen._replace(label=label), masks[0] if masks else "", classes.get(label, []))

    def check(self, schema: pa.Schema, where: str) -> None:
        """Raises unless another file can be read in the same way."""
        missing = [name for name in self.columns if name and name not in schema.names]
        if missing:
            difference = f"no column {missing[0]!r}"
        elif _stored_classes(schema).get(self.columns.label, self.class_names) != self.class_names:
            difference = "other classes"
        else:
            return
        raise UserError(f"{where} has {difference}, unlike the first file. Give files of one kind.")


def without_times(schema: pa.Schema) -> list[str]:
    """Returns the columns to keep. Python cannot hold every time that Arrow can."""
    return [x.name for x in schema if not re.search(r"(time|date|duration)\w*\[", str(x.type))]


def has_failures(schema: pa.Schema) -> bool:
    """Whether it is img2dataset's, which has a row for each image that it could not download."""
    return {"url", "key", "status", "error_message"} <= set(schema.names)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_objects(kind: pa.DataType) -> bool:
    """Whether its cells are neither plain values nor lists of them, as boxes are."""
    return pa.types.is_nested(kind.value_type if is_list(kind) else kind)


def _stored_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """Returns the names that the `datasets` library has stored for each column of classes."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        kinds = {k: _item_feature(k, x) for k, x in features if k in schema.names}
        named = {k: x["names"] for k, x in kinds.items() if "names" in x}
        return {k: [*map(str, x)] for k, x in named.items() if isinstance(x, list)}
    return {}


def _item_feature(name: str, feature: Any) -> Any:
    """Returns the feature of the items in a column of lists of labels, or else the column's own."""
    if name not in columns.candidates([name], "label"):
        return feature
    return feature[0] if isinstance(feature, list) else feature.get("feature", feature)
