"""Hugging Face and big_vision checkpoints, in and out."""

from jaxmem.runtime.hub import Repo, write_json, write_tensors
from jaxmem.weights import hf_towers, names, open_clip
from jaxmem.weights.positions import fit_positions, resize_grid
from jaxmem.weights.pretrained import read_pretrained, split_source
from jaxmem.weights.processors import image_pp, image_processor, write_processor
from jaxmem.weights.saved import describe, kind, read_run, run_config
from jaxmem.weights.saved_pp import inference_pp, split_pp, with_budget
from jaxmem.weights.tokenizer_json import write_tokenizer

__all__ = [
    "Repo",
    "describe",
    "fit_positions",
    "hf_towers",
    "image_pp",
    "image_processor",
    "inference_pp",
    "kind",
    "names",
    "open_clip",
    "read_pretrained",
    "read_run",
    "resize_grid",
    "run_config",
    "split_pp",
    "split_source",
    "with_budget",
    "write_json",
    "write_processor",
    "write_tensors",
    "write_tokenizer",
]
