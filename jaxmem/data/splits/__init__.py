"""Decides which examples are for training, which are held out, and which are for testing.

Sources only report what they find: the names of files and folders, the cells of a column, and a
hash of each image. What those mean is settled here, for every kind of source alike.

- `request` holds what a config asks for.
- `names` recognises a split in a name, and `cells` in a column.
- `choosing` says which files, folders and rows `data.split` takes.
- `heldout` says which images `data.holdout` sets aside.
- `leaks` says whether an evaluation scores what a run trained on.
"""

from jaxmem.data.splits.cells import column_marks, split_columns
from jaxmem.data.splits.choosing import (
    NoSuchSplit,
    asked_for,
    choose,
    choose_files,
    choose_rows,
    is_for_training,
    one,
)
from jaxmem.data.splits.heldout import is_divided, is_held_out, with_copies_together
from jaxmem.data.splits.leaks import leak
from jaxmem.data.splits.names import (
    ALL,
    HELDOUT,
    among,
    folder_marks,
    is_test,
    is_test_folder,
    kind,
    mark,
    matching,
    path_marks,
    without_title,
)
from jaxmem.data.splits.request import Data, Request, for_evaluator, with_defaults

__all__ = [
    "ALL",
    "HELDOUT",
    "Data",
    "NoSuchSplit",
    "Request",
    "among",
    "asked_for",
    "choose",
    "choose_files",
    "choose_rows",
    "column_marks",
    "folder_marks",
    "for_evaluator",
    "is_divided",
    "is_for_training",
    "is_held_out",
    "is_test",
    "is_test_folder",
    "kind",
    "leak",
    "mark",
    "matching",
    "one",
    "path_marks",
    "split_columns",
    "with_copies_together",
    "with_defaults",
    "without_title",
]
