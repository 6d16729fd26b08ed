"""Files in the Hugging Face layout, from a local folder or from the hub."""

import functools
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime import adapters

_WORD = r"\w[\w.-]*"
_ID = re.compile(
    rf"(?P<repo>{_WORD}/{_WORD})(?P<before>(?:/{_WORD})*)"
    rf"(?:@(?P<revision>(?:refs/{_WORD}/)?\w[\w.%+-]*)(?P<after>(?:/{_WORD})*))?"
)
_STATUS = {
    401: "It is private, gated or misspelt. Check the name, or run `hf auth login`.",
    403: "Access is refused, by the model's terms or by a proxy. Ask for access, or give a folder.",
    404: "There is no such model or revision. Check the name.",
}
_ADAPTER_CONFIG = "adapter_config.json"
_OTHER_LAYOUTS = {"open_clip_config.json": "open_clip", "modules.json": "sentence-transformers"}


class _Id(NamedTuple):
    """The parts of an id on the hub. `subfolder` is empty, or starts with a slash."""

    repo: str
    subfolder: str
    revision: str

    @classmethod
    def parse(cls, name: str) -> "_Id":
        match = _ID.fullmatch(name)
        assert match
        parts = match.groupdict(default="")
        return cls(parts["repo"], parts["before"] + parts["after"], unquote(parts["revision"]))

    def path_of(self, name: str) -> str:
        return f"{self.subfolder}/{name}".lstrip("/")


class Repo:
    """A folder, or an id such as `owner/name`, `owner/name/subfolder` or `owner/name@revision`.

    A subfolder may also follow the revision, as in `owner/name@refs/pr/3/tokenizer`. So in other
    revisions than `refs/KIND/NAME`, a slash is written `%2F`.

    Files are downloaded one by one when asked for, and never again once they are in the cache.
    A PEFT adapter, alone or beside weights, stands for its base model with the adapter merged in.

    Attributes:
        source: The id, or the folder's absolute path.
    """

    def __init__(self, source: str) -> None:
        folder = Path(source).expanduser()
        self._id: _Id | None = None
        if source and folder.is_dir():
            self.source = str(folder.resolve())
        elif _ID.fullmatch(source) and not folder.exists():
            self.source = source
            self._id = _Id.parse(source)
        else:
            raise UserError(
                f"{source!r} is neither a folder nor a Hugging Face id (owner/name[@revision])."
            )

    def __truediv__(self, subfolder: str) -> "Repo":
        return Repo(f"{self.source}/{subfolder}")

    def find(self, name: str) -> Path | None:
        """Returns the local path of a file, or None if there is no such file."""
        if self._id:
            return _download(self._id.repo, self._id.path_of(name), self._id.revision)
        path = Path(self.source, name)
        return path if path.is_file() else None

    def find_optional(self, name: str) -> Path | None:
        """Like `find`, for a file that few models have: a cached one works without the hub."""
        return _download_optional(self.source, name) if self._id else self.find(name)

    def file(self, name: str) -> Path:
        """Returns the local path of a file that must exist."""
        path = self.find(name)
        if path:
            return path
        base = self.base()
        if base and name == "config.json":
            return base.file(name)
        remedy = "Give a model as save_pretrained writes it."
        for marker, library in _OTHER_LAYOUTS.items():
            if name == "config.json" and self.find_optional(marker):
                raise UserError(f"{self.source} has the layout of {library}. {remedy}")
        raise UserError(f"{self.source} has no {name}. {remedy}")

    def base(self) -> "Repo | None":
        """Returns the model that a PEFT adapter here names as its base, if there is an adapter."""
        if not self.find_optional(_ADAPTER_CONFIG):
            return None
        name = str(self.json(_ADAPTER_CONFIG).get("base_model_name_or_path") or "")
        try:
            base = Repo(name)
        except UserError as error:
            raise UserError(
                f"{self.source} holds a PEFT adapter, and its base model is missing: {error} "
                f"Correct base_model_name_or_path in {_ADAPTER_CONFIG}."
            ) from None
        if base.find_optional(_ADAPTER_CONFIG) and not base.find("config.json"):
            raise UserError(f"The base of the PEFT adapter {self.source} is no whole model: {name}")
        return base

    def with_any(self, *names: str) -> "Repo":
        """Returns itself if it has one of these files. For an adapter without, it is the base."""
        if any(self.find_optional(name) for name in names):
            return self
        return self.base() or self

    def json(self, name: str = "config.json") -> dict[str, Any]:
        """Returns the object in a JSON file."""
        path = self.file(name)
        try:
            value = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path} as JSON: {error}") from error
        if not isinstance(value, dict):
            raise UserError(f"{path} must hold a JSON object.")
        return value

    def tensors(self, stem: str = "model") -> dict[str, np.ndarray]:
        """Returns the arrays of `STEM.safetensors`, or of the shards that its index names."""
        if stem != "model" or not self.find_optional(_ADAPTER_CONFIG):
            return self._stored_tensors(stem)
        config = self.json(_ADAPTER_CONFIG)
        adapters.check(config, self.source)
        # As in `transformers`, only a local folder's own weights outrank those of the named base.
        is_whole = not self._id and any(Path(self.source).glob("model*.safetensors"))
        base = self if is_whole else self.base()
        assert base
        adapter = self._stored_tensors("adapter_model")
        return adapters.merge(base._stored_tensors(stem), adapter, config, self.source)

    def _stored_tensors(self, stem: str) -> dict[str, np.ndarray]:
        if stem == "model" and self.find("config.json"):
            named = self.json().get("transformers_weights") or ""
            stem = re.sub(r"\.safetensors(\.index\.json)?$", "", Path(named).name) or stem
        whole = self.find(f"{stem}.safetensors")
        if whole:
            return _read_tensors(whole)
        index = f"{stem}.safetensors.index.json"
        if not self.find(index):
            half = self.find(f"{stem}.fp16.safetensors")
            if half:
                return _read_tensors(half)
            raise UserError(
                f"{self.source} has no {stem}.safetensors. Pickled weights (.bin, .pt) are never "
                "read, because they can run code: save the model again as safetensors, or name a "
                "revision that has them, as in owner/name@refs/pr/1."
            )
        shards = sorted(set(self.json(index).get("weight_map", {}).values()))
        return {k: x for shard in shards for k, x in _read_tensors(self.file(shard)).items()}


