"""Whether an evaluation would by mistake score examples that a run trained on."""

import fnmatch
import glob
import itertools
import os
import re

import braceexpand

from jaxmem.data.splits import slices
from jaxmem.data.splits.heldout import is_divided
from jaxmem.data.splits.names import ALL, HELDOUT, is_test_folder, kind, mark
from jaxmem.data.splits.request import Data, Request, for_evaluator

_HOLDOUT_KEYS = ("image_key", "ignore_marks", "simple_holdout", "plain_folder")
"""Beside the share and the split, what decides which images of a path are held out."""
_NAMES_COMPARED = 100_000


def leak(train_data: Data, eval_data: Data) -> str | None:
    """Says why an evaluation would by mistake score examples that a run trained on, if it would.

    It compares names and settings, and reads no example. To ask for the training split is no
    mistake.

    Args:
        train_data: The run's `input.data`.
        eval_data: An evaluator's `data`, as it is written or as `for_evaluator` completes it.

    Returns:
        The cause and the remedy, or None.
    """
    train = Request.of(train_data)._replace(training=True)
    scored = Request.of(for_evaluator(train_data, eval_data))
    if not _is_same_data(train, scored):
        return None
    if scored.split == HELDOUT and train.split != HELDOUT:
        return _heldout_leak(train, scored)
    if not train.path:
        return slices.leak(train.split, scored.split)
    cause = _file_leak(train, scored)
    if cause or eval_data.get("split"):
        return cause
    return _shard_leak(train, scored)


def _heldout_leak(train: Request, scored: Request) -> str | None:
    """Finds settings under which "heldout" is not what the run held out."""
    share = train.holdout
    wanted = scored.holdout
    if not wanted or _are_apart(train, scored.holdout_from):
        return None
    if not is_divided(train):
        cause = f"with split={train.split}" if share else "with holdout=0"
        return (
            f"The run trained {cause} and held nothing out, so it has seen the split 'heldout'. "
            "Evaluate on other data, or train in a new workdir with input.data.holdout set."
        )
    if wanted > share:
        return (
            f"The run held out a share of {share}, so it has trained on some of what "
            f"holdout={wanted} sets aside. Evaluate with holdout={share}."
        )
    used, given = train._asdict(), scored._asdict()
    keys = _HOLDOUT_KEYS if train.path else ("image_key",)
    settings = ", ".join(f"{key}={used[key]!r}" for key in keys if used[key] != given[key])
    if settings:
        return (
            f"The run chose its held-out images with {settings}, and other values may choose "
            "some that it trained on. Evaluate with the run's values."
        )
    own, others = _patterns(train), _patterns(scored)
    if own[: len(others)] != others and any(map(os.path.exists, own)):
        return (
            f"The run chose its held-out images from {train.path}, and {scored.path} may "
            "give some that it trained on. Evaluate with the run's path."
        )
    return None


def _are_apart(train: Request, split: str) -> bool:
    """Whether the run's split and another of the same data have no example in common."""
    if not train.path:
        return not slices.overlap(train.split, split)
    kinds = {kind(train.split), kind(split)}
    if len(kinds) == 1 or "" in kinds:
        return False
    return "train" not in kinds or all(map(_has_training_split, _patterns(train)))


def _file_leak(train: Request, scored: Request) -> str | None:
    """Finds test files that the run took in among others, or in place of a training split."""
    own, others = _patterns(train), _patterns(scored)
    remedy = "Evaluate on other data, or train in a new workdir without it."
    if own == others:
        is_test = kind(scored.split) in ("validation", "test")
        if is_test and _took_everything(train, scored):
            return (
                f"The run trained on all of {train.path}, with its split {scored.split!r}. {remedy}"
            )
        return None
    for pattern, other in itertools.product(own, others):
        is_test = kind(os.path.basename(other)) in ("validation", "test")
        if not is_test or own == [other] or other.endswith(".parquet"):
            continue
        is_named = any(_names(name, other) for name in _expanded(pattern))
        takes_all = "*" in pattern or train.plain_folder or not _has_training_split(pattern)
        is_heedless = train.split == ALL or (train.ignore_marks and takes_all)
        if is_named or (is_heedless and _covers(pattern, other)):
            return f"The run trained on {train.path}, which takes in {other}. {remedy}"
    return None


def _shard_leak(train: Request, scored: Request) -> str | None:
    """Finds unmarked shards that the run took in. To score its first shards is no mistake."""
    own = _patterns(train)
    for pattern, other in itertools.product(own, _patterns(scored)):
        if other in own or not other.endswith(".tar") or train.split != "train":
            continue
        shards = f"{pattern}/*.tar" if pattern == os.path.dirname(other) else pattern
        shared = os.path.commonprefix([shards, other]).rfind("/")  # noqa: RUF071 (it keeps gs://)
        if not shards.endswith(("*", ".tar")) or mark(other[shared:]):
            continue
        if _covers(shards, other) and _first_file(shards) != _first_file(other):
            return (
                f"The run trained on {train.path}, which takes in {scored.path}. Evaluate "
                'on shards that it left out, or add split="train" to score training data.'
            )
    return None


