"""Keeps a run's tokenizers in its workdir, for the day that the model they came with is gone."""

import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from jaxmem import trees
from jaxmem.errors import UserError
from jaxmem.runtime import devices
from jaxmem.runtime.hub import Repo

_CALL = re.compile(r"tokenize\([^|]*")
_QUOTED = re.compile(r"""(["'])(.+?)\1""")
_KEY = re.compile(r"""\b(in|out)?key\s*=\s*(["']).*?\2""")
"""It names an entry of an example, which may look like a model's id, as "captions/text" does."""
_MAIN_FILES = ("tokenizer_config.json", "tokenizer.json", "spiece.model", "tokenizer.model")
_FILES = (
    *_MAIN_FILES,
    "added_tokens.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "vocab.json",
    "vocab.txt",
)


def store(workdir: epath.Path, values: Mapping[str, Any]) -> dict[str, str]:
    """Copies the tokenizers of a plain config, and returns each one's place in the workdir."""
    texts = [x for x in trees.flatten(values).values() if isinstance(x, str)]
    calls = [call for text in texts for call in _CALL.findall(text)]
    names = {name for call in calls for _, name in _QUOTED.findall(_KEY.sub("", call))}
    places = {}
    for name in sorted(names):
        contents = {file.name: file.read_bytes() for file in _files(name)}
        if contents:
            folder = _write(workdir, contents)
            is_one_file = Path(name).expanduser().is_file()
            places[name] = f"{folder}/{Path(name).name}" if is_one_file else folder
    return places


def with_copies(value: Any, workdir: epath.Path, places: Mapping[str, str]) -> Any:
    """Returns a plain config in which each tokenizer that is gone is replaced by its copy."""

    def replace(quoted: re.Match[str]) -> str:
        name = quoted[2]
        if name not in places or _files(name):
            return quoted[0]
        logging.getLogger(__name__).info("%s is gone, so the workdir's copy tokenizes.", name)
        return repr(_local_path(workdir, places[name]))

    if isinstance(value, dict):
        return {key: with_copies(item, workdir, places) for key, item in value.items()}
    if isinstance(value, str):
        return _CALL.sub(lambda call: _QUOTED.sub(replace, call[0]), value)
    return value


def _files(name: str) -> list[Path]:
    """Returns the files of the tokenizer that `name` is. It has none if it is built in, or gone."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    try:
        repo = Repo(name).with_any(*_MAIN_FILES)
        first = next(filter(None, map(repo.find_optional, _MAIN_FILES)), None)
    except UserError:
        return []
    # Of a hub's model, that folder has what loading the tokenizer has downloaded.
    return [first.parent / x for x in _FILES if (first.parent / x).is_file()] if first else []


def _write(workdir: epath.Path, contents: Mapping[str, bytes]) -> str:
    """Writes the files in a folder that is named after their contents, and returns that name."""
    digest = hashlib.sha256()
    for name, content in contents.items():
        digest.update(name.encode() + content)
    folder = workdir / f"tokenizer-{digest.hexdigest()[:8]}"
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        file = folder / name
        if not file.exists() or file.stat().length != len(content):  # A kill may have cut it.
            file.write_bytes(content)
    return folder.name


def _local_path(workdir: epath.Path, place: str) -> str:
    """Returns a copy's path on this machine. One in a bucket is downloaded."""
    if "://" not in str(workdir):
        return str(workdir / place)
    folder, _, _ = place.partition("/")
    local = devices.cache_folder()
    (local / folder).mkdir(parents=True, exist_ok=True)
    for file in (workdir / folder).iterdir():
        (local / folder / file.name).write_bytes(file.read_bytes())
    return str(local / place)
