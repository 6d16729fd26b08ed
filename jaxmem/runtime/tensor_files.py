"""Reads one file of PyTorch's arrays, safetensors or pickled, without running any code of it."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxmem.errors import UserError

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|module)\.")
"""What torch.compile and DistributedDataParallel put into the names of a model or of a part."""
_MODEL_ENTRIES = ("state_dict_ema", "state_dict", "model", "model_state_dict", "module")
"""Where training scripts keep the model. The moving average comes first, as in timm."""
_SAFE_TORCH = "2.6"
"""Before this version, a file could run code in spite of `weights_only`."""


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays by their names, without `_orig_mod.` and `module.`."""
    stored = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickled(path)
    arrays = {_WRAPPERS.sub("", name): x for name, x in stored.items()}
    if len(arrays) < len(stored):
        raise UserError(
            f"{path} has arrays whose names differ only by `module.` or `_orig_mod.`. "
            "Save the state_dict of one model."
        )
    return arrays


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Fetch or save it again.") from error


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
            raise UserError(
                f"{name} in {path} is no plain array: {error}. Save the model whole, in float32, "
                "bfloat16 or float16."
            ) from error
    return arrays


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
        is_zip = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 cannot be mapped.
        if is_zip and _is_torchscript(path):
            raise UserError(
                f"{path} is a TorchScript program, as OpenAI's CLIP files are, and loading it "
                "would run its code. Give the same weights as safetensors, or as a state_dict."
            )
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its flags.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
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


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
