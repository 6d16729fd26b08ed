"""Makes the relative paths in a config absolute, so that they hold in any working directory."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmem.runtime.hub import split_scheme

_DATA_PATHS = ("path", "mask_path", "data_dir")
_TEACHER = ("teacher",), ("teacher_config", "source")
_BRACES = re.compile(r"\{([^{},]*?)(?:,|\.\.)[^{}]*\}")
"""Its group is the first name that a pair of braces stands for."""
_QUOTED = re.compile(r"""\br?"([^"]*)"|\br?'([^']*)'|"([^"]*)"|'([^']*)'""")
_TOKENIZER_FILES = ("tokenizer*.json", "*.model", "vocab.txt")


def anchored(value: Any, folders: Sequence[Path], keys: tuple[str, ...] = ()) -> Any:
    """Returns a plain config whose relative paths start at the first of `folders` that has them.

    Those are the paths of data and of weights, the tokenizers in a `pp`, and any other value that
    names a file with a suffix. What none of the folders has, such as a hub's id, is kept.
    `keys` is the way from the config's root to `value`.
    """
    if isinstance(value, dict):
        return {key: anchored(item, folders, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, Path):
        return Path(_absolute(str(value), folders))
    if not isinstance(value, str) or not value:
        return value
    section, key = keys[0], keys[-1]
    if key in _DATA_PATHS:
        return "::".join(_absolute(part.strip(), folders) for part in value.split("::"))
    if section == "model_init" or keys in _TEACHER:
        scheme, rest = split_scheme(value)
        if "://" in value or scheme.startswith("hf"):
            return value
        source, colon, subtree = rest.partition(":")
        return scheme + _absolute(source, folders) + colon + subtree
    if "pp" in key.split("_"):
        return _QUOTED.sub(lambda match: _argument(match, folders), value)
    return _absolute(value, [folder for folder in folders if _is_file(folder / value)])


def _absolute(pattern: str, folders: Sequence[Path]) -> str:
    if not pattern or os.path.isabs(pattern) or "://" in pattern:
        return pattern
    first = glob.escape(_BRACES.sub(r"\1", pattern)).replace("[*]", "*")
    for folder in folders:
        matches = glob.iglob(first, root_dir=folder, recursive=True)
        if os.path.exists(folder / pattern) or any(matches):
            return os.path.abspath(folder / pattern)
    return pattern


def _argument(match: re.Match[str], folders: Sequence[Path]) -> str:
    """Anchors an op's quoted argument. Most are keys such as "image", which a folder may share."""
    text = match[match.lastindex or 0]
    places = [x for x in folders if _is_file(x / text) or _is_tokenizer(x / text)]
    path = _absolute(text, places)
    return match[0] if path == text else repr(path)


def _is_file(path: Path) -> bool:
    return bool(path.suffix) and os.path.isfile(path)


def _is_tokenizer(path: Path) -> bool:
    return any(any(glob.iglob(pattern, root_dir=path)) for pattern in _TOKENIZER_FILES)


def is_same_source(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether a config's data is a run's, which may have moved to another folder."""
    paths = stored["path"], anchored(dict(given), [Path.cwd()])["path"]
    return stored["name"] == given["name"] and len({Path(path).name for path in paths}) == 1
