"""Files in the Hugging Face layout, from a local folder or from the hub."""

import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime import adapters, layouts, tensor_files
from jaxmem.runtime.layouts import LAYOUTS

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
_ADAPTER_CONFIG = LAYOUTS["PEFT"].config
_MODEL_LAYOUTS = ("transformers", "open_clip", "timm")
_INDEX = ".index.json"
_HUB_SCHEMES = ("hf-hub:", "hf_hub:")
_LOCAL_SCHEME = "local-dir:"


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
    revisions than `refs/KIND/NAME`, a slash is written `%2F`. `hf-hub:` or `local-dir:` may come
    first. A file of weights, such as `epoch_3.pt`, stands for its folder with just those weights.

    Files are downloaded one by one when asked for, and never again once they are in the cache.
    A PEFT adapter, alone or beside weights, stands for its base model with the adapter merged in.

    Attributes:
        source: The id, or the folder's absolute path.
        weights_file: The name of the file of weights that was given. Else it is empty.
    """

    def __init__(self, source: str) -> None:
        scheme, name = split_scheme(source)
        path = Path(name).expanduser()
        is_local = bool(name) and scheme not in _HUB_SCHEMES and path.exists()
        names_weights = name.endswith(tensor_files.SUFFIXES)
        self._id: _Id | None = None
        self.weights_file = ""
        if is_local and path.is_dir():
            self.source = str(path.resolve())
        elif is_local and names_weights:
            self.source, self.weights_file = str(path.parent.resolve()), path.name
        elif names_weights and scheme not in _HUB_SCHEMES:
            raise UserError(
                f"There is no file {name}. For one on the hub, write hf-hub:owner/name/{path.name}."
            )
        elif not is_local and scheme != _LOCAL_SCHEME and _ID.fullmatch(name):
            if names_weights and name.count("/") > 1:
                name, _, self.weights_file = name.rpartition("/")
            # The scheme is kept where a folder has the id's name, as `hf download` may make one.
            self.source = scheme + name if Path(name).exists() else name
            self._id = _Id.parse(name)
        else:
            raise UserError(
                f"{source!r} is neither a folder nor a Hugging Face id (owner/name[@revision])."
            )

    def __truediv__(self, subfolder: str) -> "Repo":
        scheme = _HUB_SCHEMES[0] if self._id else ""
        return Repo(f"{scheme}{split_scheme(self.source)[1]}/{subfolder}")

    def __str__(self) -> str:
        return f"{self.source}/{self.weights_file}" if self.weights_file else self.source

    @functools.cached_property
    def layout(self) -> str:
        """The library that saved the model, such as "transformers", "open_clip" or "timm".

        For an adapter, it is that of the base model.
        """
        if self.weights_file:
            by_names = layouts.of_arrays(tensor_files.read(self.file(self.weights_file)))
            if by_names == "PEFT":
                raise UserError(f"{self} is a part of a PEFT adapter. Give its folder.")
            if by_names:
                return by_names
        found = self._marked_layout()
        if found == "PEFT":
            return self._named_base().layout
        if found:
            return found
        markers = ", ".join(dict.fromkeys(LAYOUTS[name].config for name in _MODEL_LAYOUTS))
        if self.weights_file:
            raise UserError(
                f"The names in {self} are none that jaxmem knows, and none of {markers} is beside "
                "it. Give a model of transformers, open_clip or timm."
            )
        if self._id:
            raise UserError(
                f"{self} is not a local folder, and the hub has none of {markers} for it. There "
                "may be no such model or revision. Check the name."
            )
        raise UserError(
            f"{self} has none of {markers}. Give a model as transformers, open_clip or timm saves "
            "it, or the path of one file of weights."
        )

    def _marked_layout(self) -> str | None:
        """Returns the first layout whose config file is here."""
        path = self._first_of([layout.config for layout in LAYOUTS.values()])
        if not path:
            return None
        named = {name: x for name, x in LAYOUTS.items() if x.config == path.name}
        for name, layout in named.items():
            if not layout.key or layout.key in self.json(path.name):
                return name
        # A config.json that names no model. The readers of `transformers` say what it lacks.
        return "open_clip" if self.find_optional(LAYOUTS["open_clip"].config) else "transformers"

    def expect(self, *readable: str) -> None:
        """Refuses the model by the name of its layout, unless that is one of `readable`."""
        if self.layout not in readable:
            raise UserError(
                f"{self} has the layout of {self.layout}, which is not read here. Give a model as "
                f"{' or '.join(readable)} saves it."
            )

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
        if base and name in (LAYOUTS[layout].config for layout in _MODEL_LAYOUTS):
            return base.file(name)
        if name == "config.json":
            self.expect("transformers", "timm")
        remedy = "Check the name." if self._id else "Give the model's folder with all its files."
        raise UserError(f"{self.source} has no {name}. {remedy}")

    def base(self) -> "Repo | None":
        """Returns the model that a PEFT adapter here names as its base, if there is an adapter."""
        return self._named_base() if self._has_adapter() else None

    def _has_adapter(self) -> bool:
        return not self.weights_file and bool(self.find_optional(_ADAPTER_CONFIG))

    def _named_base(self) -> "Repo":
        name = str(self.json(_ADAPTER_CONFIG).get("base_model_name_or_path") or "")
        try:
            base = Repo(name)
        except UserError as error:
            raise UserError(
                f"{self.source} holds a PEFT adapter, and its base model is missing: {error} "
                f"Correct base_model_name_or_path in {_ADAPTER_CONFIG}."
            ) from None
        if base.find_optional(_ADAPTER_CONFIG) and base._marked_layout() == "PEFT":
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
        """Returns the model's arrays, from the files that its layout has them in.

        They are read-only, and stay on disk until they are used.
        For a `stem` other than "model", they are those of `STEM.safetensors` or `STEM.bin`.
        """
        if self.weights_file:
            return tensor_files.read(self.file(self.weights_file))
        if stem != "model":
            return self._stored([f"{stem}.safetensors", f"{stem}.fp16.safetensors", f"{stem}.bin"])
        if not self._has_adapter():
            return self._stored(self._weights_names())
        config = self.json(_ADAPTER_CONFIG)
        adapters.check(config, self.source)
        # As in `transformers`, only a local folder's own weights outrank those of the named base.
        is_whole = not self._id and self._first_of(_with_indexes(self._weights_names()))
        base = self if is_whole else self._named_base()
        adapter = self._stored(LAYOUTS["PEFT"].weights)
        return adapters.merge(base._stored(base._weights_names()), adapter, config, self.source)

    def _weights_names(self) -> Sequence[str]:
        """Returns the names of the files that may hold the model's arrays, best first."""
        if self.weights_file:
            return [self.weights_file]
        layout = self._marked_layout()
        if layout == "transformers" and self.json().get("transformers_weights"):
            return [Path(self.json()["transformers_weights"]).name.removesuffix(_INDEX)]
        return LAYOUTS["open_clip" if layout == "open_clip" else "transformers"].weights

    def _first_of(self, names: Sequence[str]) -> Path | None:
        """Returns the first of these files that is here. Without the hub, the cache decides."""
        for name in names:
            try:
                path = self.find(name)
            except UserError:
                assert self._id
                cached = (_cached(self._id, other) for other in names)
                path = next(filter(None, cached), None)
                if not path:
                    raise
            if path:
                return path
        return None

    def _stored(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        path = self._first_of(_with_indexes(names))
        if not path:
            raise UserError(
                f"{self.source} has none of {', '.join(names)}. Give the path of the file that "
                "holds the weights."
            )
        if not path.name.endswith(_INDEX):
            return tensor_files.read(path)
        arrays = {}
        for shard in sorted(set(self.json(path.name).get("weight_map", {}).values())):
            arrays |= tensor_files.read(self.file(shard))
        return arrays


def split_scheme(source: str) -> tuple[str, str]:
    """Parts the `hf-hub:` or `local-dir:` that open_clip and timm put first from the rest."""
    schemes = (*_HUB_SCHEMES, _LOCAL_SCHEME)
    scheme = next((scheme for scheme in schemes if source.startswith(scheme)), "")
    return scheme, source.removeprefix(scheme)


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
    ordered = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    path.unlink(missing_ok=True)  # The arrays may be mapped from this very file.
    save_file(ordered, path, {"format": "pt"})


def _with_indexes(names: Sequence[str]) -> list[str]:
    """Puts the index of its shards after the name of each file of weights."""
    return [name + suffix for name in names for suffix in ("", _INDEX)]


def _cached(hub_id: _Id, name: str) -> Path | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(
        hub_id.repo, hub_id.path_of(name), revision=hub_id.revision or None
    )
    return Path(path) if isinstance(path, str) else None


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
        causes = (error, error.__cause__)
        no_model = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        if _status(error) == 404 and not any(isinstance(x, no_model) for x in causes):
            return None  # A mirror's 404 may not say that it is the file that is missing.
        source = f"{repo_id}@{revision}" if revision else repo_id
        raise UserError(
            f"{source} is not a local folder, and its {name} cannot be downloaded: {_cause(error)}"
        ) from error


@functools.cache
def _download_optional(source: str, name: str) -> Path | None:
    try:
        return Repo(source).find(name)
    except UserError as error:
        if _status(error) != 404 and not _is_offline():
            logging.getLogger(__name__).warning("Going on without %s. %s", name, error)
        return None


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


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
