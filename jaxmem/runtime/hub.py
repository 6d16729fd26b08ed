"""Files in the Hugging Face layout, from a local folder or from the hub."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime import adapters, downloads, sentence_models, tensor_files
from jaxmem.runtime.layouts import LAYOUTS, of_arrays

_ADAPTER_CONFIG = LAYOUTS["PEFT"].config
_MODULES = LAYOUTS["sentence-transformers"].config
_MODEL_LAYOUTS = ("transformers", "open_clip", "timm")
_INDEX = ".index.json"
_HUB_SCHEMES = ("hf-hub:", "hf_hub:")
_LOCAL_SCHEME = "local-dir:"
_LIBRARY_NAME = re.compile(r"(ViT-|vit_|deit3?_|flexivit_)[^/]+")
"""Matches names such as ViT-B-32, by which open_clip and timm know their architectures."""


class Repo:
    """A folder, or an id such as `owner/name`, `owner/name/subfolder` or `owner/name@revision`.

    A subfolder may also follow the revision, as in `owner/name@refs/pr/3/tokenizer`. So in other
    revisions than `refs/KIND/NAME`, a slash is written `%2F`. `hf-hub:` or `local-dir:` may come
    first. A file of weights, such as `epoch_3.pt`, stands for its folder with just those weights.

    Files are downloaded one by one when asked for, and never again once they are in the cache.
    A PEFT adapter, alone or beside weights, stands for its base model with the adapter merged in.
    A model of sentence-transformers stands for the one inside it.

    Attributes:
        source: The id, or the folder's absolute path.
        weights_file: The name of the file of weights that was given. Else it is empty.
    """

    def __init__(self, source: str) -> None:
        scheme, name = split_scheme(source)
        path = Path(name).expanduser()
        is_local = bool(name) and scheme not in _HUB_SCHEMES and path.exists()
        names_weights = name.endswith(tensor_files.SUFFIXES)
        self._id: downloads.Id | None = None
        self.weights_file = ""
        if is_local and path.is_dir():
            self.source = str(path.resolve())
        elif is_local and names_weights:
            self.source, self.weights_file = str(path.parent.resolve()), path.name
        elif names_weights and scheme not in _HUB_SCHEMES:
            raise UserError(
                f"There is no file {name}. For one on the hub, write hf-hub:owner/name/{path.name}."
            )
        elif not is_local and scheme != _LOCAL_SCHEME and downloads.ID.fullmatch(name):
            if names_weights and name.count("/") > 1:
                name, _, self.weights_file = name.rpartition("/")
            # The scheme is kept where a folder has the id's name, as `hf download` may make one.
            self.source = scheme + name if Path(name).exists() else name
            self._id = downloads.Id.parse(name)
        else:
            raise _not_found(scheme, name)

    def __truediv__(self, subfolder: str) -> "Repo":
        scheme = _HUB_SCHEMES[0] if self._id else ""
        return Repo(f"{scheme}{split_scheme(self.source)[1]}/{subfolder}")

    def __str__(self) -> str:
        return f"{self.source}/{self.weights_file}" if self.weights_file else self.source

    @property
    def layout(self) -> str:
        """The library that saved the model, such as "transformers", "open_clip" or "timm".

        For an adapter, it is that of the base model.
        """
        return self.layouts[0]

    @functools.cached_property
    def layouts(self) -> list[str]:
        """All layouts that the model is here in. timm publishes some beside open_clip's."""
        if self.weights_file:
            by_names = of_arrays(tensor_files.read(self.file(self.weights_file)))
            if by_names == "PEFT":
                raise UserError(f"{self} is a part of a PEFT adapter. Give its folder.")
            if by_names:
                return [by_names]
        found = self._marked_layouts()
        if found == ["PEFT"]:
            return self._named_base().layouts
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

    def _marked_layouts(self) -> list[str]:
        """Returns the layout whose config file comes first here, and any other that it allows."""
        self._check_modules()
        path = self._first_of([layout.config for layout in LAYOUTS.values()])
        if not path:
            return []
        if path.name != "config.json":
            return [name for name, layout in LAYOUTS.items() if layout.config == path.name]
        config = _read_object(path)
        found = [name for name, layout in LAYOUTS.items() if layout.key and layout.key in config]
        # Beside open_clip's files, it may describe only a tower, or a model with code of its own.
        is_plain = found == ["transformers"] and "auto_map" not in config
        if not is_plain and self.find_optional(LAYOUTS["open_clip"].config):
            return ["open_clip", *(name for name in found if name != "transformers")]
        return found or ["transformers"]  # Its readers say what the file lacks.

    def expect(self, *readable: str) -> None:
        """Settles `layout` on the first of `readable` that is here, or refuses it by name."""
        known = [name for name in readable if name in self.layouts]
        if not known:
            raise UserError(
                f"{self} has the layout of {self.layout}, which is not read here. Give a model as "
                f"{' or '.join(readable)} saves it."
            )
        self.layouts = known

    def find(self, name: str) -> Path | None:
        """Returns the local path of a file, or None if there is no such file."""
        name = self._inner + name
        return downloads.download(self._id, name) if self._id else self._at_top(name)

    def find_optional(self, name: str) -> Path | None:
        """Like `find`, for a file that few models have: a cached one works without the hub."""
        return self._at_top(self._inner + name)

    def _at_top(self, name: str) -> Path | None:
        if self._id:
            return downloads.download_optional(self._id, name)
        path = Path(self.source, name)
        return path if path.is_file() else None

    @functools.cached_property
    def _modules(self) -> list[dict[str, Any]]:
        """The parts of a model of sentence-transformers. Other models have none."""
        path = None if self.weights_file else self._at_top(_MODULES)
        modules = _read_json(path) if path else []
        if not isinstance(modules, list) or not all(isinstance(x, dict) for x in modules):
            raise UserError(f"{path} must hold a list of JSON objects.")
        return modules

    @functools.cached_property
    def _inner(self) -> str:
        """What comes before the names of the model's files: a subfolder and a slash, or nothing."""
        folder = sentence_models.model_folder(self._modules) if self._modules else ""
        return f"{folder}/" if folder else ""

    def _check_modules(self) -> None:
        if not self._modules:
            return
        outer, inner = sentence_models.SETTINGS_FILES
        settings: dict[str, Any] = {}
        for path in filter(None, (self._at_top(outer), self.find_optional(inner))):
            settings |= _read_object(path)
        sentence_models.check(self._modules, settings, self.source)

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
        if base.find_optional(_ADAPTER_CONFIG) and base._marked_layouts() == ["PEFT"]:
            raise UserError(f"The base of the PEFT adapter {self.source} is no whole model: {name}")
        return base

    def with_any(self, *names: str) -> "Repo":
        """Returns itself if it has one of these files. For an adapter without, it is the base."""
        if any(self.find_optional(name) for name in names):
            return self
        return self.base() or self

    def json(self, name: str = "config.json") -> dict[str, Any]:
        """Returns the object in a JSON file."""
        value = _read_object(self.file(name))
        if name == "config.json" and "model_type" in value and self._has_adapter():
            return adapters.with_head(value, self._stored(LAYOUTS["PEFT"].weights))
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
        layout = self.layout if self._marked_layouts() else ""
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
                cached = (downloads.cached(self._id, self._inner + other) for other in names)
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
        arrays: dict[str, np.ndarray] = {}
        for shard in sorted(set(self.json(path.name).get("weight_map", {}).values())):
            arrays |= tensor_files.read(self.file(shard))
        return arrays


