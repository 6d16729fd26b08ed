"""What a run with a BERT text tower is refused, because its result would be wrong."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.models import BertTower, Compute

from . import two_towers


def refuse_tensorflow(source: str) -> None:
    """Refuses a checkpoint of TensorFlow's, by its folder or by its name."""
    path = Path(source).expanduser()
    is_their_folder = any(path.glob("*.ckpt.index")) and not (path / "config.json").exists()
    if is_their_folder or Path(f"{path}.index").exists() or source.endswith(".ckpt.index"):
        raise UserError(
            f"{source} is a TensorFlow checkpoint, which jaxmem cannot read. Give the same BERT "
            "from Hugging Face, as in model_init.text=google-bert/bert-base-uncased."
        )


def refuse_export(config: ConfigDict) -> None:
    """Raises `UserError` if the model has a BERT, for which other libraries have no layout."""
    if config.model.text.form == "bert":
        raise UserError(
            "A model with a BERT text tower cannot be exported for transformers, peft or "
            "open_clip. Use --format npz, which jaxmem.load and model_init read."
        )


def check_keys(model: ConfigDict, saved: ConfigDict, source: str) -> None:
    """Names at once all `model.text` keys that differ from those of a saved BERT."""
    ours, theirs = _text_keys(model), _text_keys(saved)
    flags = [f"--config.model.text.{key}={x}" for key, x in theirs.items() if x != ours[key]]
    if flags:
        raise UserError(f"The text tower of {source} is not the config's. Add {' '.join(flags)}")


def _text_keys(model: ConfigDict) -> dict[str, object]:
    _, tower = two_towers.towers(model, Compute())
    sizes = dict(zip(model_keys.SIZE_KEYS, model_keys.sizes(model, "text"), strict=True))
    return sizes | dict(
        form=model.text.form,
        vocab_size=tower.vocab_size,
        activation=tower.spec.activation,
        epsilon=tower.spec.epsilon,
    )


@functools.cache
def check_padding(form: str, pp: str) -> None:
    """Refuses a `pp` string whose padding a text tower of that `form` would take for text."""
    if form != "bert":
        return
    pipeline = parse_pp(pp).only("labels")
    if not any(call.definition.name == "tokenize" for call in pipeline.calls):
        return
    empty = {str(pipeline.origin("labels")): ""}
    tokens = pipeline.host(empty, np.random.default_rng(0))["labels"]
    start_and_end = 2
    if BertTower.lengths(jnp.asarray(tokens[None]))[0] > start_and_end:
        raise UserError(
            f"input.pp pads with the id {tokens[-1]}, to which a BERT text tower would attend. "
            "Give tokenize the argument pad_value=0."
        )
