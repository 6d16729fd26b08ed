"""Recognises splits in the names of folders and files."""

import collections
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence

HELDOUT = "heldout"
"""The split that `data.holdout` sets aside."""

ALL = "all"
"""The split that disregards all marks."""

_KINDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_RARER_KINDS = {
    **dict.fromkeys(("trainval", "trainaug", "trn"), "train"),
    **dict.fromkeys(("eval", "evaluation", "validate", "minival"), "validation"),
    **dict.fromkeys(("holdout", "heldout", "held_out", "held-out", "hold_out", "tst"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_KINDS)})(?=(set|data|images)?(?![a-z]))")
_RARER_WORD = re.compile(rf"(?<![a-z])({'|'.join(_RARER_KINDS)})(?=(set|data)?(?![a-z]))")
_FILLER = re.compile(r"[\W\d_]|sets?|data(set)?|images?|imgs?|split|shards?|public|private")
_ALSO_CLASSES = ("valid", "dev")
"""Folders of these names are taken for splits only beside a training split."""
_DIGITS = re.compile(r"\d+")
_FILE = re.compile(r"\.[a-z]\w*$", re.IGNORECASE)


def kind(name: str) -> str:
    """Returns "train", "validation" or "test" for a name like `captions_val2017`, else ""."""
    word = _WORD.search(name.lower())
    return _KINDS[word[1]] if word else ""


def mark(name: str) -> str:
    """Like `kind`, but also knows rarer words, such as `eval` and `PublicTest`."""
    return _mark(_DIGITS.sub("0", name))  # Thousands of shards differ only in their numbers.


@functools.lru_cache(maxsize=1024)
def _mark(name: str) -> str:
    if kind(name):
        return kind(name)
    rarer = _RARER_WORD.search(name.lower())
    return _RARER_KINDS[rarer[1]] if rarer else kind(_spaced(name))


def is_test(name: str) -> bool:
    """Whether the name is that of a validation or test split."""
    return mark(name) in ("validation", "test")


def is_test_folder(name: str) -> bool:
    """Whether a folder's name says nothing else, as `test2017` does and `test_tube` does not."""
    return is_test(name) and not _rest(name) and name.lower() not in _ALSO_CLASSES


def among(folders: Collection[str]) -> list[str]:
    """Returns the folders that are splits. A class such as `train` or `test_tube` is none."""
    alike = collections.defaultdict(list)
    for name in sorted(filter(kind, folders)):
        other_words = _WORD.sub("", name.lower(), count=1)
        alike[re.sub(r"[\W\d_]", "", other_words)].append(name)
    if len(alike[""]) == len(folders):
        return alike[""]
    found = max(alike.values(), key=len)
    has_several_kinds = len(set(map(kind, found))) > 1
    return found if has_several_kinds and 2 * len(found) >= len(folders) else []


def matching(names: Iterable[str], split: str, kind_of: Callable[[str], str] = kind) -> list[str]:
    """Returns the names that `split` means. `val` means `valid` too, and `val2017` only that."""
    split = split.lower()
    if split in _KINDS and split != "restval":
        return [name for name in names if kind_of(name) == _KINDS[split]]
    word = re.compile(rf"(?<![a-z\d]){re.escape(split)}(?![a-z\d])")
    return [name for name in names if word.search(name.lower())]


def path_marks(paths: Sequence[str], *, images: bool = False) -> list[str]:
    """Returns the part of each relative path that names its split, or "" if no part does.

    Any such word marks a shard or table. The name of a folder, or of one of the `images`, may
    instead describe its content, so it needs a training split that is named alike. `test` does not.
    """
    folders = {name for path in paths for name in path.split("/")[:-1]}
    last = {path.rpartition("/")[2] for path in paths}
    stored = set() if images else set(filter(_FILE.search, last))
    if not images:
        folders |= last - stored
    short = without_title(stored)
    marking = {*filter(mark, short.values()), *filter(is_test_folder, folders), *_alike(folders)}
    if images:
        marking |= _marked_images(last)
    tests = set(filter(is_test, marking))

    def deciding(path: str) -> str:
        names = (short.get(name, name) for name in path.split("/"))
        parts = [name for name in names if name in marking]
        tests_first = [name for name in parts if name in tests] + parts
        return tests_first[0] if tests_first else ""

    return [deciding(path) for path in paths] if marking else [""] * len(paths)


def folder_marks(paths: Iterable[str]) -> list[str]:
    """Returns the folder that names each image's split. It is empty unless both kinds occur."""
    folders = [path.replace("\\", "/").rpartition("/")[0] + "/" for path in paths]
    root = os.path.commonprefix(folders).rpartition("/")[0]  # noqa: RUF071 (it keeps gs://)
    found = path_marks([folder[len(root) :] for folder in folders])
    kinds = set(map(mark, set(found)))
    return found if "train" in kinds and any(map(is_test, kinds)) else []


def without_title(names: Collection[str]) -> dict[str, str]:
    """Maps each name to what follows a title that all share, if that title sounds like a split.

    The files of a data set called `train_tickets` thus become `train-0.tar` and `test-0.tar`.
    """
    shared = os.path.commonprefix(list(names))  # noqa: RUF071 (they are names, not paths)
    title = re.sub(r"[^\W_]*$", "", shared)
    rests = {name: name.removeprefix(title) for name in names}
    if mark(title) and any(map(mark, rests.values())):
        return rests
    return {name: name for name in names}


def is_bare(name: str) -> bool:
    """Whether a name is that of a split and says nothing else, unlike `test_tube`."""
    return bool(mark(name)) and not _rest(name)


def _marked_images(names: Collection[str]) -> set[str]:
    """Returns names like `train_1.jpg` and `test_1.jpg`, if most of the images are so named."""
    titles = {name: _DIGITS.sub("", name) for name in names if _DIGITS.search(name)}
    named = set(among(set(titles.values())))
    marked = {name for name, title in titles.items() if title in named}
    has_both = len(set(map(kind, named))) > 1
    return marked if has_both and 2 * len(marked) > len(names) else set()


def _alike(folders: Collection[str]) -> list[str]:
    """Returns names like `seg_train` and `seg_test`, which differ only in their split."""
    groups = collections.defaultdict(list)
    for name in filter(mark, folders):
        groups[_rest(name)].append(name)
    return [name for group in groups.values() if len(set(map(mark, group))) > 1 for name in group]


def _rest(name: str) -> str:
    """Returns what a name says beside its split."""
    words = _RARER_WORD.sub("", _WORD.sub("", _spaced(name).lower()))
    return _FILLER.sub("", words)


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
