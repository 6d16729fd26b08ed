"""Puts a finished export in its place, among whatever files are there already."""

import json
import logging
from pathlib import Path

from etils import epath

from jaxmem.workdir.runs import in_bucket

_RIVALS = {
    "model.safetensors": ["adapter_config.json"],
    "model.safetensors.index.json": ["adapter_config.json", "model.safetensors"],
    "diffusion_pytorch_model.safetensors": ["diffusion_pytorch_model.safetensors.index.json"],
    "adapter_config.json": ["config.json"],
    "open_clip_config.json": ["adapter_config.json", "config.json"],
    "model_index.json": ["config.json"],
    "preprocessor_config.json": ["processor_config.json"],
    "config.json": ["modules.json", "open_clip_config.json"],
}
"""For a file of an export, those of an earlier model that would be read instead, or on top."""
_TOKENIZER_RIVALS = ["added_tokens.json", "special_tokens_map.json", "tokenizer.json"]


def publish(draft: Path, target: epath.Path) -> None:
    """Moves a file or a folder. It replaces files of the same name, and deletes no other."""
    if draft.is_file():
        if in_bucket(target):
            epath.Path(draft).copy(target, overwrite=True)
        else:
            draft.replace(target)
        return
    if not in_bucket(target) and not target.exists():
        draft.rename(target)
        return
    rivals = _rivals(draft)
    target.mkdir(exist_ok=True)
    for child in sorted(draft.iterdir()):
        publish(child, target / child.name)
    for name in rivals:
        if (target / name).exists():
            _set_aside(target / name)


def follow_umask(draft: Path) -> None:
    """Gives all files in a new folder the usual permissions. `safetensors` writes private ones."""
    usual = draft.stat().st_mode & 0o666
    for path in draft.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.stat().st_mode & 0o666 != usual:
            path.chmod(usual)


def _rivals(draft: Path) -> list[str]:
    """Returns the names of the files that would change what this folder means."""
    written = {path.name for path in draft.iterdir()}
    rivals = {rival for name in written for rival in _RIVALS.get(name, ())}
    if "tokenizer_config.json" in written:
        settings = json.loads((draft / "tokenizer_config.json").read_bytes())
        is_siglip = settings.get("tokenizer_class") == "SiglipTokenizer"
        if not (is_siglip and "added_tokens_decoder" in settings):  # That reads none of them.
            rivals.update(_TOKENIZER_RIVALS)
    return sorted(rivals - written)


def _set_aside(path: epath.Path) -> None:
    aside = path.with_name(f"{path.name}.old")
    number = 1
    while aside.exists():
        number += 1
        aside = path.with_name(f"{path.name}.old{number}")
    path.rename(aside)
    logging.getLogger(__name__).warning(
        "%s belongs to an earlier model and would change this one, so it was renamed to %s.",
        path,
        aside.name,
    )
