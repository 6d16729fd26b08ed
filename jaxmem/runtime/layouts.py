"""The ways in which libraries save a model, and how to tell them apart."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Layout(NamedTuple):
    """How one library saves a model.

    Attributes:
        config: The file that marks a folder as that library's.
        key: An entry that this file must have, where libraries share the file's name.
        weights: The files that may hold the arrays, best first. Each may be split into shards.
        array: A regex for the start of an array's name. It marks a file of weights by itself.
    """

    config: str
    key: str = ""
    weights: tuple[str, ...] = ()
    array: str = ""


_USUAL = ("model.safetensors", "model.fp16.safetensors", "pytorch_model.bin")
_OPEN_CLIP = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors")

LAYOUTS = {
    "transformers": Layout("config.json", "model_type", _USUAL, r"(vision_model|vit|dinov2)\."),
    "open_clip": Layout(
        "open_clip_config.json",
        weights=(*_OPEN_CLIP, "open_clip_pytorch_model.bin", *_USUAL),
        array=r"visual\.",
    ),
    "timm": Layout("config.json", "architecture", _USUAL, r"patch_embed\.proj\."),
    "diffusers": Layout("model_index.json"),
    "PEFT": Layout(
        "adapter_config.json",
        weights=("adapter_model.safetensors", "adapter_model.bin"),
        array=r"base_model\.model\.",
    ),
    "sentence-transformers": Layout("modules.json"),
    "TensorFlow": Layout("saved_model.pb"),
    "ONNX": Layout("model.onnx"),
}
"""A folder has the first that fits. PEFT and sentence-transformers wrap a model of another."""


def of_arrays(names: Iterable[str]) -> str | None:
    """Returns the layout whose models have arrays of these names."""
    lines = "\n".join(names)
    for name, layout in LAYOUTS.items():
        if layout.array and re.search(f"^{layout.array}", lines, re.MULTILINE):
            return name
    return None
