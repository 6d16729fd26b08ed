"""Annotation files: where their images are, and which of their rows a split takes."""

import glob
import logging
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from jaxmem.data import splits
from jaxmem.data.folders.listing import some, stem
from jaxmem.data.storage import files
from jaxmem.data.tables.table import TableSource
from jaxmem.data.tables.table_file import TableFile
from jaxmem.errors import UserError

_HOLDS_NO_IMAGES = re.compile(r"annot|caption|karpathy|label|split|json|meta", re.IGNORECASE)


def open_document(table: TableFile, data: Mapping[str, Any]) -> TableSource:
    """Opens a COCO or Karpathy file that `data.path` names."""
    if find_images(table):
        logging.getLogger(__name__).info("The images of %s are in %s.", table.path, table.folder)
    source = TableSource([table], data)
    name = posixpath.basename(table.path)
    if not select_split(source, data) and splits.matching([name], data["split"]):
        source.split = data["split"]
    return source


def select_split(source: TableSource, data: Mapping[str, Any]) -> bool:
    """Keeps one split of a file whose entries name theirs. Returns whether it is such a file."""
    if not all(table.document and "split" in table.layout.names for table in source.tables):
        return False
    column = [name for table in source.tables for name in table.column("split")]
    if data["edition"] > 2 or not any(column):  # Since then, `marks` does it for all sources.
        return any(column)
    wanted = splits.choose(sorted({x or "train" for x in column}), data, source.tables[0].path)
    source.keep((name or "train") in wanted for name in column)
    source.split = data["split"]
    return True


def find_images(table: TableFile) -> bool:
    """Points a table at the folder that has its first images. Returns whether there is one."""
    names = [name.replace("\\", "/") for name in table.first_images if name]
    if any("://" in name for name in names):
        return any(map(files.is_remote, names))
    here, title = table.folder, stem(posixpath.basename(table.path))
    roots = [here] if here.count("/") < 3 and files.is_remote(here) else [here, _parent(here)]
    own = title.rpartition("_")[2]  # As in captions_train2017.
    inner = [f"/{own}", f"/images/{own}"] if splits.kind(own) else []
    guesses = [root + below for root in roots for below in (*inner, "", "/images")]
    for folder in [*guesses, os.getcwd()]:
        if any(files.exists(posixpath.join(folder, name)) for name in names):
            table.folder = folder
            return True
    if not _HOLDS_NO_IMAGES.match(posixpath.basename(here)):
        roots = [here]
    kind = splits.kind(title)
    for root in roots:
        for depth in ("*", "*/*"):
            if found := _folders_with(names, root, depth, kind):
                if found[1:]:
                    raise UserError(
                        f"The images of {table.path} could be those in {some(found)}. Move it "
                        "into the right folder, or put that folder into its image paths."
                    )
                table.folder = found[0]
                return True
    return False


def _folders_with(names: list[str], root: str, depth: str, kind: str) -> list[str]:
    """Two splits may use the same names for different images, so another's folder never fits."""
    for name in names:
        matches = files.matching(f"{glob.escape(root)}/{depth}/{glob.escape(name)}")
        folders = [path[: -len(name) - 1] for path in matches]
        for wanted in (kind, "") if kind else (None,):
            if found := [x for x in folders if wanted in (None, splits.kind(x[len(root) :]))]:
                return found
    return []


def _parent(folder: str) -> str:
    return folder.rpartition("/")[0]
