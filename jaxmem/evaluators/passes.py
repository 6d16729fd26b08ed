"""What an evaluator will ask of the model, in shapes, so that it can be planned without data."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmem.data import encode_png, parse_pp
from jaxmem.evaluators.base import pass_size
from jaxmem.trainer import Trainer

_Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Pass(NamedTuple):
    """The largest call that an evaluator makes of one function in `Trainer.predict`.

    Attributes:
        name: The function.
        example: Shape and dtype of each entry of one example, as the host delivers it.
        rows: The examples in the call, over all devices.
        pp: Their preprocessing, whose last ops may run on the device.
    """

    name: str
    example: _Shapes
    rows: int
    pp: str = ""


class LossPass(NamedTuple):
    """A call of the trainer's loss, which scores `batch_size` examples in pieces of `rows`."""

    batch_size: int
    example: _Shapes
    rows: int
    pp: str


def usual_passes(
    names: Sequence[str], options: Any, config: Mapping[str, Any], mesh: Mesh, trainer: Trainer
) -> list[Pass]:
    """Returns a pass of each function, on examples like those of training.

    `options` is any dataclass. Its `batch_size` counts if it has one, and so does each `pp`.
    """
    given = vars(options)
    rows = pass_size(given.get("batch_size") or 0, config, mesh)
    specs = [given[key] for key in ("pp", "pp_train", "pp_eval") if given.get(key)]
    passes = []
    for pp in specs or [config["input"]["pp"]]:
        example = dict(trainer.example)
        if "image" in example:
            example["image"] = _image_after(pp, example["image"])
        passes += [Pass(name, example, rows, pp) for name in names]
    return passes


def _image_after(pp: str, trained: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns the size that `pp` gives a picture. A model may be evaluated on larger ones."""
    if trained.shape[2:] != (3,):
        return trained
    black = np.zeros(trained.shape, np.uint8)
    made_up = {"image": encode_png(black), "mask": encode_png(black[..., 0])}
    try:
        shape = parse_pp(pp).only("image").host(made_up, np.random.default_rng(0))["image"].shape
    except Exception as error:  # A user's op may need anything of a real example.
        logging.getLogger(__name__).debug("Planning %s at the size of training: %r", pp, error)
        return trained
    return jax.ShapeDtypeStruct(shape, trained.dtype)