def _first_file(pattern: str) -> str:
    name = _expanded(pattern)[0]
    return min(glob.glob(name, recursive=True), default=name)


def _names(name: str, other: str) -> bool:
    """Whether a path or pattern asks for the test files of `other` by their name."""
    is_marked = kind(os.path.basename(name)) == kind(os.path.basename(other))
    return is_marked and (_covers(name, other) or fnmatch.fnmatchcase(name, other))


def _took_everything(train: Request, scored: Request) -> bool:
    """Whether the run's split was the test split, or took it in by ignoring marks."""
    if train.split != "train":
        return train.split == ALL
    patterns = _patterns(train)
    if all(map(_is_test_by_name, patterns)):
        return True
    if any(_spells_out(pattern, scored.split) for pattern in patterns):
        return True
    if train.plain_folder and any(map(_is_plain_folder, patterns)):
        return True
    if not train.ignore_marks:
        return False
    if not any(map(_has_training_split, patterns)):
        return True
    unmarked = re.compile(r"\.(tar|tgz|csv|tsv|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
    return not scored.ignore_marks and any(map(unmarked.search, patterns))


def _is_plain_folder(pattern: str) -> bool:
    """Whether `data.plain_folder` applies: it is a local folder, but not of TFDS or of Parquet."""
    if not os.path.isdir(pattern) or os.path.exists(f"{pattern}/dataset_info.json"):
        return False
    return not any(glob.iglob("**/*.parquet", root_dir=pattern, recursive=True))


def _spells_out(pattern: str, split: str) -> bool:
    """Whether braces name the split, as in `{train,test}-*.tar`. Parquet files are not so taken."""
    choices = ",".join(re.findall(r"\{(.*?)\}", pattern)).split(",")
    return kind(split) in map(kind, choices) and not pattern.endswith((".parquet", ".pq"))


def _is_test_by_name(pattern: str) -> bool:
    """Whether it is a folder like `test` or files like `test-*.tar`, with no splits inside."""
    name = os.path.basename(pattern)
    if os.path.isdir(pattern):
        return is_test_folder(name) and not any(map(kind, os.listdir(pattern)))
    if re.fullmatch(r"[\d{}.,*]+\.tar", name):  # As in `test/{0..9}.tar`.
        return is_test_folder(os.path.basename(os.path.dirname(pattern)))
    return "{" not in name and is_test_folder(os.path.splitext(name)[0])


def _has_training_split(pattern: str) -> bool:
    """Whether `train` means a split of its own there, as far as names on a local disk tell."""
    if not os.path.isdir(pattern):
        return kind(os.path.basename(pattern)) in ("", "train")
    below = (glob.iglob(depth, root_dir=pattern) for depth in ("*", "*/*", "*/*/*"))
    kinds = set()
    for name in itertools.islice(itertools.chain(*below), _NAMES_COMPARED):
        kinds.add(kind(name))
        if "train" in kinds:
            return True
    return kinds <= {""}


def _is_same_data(train: Request, scored: Request) -> bool:
    if not train.path and not scored.path:
        return train.name.partition(":")[0] == scored.name.partition(":")[0]  # Of any version.
    for own, other in itertools.product(_patterns(train), _patterns(scored)):
        is_gone = "://" not in own and not glob.glob(_expanded(own)[0])
        has_moved = is_gone and os.path.basename(own) == os.path.basename(other)
        if has_moved or _covers(own, other) or _covers(other, own):
            return True
    return False


def _patterns(data: Request) -> list[str]:
    """Returns the parts of `data.path`, each spelled in one way."""
    parts = [part.strip().removeprefix("file://") for part in data.path.split("::") if part]
    return [
        part.rstrip("/") if "://" in part else os.path.realpath(os.path.expanduser(part))
        for part in parts
    ]


def _expanded(pattern: str) -> list[str]:
    try:
        return list(itertools.islice(braceexpand.braceexpand(pattern), _NAMES_COMPARED))
    except ValueError:  # The braces are a part of the name.
        return [pattern]


def _covers(pattern: str, other: str) -> bool:
    """Whether a path or pattern takes in the first or last file of another."""
    others = _expanded(other)
    for name, path in itertools.product(_expanded(pattern), {others[0], others[-1]}):
        if path == name or path.startswith(f"{name}/"):
            return True
        is_as_deep = "**" in name or name.count("/") == path.count("/")
        if "*" in name and is_as_deep and fnmatch.fnmatchcase(path, name):
            return True
    return False
