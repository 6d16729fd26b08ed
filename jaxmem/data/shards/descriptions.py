"""The text files with which CLIP_benchmark describes a data set of tar shards.

Each split has a folder, such as `test`, with `0.tar`, `1.tar` and so on, and `nshards.txt`.
The other files are in the folder above.
"""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from jaxmem.data import splits
from jaxmem.data.storage import files
from jaxmem.data.storage.text import read_lines
from jaxmem.errors import UserError

SHARD_COUNT = "nshards.txt"
_CLASS_NAMES = "classnames.txt"
_TEMPLATES = "zeroshot_classification_templates.txt"
_KIND = "dataset_type.txt"
PATTERNS = tuple(f"*{name}" for name in (SHARD_COUNT, _CLASS_NAMES, _TEMPLATES, _KIND))


class Description(NamedTuple):
    """What the files beside some shards say. Each part is empty if its file is missing.

    Attributes:
        kind: "retrieval" if each line of a `.txt` member is a caption, and "multilabel" if a
            `.npy` member has a 0 or 1 for each class.
        class_names: The name of each label.
        templates: The prompts for zero-shot classification.
    """

    kind: str
    class_names: list[str]
    templates: list[str]


def beside(shard: str) -> Description:
    """Reads the files in a shard's folder, or in the one above if that is a split's folder."""
    folder = posixpath.dirname(shard)
    places = [folder]
    is_bucket = folder.partition("://")[2].count("/") == 0 and files.is_remote(folder)
    if not is_bucket and (splits.mark(posixpath.basename(folder)) or is_split_folder(folder)):
        places.append(posixpath.dirname(folder))

    def lines(name: str) -> list[str]:
        found = (read_lines(f"{place}/{name}") for place in places)
        return next(filter(None, found), [])

    kind = "".join(lines(_KIND)).lower()
    class_names = [] if kind == "retrieval" else lines(_CLASS_NAMES)
    return Description(kind, class_names, lines(_TEMPLATES))


def is_split_folder(folder: str) -> bool:
    """Whether the folder holds one split of such a data set."""
    return read_lines(f"{folder}/{SHARD_COUNT}") is not None


def declared_shards(folder: str, found: Sequence[str]) -> list[str]:
    """Returns the shards that a folder's `nshards.txt` stands for, which must all be `found`."""
    path = f"{folder}/{SHARD_COUNT}"
    count = "".join(read_lines(path) or ())
    if not count.isdecimal() or not int(count):
        raise UserError(f"{path} must hold the number of shards, not {count!r:.60}.")
    stems = {shard: posixpath.basename(shard).partition(".")[0] for shard in found}
    numbered = {int(stem): shard for shard, stem in stems.items() if stem.isdecimal()}
    if len(numbered) < len(found):  # They are named in some other way.
        numbered = dict(enumerate(found))
    missing = next((number for number in range(int(count)) if number not in numbered), None)
    if missing is not None:
        raise UserError(
            f"{path} says that there are {count} shards, but number {missing} is missing. Copy it "
            f"again, or give {folder}/*.tar as the path to use only those that are there."
        )
    return [numbered[number] for number in range(int(count))]
