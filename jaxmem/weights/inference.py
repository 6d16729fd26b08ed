"""`jaxmem.load`: embeddings of images and texts, from trained or released weights."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict
from PIL import Image, ImageOps

from jaxmem.config.load import override
from jaxmem.data import pp
from jaxmem.data.source import BadRecord
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.step.initial import host_variables
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import Batch, Context, Trainer, Variables
from jaxmem.weights import saved

ImageLike = str | os.PathLike[str] | Image.Image
_ENTRIES = {"image": ("image", "image"), "text": ("caption", "labels")}  # Before `pp`, and after.


def load(source: str | os.PathLike[str], trainer: str | os.PathLike[str] | None = None) -> "Model":
    """Returns the model in a workdir, a Hugging Face id or folder, or a file of weights.

    Args:
        source: The weights.
        trainer: The path of your own trainer, for weights that it made. It is run, which a path
            that is only stored with the weights never is.
    """
    source = os.fspath(source)
    own = os.fspath(trainer) if trainer else None
    if own:
        plugins.trainer_module(own)  # First, as it may register ops of the run's pp.
    values = saved.describe(source, own)
    config = override(values, {"trainer": own or values["trainer"]})
    return _model(source, config, build_trainer(config))


def _model(source: str, config: ConfigDict, trainer: Trainer) -> "Model":
    if not trainer.predict.keys() & _ENTRIES.keys():
        raise UserError(
            f"The trainer {config.trainer} makes no embeddings. Take its weights with "
            f"python -m jaxmem.export --workdir {source} --format npz|hf --out PATH."
        )
    shapes = jax.eval_shape(trainer.init, jax.random.key(0))
    # What the source lacks, only training needs. It is None.
    variables = host_variables(shapes, lambda: _read(source, trainer, shapes))
    return Model(config, trainer, jax.device_put(variables))


def _read(source: str, trainer: Trainer, shapes: Variables) -> Variables:
    if saved.kind(source) != "hf":
        return saved.read_run(source, shapes)
    if not trainer.load_pretrained:
        raise UserError(f"The trainer of {source} cannot read Hugging Face weights.")
    return trainer.load_pretrained(shapes, source)


class Model:
    """Weights with their preprocessing. It computes in float32, on the default device.

    Attributes:
        config: The model's keys, and its preprocessing as `input.pp`.
        variables: Its arrays.
    """

    def __init__(self, config: ConfigDict, trainer: Trainer, variables: Variables) -> None:
        self.config = config
        self.variables = variables
        self._trainer = trainer
        self._towers: dict[str, Tower] = {}

    def embed_images(self, images: Iterable[ImageLike], batch_size: int = 32) -> np.ndarray:
        """Returns one float32 unit vector for each path or PIL image."""
        items = [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)
        return self._embed("image", items, _encoded, batch_size)

    def embed_texts(self, texts: Iterable[str], batch_size: int = 32) -> np.ndarray:
        """Returns one float32 unit vector for each text."""
        items = [texts] if isinstance(texts, str) else list(texts)
        return self._embed("text", items, None, batch_size)

    def tower(self, name: str) -> "Tower":
        """Returns the part that embeds an "image" or a "text", or raises if there is none."""
        if name not in self._towers:
            self._towers[name] = Tower(self, self._trainer, name)
        return self._towers[name]

    def _embed(
        self, name: str, items: list[Any], read: Callable[[Any], Any] | None, batch_size: int
    ) -> np.ndarray:
        tower = self.tower(name)
        if batch_size < 1:
            raise UserError(f"batch_size is a positive integer, not {batch_size!r}.")

        def prepare(item: Any) -> np.ndarray:
            try:
                raw = read(item) if read else item
            except (OSError, UserError) as error:
                raise UserError(f"Cannot embed {item!r:.200}: {error}") from error
            try:
                return tower.prepare(raw, f"{item!r:.200}")
            except BadRecord as error:
                raise UserError(f"Cannot embed {item!r:.200}: {error}") from error

        embeddings = []
        for start in range(0, max(len(items), 1), batch_size):  # Even no items have a width.
            rows = [prepare(item) for item in items[start : start + batch_size]]
            embeddings.append(tower.embed(rows, batch_size))
        return np.concatenate(embeddings)


class Tower:
    """One of a model's `predict` functions, with the preprocessing that it needs."""

    def __init__(self, model: Model, trainer: Trainer, name: str) -> None:
        self._model = model
        self._raw, self._key = _ENTRIES[name]
        whole = pp.parse(model.config.input.pp)
        if name not in trainer.predict:
            raise UserError(f"A model of the trainer {model.config.trainer} cannot embed a {name}.")
        if not whole.origin(self._key):
            raise UserError(
                f"These weights do not say how to prepare a {name}. Evaluate or train them as the "
                "model_init of a config whose input.pp does."
            )
        self._pipeline = whole.only(self._key)
        self._like = trainer.example[self._key]

        def predict(variables: Variables, batch: Batch) -> jax.Array:
            return trainer.predict[name](variables, whole.device(batch), Context())

        self._predict = jax.jit(predict)

    def prepare(self, raw: bytes | str | np.ndarray, where: str) -> np.ndarray:
        """Preprocesses an encoded image or a text. A damaged one raises `BadRecord`."""
        try:
            x = self._pipeline.host({self._raw: raw}, np.random.default_rng(0))[self._key]
        except BadRecord:
            raise
        except (OSError, UserError) as error:
            raise UserError(f"Cannot embed {where}: {error}") from error
        if x.shape != self._like.shape:
            raise UserError(
                f"{where} has the shape {x.shape} after {self._model.config.input.pp}, "
                f"but the model takes {self._like.shape}. Resize it first."
            )
        return x

    def embed(self, rows: Sequence[np.ndarray], batch_size: int) -> np.ndarray:
        """Returns a float32 unit vector for each of at most `batch_size` prepared rows."""
        # Padded to a power of two, so that few sizes are ever compiled.
        size = min(batch_size, 1 << (len(rows) - 1).bit_length())
        padding = [np.zeros(self._like.shape, self._like.dtype)] * (size - len(rows))
        z = self._predict(self._model.variables, {self._key: np.stack([*rows, *padding])})
        z = np.asarray(z, np.float32)[: len(rows)]
        return z / np.maximum(np.linalg.norm(z, axis=-1, keepdims=True), 1e-12)


def _encoded(image: ImageLike) -> bytes:
    """Returns the bytes of a file, so that every image is decoded as in training."""
    if isinstance(image, str | os.PathLike):
        return epath.Path(image).expanduser().read_bytes()
    if not isinstance(image, Image.Image):
        raise UserError("An image is a path or a PIL image. For an array, use Image.fromarray.")
    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    if upright.mode in ("I", "F"):  # PNG cannot hold their range.
        upright.save(file, "TIFF")
        return file.getvalue()
    if upright.mode not in ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA"):
        upright = upright.convert("RGBA")
        upright.info.pop("icc_profile", None)  # It described the other mode.
    upright.save(file, "PNG", compress_level=0)
    return file.getvalue()
