"""Small runs and captions for the tests of weights."""

import json

import jax
import numpy as np
from etils import epath
from PIL import Image
from support import random_variables, tiny_config
from tokenizers.pre_tokenizers import ByteLevel

from jaxmem.step.builder import Step
from jaxmem.step.state import TrainState
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.runs import write_config

SQUARE = {
    "model.image.res": 16,
    "model.image.pool_type": "default",
    "model.image.depth": 2,
    "model.text.vocab_size": 260,
    "model.text.max_len": 8,
    "input.pp": 'decode|inception_crop(16,method="bicubic",antialias=True)|flip_lr'
    '|value_range(-1,1)|tokenize(8,"bytes")|keep("image","labels")',
}
"""Overrides for a tiny model that `transformers` has too."""

TEXTS = [
    "A photo of TWO cats, asleep!",
    "  it's a   well-known <b>café</b>/bar\tin Zürich … 猫 🙂 ",
    "a very long caption " * 30,
    "",
]


def make_step(overrides=None):
    return Step(tiny_config(SQUARE | (overrides or {})), jax.devices()[:1])


def save_run(folder, config, variables):
    """Writes a workdir without compiling a step."""
    workdir = epath.Path(folder)
    workdir.mkdir(parents=True, exist_ok=True)
    write_config(workdir, config)
    checkpoints = Checkpoints(workdir)
    checkpoints.save(3, TrainState(variables, {}))
    checkpoints.wait()
    return str(folder)


def random_run(folder, overrides=None):
    """Returns a tiny model's workdir and its variables."""
    step = make_step(overrides)
    variables = random_variables(step)
    return save_run(folder, step.config, variables), variables


def write_images(folder):
    """Returns a wide JPEG and a tall PNG, with detail that shows how they were resized."""
    rng, paths = np.random.default_rng(0), [folder / "wide.jpg", folder / "tall.png"]
    for path, size in zip(paths, [(401, 300), (90, 157)], strict=True):
        coarse = Image.fromarray(rng.integers(256, size=(23, 19, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.NEAREST).save(path)
    return paths


def write_clip_tokenizer(folder):
    """Writes CLIP's vocab.json and merges.txt with two merges, and returns the vocabulary."""
    letters, ends = sorted(ByteLevel.alphabet()), ["<|startoftext|>", "<|endoftext|>"]
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "ca", "cat</w>", *ends]
    ids = {piece: i for i, piece in enumerate(pieces)}
    config = dict(
        tokenizer_class="CLIPTokenizer", pad_token={"content": ends[1], "__type": "AddedToken"}
    )
    (folder / "vocab.json").write_text(json.dumps(ids))
    (folder / "merges.txt").write_text("#version: 0.2\nc a\nca t</w>\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ids