def is_id(name: str) -> bool:
    """Whether it is like `owner/name`, and no part of it is a file or folder here."""
    return bool(_ID.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def dataset_folder(name: str) -> str:
    """Downloads a data set, or one subfolder of it, and returns where it is in the hub's cache."""
    import huggingface_hub

    hub_id = _Id.parse(name)
    try:
        folder = huggingface_hub.snapshot_download(
            hub_id.repo,
            repo_type="dataset",
            revision=hub_id.revision or None,
            allow_patterns=hub_id.path_of("*"),
        )
    except Exception as error:
        raise UserError(
            f"Cannot read {name}: no such file or folder. Nor can it be downloaded as a Hugging "
            f"Face data set: {_cause(error).replace('model', 'data set')}"
        ) from error
    return f"{folder}{hub_id.subfolder}"


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Writes a config file as `transformers` does."""
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a safetensors file that PyTorch's loaders accept."""
    from safetensors.numpy import save_file

    # The library writes an array's memory as it lies, so a transposed view must be copied.
    save_file({k: np.asarray(x, order="C") for k, x in tensors.items()}, path, {"format": "pt"})


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    import jax.numpy  # noqa: F401  It teaches NumPy bfloat16.
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Fetch or save it again.") from error


def _download(repo_id: str, name: str, revision: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(repo_id, name, revision=revision or None)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None  # Else known to be absent.
        return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=revision or None))
    except Exception as error:  # The HTTP client's errors have no base class in common.
        is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_unreachable:
            return None
        source = f"{repo_id}@{revision}" if revision else repo_id
        raise UserError(
            f"{source} is not a local folder, and its {name} cannot be downloaded: {_cause(error)}"
        ) from error


@functools.cache
def _download_optional(source: str, name: str) -> Path | None:
    import huggingface_hub

    try:
        return Repo(source).find(name)
    except UserError as error:
        # A mirror's 404 may not say that it is the file that is missing.
        if _status(error) != 404 and not huggingface_hub.constants.HF_HUB_OFFLINE:
            logging.getLogger(__name__).warning("Going on without %s. %s", name, error)
        return None


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, if the server answered."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None and error.__cause__:
        return _status(error.__cause__)
    return status


def _cause(error: BaseException) -> str:
    """Returns why a download failed. `huggingface_hub` words even a refusal as an outage."""
    status = _status(error)
    if status is not None:
        return f"the server answered HTTP {status}. {_STATUS.get(status, 'Try again later.')}"
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