def split_scheme(source: str) -> tuple[str, str]:
    """Parts the `hf-hub:` or `local-dir:` that open_clip and timm put first from the rest."""
    schemes = (*_HUB_SCHEMES, _LOCAL_SCHEME)
    scheme = next((scheme for scheme in schemes if source.startswith(scheme)), "")
    return scheme, source.removeprefix(scheme)


def _not_found(scheme: str, name: str) -> UserError:
    if scheme == _LOCAL_SCHEME:
        return UserError(f"There is no folder {name}. Check the path after {scheme}.")
    if scheme:
        return UserError(
            f"{scheme} needs a Hugging Face id (owner/name[@revision]), not {name!r}. For a "
            f"folder, write {_LOCAL_SCHEME} or only its path."
        )
    message = f"{name!r} is neither a folder nor a Hugging Face id (owner/name[@revision])."
    if _LIBRARY_NAME.fullmatch(name):
        message += (
            " A name of open_clip's or timm's does not say which weights are meant. Give their "
            "id, such as timm/ViT-B-16-SigLIP or timm/vit_small_patch16_224.augreg_in21k_ft_in1k."
        )
    return UserError(message)


def is_id(name: str) -> bool:
    """Whether it is like `owner/name`, and no part of it is a file or folder here."""
    return bool(downloads.ID.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def dataset_folder(name: str, only: Sequence[str] = ()) -> str:
    """Downloads a data set, or one subfolder of it, and returns where it is in the hub's cache.

    With `only`, it downloads just the files that match those patterns, in any folder.
    """
    import huggingface_hub

    hub_id = downloads.Id.parse(name)
    try:
        folder = huggingface_hub.snapshot_download(
            hub_id.repo,
            repo_type="dataset",
            revision=hub_id.revision or None,
            allow_patterns=list(only) or hub_id.path_of("*"),
        )
    except Exception as error:
        raise UserError(
            f"Cannot read {name}: no such file or folder. Nor can it be downloaded as a Hugging "
            f"Face data set: {downloads.cause(error).replace('model', 'data set')}"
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


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error


def _read_object(path: Path) -> dict[str, Any]:
    value = _read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def _with_indexes(names: Sequence[str]) -> list[str]:
    """Puts the index of its shards after the name of each file of weights."""
    return [name + suffix for name in names for suffix in ("", _INDEX)]
