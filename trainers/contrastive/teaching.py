"""A frozen image-text model whose view of each batch the student learns, as in open_clip."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import completed, plain
from jaxmem.data import Example, parse_pp
from jaxmem.errors import UserError
from jaxmem.models import l2_normalize
from jaxmem.trainer import Batch, Context, Variables
from jaxmem.weights import describe

from . import model_init, two_towers

_ENTRIES = {"image": "teacher_image", "labels": "teacher_labels"}
"""What the teacher's `pp` gives, and its name in the batch."""


def recorded(config: ConfigDict) -> dict[str, Any] | None:
    """Returns the value for `teacher_config`, with which a run goes on once its teacher is gone."""
    source = config.teacher
    if not source:
        return None
    if not isinstance(source, str):
        raise UserError(f"teacher is one source of weights, not {source!r}.")
    known = plain(config.teacher_config)
    if known and known["source"] == source:
        return dict(known)
    try:
        described = describe(source)
    except UserError as error:
        raise UserError(f"The teacher must be an image-text model. {error}") from error
    model = described.get("model", {})
    if "form" not in model or "text" not in model:
        raise UserError(
            f"The teacher {source} has no text tower to pair with its images. "
            "Give SigLIP or CLIP weights."
        )
    return dict(source=source, model=two_towers.own_keys(model), pp=described["input"]["pp"])


class Teacher:
    """The model that `config.teacher` names, with its own sizes and preprocessing.

    Attributes:
        entries: The shapes of what `prepare` adds to an example.
        prepare: Runs in the loader.
    """

    def __init__(self, config: ConfigDict) -> None:
        if not config.loss.distill:
            raise UserError(
                "With loss.distill=0, the loss has no use for the teacher. "
                "Give that term a weight, or set teacher=None."
            )
        facts = recorded(config)
        assert facts
        self._source = facts["source"]
        self._model = ConfigDict(completed(facts["model"], two_towers.MODEL_KEYS))
        self._pp = parse_pp(facts["pp"])
        if not all(map(self._pp.origin, _ENTRIES)):
            raise UserError(
                f"The teacher {self._source} does not say how to prepare its images and texts. "
                "Train it for a step as the model_init of a config that does, and give that run."
            )
        # It has no backward pass to keep anything for.
        compute = dataclasses.replace(model_keys.compute(config), remat="none", offload=False)
        self._image_tower, self._text_tower = two_towers.towers(self._model, compute)
        self._dtype = config.dtype
        pixels = jnp.float32 if "image" in self._pp.float_keys else jnp.uint8
        self.entries = {
            "teacher_image": jax.ShapeDtypeStruct(model_keys.image_shape(self._model), pixels),
            "teacher_labels": jax.ShapeDtypeStruct((self._model.text.max_len,), jnp.int32),
        }
        self.prepare = _Preparer(config.input.pp, facts["pp"])

    def init(self) -> trees.Tree:
        """Returns zeros in the shapes of its weights, which always come from `load`."""
        shapes = jax.eval_shape(
            lambda key: two_towers.init(self._model, self._image_tower, self._text_tower, key),
            jax.random.key(0),
        )
        return jax.tree.map(jnp.zeros_like, shapes)

    def load(self, shapes: trees.Tree) -> trees.Tree:
        """Reads its weights as a run would that started from them."""
        keys = dict(model=self._model, model_load=model_init.LOAD_KEYS, schedule=None)
        parts = dict.fromkeys(("image", "text", "t"), self._source)
        return model_init.load(ConfigDict(keys), Variables(shapes, {}, {}), parts).params

    def embed(self, weights: trees.Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, ...]:
        """Returns its images and texts. No gradient needs them, so a second pass skips this."""
        inputs = self._pp.device({name: batch[entry] for name, entry in _ENTRIES.items()})
        image = inputs["image"].astype(self._dtype)
        zimg = self._image_tower.apply({"params": weights["img"]}, image, gather=ctx.gather)
        tokens = inputs["labels"]
        ztxt = self._text_tower.apply({"params": weights["txt"]}, tokens, gather=ctx.gather)
        return l2_normalize(jnp.asarray(zimg)), l2_normalize(jnp.asarray(ztxt))


class _Preparer:
    """Gives the teacher the stored image, and the caption that the student got."""

    def __init__(self, student_pp: str, teacher_pp: str) -> None:
        student = parse_pp(student_pp)
        self._image_key = student.origin("image") or "image"
        self._captions = student.only("labels")
        self._pp = parse_pp(teacher_pp)

    def __call__(self, stored: Example, example: Example, rng: np.random.Generator) -> Example:
        if "labels" not in example:
            return {}  # The loop says what input.pp lacks.
        image = trees.flatten(stored).get(self._image_key)
        texts = self._captions.each_text(stored, "labels") if self._captions.calls else []
        if image is None or not texts:
            raise UserError(
                "The teacher prepares each stored image and caption in its own way, so input.pp "
                "must make `image` and `labels` from those, by ops such as decode and tokenize."
            )
        chosen = (text for text, tokens in texts if np.array_equal(tokens, example["labels"]))
        first, _ = texts[0]
        prepared = self._pp.host({"image": image, "caption": next(chosen, first)}, rng)
        return {entry: prepared[name] for name, entry in _ENTRIES.items()}
