"""Reads one file of PyTorch's arrays, safetensors or pickled, without running any code of it."""

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxmem.errors import UserError
from jaxmem.runtime import mapped

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|module)\.")
"""What torch.compile and DistributedDataParallel put into the names of a model or of a part."""
_MODEL_ENTRIES = ("state_dict_ema", "state_dict", "model", "model_state_dict", "module")
"""Where training scripts keep the model. The moving average comes first, as in timm."""
_DTYPES = dict(F64="f8", F32="f4", F16="f2", BF16="bfloat16", BOOL="?") | {
    f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_SAFE_TORCH = "2.6"
"""Before this version, a file could run code in spite of `weights_only`."""


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays by their names, without `_orig_mod.` and `module.`.

    They are read-only, and take no memory until they are used.
    """
    stored = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickled(path)
    arrays = {_WRAPPERS.sub("", name): x for name, x in stored.items()}
    if len(arrays) < len(stored):
        raise UserError(
            f"{path} has arrays whose names differ only by `module.` or `_orig_mod.`. "
            "Save the state_dict of one model."
        )
    return arrays


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors

    try:
        # The library checks the header against the file. Its own reader would copy every array.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            memory = mapped.File.of(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Fetch or save it again.") from error
    start = 8 + int.from_bytes(memory[:8], "little")
    header = json.loads(memory[8:start])
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise _not_plain(name, path, f"its type is {entry['dtype']}")
        offset = start + entry["data_offsets"][0]
        arrays[name] = np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], memory, offset)
    return arrays


def _not_plain(name: str, path: Path, reason: str) -> UserError:
    return UserError(
        f"{name} in {path} is no plain array: {reason}. Save the model without quantization, in "
        "float32, bfloat16 or float16."
    )


def _read_pickled(path: Path) -> dict[str, np.ndarray]:
    saved = _unpickled(path)
    import torch

    if isinstance(saved, Mapping):
        models = (saved[key] for key in _MODEL_ENTRIES if isinstance(saved.get(key), Mapping))
        saved = next(models, saved)
    entries = saved.items() if isinstance(saved, Mapping) else ()
    tensors = {str(name): x.detach() for name, x in entries if isinstance(x, torch.Tensor)}
    if not tensors:
        raise UserError(
            f"{path} holds no state_dict, neither by itself nor as {' or '.join(_MODEL_ENTRIES)}. "
            "Save the model with torch.save(model.state_dict(), path)."
        )
    arrays = {}
    for name, x in tensors.items():
        try:
            if x.dtype == torch.bfloat16:
                arrays[name] = x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            else:
                arrays[name] = x.numpy()
        except (TypeError, RuntimeError) as error:
            raise _not_plain(name, path, str(error)) from error
    return _remapped(arrays, path)


def _remapped(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Moves arrays from PyTorch's map of a file, whose pages cannot be let go, to one of ours."""
    maps = Path("/proc/self/maps")  # Only Linux says where a file is mapped.
    lines = maps.read_bytes().splitlines() if maps.exists() else []
    ending = b" " + bytes(path.resolve())
    with path.open("rb") as file:
        memory = mapped.File.of(file)
    moved = {}
    for line in (line for line in lines if line.endswith(ending)):
        addresses, _, offset = line.split()[:3]
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        for name, x in arrays.items():
            if x.size and low <= x.ctypes.data < high:
                place = int(offset, 16) + x.ctypes.data - low
                moved[name] = np.ndarray(x.shape, x.dtype, memory, place, x.strides)
    return arrays | moved


def _unpickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only arrays, numbers, text and containers."""
    needs = (
        f"{path} is pickled, and only PyTorch {_SAFE_TORCH} or later reads that without running "
        f"its code. Run `pip install 'torch>={_SAFE_TORCH}'`, or give the weights as safetensors."
    )
    try:
        import torch
    except ImportError:
        raise UserError(needs) from None
    if torch.__version__ < _SAFE_TORCH:  # PyTorch compares these as versions.
        raise UserError(needs)

    try:
        can_map = _check_archive(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its flags.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except UserError:
        raise
    except Exception as error:  # A damaged file raises errors of any type.
        code = re.search(r"GLOBAL (\S+)", str(error))
        if code and isinstance(error, pickle.UnpicklingError):
            raise UserError(
                f"{path} holds more than arrays: it asks to run {code[1]}, which jaxmem never "
                "does. Give the weights as safetensors, or save only the model's state_dict."
            ) from None
        # PyTorch's own message advises to turn `weights_only` off.
        raise UserError(
            f"Cannot read {path} as a file of torch.save ({type(error).__name__}). It may be cut "
            "short. Fetch or save it again."
        ) from error


def _check_archive(path: Path) -> bool:
    """Refuses TorchScript, and returns whether the arrays can be used as they lie in the file."""
    if not zipfile.is_zipfile(path):  # It is from before PyTorch 1.6.
        return False
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise UserError(
                f"{path} is a TorchScript program, as OpenAI's CLIP files are, and loading it "
                "would run its code. Give the same weights as safetensors, or as a state_dict."
            )
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            return False
    return all(member.compress_type == zipfile.ZIP_STORED for member in members.values())
