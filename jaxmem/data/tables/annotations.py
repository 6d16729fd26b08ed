"""Annotation files: where their images are, and which of their rows a split takes."""

import glob
import logging
import os
import posixpath
import re

from jaxmem.data import splits
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.tables.file import TableFile
from jaxmem.data.tables.table import TableSource
from jaxmem.errors import UserError

_HOLDS_NO_IMAGES = re.compile(r"annot|caption|karpathy|label|split|json|meta", re.IGNORECASE)


def open_document(table: TableFile, data: Request) -> TableSource:
    """Opens a COCO or Karpathy file that `data.path` names."""
    if find_images(table):
        logging.getLogger(__name__).info("The images of %s are in %s.", table.path, table.folder)
    source = TableSource([table], data)
    name = posixpath.basename(table.path)
    if not select_split(source, data) and splits.matching([name], data.split):
        source.split = data.split
    return source


def select_split(source: TableSource, data: Request) -> bool:
    """Returns whether a document's entries name their split. With `ignore_marks`, keeps one."""
    if not all(table.document and "split" in table.format.names for table in source.tables):
        return False
    column = [name for table in source.tables for name in table.column("split")]
    if not data.ignore_marks or not any(column):  # `marks.select` will choose the rows.
        return any(column)
    wanted = splits.choose(sorted({x or "train" for x in column}), data, source.tables[0].path)
    source.keep((name or "train") in wanted for name in column)
    source.split = data.split
    return True


def find_images(table: TableFile) -> bool:
    """Points a table at the folder that has its first images. Returns whether there is one."""
    names = [name.replace("\\", "/") for name in table.first_images if name]
    if any("://" in name for name in names):
        return any(map(files.is_remote, names))
    folder = _usual_folder(table, names)
    if folder is None:
        folder = _searched_folder(table, names)
    if folder is None:
        return False
    table.folder = folder
    return True


def _usual_folder(table: TableFile, names: list[str]) -> str | None:
    """Returns the first of the usual places, such as `../images`, that has one of the images."""
    split = _title(table).rpartition("_")[2]  # As in captions_train2017.
    inner = [f"/{split}", f"/images/{split}"] if splits.kind(split) else []
    guesses = [root + below for root in _roots(table) for below in (*inner, "", "/images")]
    for folder in [*guesses, os.getcwd()]:
        if any(files.exists(posixpath.join(folder, name)) for name in names):
            return folder
    return None


def _searched_folder(table: TableFile, names: list[str]) -> str | None:
    """Looks two levels down from the table, and from its parent if it is in `annotations`."""
    is_apart = _HOLDS_NO_IMAGES.match(posixpath.basename(table.folder))
    kind = splits.kind(_title(table))
    for root in _roots(table) if is_apart else [table.folder]:
        for depth in ("*", "*/*"):
            found = _folders_with(names, root, depth, kind)
            if len(found) > 1:
                raise UserError(
                    f"The images of {table.path} could be those in {', '.join(found[:5])}. Move "
                    "it into the right folder, or put that folder into its image paths."
                )
            if found:
                return found[0]
    return None


def _folders_with(names: list[str], root: str, depth: str, kind: str) -> list[str]:
    """Returns the folders at that depth that have one of the images.

    Two splits may use the same names for different images, so a folder of another `kind` of split
    never fits.
    """
    for name in names:
        matches = files.matching(f"{glob.escape(root)}/{depth}/{glob.escape(name)}")
        folders = [path[: -len(name) - 1] for path in matches]
        if kind:
            kinds = {folder: splits.kind(folder[len(root) :]) for folder in folders}
            unnamed = [folder for folder in folders if not kinds[folder]]
            folders = [folder for folder in folders if kinds[folder] == kind] or unnamed
        if folders:
            return folders
    return []


def _roots(table: TableFile) -> list[str]:
    """Returns the table's folder, and its parent unless it is a whole bucket."""
    here = table.folder
    is_bucket = files.is_remote(here) and here.count("/") < 3
    return [here] if is_bucket else [here, here.rpartition("/")[0]]


def _title(table: TableFile) -> str:
    return posixpath.splitext(posixpath.basename(table.path))[0]
